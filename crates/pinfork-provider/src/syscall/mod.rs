//! A guest's raw system calls on the socket, for x86-64 and aarch64 guests.
//!
//! [`Call::decode`] takes the guest's registers. [`Provider::open`] makes a socket, and
//! [`Socket::call`] runs any other call on it, reading and writing a [`GuestMemory`] as Linux
//! would. Nothing here blocks: a call that must wait says so.
//!
//! ```
//! use std::collections::HashMap;
//!
//! use pinfork_provider::syscall::{Arch, Call, Outcome};
//! use pinfork_provider::{Errno, GuestMemory, Provider, Sender, Socket};
//!
//! /// `None` if the call is not for pinfork.
//! fn system_call(
//!     provider: &Provider,
//!     sockets: &mut HashMap<i32, Socket>,
//!     (sender, memory): (Sender<'_>, &impl GuestMemory),
//!     (number, arguments): (u64, [u64; 6]),
//! ) -> Option<Result<u64, Errno>> {
//!     let mut call = Call::decode(Arch::X86_64, number, arguments)?;
//!     let Some(descriptor) = call.descriptor() else {
//!         return Some(provider.open(&call).map(|socket| install(sockets, socket)));
//!     };
//!     loop {
//!         match sockets.get_mut(&descriptor)?.call(&mut call, sender, memory) {
//!             Outcome::Done { result, wake, .. } => {
//!                 wake_pollers(descriptor, wake);
//!                 return Some(result);
//!             }
//!             Outcome::Wait { timeout, .. } => match sleep(descriptor, timeout) {
//!                 Ok(elapsed) => call.waited(elapsed),
//!                 Err(Signal) => return Some(call.interrupted()),
//!             },
//!         }
//!     }
//! }
//! # use std::time::Duration;
//! # struct Signal;
//! # fn install(_: &mut HashMap<i32, Socket>, _: Socket) -> u64 { 3 }
//! # fn wake_pollers(_: i32, _: i16) {}
//! # fn sleep(_: i32, _: Option<Duration>) -> Result<Duration, Signal> { Err(Signal) }
//! ```
//!
//! # What is left to the embedder
//!
//! [`Call::decode`] returns `None` for what Linux does alike for every socket.
//!
//! | Calls | What to do |
//! |---|---|
//! | `close`, `dup`, `FIOCLEX`, and `fcntl` other than `F_GETFL` and `F_SETFL` | Descriptors share the [`Socket`]. Drop it with the last. |
//! | `poll`, `select`, `epoll` | Report [`Socket::poll`]. |
//! | `fstat` | The mode is `S_IFSOCK \| 0777`. |
//! | `mmap` | `ENODEV` |
//! | `sendfile`, `splice`, io_uring | [`Socket::send`] and [`Socket::receive`] take plain bytes. |
//! | The ioctls of network interfaces, and `SIGIO` and its owner | As for your other sockets. |
//!
//! # Limits
//!
//! | What | Limit | Past it |
//! |---|---|---|
//! | Buffers of one datagram | 1,024 | `EMSGSIZE` in a `msghdr`, otherwise `EINVAL` |
//! | Datagrams of one `sendmmsg` or `recvmmsg` | 1,024 | A short count |
//! | Control messages of one `sendmsg` | Less than 128 KiB | `ENOBUFS` |

mod arguments;
mod call;
mod file;
mod numbers;
mod receive;
mod send;
mod transfer;

use core::time::Duration;

use self::arguments::{Address, int, length, write_address};
pub use self::call::Call;
pub use self::numbers::{Arch, Name};
pub use self::transfer::Transfer;
use crate::socket::{
    MAX_OPTION_LEN, SOCK_CLOEXEC, SOCK_NONBLOCK, check_option_level, check_type, option_bytes_read,
};
use crate::{Errno, GuestMemory, Provider, Sender, Socket};

/// What became of a [`Call`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Outcome {
    /// The call is over.
    #[non_exhaustive]
    Done {
        /// What it returns to the guest.
        result: Result<u64, Errno>,
        /// The `poll` events that it raised, even if they were raised already. Unless this is 0,
        /// wake those who poll the socket for them, and the calls that wait on it.
        wake: i16,
    },
    /// The call blocks, and the socket is free for other calls meanwhile.
    ///
    /// Sleep until another call has something to `wake`, or the socket's
    /// [waker](Socket::set_waker) is woken. Then tell the call how long it has
    /// [`waited`](Call::waited), and make it again. Waking too early does no harm.
    #[non_exhaustive]
    Wait {
        /// How long to sleep at most: what is left of `SO_RCVTIMEO`.
        timeout: Option<Duration>,
    },
}

/// Why a call has no value to return.
enum Halt {
    Failed(Errno),
    Blocked { timeout: Option<Duration> },
}

impl From<Errno> for Halt {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

impl Provider {
    /// Runs a call that has no [`descriptor`](Call::descriptor). Give the socket one, with
    /// close-on-exec set if the call [says so](Call::closes_on_exec).
    ///
    /// Any other call fails with [`Errno::EINVAL`].
    #[doc(alias = "socketpair")]
    pub fn open(&self, call: &Call) -> Result<Socket, Errno> {
        let socket_type = int(call.arguments[1]);
        match call.name {
            Name::Socket => self.socket(socket_type),
            Name::SocketPair => check_type(socket_type).and(Err(Errno::EOPNOTSUPP)),
            _ => Err(Errno::EINVAL),
        }
    }
}

impl Socket {
    /// Runs a call whose [`descriptor`](Call::descriptor) is this socket's. A call with no
    /// descriptor fails with [`Errno::EINVAL`].
    #[inline]
    pub fn call(
        &mut self,
        call: &mut Call,
        sender: Sender<'_>,
        memory: &(impl GuestMemory + ?Sized),
    ) -> Outcome {
        self.call_with(call, sender, memory, |_| {})
    }

    /// As [`call`](Self::call), but shows `before_request` each datagram that the guest sends
    /// before it is answered. That is the moment to bring the provider's inventory up to date.
    pub fn call_with(
        &mut self,
        call: &mut Call,
        sender: Sender<'_>,
        memory: &(impl GuestMemory + ?Sized),
        mut before_request: impl FnMut(&[u8]),
    ) -> Outcome {
        self.deliver_events();
        // Whoever raised these has been told whom to wake.
        self.take_raised();
        let result = match self.run(call, sender, memory, &mut before_request) {
            Ok(value) => Ok(value),
            Err(Halt::Failed(errno)) => Err(errno),
            Err(Halt::Blocked { timeout }) => return Outcome::Wait { timeout },
        };
        let wake = self.take_raised();
        Outcome::Done { result, wake }
    }

    fn run(
        &mut self,
        call: &mut Call,
        sender: Sender<'_>,
        memory: &(impl GuestMemory + ?Sized),
        before_request: &mut impl FnMut(&[u8]),
    ) -> Result<u64, Halt> {
        if let Some(transfer) = call.transfer(memory)? {
            return if transfer.is_send() {
                Ok(self.send_transfer(&transfer, sender, memory, before_request)?)
            } else {
                self.receive_transfer(&transfer, call.waited, memory)
            };
        }
        let [_, first, second, third, _, _] = call.arguments;
        match call.name {
            Name::SendMmsg => return Ok(self.send_many(call, sender, memory, before_request)?),
            Name::RecvMmsg => return self.receive_many(call, memory),
            Name::Fcntl => return Ok(self.fcntl(call)?),
            Name::Ioctl => self.ioctl(call, memory),
            Name::Bind => self.bind(sender.pid, &Address::read(memory, first, int(second))?),
            Name::Connect => self.connect(sender.pid, &Address::read(memory, first, int(second))?),
            Name::GetSockName => write_address(memory, self.local_address(), first, second),
            Name::GetPeerName => write_address(memory, self.peer_address(), first, second),
            Name::SetSockOpt => self.set_guest_option(call, memory),
            Name::GetSockOpt => self.get_guest_option(call, memory),
            Name::Accept4 if int(third) & !(SOCK_CLOEXEC | SOCK_NONBLOCK) != 0 => {
                Err(Errno::EINVAL)
            }
            Name::Listen | Name::Accept | Name::Accept4 | Name::Shutdown => Err(Errno::EOPNOTSUPP),
            _ => Err(file::refusal(call)),
        }?;
        Ok(0)
    }

    fn set_guest_option(
        &mut self,
        call: &Call,
        memory: &(impl GuestMemory + ?Sized),
    ) -> Result<(), Errno> {
        let [_, level, name, value_at, len, _] = call.arguments;
        let (level, name) = (int(level), int(name));
        let mut value = [0; MAX_OPTION_LEN];
        let value = &mut value[..option_bytes_read(level, name, length(int(len))?)];
        arguments::read(memory, value_at, value)?;
        self.set_option(level, name, value)
    }

    fn get_guest_option(
        &mut self,
        call: &Call,
        memory: &(impl GuestMemory + ?Sized),
    ) -> Result<(), Errno> {
        let [_, level, name, value_at, len_at, _] = call.arguments;
        check_option_level(int(level))?;
        let mut value = [0; MAX_OPTION_LEN];
        let room = length(arguments::read_int(memory, len_at)?)?.min(value.len());
        let len = self.get_option(int(level), int(name), &mut value[..room])?;
        // An option that reports more than there was room for has written nothing.
        let value = value[..room].get(..len).unwrap_or_default();
        arguments::write(memory, value_at, value)?;
        arguments::write_length(memory, len_at, len)
    }
}
