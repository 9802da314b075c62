//! The arguments of `recvfrom` and `recvmsg`, in one form.

use std::mem::offset_of;

use libc::{iovec, msghdr};
use nix::errno::Errno;

use crate::call::Call;

#[doc(alias = "UIO_MAXIOV")]
const MAX_PIECES: usize = 1024;

#[derive(Debug)]
pub(crate) struct Receive {
    pub(crate) flags: i32,
    /// For data, in all its pieces.
    pub(crate) room: usize,
    /// Absent for a null pointer.
    pub(crate) name: Option<Name>,
}

/// The guest's buffer for the sender's address.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Name {
    pub(crate) base: usize,
    pub(crate) len: usize,
    /// Where the call finds `len`, and leaves the length of the address.
    pub(crate) len_base: usize,
}

impl Receive {
    /// Fails as Linux does before it looks at the kind of socket.
    pub(crate) fn of(call: &Call<'_>) -> nix::Result<Self> {
        if call.number() == Some(libc::SYS_recvfrom) {
            return Ok(Self {
                flags: call.int(3),
                room: call.word(2),
                name: Name::at(call, call.word(4), call.word(5))?,
            });
        }
        let header: [u8; size_of::<msghdr>()] = call.read(call.word(1))?;
        let base: usize = word(&header, offset_of!(msghdr, msg_name));
        let name = Name::at(call, base, call.word(1) + offset_of!(msghdr, msg_namelen))?;
        let count: usize = word(&header, offset_of!(msghdr, msg_iovlen));
        if count > MAX_PIECES {
            return Err(Errno::EMSGSIZE);
        }
        let mut pieces: Vec<u8> = vec![0; count * size_of::<iovec>()];
        call.read_into(word(&header, offset_of!(msghdr, msg_iov)), &mut pieces)?;
        let pieces = pieces.chunks(size_of::<iovec>());
        let lengths = pieces.map(|piece| word(piece, offset_of!(iovec, iov_len)));
        Ok(Self {
            flags: call.int(2),
            room: lengths.fold(0, usize::saturating_add),
            name,
        })
    }
}

impl Name {
    fn at(call: &Call<'_>, base: usize, len_base: usize) -> nix::Result<Option<Self>> {
        if base == 0 {
            return Ok(None);
        }
        let len: usize = call.read_length(len_base)?;
        Ok(Some(Self {
            base,
            len,
            len_base,
        }))
    }
}

/// The offsets are those of the structure that was read, so the field is always there.
fn word(structure: &[u8], offset: usize) -> usize {
    usize::from_ne_bytes(std::array::from_fn(|index| structure[offset + index]))
}
