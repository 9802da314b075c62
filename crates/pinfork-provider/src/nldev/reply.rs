//! Writing a command's messages into a datagram of bounded length.

use alloc::vec::Vec;

use pinfork_nldev::{Command, Header, Writer};

use crate::Errno;

/// The datagram that a command writes its messages into.
pub(crate) struct ReplyWriter<'a> {
    pub(crate) buffer: &'a mut Vec<u8>,
    pub(crate) flags: u16,
    pub(crate) sequence: u32,
    pub(crate) port: u32,
    /// How long the datagram may get.
    pub(crate) room: usize,
    /// How long it is.
    pub(crate) len: usize,
}

impl ReplyWriter<'_> {
    /// Appends a message, or nothing if it does not fit.
    #[inline]
    pub(super) fn put(
        &mut self,
        command: Command,
        fill: impl FnOnce(&mut Writer<'_>),
    ) -> Result<(), Errno> {
        let start = self.buffer.len();
        let header = Header::new(command.message_type(), self.flags, self.sequence, self.port);
        match Writer::message(self.buffer, header, fill) {
            Ok(len) if self.len + len <= self.room => {
                self.len += len;
                Ok(())
            }
            _ => {
                self.buffer.truncate(start);
                Err(Errno::EMSGSIZE)
            }
        }
    }
}

/// What came of a dump's turn to write.
pub(crate) enum Progress {
    /// It wrote something. `NLMSG_DONE` comes in a later datagram, even if that was the last.
    More,
    Done,
}
