//! The socket calls: copying bytes between the guest and the provider.

use std::cell::{RefCell, RefMut};
use std::rc::Rc;

use pinfork_provider::{Errno, Provider, Received, Socket};

use crate::task::{Descriptor, Reply, Stop, Task, capped, int};

/// Linux's `sockaddr_storage`. No socket option is longer either.
const MAX_ADDRESS: u64 = 128;
// Where the fields that `recvmsg` changes are in a `msghdr`.
const NAME_LEN: u64 = 8;
const CONTROL_LEN: u64 = 40;
const FLAGS: u64 = 48;

/// A `socklen_t` argument.
fn socklen(register: u64) -> Reply {
    u64::try_from(int(register)).map_err(|_| Stop::Errno(libc::EINVAL))
}

impl Task {
    pub(crate) fn socket(
        &mut self,
        provider: &Provider,
        family: i32,
        kind: i32,
        protocol: i32,
    ) -> Reply {
        match (family, protocol) {
            (libc::AF_NETLINK, libc::NETLINK_RDMA) => {
                let socket = Rc::new(RefCell::new(provider.socket(kind)?));
                self.open(Descriptor::Netlink {
                    socket,
                    blocks: kind & libc::SOCK_NONBLOCK == 0,
                })
            }
            (libc::AF_NETLINK, _) => Err(Stop::Errno(libc::EPROTONOSUPPORT)),
            _ => Err(Stop::Errno(libc::EAFNOSUPPORT)),
        }
    }

    pub(crate) fn bind(&self, fd: u64, address: u64, len: u64) -> Reply {
        Ok(self
            .netlink(fd)?
            .bind(self.pid, &self.read_address(address, len)?)
            .map(|()| 0)?)
    }

    pub(crate) fn connect(&self, fd: u64, address: u64, len: u64) -> Reply {
        Ok(self
            .netlink(fd)?
            .connect(self.pid, &self.read_address(address, len)?)
            .map(|()| 0)?)
    }

    pub(crate) fn getsockname(&self, fd: u64, address: u64, len_at: u64) -> Reply {
        self.write_address(address, len_at, &self.netlink(fd)?.local_address())
    }

    pub(crate) fn setsockopt(&self, fd: u64, level: i32, name: i32, value: u64, len: u64) -> Reply {
        let mut socket = self.netlink(fd)?;
        socket.set_option(
            level,
            name,
            &self.read(value, socklen(len)?.min(MAX_ADDRESS))?,
        )?;
        Ok(0)
    }

    pub(crate) fn getsockopt(
        &self,
        fd: u64,
        level: i32,
        name: i32,
        value_at: u64,
        len_at: u64,
    ) -> Reply {
        let mut socket = self.netlink(fd)?;
        let mut value = vec![0; capped(self.read_len(len_at)?.min(MAX_ADDRESS))];
        let len = socket.get_option(level, name, &mut value)?;
        value.truncate(len);
        self.write(value_at, &value)?;
        self.write(len_at, &int(len as u64).to_ne_bytes())
            .map(|()| 0)
    }

    pub(crate) fn send(
        &self,
        fd: u64,
        vectors: &[[u64; 2]],
        flags: i32,
        to: u64,
        to_len: u64,
    ) -> Reply {
        let mut socket = self.netlink(fd)?;
        let to = if to == 0 || int(to_len) == 0 {
            None
        } else {
            Some(self.read_address(to, to_len)?)
        };
        // A datagram that `gather` cuts short is still too long for the socket, and is refused.
        Ok(socket.send(self.pid, &self.gather(vectors)?, to.as_deref(), flags)? as u64)
    }

    pub(crate) fn sendmsg(&self, fd: u64, header: u64, flags: i32) -> Reply {
        let [name, name_len, vectors, count] = self.read_words(header)?;
        self.send(
            fd,
            &self.read_vectors(vectors, count)?,
            flags,
            name,
            name_len,
        )
    }

    pub(crate) fn recvfrom(
        &self,
        fd: u64,
        vector: [u64; 2],
        flags: i32,
        from: u64,
        len_at: u64,
    ) -> Reply {
        let received = self.receive(fd, &[vector], flags, from, len_at)?;
        Ok(received.return_value() as u64)
    }

    pub(crate) fn recvmsg(&self, fd: u64, header: u64, flags: i32) -> Reply {
        let [name, _, vectors, count, control_at, control_len, _] = self.read_words(header)?;
        let mut received = self.receive(
            fd,
            &self.read_vectors(vectors, count)?,
            flags,
            name,
            header + NAME_LEN,
        )?;
        let mut control = vec![0; capped(control_len)];
        let len = received.write_control(&mut control);
        control.truncate(len);
        self.write(control_at, &control)?;
        self.write(header + CONTROL_LEN, &len.to_ne_bytes())?;
        self.write(header + FLAGS, &received.flags().to_ne_bytes())?;
        Ok(received.return_value() as u64)
    }

    fn receive(
        &self,
        fd: u64,
        vectors: &[[u64; 2]],
        flags: i32,
        from: u64,
        len_at: u64,
    ) -> Reply<Received> {
        let blocks = matches!(
            self.descriptor(fd)?,
            Descriptor::Netlink { blocks: true, .. }
        ) && flags & libc::MSG_DONTWAIT == 0;
        let room = vectors
            .iter()
            .fold(0, |room, &[_, len]| len.saturating_add(room));
        let mut buffer = vec![0; capped(room)];
        let received = match self.netlink(fd)?.receive(&mut buffer, flags) {
            Err(Errno::EAGAIN) if blocks => return Err(Stop::Blocked),
            received => received?,
        };
        let mut left = &buffer[..received.copied()];
        for &[address, len] in vectors {
            let (part, rest) = left.split_at(left.len().min(capped(len)));
            self.write(address, part)?;
            left = rest;
        }
        if from != 0 {
            self.write_address(from, len_at, &received.source())?;
        }
        Ok(received)
    }

    fn netlink(&self, fd: u64) -> Reply<RefMut<'_, Socket>> {
        match self.descriptor(fd)? {
            Descriptor::Netlink { socket, .. } => Ok(socket.borrow_mut()),
            _ => Err(Stop::Errno(libc::ENOTSOCK)),
        }
    }

    fn read_len(&self, address: u64) -> Reply {
        let bytes = self.read(address, 4)?;
        socklen(
            bytes
                .first_chunk()
                .map_or(0, |&bytes| u32::from_ne_bytes(bytes))
                .into(),
        )
    }

    fn read_address(&self, address: u64, len: u64) -> Reply<Vec<u8>> {
        match socklen(len)? {
            len @ ..=MAX_ADDRESS => self.read(address, len),
            _ => Err(Stop::Errno(libc::EINVAL)),
        }
    }

    /// Writes as much of `bytes` as there is room for, and their full length.
    fn write_address(&self, address: u64, len_at: u64, bytes: &[u8]) -> Reply {
        self.write(
            address,
            &bytes[..bytes.len().min(capped(self.read_len(len_at)?))],
        )?;
        self.write(len_at, &int(bytes.len() as u64).to_ne_bytes())
            .map(|()| 0)
    }
}
