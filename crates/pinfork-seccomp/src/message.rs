//! The arguments of `sendto`, `sendmsg`, `recvfrom` and `recvmsg`, in one form.

use std::mem::offset_of;

use libc::{iovec, msghdr};
use nix::errno::Errno;
use nix::sys::uio::RemoteIoVec;

use crate::call::Call;

/// The size of `sockaddr_storage`, which is all that Linux copies of an address.
pub(crate) const MAX_ADDRESS: usize = 128;

#[doc(alias = "UIO_MAXIOV")]
const MAX_PIECES: usize = 1024;

/// Where a send or a receive has its data and its address, in the guest's memory.
#[derive(Debug)]
pub(crate) struct Message {
    pub(crate) flags: i32,
    pub(crate) pieces: Vec<RemoteIoVec>,
    /// Absent for a null pointer.
    pub(crate) name: Option<Name>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Name {
    pub(crate) base: usize,
    pub(crate) len: usize,
    /// Where a receive finds `len`, and leaves the sender's. A send makes no use of it.
    pub(crate) len_base: usize,
}

impl Message {
    /// Fails as Linux does before it looks at the kind of socket.
    pub(crate) fn of(call: &Call<'_>) -> nix::Result<Self> {
        if let Some(libc::SYS_sendmsg | libc::SYS_recvmsg) = call.number() {
            return Self::from_header(call);
        }
        let (base, len_base): (usize, usize) = (call.word(4), call.word(5));
        let len: Option<usize> = match call.number() {
            _ if base == 0 => None,
            Some(libc::SYS_sendto) => Some(address_length(call.int(5))?),
            _ => Some(read_length(call, len_base)?),
        };
        Ok(Self {
            flags: call.int(3),
            pieces: vec![RemoteIoVec {
                base: call.word(1),
                len: call.word(2),
            }],
            name: len.map(|len| Name {
                base,
                len,
                len_base,
            }),
        })
    }

    fn from_header(call: &Call<'_>) -> nix::Result<Self> {
        let header: [u8; size_of::<msghdr>()] = call.read(call.word(1))?;
        let name: Option<Name> = match word(&header, offset_of!(msghdr, msg_name)) {
            0 => None,
            base => {
                let len = i32::from_ne_bytes(field(&header, offset_of!(msghdr, msg_namelen)));
                Some(Name {
                    base,
                    len: length(len)?.min(MAX_ADDRESS),
                    len_base: call.word(1) + offset_of!(msghdr, msg_namelen),
                })
            }
        };
        let count: usize = word(&header, offset_of!(msghdr, msg_iovlen));
        if count > MAX_PIECES {
            return Err(Errno::EMSGSIZE);
        }
        let mut vectors: Vec<u8> = vec![0; count * size_of::<iovec>()];
        call.read_into(word(&header, offset_of!(msghdr, msg_iov)), &mut vectors)?;
        let piece = |vector: &[u8]| {
            let base: usize = word(vector, offset_of!(iovec, iov_base));
            let len: usize = word(vector, offset_of!(iovec, iov_len));
            isize::try_from(len).map_err(|_| Errno::EINVAL)?;
            Ok(RemoteIoVec { base, len })
        };
        let pieces = vectors.chunks(size_of::<iovec>()).map(piece);
        Ok(Self {
            flags: call.int(2),
            pieces: pieces.collect::<nix::Result<_>>()?,
            name,
        })
    }

    pub(crate) fn len(&self) -> usize {
        let lengths = self.pieces.iter().map(|piece| piece.len);
        lengths.fold(0, usize::saturating_add)
    }
}

/// Checks the length of an address that the guest passes in.
#[doc(alias = "move_addr_to_kernel")]
pub(crate) fn address_length(len: i32) -> nix::Result<usize> {
    length(len).and_then(|len| (len <= MAX_ADDRESS).then_some(len).ok_or(Errno::EINVAL))
}

/// Reads a `socklen_t *`.
pub(crate) fn read_length(call: &Call<'_>, base: usize) -> nix::Result<usize> {
    length(i32::from_ne_bytes(call.read(base)?))
}

pub(crate) fn length(len: i32) -> nix::Result<usize> {
    len.try_into().map_err(|_| Errno::EINVAL)
}

fn word(structure: &[u8], offset: usize) -> usize {
    usize::from_ne_bytes(field(structure, offset))
}

/// The offsets are those of the structure that was read, so the field is always there.
fn field<const N: usize>(structure: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| structure[offset + index])
}
