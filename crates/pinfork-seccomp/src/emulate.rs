//! What each trapped call does on one of our sockets.

use nix::errno::Errno;
use pinfork_provider::Socket;

use crate::call::{Call, Reply, length};
use crate::channel::Channel;
use crate::receive::Receive;
use crate::responder::{Responder, errno};

/// The size of `sockaddr_storage`.
const MAX_ADDRESS: usize = 128;

/// No option that the provider knows is longer.
const MAX_OPTION: usize = 64;

/// The options of SOL_SOCKET that act on transfers, which the kernel makes. They are set on the
/// guest's end of the pair as well as on the provider's socket.
const OPTIONS_OF_THE_PAIR: [i32; 4] = [
    libc::SO_SNDBUF,
    libc::SO_RCVTIMEO,
    libc::SO_RCVTIMEO_NEW,
    libc::SO_PASSCRED,
];

/// A trapped call on a channel.
pub(crate) struct Emulation<'a> {
    pub(crate) call: &'a Call<'a>,
    pub(crate) channel: &'a mut Channel,
    pub(crate) responder: &'a mut Responder,
    /// Scratch space of [`Socket::MAX_REQUEST`] bytes and one more.
    pub(crate) buffer: &'a mut [u8],
}

impl Emulation<'_> {
    pub(crate) fn run(mut self, number: libc::c_long) -> nix::Result<Reply> {
        self.channel.settle(&mut self.responder.charges);
        self.channel.user = self.call.thread();
        if number != libc::SYS_bind {
            self.channel.last_bind = None;
        }
        match number {
            libc::SYS_sendto => self.send(),
            libc::SYS_recvfrom | libc::SYS_recvmsg => self.receive(),
            libc::SYS_bind => self.bind(),
            libc::SYS_connect => self.connect(),
            libc::SYS_getsockname => self.name(self.channel.socket.local_address()),
            libc::SYS_getpeername => self.name(self.channel.socket.peer_address()),
            libc::SYS_setsockopt => self.set_option(),
            libc::SYS_getsockopt => self.get_option(),
            libc::SYS_shutdown | libc::SYS_listen | libc::SYS_accept | libc::SYS_accept4 => {
                Err(Errno::EOPNOTSUPP)
            }
            _ => Ok(Reply::Continue),
        }
    }

    fn send(&mut self) -> nix::Result<Reply> {
        let (len, flags): (usize, i32) = (self.call.word(2), self.call.int(3));
        let destination: Vec<u8> = match self.call.word(4) {
            0 => Vec::new(),
            base => self.address(base, self.call.int(5))?,
        };
        let socket: &Socket = &self.channel.socket;
        match socket
            .check_send(len, Some(&destination), flags)
            .map_err(errno)
        {
            // Linux binds the socket before it finds that out, and so does the provider.
            Err(Errno::EMSGSIZE) => {
                let (pid, oversized) = (self.pid(), &self.buffer[..len.min(self.buffer.len())]);
                let _ = self.channel.socket.send(pid, oversized, None, 0);
                return Err(Errno::EMSGSIZE);
            }
            checked => checked?,
        }
        if !self.channel.has_backlog() {
            let request: &mut [u8] = &mut self.buffer[..len];
            self.call.read_checked(self.call.word(1), request)?;
            self.channel.answer_early(self.responder, request)?;
        }
        Ok(Reply::Continue)
    }

    fn receive(&mut self) -> nix::Result<Reply> {
        let receive: Receive = Receive::of(self.call)?;
        // A receive that does not block must find the reply to what its thread has sent.
        if self.channel.socket.queued().next().is_none() {
            self.channel.catch_up(self.responder, self.buffer);
        }
        let room: usize = receive.room.min(self.buffer.len());
        self.channel
            .expect_receive(&mut self.buffer[..room], receive.flags)?;
        // We write the kernel's address and then leave no room for one. The kernel, which would
        // have said AF_UNIX, writes only the length of our end's name, which is the right one.
        if let Some(name) = receive.name.filter(|name| name.len > 0) {
            let kernel: [u8; 12] = self.channel.socket.peer_address();
            let value = (name.base, &kernel[..name.len.min(kernel.len())]);
            // A bad pointer is the kernel's to report.
            let _ = self.call.write_sized(value, (name.len_base, 0));
        }
        Ok(Reply::Continue)
    }

    fn bind(&mut self) -> nix::Result<Reply> {
        let address: Vec<u8> = self.address(self.call.word(1), self.call.int(2))?;
        let names_port: bool = address.get(4..8).is_some_and(|port| port != [0; 4]);
        let pid: u32 = if names_port { 0 } else { self.pid() };
        let this = (self.call.thread(), address);
        // A signal can restart a call that we have answered. Binding twice to port 0 is an error,
        // which a restart must not be told.
        if self.channel.last_bind.as_ref() != Some(&this) {
            self.channel.last_bind = None;
            self.channel.socket.bind(pid, &this.1).map_err(errno)?;
            self.channel.last_bind = Some(this);
        }
        Ok(Reply::Return(0))
    }

    fn connect(&mut self) -> nix::Result<Reply> {
        let (address, pid): (Vec<u8>, u32) = (
            self.address(self.call.word(1), self.call.int(2))?,
            self.pid(),
        );
        self.channel.socket.connect(pid, &address).map_err(errno)?;
        Ok(Reply::Return(0))
    }

    fn name(&self, address: [u8; 12]) -> nix::Result<Reply> {
        let (base, len_base): (usize, usize) = (self.call.word(1), self.call.word(2));
        let room: usize = self.call.read_length(len_base)?.min(address.len());
        self.call
            .write_sized((base, &address[..room]), (len_base, address.len()))?;
        Ok(Reply::Return(0))
    }

    fn set_option(&mut self) -> nix::Result<Reply> {
        let (level, name): (i32, i32) = (self.call.int(1), self.call.int(2));
        let value: &mut [u8] = &mut self.buffer[..length(self.call.int(4))?.min(MAX_OPTION)];
        self.call.read_checked(self.call.word(3), value)?;
        (self.channel.socket.set_option(level, name, value)).map_err(errno)?;
        Ok(
            match level == libc::SOL_SOCKET && OPTIONS_OF_THE_PAIR.contains(&name) {
                true => Reply::Continue,
                false => Reply::Return(0),
            },
        )
    }

    fn get_option(&mut self) -> nix::Result<Reply> {
        let (level, name): (i32, i32) = (self.call.int(1), self.call.int(2));
        let (base, len_base): (usize, usize) = (self.call.word(3), self.call.word(4));
        let room: usize = self.call.read_length(len_base)?.min(MAX_OPTION);
        let value: &mut [u8] = &mut self.buffer[..room];
        value.fill(0);
        let len: usize = (self.channel.socket.get_option(level, name, value)).map_err(errno)?;
        // An option that reports more than there was room for has written nothing.
        let value: &[u8] = value.get(..len).unwrap_or_default();
        self.call.write_sized((base, value), (len_base, len))?;
        Ok(Reply::Return(0))
    }

    #[doc(alias = "move_addr_to_kernel")]
    fn address(&self, base: usize, len: i32) -> nix::Result<Vec<u8>> {
        let mut address: Vec<u8> = match length(len)? {
            len @ ..=MAX_ADDRESS => vec![0; len],
            _ => return Err(Errno::EINVAL),
        };
        self.call.read_checked(base, &mut address)?;
        Ok(address)
    }

    fn pid(&self) -> u32 {
        (self.responder).pid_for_autobind(&self.channel.socket, self.call.thread())
    }
}
