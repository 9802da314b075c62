//! Moves bytes by real DMA, between a pinned registration and a small buffer of ours.
//!
//! On a reliable connection an RDMA WRITE reads the registration, and an RDMA READ writes it. With
//! datagrams the registration is what is sent, or where a datagram is received.

use std::io;
use std::sync::Arc;

use super::abi::{self, AhAttr, PortAttr};
use super::port::{addresses, query_port};
use super::queue_pair::{QueuePair, ROUTING_HEADER};
use super::{Device, Registration};
use crate::host::sys::mapping::Pinnable;
use crate::host::{PinError, PinErrorKind, Span};

/// The size of the buffer. It counts against `RLIMIT_MEMLOCK`.
const BUFFER: usize = 16 * 1024;
/// The buffer begins with room for a datagram's header, and the rest carries the bytes.
const PAYLOAD_AT: usize = 64;
const PAYLOAD: usize = BUFFER - PAYLOAD_AT;

pub(in crate::host) struct Loopback {
    /// `None` after a failure, so that no request can still be running.
    queue_pair: Option<QueuePair>,
    buffer: Registration,
    /// The most that one request moves.
    step: usize,
}

#[derive(Clone, Copy)]
enum Direction {
    ToBuffer,
    FromBuffer,
}

impl Loopback {
    /// Connects over the first active port and address that carries a byte.
    pub(in crate::host) fn new(device: &Arc<Device>) -> Result<Self, PinError> {
        let mut failure = PinError::unavailable("no port is active");
        // A shortage is the caller's answer. A later port's excuse would turn it into a fallback.
        let mut note = |error| {
            if failure.kind() != PinErrorKind::Failed {
                failure = error;
            }
        };
        for (port, number) in (1..=u8::MAX).map_while(|n| Some((query_port(device, n)?, n))) {
            if port.state != abi::PORT_ACTIVE {
                continue;
            }
            note(PinError::unavailable(
                "its port has no address in this network namespace",
            ));
            for address in addresses(device, number, &port) {
                match Self::connect(device, address, &port) {
                    Ok(loopback) => return Ok(loopback),
                    Err(error) => note(error),
                }
            }
        }
        Err(failure)
    }

    fn connect(device: &Arc<Device>, address: AhAttr, port: &PortAttr) -> Result<Self, PinError> {
        let failed = |call| move |error| PinError::at_setup(call, &error);
        let queue_pair = QueuePair::to_itself(device, address, port)?;
        // EFA refuses to register for remote access that it cannot give.
        let access = abi::ACCESS_LOCAL_WRITE | queue_pair.remote_access();
        let buffer = Pinnable::shared(BUFFER).and_then(|m| Span::new(Arc::new(m), 0..BUFFER));
        let buffer = buffer.map_err(failed("mmap"))?;
        let mut loopback = Self {
            step: queue_pair.largest_message().min(PAYLOAD),
            buffer: Registration::with_flags(device, buffer, access)
                .map_err(failed("ibv_reg_mr"))?,
            queue_pair: Some(queue_pair),
        };
        locate(&loopback.buffer, BUFFER - 1, 1)
            .and_then(|last_byte| loopback.transfer(Direction::ToBuffer, last_byte))
            .map_err(failed("a first transfer"))?;
        Ok(loopback)
    }

    /// Has the device read `registration`, which is on the same device.
    pub(in crate::host) fn read(
        &mut self,
        registration: &Registration,
        offset: usize,
        bytes: &mut [u8],
    ) -> io::Result<()> {
        for (part, offset) in bytes
            .chunks_mut(self.step)
            .zip((offset..).step_by(self.step))
        {
            self.transfer(
                Direction::ToBuffer,
                locate(registration, offset, part.len())?,
            )?;
            self.buffer.span.load(PAYLOAD_AT, part)?;
        }
        Ok(())
    }

    /// Has the device write `registration`, which is on the same device.
    pub(in crate::host) fn write(
        &mut self,
        registration: &Registration,
        offset: usize,
        bytes: &[u8],
    ) -> io::Result<()> {
        for (part, offset) in bytes.chunks(self.step).zip((offset..).step_by(self.step)) {
            self.buffer.span.store(PAYLOAD_AT, part)?;
            self.transfer(
                Direction::FromBuffer,
                locate(registration, offset, part.len())?,
            )?;
        }
        Ok(())
    }

    pub(in crate::host) fn device(&self) -> &Arc<Device> {
        &self.buffer.device
    }

    pub(in crate::host) fn is_broken(&self) -> bool {
        self.queue_pair.is_none()
    }

    /// Has the device copy between `pinned` and the buffer's payload.
    fn transfer(&mut self, direction: Direction, pinned: abi::Sge) -> io::Result<()> {
        let header = locate(&self.buffer, 0, ROUTING_HEADER)?;
        let payload = locate(&self.buffer, PAYLOAD_AT, pinned.length as usize)?;
        let remote = abi::RemoteMemory {
            remote_addr: payload.addr,
            rkey: self.buffer.keys().rkey,
        };
        let queue_pair = self.queue_pair.take().ok_or(io::ErrorKind::NotConnected)?;
        match (queue_pair.is_reliable(), direction) {
            (true, Direction::ToBuffer) => queue_pair.rdma(abi::WR_RDMA_WRITE, pinned, remote),
            (true, Direction::FromBuffer) => queue_pair.rdma(abi::WR_RDMA_READ, pinned, remote),
            (false, Direction::ToBuffer) => queue_pair.send(pinned, [header, payload]),
            (false, Direction::FromBuffer) => queue_pair.send(payload, [header, pinned]),
        }?;
        self.queue_pair = Some(queue_pair);
        Ok(())
    }
}

fn locate(registration: &Registration, offset: usize, len: usize) -> io::Result<abi::Sge> {
    registration.span.check(offset, len)?;
    Ok(abi::Sge {
        addr: registration.address(offset),
        length: u32::try_from(len).map_err(io::Error::other)?,
        lkey: registration.keys().lkey,
    })
}
