//! The host's `rdma_cm`, and the commands that the proxy sends to it.

use std::mem::offset_of;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};

use pinfork_provider::Errno;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::abi::{self, command};

/// An open, non-blocking `/dev/infiniband/rdma_cm` of the host, or something that acts as one.
///
/// [`RdmaCm::open`](super::RdmaCm::open) has the real one. Write your own if your kernel gets its
/// descriptors or makes its system calls in another way, or to test without a device.
/// [`as_fd`](AsFd::as_fd) polls as readable while an event waits.
pub trait CmHost: AsFd + Send + Sync + 'static {
    /// Writes the command of this number, which is an `RDMA_USER_CM_CMD_*`, with this `body`.
    ///
    /// A body that has a `pointer` holds zeros there. Put the address of its buffer in their place,
    /// and the buffer's length in the header's `out`.
    fn write(&self, command: u32, body: &[u8], pointer: Option<CmPointer>) -> Result<(), Errno>;

    /// The local address from which the host's routes lead to `peer`. It must send nothing.
    fn source_for(&self, peer: SocketAddr) -> Result<SocketAddr, Errno>;
}

/// The one pointer in a command: to room for its response, or to an option's value.
#[derive(Debug)]
#[non_exhaustive]
pub struct CmPointer<'a> {
    /// Where its eight bytes lie in the body.
    pub offset: usize,
    /// What it points at, which is as long as Linux needs.
    pub buffer: &'a mut [u8],
}

/// The host's number for an id or for a joined group. The guest never sees one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct HostId(pub(super) u32);

impl dyn CmHost {
    /// Sends a command that has no pointer.
    pub(super) fn send<T: IntoBytes + Immutable>(&self, number: u32, body: T) -> Result<(), Errno> {
        self.write(number, body.as_bytes(), None)
    }

    /// Sends a command whose pointer at `offset` is to its response.
    fn ask<T, R>(&self, number: u32, body: T, offset: usize) -> Result<R, Errno>
    where
        T: IntoBytes + Immutable,
        R: FromBytes + IntoBytes,
    {
        let mut response = R::new_zeroed();
        let buffer = response.as_mut_bytes();
        self.write(number, body.as_bytes(), Some(CmPointer { offset, buffer }))?;
        Ok(response)
    }

    pub(super) fn create(&self, uid: u64, port_space: u16, qp_type: u8) -> Result<HostId, Errno> {
        let body = abi::CreateId {
            uid,
            port_space,
            qp_type,
            ..FromZeros::new_zeroed()
        };
        let offset = offset_of!(abi::CreateId, response);
        self.ask(command::CREATE_ID, body, offset).map(HostId)
    }

    /// Also drops the id's unread events and leaves its groups. A request is thereby rejected.
    pub(super) fn destroy(&self, id: HostId) -> Result<(), Errno> {
        let offset = offset_of!(abi::AboutId, response);
        let _events_read: u32 = self.ask(command::DESTROY_ID, about(id), offset)?;
        Ok(())
    }

    pub(super) fn bind(&self, id: HostId, address: SocketAddr) -> Result<(), Errno> {
        let body = abi::BindIp {
            unused: 0,
            address: address.into(),
            id: id.0,
        };
        self.send(command::BIND_IP, body)
    }

    pub(super) fn route(&self, id: HostId) -> Result<abi::Route, Errno> {
        let mut route = abi::Route::new_zeroed();
        // Before 5.9 Linux leaves it alone, and 0 is some device's index.
        route.device_index = u32::MAX;
        let pointer = CmPointer {
            offset: offset_of!(abi::AboutId, response),
            buffer: route.as_mut_bytes(),
        };
        self.write(command::QUERY_ROUTE, about(id).as_bytes(), Some(pointer))?;
        Ok(route)
    }

    pub(super) fn qp_attr(&self, id: HostId, qp_state: u32) -> Result<abi::QpAttr, Errno> {
        let body = abi::InitQpAttr {
            response: 0,
            id: id.0,
            qp_state,
        };
        let offset = offset_of!(abi::InitQpAttr, response);
        self.ask(command::INIT_QP_ATTR, body, offset)
    }

    pub(super) fn next_event(&self) -> Result<abi::Event, Errno> {
        let offset = offset_of!(abi::GetEvent, response);
        self.ask(command::GET_EVENT, abi::GetEvent { response: 0 }, offset)
    }

    /// `value` is as long as `option` says.
    pub(super) fn set_option(
        &self,
        id: HostId,
        option: &abi::SetOption,
        value: &mut [u8],
    ) -> Result<(), Errno> {
        let body = abi::SetOption {
            value: 0,
            id: id.0,
            ..*option
        };
        let pointer = CmPointer {
            offset: offset_of!(abi::SetOption, value),
            buffer: value,
        };
        self.write(command::SET_OPTION, body.as_bytes(), Some(pointer))
    }

    pub(super) fn join(&self, id: HostId, uid: u64, group: SocketAddr) -> Result<HostId, Errno> {
        let body = abi::JoinIpMcast {
            response: 0,
            uid,
            group: group.into(),
            id: id.0,
        };
        let offset = offset_of!(abi::JoinIpMcast, response);
        self.ask(command::JOIN_IP_MCAST, body, offset).map(HostId)
    }

    pub(super) fn leave(&self, group: HostId) -> Result<(), Errno> {
        let offset = offset_of!(abi::AboutId, response);
        let _events_read: u32 = self.ask(command::LEAVE_MCAST, about(group), offset)?;
        Ok(())
    }

    /// Moves `id` here from the file `from`, with its unread events.
    pub(super) fn take(&self, id: HostId, from: &Self) -> Result<(), Errno> {
        let body = abi::MigrateId {
            response: 0,
            id: id.0,
            descriptor: from.as_fd().as_raw_fd(),
        };
        let offset = offset_of!(abi::MigrateId, response);
        let _events_read: u32 = self.ask(command::MIGRATE_ID, body, offset)?;
        Ok(())
    }
}

fn about(id: HostId) -> abi::AboutId {
    abi::AboutId {
        response: 0,
        id: id.0,
        reserved: 0,
    }
}
