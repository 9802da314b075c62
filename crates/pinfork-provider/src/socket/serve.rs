//! From a datagram to its replies, after `drivers/infiniband/core/netlink.c` and `netlink_dump`.

use pinfork_mm::Identity;
use pinfork_nldev::{Command, Header, MessageView, Messages, Writer};

use super::queue::{SHARED_INFO, charge_for};
use super::{Socket, port_mapper};
use crate::Errno;
use crate::nldev::{self, Complaint, Dump, Progress, ReplyWriter, Request};

/// Lower message types are netlink's own.
const NLMSG_MIN_TYPE: u16 = 16;
/// The room in the buffer of a single reply, and the least in that of a dump.
const NLMSG_GOODSIZE: usize = 4096 - SHARED_INFO;
const MAX_DUMP_DATAGRAM: usize = 32768 - SHARED_INFO;

/// The other two clients of `NETLINK_RDMA`: the iWARP port mapper and the InfiniBand resolver.
const RDMA_NL_IWCM: u16 = 2;
const RDMA_NL_LS: u16 = 4;

enum Handled {
    /// The request may be acknowledged.
    Once,
    /// `NLMSG_DONE` takes the place of an acknowledgement.
    AsDump,
}

/// A message type as its client and that client's operation.
fn split(message_type: u16) -> (u16, u16) {
    (message_type >> 10, message_type & 0x3ff)
}

impl Socket {
    /// Queues the replies to a datagram that was [admitted](Self::admit).
    #[inline]
    pub(crate) fn serve(&mut self, datagram: &[u8], forked_by: &Identity) -> Result<(), Errno> {
        self.provider.refresh(&mut self.facts)?;
        self.deliver_events();
        // Linux does not clear this between the messages of a datagram.
        let mut complaint = Complaint::default();
        for message in Messages::new(datagram) {
            complaint.offset = None;
            match self.handle(&message, forked_by, &mut complaint) {
                Ok(Handled::Once) if message.header().flags() & Header::NLM_F_ACK != 0 => {
                    self.acknowledge(&message, None, &complaint);
                }
                Ok(_) => {}
                Err(errno) => {
                    let message_type = message.header().message_type();
                    tracing::debug!(port = self.port, message_type, ?errno, "refused a request");
                    self.acknowledge(&message, Some(errno), &complaint);
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn handle(
        &mut self,
        message: &MessageView<'_>,
        forked_by: &Identity,
        complaint: &mut Complaint,
    ) -> Result<Handled, Errno> {
        let header = message.header();
        let (client, operation) = split(header.message_type());
        // The resolver's messages are answers to the kernel, so they need not be requests.
        let is_request = header.flags() & Header::NLM_F_REQUEST != 0 || client == RDMA_NL_LS;
        if !is_request || header.message_type() < NLMSG_MIN_TYPE {
            return Ok(Handled::Once);
        }
        match (header.command(), client, operation) {
            (Some(command), ..) if command.needs_admin() => Err(Errno::EPERM),
            (Some(command), ..) if header.flags() & Header::NLM_F_DUMP != 0 => {
                self.start_dump(Dump::new(command, message, &self.facts.inventory)?, header)
            }
            (Some(command), ..) => self.answer(command, message, forked_by, complaint),
            (None, RDMA_NL_LS, 0..=2) => Err(Errno::EPERM),
            (None, RDMA_NL_IWCM, _) => {
                self.start_dump(port_mapper::dump(operation, message)?, header)
            }
            _ => Err(Errno::EINVAL),
        }
    }

    #[inline]
    fn answer(
        &mut self,
        command: Command,
        message: &MessageView<'_>,
        forked_by: &Identity,
        complaint: &mut Complaint,
    ) -> Result<Handled, Errno> {
        let request = Request::for_answer(command, message, complaint)?;
        let mut reply = ReplyWriter {
            buffer: self.queue.tail(),
            flags: 0,
            sequence: message.header().sequence(),
            port: self.port,
            room: NLMSG_GOODSIZE,
            len: 0,
        };
        nldev::answer(command, &request, &self.facts, forked_by, &mut reply)?;
        let len = reply.len;
        // `netlink_trim` shrinks a buffer whose unused part is at least half its cost.
        let untrimmed = charge_for(NLMSG_GOODSIZE);
        let is_trimmed = 2 * (NLMSG_GOODSIZE - len) >= untrimmed;
        self.queue.offer(
            len,
            if is_trimmed {
                charge_for(len)
            } else {
                untrimmed
            },
        )?;
        Ok(Handled::Once)
    }

    fn start_dump(&mut self, dump: Dump, request: Header) -> Result<Handled, Errno> {
        if self.dump.is_some() {
            return Err(Errno::EBUSY);
        }
        self.dump = Some((dump, request.sequence()));
        // As in Linux, the dump stays, and runs once the guest has made room.
        if self.queue.is_full() {
            return Err(Errno::ENOBUFS);
        }
        self.advance_dump();
        Ok(Handled::AsDump)
    }

    /// Queues the next datagram of the dump. Unlike a reply, it is never dropped.
    pub(super) fn advance_dump(&mut self) {
        let Some((dump, sequence)) = &mut self.dump else {
            return;
        };
        let room = self.largest_read.clamp(NLMSG_GOODSIZE, MAX_DUMP_DATAGRAM);
        let mut reply = ReplyWriter {
            buffer: self.queue.tail(),
            flags: Header::NLM_F_MULTI,
            sequence: *sequence,
            port: self.port,
            room,
            len: 0,
        };
        let status = match dump.advance(&self.facts.inventory, &mut reply) {
            Ok(Progress::More) => None,
            Ok(Progress::Done) => Some(0),
            Err(errno) => Some(-errno.raw()),
        };
        let mut len = reply.len;
        if let Some(status) = status {
            let done = Header::new(Header::NLMSG_DONE, reply.flags, reply.sequence, reply.port);
            let body = |writer: &mut Writer<'_>| writer.raw(&i32::to_ne_bytes(status));
            len += Writer::message(self.queue.tail(), done, body).unwrap_or(0);
            self.dump = None;
        }
        self.queue.push(len, charge_for(room));
    }
}
