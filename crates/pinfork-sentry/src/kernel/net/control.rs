//! Control messages, as `sendmsg` and `recvmsg` carry them.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::kernel::abi::size;
use crate::kernel::errno::{Errno, Result};

const ALIGNMENT: usize = size_of::<u64>();
pub(super) const HEADER_LEN: usize = size_of::<Header>();

/// `struct cmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u64,
    level: i32,
    kind: i32,
}

pub(super) struct Control {
    pub(super) level: i32,
    pub(super) kind: i32,
    pub(super) data: Vec<u8>,
}

impl Control {
    /// An `SCM_RIGHTS`.
    pub(super) fn of_descriptors(descriptors: &[i32]) -> Self {
        Self {
            level: libc::SOL_SOCKET,
            kind: libc::SCM_RIGHTS,
            data: descriptors.as_bytes().into(),
        }
    }

    /// What it holds, if it is an `SCM_RIGHTS`.
    pub(super) fn descriptors(&self) -> Option<impl Iterator<Item = i32>> {
        let is_rights = (self.level, self.kind) == (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        is_rights.then(|| {
            self.data
                .as_chunks()
                .0
                .iter()
                .copied()
                .map(i32::from_ne_bytes)
        })
    }

    pub(super) fn parse_all(mut bytes: &[u8]) -> Result<Vec<Self>> {
        let mut messages = Vec::new();
        while let Ok((Header { len, level, kind }, _)) = Header::read_from_prefix(bytes) {
            let data = bytes.get(HEADER_LEN..size(len)).ok_or(Errno::EINVAL)?;
            messages.push(Self {
                level,
                kind,
                data: data.into(),
            });
            bytes = bytes
                .get(size(len).next_multiple_of(ALIGNMENT)..)
                .unwrap_or_default();
        }
        Ok(messages)
    }

    pub(super) fn encode_all(messages: &[Self]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for Self { level, kind, data } in messages {
            let header = Header {
                len: (HEADER_LEN + data.len()) as u64,
                level: *level,
                kind: *kind,
            };
            bytes.extend(header.as_bytes());
            bytes.extend(data);
            bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
        }
        bytes
    }
}
