//! What a trapped call does on a paired socket.

use nix::errno::Errno;
use pinfork_provider::syscall::Transfer;
use pinfork_provider::{GuestMemory, Socket};

use super::channel::{Channel, Scratch};
use crate::call::{Call, Ending, errno};
use crate::memory::Memory;
use crate::responder::Responder;

/// The options of SOL_SOCKET that act on transfers, which the kernel makes. They are set on the
/// guest's end of the pair as well as on the provider's socket.
const OPTIONS_OF_THE_PAIR: [i32; 4] = [
    libc::SO_SNDBUF,
    libc::SO_RCVTIMEO,
    libc::SO_RCVTIMEO_NEW,
    libc::SO_PASSCRED,
];

/// Finishes `call`. `flush` shows the guest what is queued, which must come before a transfer.
pub(super) fn serve(
    responder: &mut Responder,
    scratch: &mut Scratch,
    channel: &mut Channel,
    call: &Call,
    flush: impl FnOnce(&mut Channel),
) {
    // The flags of the file are those of the guest's end.
    let Some(mut decoded) = call.decode().filter(|_| call.number() != libc::SYS_fcntl) else {
        call.finish(Ok(Ending::Continue));
        return;
    };
    channel.settle(&mut scratch.charges);
    (channel.guest.user, channel.guest.number) = (call.thread(), Some(call.int(0)));
    // A dump goes on during a receive, for as long as the buffer has room.
    if matches!(
        call.number(),
        libc::SYS_sendto | libc::SYS_getsockopt | libc::SYS_setsockopt
    ) || channel.served.socket.is_dumping()
    {
        channel.copy_sizes(responder);
    }
    let memory = Memory::of(call);
    let prepared = match decoded.transfer(&memory) {
        Ok(None) => {
            let is_for_pair = (call.number(), call.int(1))
                == (libc::SYS_setsockopt, libc::SOL_SOCKET)
                && OPTIONS_OF_THE_PAIR.contains(&call.int(2));
            let success = is_for_pair.then_some(Ending::Continue);
            (channel.served).run(responder, (call, &mut decoded), success, |_, _| {});
            return flush(channel);
        }
        Ok(Some(send)) if send.is_send() => {
            prepare_send(responder, scratch, channel, &send, &memory)
        }
        Ok(Some(receive)) => prepare_receive(responder, scratch, channel, &receive, &memory),
        Err(error) => Err(errno(error)),
    };
    channel.served.answers.forget(call);
    flush(channel);
    // A bad pointer is the kernel's to report.
    let _ = memory.into_accesses().write(call);
    call.finish(prepared.map(|()| Ending::Continue));
}

fn prepare_send(
    responder: &mut Responder,
    scratch: &mut Scratch,
    channel: &mut Channel,
    send: &Transfer,
    memory: &Memory<'_>,
) -> nix::Result<()> {
    let socket = &channel.served.socket;
    let checked = socket.check_send(send.size(), send.destination(), send.flags());
    let len = send.size().min(scratch.buffer.len());
    let request = &mut scratch.buffer[..len];
    match checked.map_err(errno) {
        // Linux binds the socket before it finds that out, and so does the provider.
        Err(Errno::EMSGSIZE) => channel.send_unseen(responder, request),
        Ok(()) if !channel.has_backlog() => {
            send.gather(memory, request).map_err(errno)?;
            channel.answer_early(responder, request)
        }
        checked => checked,
    }
}

fn prepare_receive(
    responder: &mut Responder,
    scratch: &mut Scratch,
    channel: &mut Channel,
    receive: &Transfer,
    memory: &Memory<'_>,
) -> nix::Result<()> {
    // A receive that does not block must find the reply to what its thread has sent.
    if channel.served.socket.queued().next().is_none() {
        channel.catch_up(responder, scratch);
    }
    channel.served.socket.deliver_events();
    let source = likely_source(&channel.served.socket);
    let room = receive.size().min(scratch.buffer.len());
    channel.expect_receive(&mut scratch.buffer[..room], receive.flags())?;
    // We write the sender's address and then leave no room for one. The kernel, which would have
    // said AF_UNIX, writes only the length of our end's name, which is the right one.
    if let Some((address, len_at)) = receive.source_at()
        && let Ok(len) = memory.array(len_at)
        && let Ok(room @ 1..) = usize::try_from(i32::from_ne_bytes(len))
    {
        let source = &source[..room.min(source.len())];
        memory.write(address, source).map_err(errno)?;
        memory.write(len_at, &[0; 4]).map_err(errno)?;
    }
    Ok(())
}

/// The sender of the next datagram. A listener that has to wait for one is waiting for an event.
fn likely_source(socket: &Socket) -> [u8; 12] {
    const NOTIFY_GROUPS: u32 = 1 << 3;
    let mut source = socket.next_source();
    if socket.hears_events() && socket.queued().next().is_none() {
        source[8..].copy_from_slice(&NOTIFY_GROUPS.to_ne_bytes());
    }
    source
}
