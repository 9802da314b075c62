//! The sizes of a paired socket's buffers, which the guest sets without a trap.

use std::os::fd::{AsFd, RawFd};

use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::stat::fstat;
use nix::unistd::Pid;
use pinfork_provider::Socket;

use crate::procfs::Procfs;

const OPTIONS: [i32; 2] = [libc::SO_SNDBUF, libc::SO_RCVBUF];

/// The values of [`OPTIONS`].
pub(super) type Sizes = [usize; 2];

pub(super) fn sizes_of(end: &impl AsFd) -> nix::Result<Sizes> {
    Ok([
        getsockopt(end, sockopt::SndBuf)?,
        getsockopt(end, sockopt::RcvBuf)?,
    ])
}

/// The guest's end of a pair. We keep no descriptor for it, or we would never see its last close.
#[derive(Debug)]
pub(super) struct GuestEnd {
    pub(super) inode: u64,
    /// The last thread known to use it, which an untrapped send is put down to.
    pub(super) user: Pid,
    /// Its number in that thread, if known.
    pub(super) number: Option<RawFd>,
    /// When we last looked.
    pub(super) sizes: Sizes,
}

impl GuestEnd {
    /// Gives `socket` the sizes that the guest has set. If its end cannot be found, they stay.
    pub(super) fn copy_sizes_to(&mut self, socket: &mut Socket, procfs: &mut Procfs) {
        let end = (self.number).and_then(|number| procfs.copy_file(self.user, number).ok());
        let end = end.filter(|end| fstat(end).is_ok_and(|status| status.st_ino == self.inode));
        let Some(Ok(sizes)) = end.as_ref().map(sizes_of) else {
            return;
        };
        for ((option, size), known) in OPTIONS.into_iter().zip(sizes).zip(self.sizes) {
            if size != known {
                // Linux has doubled what was asked for.
                let asked = i32::try_from(size / 2).unwrap_or(i32::MAX);
                let _ = socket.set_option(libc::SOL_SOCKET, option, &asked.to_ne_bytes());
            }
        }
        self.sizes = sizes;
    }
}
