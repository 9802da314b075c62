//! The calls that receive, after Linux's `net/socket.c`.

use core::mem;
use core::time::Duration;

use super::arguments::{read_words, size, unsigned, write_address, write_length};
use super::transfer::{
    CONTROL_LEN_OFFSET, Direction, FLAGS_OFFSET, MAX_COUNT, MMSGHDR_LEN_OFFSET, MSG_DONTWAIT,
    Transfer, message_flags,
};
use super::{Call, Halt};
use crate::{Errno, GuestMemory, Socket};

const MSG_ERRQUEUE: i32 = 0x2000;
const MSG_WAITFORONE: i32 = 0x1_0000;

impl Socket {
    #[inline]
    pub(super) fn receive_transfer(
        &mut self,
        transfer: &Transfer,
        waited: Duration,
        memory: &(impl GuestMemory + ?Sized),
    ) -> Result<u64, Halt> {
        if transfer.is_skipped {
            return Ok(0);
        }
        let scatter = |bytes: &[u8]| transfer.scatter(memory, bytes);
        let mut received = match self.receive_with(transfer.size(), transfer.flags(), scatter) {
            Err(Errno::EAGAIN) => return Err(self.wait_or_fail(transfer.flags(), waited)),
            result => result?,
        };
        let control = transfer.header.map(|header| header.control);
        let control = control.filter(|control| control.address != 0);
        let (start, room) = control.map_or((0, 0), |control| (control.address, control.len));
        // Linux leaves out a control message that it cannot store, and says nothing.
        let control_len = received.put_control(size(room), |offset, message| {
            (memory.write(start.wrapping_add(offset as u64), message)).is_ok()
        });
        if let Some((to, len_at)) = transfer.source_at() {
            write_address(memory, received.source(), to, len_at)?;
        }
        if let Some(header) = transfer.header {
            let field = |offset| header.address.wrapping_add(offset);
            memory.write(field(FLAGS_OFFSET), &received.flags().to_ne_bytes())?;
            memory.write(field(CONTROL_LEN_OFFSET), &control_len.to_ne_bytes())?;
        }
        Ok(received.return_value() as u64)
    }

    /// What becomes of a receive that finds the queue empty.
    fn wait_or_fail(&self, flags: i32, waited: Duration) -> Halt {
        let timeout = (self.receive_timeout()).map(|timeout| timeout.saturating_sub(waited));
        if flags & MSG_DONTWAIT != 0 || self.is_nonblocking() || timeout == Some(Duration::ZERO) {
            return Errno::EAGAIN.into();
        }
        Halt::Blocked { timeout }
    }

    /// As in Linux, the call's own timeout ends no wait: it is looked at after each datagram.
    #[doc(alias = "recvmmsg")]
    pub(super) fn receive_many(
        &mut self,
        call: &mut Call,
        memory: &(impl GuestMemory + ?Sized),
    ) -> Result<u64, Halt> {
        let [_, _, count, flags, timeout_at, _] = call.arguments;
        let flags = message_flags(flags)?;
        let timeout = (timeout_at != 0).then(|| read_timespec(memory, timeout_at));
        let timeout = timeout.transpose()?;
        let time_left = |call: &Call| timeout.map(|all| all.saturating_sub(call.waited_before));
        if call.received == 0 && flags & MSG_ERRQUEUE == 0 {
            self.pending_error().take().map_or(Ok(()), Err)?;
        }
        // Departure: Linux has no limit, so a guest that peeks could keep us here for long.
        while call.received < unsigned(count).min(MAX_COUNT) {
            match self.receive_next(call, flags, memory) {
                Ok(()) => call.received += 1,
                Err(Halt::Failed(Errno::EAGAIN)) if call.received > 0 => break,
                Err(Halt::Failed(errno)) if call.received > 0 => {
                    *self.pending_error() = Some(errno);
                    break;
                }
                Err(halt) => return Err(halt),
            }
            let waited = mem::take(&mut call.waited);
            call.waited_before = call.waited_before.saturating_add(waited);
            if time_left(call) == Some(Duration::ZERO) {
                break;
            }
        }
        if let Some(left) = time_left(call).filter(|_| call.received > 0) {
            let timespec = [left.as_secs(), left.subsec_nanos().into()].map(u64::to_ne_bytes);
            memory.write(timeout_at, timespec.as_flattened())?;
        }
        Ok(call.received)
    }

    fn receive_next(
        &mut self,
        call: &Call,
        mut flags: i32,
        memory: &(impl GuestMemory + ?Sized),
    ) -> Result<(), Halt> {
        if flags & MSG_WAITFORONE != 0 && call.received > 0 {
            flags |= MSG_DONTWAIT;
        }
        let entry = call.entry(call.received);
        let transfer = Transfer::message(Direction::Receive, memory, call.arch, entry, flags)?;
        let len = self.receive_transfer(&transfer, call.waited, memory)?;
        let len_at = entry.wrapping_add(MMSGHDR_LEN_OFFSET);
        Ok(write_length(memory, len_at, size(len))?)
    }
}

fn read_timespec(memory: &(impl GuestMemory + ?Sized), address: u64) -> Result<Duration, Errno> {
    let [seconds, nanoseconds] = read_words(memory, address)?;
    match (seconds.cast_signed(), u32::try_from(nanoseconds)) {
        (0.., Ok(nanoseconds @ ..1_000_000_000)) => Ok(Duration::new(seconds, nanoseconds)),
        _ => Err(Errno::EINVAL),
    }
}
