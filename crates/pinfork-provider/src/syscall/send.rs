//! The calls that send, after Linux's `net/socket.c` and `net/core/scm.c`.

use alloc::vec::Vec;

use smallvec::{SmallVec, smallvec};

use super::Call;
use super::arguments::{self, size, unsigned, write_length};
use super::transfer::{Buffer, Direction, MAX_COUNT, MMSGHDR_LEN_OFFSET, Transfer, message_flags};
use crate::socket::{CONTROL_HEADER_LEN, SCM_CREDENTIALS, SOL_SOCKET, check_datagram};
use crate::{Errno, GuestMemory, Sender, Socket};

/// Linux's default for `net.core.optmem_max`. Control messages must take less.
const CONTROL_LIMIT: u64 = 128 << 10;

/// The requests of real clients fit, and so take no allocation.
type Datagram = SmallVec<[u8; 128]>;

impl Socket {
    #[inline]
    pub(super) fn send_transfer(
        &mut self,
        transfer: &Transfer,
        sender: Sender<'_>,
        memory: &(impl GuestMemory + ?Sized),
        before_request: &mut impl FnMut(&[u8]),
    ) -> Result<u64, Errno> {
        if transfer.is_skipped {
            return Ok(0);
        }
        let (len, flags) = (transfer.size(), transfer.flags());
        if let Some(header) = transfer.header.filter(|header| header.control.len != 0) {
            let control = read_control(memory, header.control)?;
            check_datagram(len, flags)?;
            check_control(&control, sender.pid)?;
        }
        self.admit(sender.pid, len, transfer.destination(), flags)?;
        let mut datagram: Datagram = smallvec![0; len];
        transfer.gather(memory, &mut datagram)?;
        before_request(&datagram);
        self.serve(&datagram, sender.forked_by)?;
        Ok(len as u64)
    }

    #[doc(alias = "sendmmsg")]
    pub(super) fn send_many(
        &mut self,
        call: &Call,
        sender: Sender<'_>,
        memory: &(impl GuestMemory + ?Sized),
        before_request: &mut impl FnMut(&[u8]),
    ) -> Result<u64, Errno> {
        let [_, _, count, flags, ..] = call.arguments;
        let (count, flags) = (unsigned(count).min(MAX_COUNT), message_flags(flags)?);
        let mut send = |entry: u64| {
            let transfer = Transfer::message(Direction::Send, memory, call.arch, entry, flags)?;
            let len = self.send_transfer(&transfer, sender, memory, before_request)?;
            write_length(memory, entry.wrapping_add(MMSGHDR_LEN_OFFSET), size(len))
        };
        for sent in 0..count {
            if let Err(errno) = send(call.entry(sent)) {
                return if sent == 0 { Err(errno) } else { Ok(sent) };
            }
        }
        Ok(count)
    }
}

fn read_control(memory: &(impl GuestMemory + ?Sized), control: Buffer) -> Result<Vec<u8>, Errno> {
    if control.len >= CONTROL_LIMIT {
        return Err(Errno::ENOBUFS);
    }
    let mut bytes = alloc::vec![0; size(control.len)];
    arguments::read(memory, control.address, &mut bytes)?;
    Ok(bytes)
}

/// The kernel's side of netlink uses no control message, but a bad one fails the send.
#[doc(alias = "__scm_send")]
fn check_control(mut control: &[u8], pid: u32) -> Result<(), Errno> {
    while let ([len, kind, ..], _) = control.as_chunks::<8>() {
        let len = size(u64::from_ne_bytes(*len));
        let payload = control.get(CONTROL_HEADER_LEN..len).ok_or(Errno::EINVAL)?;
        let [level, kind] = [0, 1].map(|half| i32::from_ne_bytes(kind.as_chunks().0[half]));
        match (level, kind, payload.as_chunks()) {
            (SOL_SOCKET, SCM_CREDENTIALS, (&[sender, user, group], [])) => {
                if [user, group].contains(&u32::MAX.to_ne_bytes()) {
                    return Err(Errno::EINVAL);
                }
                // Departure: Linux also checks the user and the group, which we do not know.
                if sender != pid.to_ne_bytes() {
                    return Err(Errno::EPERM);
                }
            }
            (SOL_SOCKET, ..) => return Err(Errno::EINVAL),
            _ => {}
        }
        control = control.get(len.next_multiple_of(8)..).unwrap_or_default();
    }
    Ok(())
}
