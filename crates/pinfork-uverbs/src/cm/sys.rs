//! The real `/dev/infiniband/rdma_cm`.

#![allow(unsafe_code)]

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use pinfork_provider::{CharDevice, Errno};
use rustix::fs::OFlags;
use zerocopy::IntoBytes;

use super::confine::wildcard_like;
use super::{CmHost, CmPointer, abi};
use crate::sys::open_node;

pub(super) struct Node(OwnedFd);

impl Node {
    pub(super) fn open(node: &CharDevice) -> Result<Self, Errno> {
        if node.abi() != abi::ABI_VERSION {
            return Err(Errno::EOPNOTSUPP);
        }
        open_node("/dev/infiniband/rdma_cm", node, OFlags::NONBLOCK).map(Self)
    }
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl CmHost for Node {
    fn write(&self, command: u32, body: &[u8], pointer: Option<CmPointer>) -> Result<(), Errno> {
        let mut body = body.to_vec();
        let mut out_len = 0;
        if let Some(CmPointer { offset, buffer }) = pointer {
            out_len = buffer.len();
            let address = buffer.as_mut_ptr().expose_provenance() as u64;
            body[offset..][..size_of::<u64>()].copy_from_slice(address.as_bytes());
        }
        let header = abi::Header {
            command,
            in_len: body.len().try_into().or(Err(Errno::EINVAL))?,
            out_len: out_len.try_into().or(Err(Errno::EINVAL))?,
        };
        let message = [header.as_bytes(), &body].concat();
        // rustix's `write` would promise the compiler that the kernel stores nothing.
        // SAFETY: this type is private, so each command is one that the proxy built. It is whole,
        // and its only pointer is to a buffer that is long enough and borrowed for this call.
        match unsafe { libc::write(self.0.as_raw_fd(), message.as_ptr().cast(), message.len()) } {
            -1 => Err(io::Error::last_os_error().into()),
            _ => Ok(()),
        }
    }

    fn source_for(&self, peer: SocketAddr) -> Result<SocketAddr, Errno> {
        // Connecting a datagram socket only looks the route up.
        let socket = UdpSocket::bind(wildcard_like(peer))?;
        socket.connect(peer)?;
        Ok(socket.local_addr()?)
    }
}
