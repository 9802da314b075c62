//! Each way in which a guest can create, resize and destroy a queue, as its library would.

use std::mem::offset_of;

use pinfork_provider::Errno;
use pinfork_uverbs::PinMemory;
use zerocopy::IntoBytes;

use crate::client::{Client, Command, attribute, command, handle, number};
use crate::names::*;
use crate::structures::*;

/// Linux has three ways to create each kind of queue.
#[derive(Clone, Copy, Debug)]
pub enum Way {
    Method,
    Command,
    /// An extended command, or CREATE_XSRQ.
    NewerCommand,
}

pub const WAYS: [Way; 3] = [Way::Method, Way::Command, Way::NewerCommand];

/// More than any driver has to say of a queue.
const PRIVATE_OUTPUT: usize = 64;
pub const NO_CHANNEL: i32 = -1;

impl<M: PinMemory> Client<'_, M> {
    pub fn create_cq(&mut self, way: Way, cqe: u32, private: &[u8]) -> Result<u32, Errno> {
        let channel = NO_CHANNEL;
        match way {
            Way::Method => {
                let attributes = vec![
                    handle(create_cq::HANDLE, 0),
                    number(create_cq::CQE, cqe),
                    number(create_cq::USER_HANDLE, 0_u64),
                    number(create_cq::COMP_VECTOR, 0_u32),
                    self.unread(create_cq::RESP_CQE, 4),
                ];
                self.queue_by_method(create_cq::METHOD, attributes, private)
            }
            Way::Command => {
                let cq = CreateCq {
                    cqe,
                    channel,
                    ..zeros()
                };
                self.queue_by_command(cmd::CREATE_CQ, cq.as_bytes(), private)
            }
            Way::NewerCommand => {
                let cq = ExCreateCq {
                    cqe,
                    channel,
                    ..zeros()
                };
                self.queue_by_command(cmd::EX_CREATE_CQ, cq.as_bytes(), private)
            }
        }
    }

    pub fn create_qp(&mut self, way: Way, qp: ExCreateQp, private: &[u8]) -> Result<u32, Errno> {
        match way {
            Way::Method => {
                let [pd, send_cq, recv_cq, srq] = qp.handles;
                let mut attributes = vec![
                    handle(create_qp::HANDLE, 0),
                    handle(create_qp::PD, pd),
                    handle(create_qp::SEND_CQ, send_cq),
                    handle(create_qp::RECV_CQ, recv_cq),
                    number(create_qp::USER_HANDLE, 0_u64),
                    self.unread(create_qp::RESP_CAP, size_of::<Capacity>()),
                    self.unread(create_qp::RESP_QP_NUM, 4),
                    self.input(create_qp::CAP, 0, qp.capacity.as_bytes()),
                    number(create_qp::TYPE, u64::from(qp.kind)),
                ];
                if qp.is_srq != 0 {
                    attributes.push(handle(create_qp::SRQ, srq));
                }
                if qp.create_flags & CREATE_SOURCE_QPN != 0 {
                    attributes.push(number(create_qp::SOURCE_QPN, qp.source_qpn));
                }
                self.queue_by_method(create_qp::METHOD, attributes, private)
            }
            Way::Command => {
                let common = &qp.as_bytes()[..offset_of!(ExCreateQp, comp_mask)];
                self.queue_by_command(cmd::CREATE_QP, &[&[0; 8], common].concat(), private)
            }
            Way::NewerCommand => self.queue_by_command(cmd::EX_CREATE_QP, qp.as_bytes(), private),
        }
    }

    /// In the domain whose handle is 0.
    pub fn create_srq(
        &mut self,
        way: Way,
        max_wr: u32,
        max_sge: u32,
        private: &[u8],
    ) -> Result<u32, Errno> {
        match way {
            Way::Method => {
                let attributes = vec![
                    handle(create_srq::HANDLE, 0),
                    handle(create_srq::PD, 0),
                    number(create_srq::USER_HANDLE, 0_u64),
                    number(create_srq::LIMIT, 0_u32),
                    self.unread(create_srq::RESP_MAX_WR, 4),
                    self.unread(create_srq::RESP_MAX_SGE, 4),
                    number(create_srq::TYPE, u64::from(BASIC_SRQ)),
                    number(create_srq::MAX_WR, max_wr),
                    number(create_srq::MAX_SGE, max_sge),
                ];
                self.queue_by_method(create_srq::METHOD, attributes, private)
            }
            Way::Command => {
                let srq = CreateSrq {
                    max_wr,
                    max_sge,
                    ..zeros()
                };
                self.queue_by_command(cmd::CREATE_SRQ, srq.as_bytes(), private)
            }
            Way::NewerCommand => {
                let srq = CreateXsrq {
                    max_wr,
                    max_sge,
                    ..zeros()
                };
                self.queue_by_command(cmd::CREATE_XSRQ, srq.as_bytes(), private)
            }
        }
    }

    pub fn resize_cq(&mut self, cq: u32, cqe: u32, private: &[u8]) -> Result<(), Errno> {
        let resize = ResizeCq { cq, cqe, ..zeros() };
        self.queue_by_command(cmd::RESIZE_CQ, resize.as_bytes(), private)
            .map(drop)
    }

    /// With one of the commands that destroy a queue.
    pub fn destroy_queue(&mut self, number: u32, queue: u32) -> Result<(), Errno> {
        let response_and_handle = [0, 0, queue, 0];
        self.command(&command(number, response_and_handle.as_bytes()))
            .map(drop)
    }

    /// ATTACH_MCAST or DETACH_MCAST.
    pub fn multicast(&mut self, number: u32, qp: u32, mlid: u16) -> Result<(), Errno> {
        let group = Membership {
            // Its first byte makes it a multicast address.
            gid: [0xff; 16],
            qp,
            mlid,
            ..zeros()
        };
        self.command(&command(number, group.as_bytes())).map(drop)
    }

    /// The first attribute is the new handle.
    pub fn queue_by_method(
        &mut self,
        method: MethodId,
        mut attributes: Vec<Attribute>,
        private: &[u8],
    ) -> Result<u32, Errno> {
        attributes.push(self.input(UHW_IN, 2048, private));
        attributes.push(attribute(UHW_OUT, PRIVATE_OUTPUT, self.output));
        Ok(parse(self.method(method, &attributes)?[0].data.as_bytes()))
    }

    pub fn queue_by_command(
        &mut self,
        number: u32,
        input: &[u8],
        private: &[u8],
    ) -> Result<u32, Errno> {
        let response = self.command(&Command {
            driver_input: private,
            driver_output: PRIVATE_OUTPUT,
            ..command(number, input)
        })?;
        Ok(parse(&response))
    }
}

/// A reliable connection with the smallest queues.
pub fn rc_pair() -> ExCreateQp {
    ExCreateQp {
        kind: qp_type::RC,
        ..zeros()
    }
}
