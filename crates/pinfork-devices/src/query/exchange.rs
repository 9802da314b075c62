//! One request to a kernel, and its replies.

use std::io;

use bytes::BytesMut;
use pinfork_nldev::{AttributeId as Id, Attributes, Command, Header, Messages, Writer};
use pinfork_provider::InventoryError;

/// No datagram of Linux's is longer.
const RECEIVE_BUFFER: usize = 32 << 10;
/// Datagrams in a row that bring nothing new. Linux repeats a few while its lists change.
const MAX_IDLE: usize = 1024;

/// A `NETLINK_RDMA` socket of the kernel to be asked, with nothing queued on it.
pub trait Transport {
    /// Sends one datagram to the kernel.
    fn send(&mut self, datagram: &[u8]) -> io::Result<()>;

    /// Waits for the kernel's next datagram, and puts it in `datagram`, which is empty and has room.
    fn receive(&mut self, datagram: &mut BytesMut) -> io::Result<()>;
}

/// Why a [`query`](crate::query) failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum QueryError {
    /// The [`Transport`] failed.
    #[error("cannot talk to NETLINK_RDMA: {0}")]
    Transport(io::Error),
    /// The kernel refused to list its devices, with this errno.
    #[error("NETLINK_RDMA lists no devices: errno {0}")]
    Refused(i32),
    /// The kernel's answers make no inventory.
    #[error("NETLINK_RDMA describes impossible devices: {0}")]
    Invalid(InventoryError),
    /// The transport kept giving datagrams, or empty ones, and never the end of an answer.
    #[error("NETLINK_RDMA never finished an answer")]
    Unfinished,
}

/// The device and the port that a request is about.
pub(crate) type About<'a> = &'a [(Id, u32)];

pub(crate) struct Connection<'a, T> {
    transport: &'a mut T,
    reply: BytesMut,
    request: BytesMut,
    sequence: u32,
}

impl<'a, T: Transport> Connection<'a, T> {
    pub(crate) fn new(transport: &'a mut T) -> Self {
        Self {
            transport,
            reply: BytesMut::with_capacity(RECEIVE_BUFFER),
            request: BytesMut::new(),
            sequence: 0,
        }
    }

    /// Hands the reply to `read`, or else gives the kernel's errno.
    pub(crate) fn ask<V>(
        &mut self,
        command: Command,
        about: About<'_>,
        read: impl FnOnce(Attributes<'_>) -> V,
    ) -> Result<Result<V, i32>, QueryError> {
        self.ask_with(command, |writer| put(writer, about), read)
    }

    pub(super) fn ask_with<V>(
        &mut self,
        command: Command,
        fill: impl FnOnce(&mut Writer<'_>),
        read: impl FnOnce(Attributes<'_>) -> V,
    ) -> Result<Result<V, i32>, QueryError> {
        let (mut read, mut value) = (Some(read), None);
        let errno = self.exchange(command, 0, fill, |fields| {
            read.take().map(|read| value = Some(read(fields))).is_some()
        })?;
        Ok(value.ok_or(errno))
    }

    /// Hands each part to `each`, and gives the kernel's errno or 0.
    ///
    /// `each` says whether the part was new. It must say so only finitely often, which is what ends
    /// a dump that the kernel does not end.
    pub(super) fn dump(
        &mut self,
        command: Command,
        about: About<'_>,
        each: impl FnMut(Attributes<'_>) -> bool,
    ) -> Result<i32, QueryError> {
        self.exchange(command, Header::NLM_F_DUMP, |w| put(w, about), each)
    }

    fn exchange(
        &mut self,
        command: Command,
        flags: u16,
        fill: impl FnOnce(&mut Writer<'_>),
        mut each: impl FnMut(Attributes<'_>) -> bool,
    ) -> Result<i32, QueryError> {
        self.sequence = self.sequence.wrapping_add(1);
        self.request.clear();
        let header = Header::request(command, flags, self.sequence);
        // A request holds a few short attributes, so it is never too long.
        let _ = Writer::message(&mut self.request, header, fill);
        (self.transport.send(&self.request)).map_err(QueryError::Transport)?;
        let mut idle = 0;
        while idle < MAX_IDLE {
            idle += 1;
            self.reply.clear();
            (self.transport.receive(&mut self.reply)).map_err(QueryError::Transport)?;
            for message in Messages::new(&self.reply) {
                let header = message.header();
                if header.sequence() != self.sequence {
                    continue;
                }
                if header.command().is_none() {
                    return Ok(message.status().unwrap_or(0));
                }
                if each(message.attributes()) {
                    idle = 0;
                }
                if flags == 0 && header.flags() & Header::NLM_F_MULTI == 0 {
                    return Ok(0);
                }
            }
        }
        Err(QueryError::Unfinished)
    }
}

pub(super) fn put(writer: &mut Writer<'_>, about: About<'_>) {
    for &(id, value) in about {
        writer.u32(id, value);
    }
}
