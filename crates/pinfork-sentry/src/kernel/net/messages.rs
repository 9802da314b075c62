//! `sendmsg`, `recvmsg` and their relatives.

use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::event::PollFlags;
use zerocopy::{FromBytes, IntoBytes};

use super::control::{Control, HEADER_LEN};
use super::sys::{self, Received};
use super::{Socket, socket_of};
use crate::kernel::Task;
use crate::kernel::abi::{int, size};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::{Buffers, CHUNK_LEN, OpenFile, Patience};

const MAX_CONTROL_LEN: usize = 4096;
/// Linux's `SCM_MAX_FD`.
const MAX_PASSED_FILES: usize = 253;
/// The flags of a send that the host gets. With `MSG_ZEROCOPY` it would keep the sentry's buffer.
const SEND_FLAGS: i32 =
    libc::MSG_OOB | libc::MSG_DONTROUTE | libc::MSG_EOR | libc::MSG_MORE | libc::MSG_CONFIRM;
const RECEIVE_FLAGS: i32 = libc::MSG_OOB | libc::MSG_PEEK | libc::MSG_TRUNC | libc::MSG_ERRQUEUE;

/// `struct msghdr`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    name_at: u64,
    name_len: i32,
    padding: i32,
    vectors_at: u64,
    vector_count: u64,
    control_at: u64,
    control_len: u64,
    flags: i32,
    more_padding: i32,
}

/// `struct mmsghdr` is a [`Header`] and, in a word of its own, the length of its message.
const ARRAY_STRIDE: u64 = (size_of::<Header>() + size_of::<u64>()) as u64;

fn patience(open: &Arc<OpenFile>, events: PollFlags, flags: i32) -> Patience {
    let mut patience = Patience::new(open, events);
    patience.waits &= flags & (libc::MSG_DONTWAIT | libc::MSG_ERRQUEUE) == 0;
    patience
}

impl Task {
    pub(in crate::kernel) fn sendto(
        &self,
        [fd, address, len, flags, name_at, name_len]: [u64; 6],
    ) -> Result {
        self.send(
            int(fd),
            &Buffers::one(address, len),
            (name_at, int(name_len)),
            Vec::new(),
            int(flags),
        )
    }

    pub(in crate::kernel) fn sendmsg(&self, fd: i32, header_at: u64, flags: i32) -> Result {
        socket_of(&*self.file(fd)?)?;
        let header: Header = self.read(header_at)?;
        require(size(header.control_len) <= MAX_CONTROL_LEN, Errno::ENOBUFS)?;
        let controls =
            Control::parse_all(&self.read_bytes(header.control_at, size(header.control_len))?)?;
        self.send(
            fd,
            &self.buffers_of(&header)?,
            (header.name_at, header.name_len),
            controls,
            flags,
        )
    }

    fn buffers_of(&self, header: &Header) -> Result<Buffers> {
        require(
            header.vector_count <= libc::UIO_MAXIOV as u64,
            Errno::EMSGSIZE,
        )?;
        self.read_vectors(header.vectors_at, header.vector_count)
    }

    /// Takes the guest's files out of `controls`, and returns what is sent in their place.
    fn pack_files(&self, socket: &Socket, controls: &mut Vec<Control>) -> Result<Option<OwnedFd>> {
        let mut files = Vec::new();
        for control in controls.extract_if(.., |control| control.level == libc::SOL_SOCKET) {
            for fd in control
                .descriptors()
                .filter(|_| socket.is_unix())
                .ok_or(Errno::EINVAL)?
            {
                files.push(self.file(fd)?);
            }
        }
        require(files.len() <= MAX_PASSED_FILES, Errno::EINVAL)?;
        (!files.is_empty())
            .then(|| self.kernel.unix.pack(files))
            .transpose()
    }

    fn send(
        &self,
        fd: i32,
        buffers: &Buffers,
        (name_at, name_len): (u64, i32),
        mut controls: Vec<Control>,
        flags: i32,
    ) -> Result {
        let open = self.file(fd)?;
        let socket = socket_of(&open)?;
        require(
            socket.kind == libc::SOCK_STREAM || buffers.len() <= CHUNK_LEN,
            Errno::EMSGSIZE,
        )?;
        let name = match (name_at, name_len) {
            (0, _) | (_, 0) => Vec::new(),
            _ => self.to_host(socket, self.read_address(name_at, name_len)?)?,
        };
        let token = self.pack_files(socket, &mut controls)?;
        controls.extend(
            token
                .as_ref()
                .map(|token| Control::of_descriptors(&[token.as_raw_fd()])),
        );
        let control = Control::encode_all(&controls);

        let sent = self.write_all(
            &patience(&open, PollFlags::OUT, flags),
            buffers,
            |bytes, done| {
                let control = if done == 0 { &control[..] } else { &[] };
                sys::send(socket.fd.as_fd(), bytes, &name, control, flags & SEND_FLAGS)
            },
        );
        if token.map(drop).is_some() {
            self.kernel.unix.sweep();
        }
        if sent == Err(Errno::EPIPE) && flags & libc::MSG_NOSIGNAL == 0 {
            self.raise(libc::SIGPIPE);
        }
        sent
    }

    /// The `len` of what it returns is that of the whole call, and its `name` is the guest's.
    fn receive(
        &self,
        fd: i32,
        buffers: &Buffers,
        control_room: usize,
        flags: i32,
    ) -> Result<Received> {
        let open = self.file(fd)?;
        let socket = socket_of(&open)?;
        let patience = patience(&open, PollFlags::IN, flags);
        let room = self.room_for(&open, buffers)?;
        let mut chunk = vec![0; room.min(CHUNK_LEN)];
        let mut receive_from = |done: usize| {
            let chunk = &mut chunk[..(room - done).min(CHUNK_LEN)];
            let attempt = || {
                sys::receive(
                    socket.fd.as_fd(),
                    chunk,
                    control_room,
                    flags & RECEIVE_FLAGS,
                )
            };
            let received = patience.try_until_ready(self, attempt)?;
            buffers.scatter(
                &self.resources.memory,
                done,
                &chunk[..received.len.min(chunk.len())],
            )?;
            Ok::<_, Errno>(received)
        };

        let mut all = receive_from(0)?;
        let fills = socket.kind == libc::SOCK_STREAM
            && flags & (libc::MSG_WAITALL | libc::MSG_PEEK) == libc::MSG_WAITALL;
        while fills && (1..room).contains(&all.len) && all.descriptors.is_empty() {
            match receive_from(all.len) {
                Ok(more) if more.len > 0 => {
                    all = Received {
                        len: all.len + more.len,
                        ..more
                    }
                }
                _ => break,
            }
        }
        all.name = self.to_guest(socket, all.name);
        Ok(all)
    }

    pub(in crate::kernel) fn recvfrom(
        &self,
        [fd, address, len, flags, name_at, name_len_at]: [u64; 6],
    ) -> Result {
        let received = self.receive(int(fd), &Buffers::one(address, len), 0, int(flags))?;
        if name_at != 0 {
            self.write_address(&received.name, name_at, name_len_at)?;
        }
        Ok(received.len as u64)
    }

    pub(in crate::kernel) fn recvmsg(&self, fd: i32, header_at: u64, flags: i32) -> Result {
        socket_of(&*self.file(fd)?)?;
        let header: Header = self.read(header_at)?;
        let room = size(header.control_len).min(MAX_CONTROL_LEN);
        let mut received = self.receive(fd, &self.buffers_of(&header)?, room, flags)?;

        let tokens = received.descriptors.drain(..);
        let files: Vec<_> = tokens
            .flat_map(|token| self.kernel.unix.unpack(token))
            .collect();
        if !files.is_empty() {
            self.kernel.unix.sweep();
            let (count, fitting) = (
                files.len(),
                room.saturating_sub(HEADER_LEN) / size_of::<i32>(),
            );
            let on_exec = if flags & libc::MSG_CMSG_CLOEXEC == 0 {
                0
            } else {
                libc::O_CLOEXEC
            };
            let installed = files
                .into_iter()
                .take(fitting)
                .map_while(|open| self.install(open, on_exec).ok());
            let numbers: Vec<i32> = installed.map(int).collect();
            if numbers.len() < count {
                received.flags |= libc::MSG_CTRUNC;
            }
            received.controls.push(Control::of_descriptors(&numbers));
        }
        let mut control = Control::encode_all(&received.controls);
        control.truncate(room);

        let field = |offset: usize| header_at + offset as u64;
        if header.name_at != 0 {
            self.write_address(
                &received.name,
                header.name_at,
                field(offset_of!(Header, name_len)),
            )?;
        }
        self.write(header.control_at, &control[..])?;
        self.write(
            field(offset_of!(Header, control_len)),
            &(control.len() as u64),
        )?;
        self.write(
            field(offset_of!(Header, flags)),
            &(received.flags | flags & libc::MSG_CMSG_CLOEXEC),
        )?;
        Ok(received.len as u64)
    }

    pub(in crate::kernel) fn sendmmsg(
        &self,
        fd: i32,
        headers_at: u64,
        count: u32,
        flags: i32,
    ) -> Result {
        for index in 0..count.min(libc::UIO_MAXIOV as u32).into() {
            let header_at = headers_at.wrapping_add(index * ARRAY_STRIDE);
            let sent = self.sendmsg(fd, header_at, flags);
            let reported =
                sent.and_then(|len| self.write(header_at + size_of::<Header>() as u64, &int(len)));
            if let Err(errno) = reported {
                return if index == 0 { Err(errno) } else { Ok(index) };
            }
        }
        Ok(count.min(libc::UIO_MAXIOV as u32).into())
    }
}
