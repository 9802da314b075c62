//! What a trapped call does on one of our sockets.
//!
//! A signal can take a thread out of a call that is being served, and the thread then makes the same
//! call again. So each of these is safe to repeat. None moves a datagram: the kernel does that.

use nix::errno::Errno;
use pinfork_provider::GuestMemory;
use pinfork_provider::syscall::{Call, Outcome};

use crate::channel::Channel;
use crate::memory::{Copied, Memory};
use crate::notification::{Ending, Notification, errno};
use crate::responder::{Responder, sender};
use crate::trap::ADDRESS_LEN;

pub(crate) fn serve(
    responder: &mut Responder,
    channel: &mut Channel,
    notification: &Notification<'_>,
    mut call: Call,
) -> nix::Result<Ending> {
    channel.user = notification.thread();
    let memory = Memory::of(notification);
    match notification.number() {
        libc::SYS_recvfrom | libc::SYS_recvmsg => {
            channel.catch_up(responder);
            // A bad pointer is the kernel's to report.
            let _ = write_sender(channel, &call, memory);
            Ok(Ending::Continue)
        }
        libc::SYS_bind => {
            let [_, address_at, ..] = notification.arguments();
            bind(responder, channel, &mut call, memory.array(address_at)?)
        }
        number => {
            let pid = match number {
                libc::SYS_connect => channel.pid_for_port(responder),
                _ => 0,
            };
            let ending = run(channel, &mut call, pid, &memory)?;
            memory.commit().map(|()| ending)
        }
    }
}

fn bind(
    responder: &mut Responder,
    channel: &mut Channel,
    call: &mut Call,
    address: [u8; ADDRESS_LEN],
) -> nix::Result<Ending> {
    // Looking up a process id is slow, and libnl chooses its own port.
    let pid = match address {
        [_, _, _, _, 0, 0, 0, 0, ..] => channel.pid_for_port(responder),
        _ => 0,
    };
    match run(channel, call, pid, &Copied(&address)) {
        // Linux refuses a second bind to port 0, but this may be the first one, restarted.
        Err(Errno::EINVAL) if channel.bound_to == Some(address) => Ok(Ending::Return(0)),
        result => result.inspect(|_| channel.bound_to = Some(address)),
    }
}

fn run(
    channel: &mut Channel,
    call: &mut Call,
    pid: u32,
    memory: &impl GuestMemory,
) -> nix::Result<Ending> {
    match channel.socket.call(call, sender(pid), memory) {
        Outcome::Done { result, .. } => result.map(Ending::Return).map_err(errno),
        // Only a receive waits.
        Outcome::Wait { .. } => Ok(Ending::Continue),
    }
}

/// Writes the sender's address, and then leaves no room for one. The kernel, which would have said
/// AF_UNIX, writes only the length of our end's name, which is the right one.
fn write_sender(channel: &Channel, call: &Call, memory: Memory<'_>) -> nix::Result<()> {
    let transfer = call.transfer(&memory).map_err(errno)?;
    let Some((address_at, len_at)) = transfer.and_then(|transfer| transfer.source_at()) else {
        return Ok(());
    };
    if let Ok(room @ 1..) = usize::try_from(i32::from_ne_bytes(memory.array(len_at)?)) {
        memory.store(address_at, &channel.next_sender()[..room.min(ADDRESS_LEN)]);
        memory.store(len_at, &0_i32.to_ne_bytes());
    }
    memory.commit()
}
