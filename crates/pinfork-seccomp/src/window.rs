//! Which real descriptor numbers a listener traps, and how its supervisor gets to know.
//!
//! Linux cannot be asked what a listener's filter is, and a listener may cross several processes as
//! a bare descriptor. So its window is written on the open file itself, as a read lock on that range
//! of offsets. The lock excludes nobody, follows the file, and ends with it.

use std::fs;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nix::fcntl::{FcntlArg, fcntl};

use crate::trap::{PROFILE_WINDOW, WINDOW_LEN};

/// The hard limit below which the window is left out of the guest's reach, even though only a
/// privileged supervisor can then use it: a program may well fill so small a table.
const SMALLEST_LIMIT: u32 = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Window {
    first: u32,
}

impl Window {
    pub(crate) const PROFILE: Self = Self {
        first: PROFILE_WINDOW,
    };

    /// What a listener with no mark traps. Its filter knows no virtual numbers, but traps what libnl
    /// needs on every descriptor.
    pub(crate) const FIRST_RELEASE: Self = Self { first: 992 };

    /// The last numbers that a guest with this hard RLIMIT_NOFILE would come to use.
    pub(crate) fn below(hard_limit: u64) -> Self {
        let limit = u32::try_from(hard_limit).unwrap_or(u32::MAX);
        let first = (limit.max(SMALLEST_LIMIT) / WINDOW_LEN - 1) * WINDOW_LEN;
        Self {
            first: first.min(Self::PROFILE.first),
        }
    }

    pub(crate) fn numbers(self) -> Range<RawFd> {
        self.first.cast_signed()..(self.first + WINDOW_LEN).cast_signed()
    }

    /// Records on `listener` that its filter traps this window and the virtual numbers.
    pub(crate) fn mark(self, listener: BorrowedFd<'_>) -> nix::Result<()> {
        lock(listener, libc::F_RDLCK, self.first, WINDOW_LEN)
    }

    #[cfg(feature = "oci")]
    pub(crate) fn unmark(listener: BorrowedFd<'_>) -> nix::Result<()> {
        lock(listener, libc::F_UNLCK, 0, u32::MAX)
    }

    /// What [`mark`](Self::mark) recorded.
    pub(crate) fn of(listener: BorrowedFd<'_>) -> Option<Self> {
        let path = format!("/proc/thread-self/fdinfo/{}", listener.as_raw_fd());
        let info = fs::read_to_string(path).ok()?;
        // The line ends with the first and the last offset.
        let lock = info.lines().find(|line| line.starts_with("lock:"))?;
        let first = lock.split_whitespace().nth_back(1)?.parse().ok()?;
        (first <= Self::PROFILE.first).then_some(Self { first })
    }
}

#[expect(clippy::cast_possible_truncation)] // The constants are small.
fn lock(file: BorrowedFd<'_>, kind: libc::c_int, first: u32, len: u32) -> nix::Result<()> {
    let range = libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: first.into(),
        l_len: len.into(),
        l_pid: 0,
    };
    fcntl(file, FcntlArg::F_OFD_SETLK(&range)).map(drop)
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use nix::sys::eventfd::EventFd;

    use super::*;

    #[test]
    fn the_window_is_the_top_of_the_hard_limit() {
        for (limit, first) in [
            (256, 2016),
            (1024, 2016),
            (4096, 4064),
            (20_000, 19_968),
            (65_535, 65_472),
            (1 << 30, PROFILE_WINDOW),
            (u64::MAX, PROFILE_WINDOW),
        ] {
            assert_eq!(Window::below(limit), Window { first });
        }
    }

    #[test]
    fn a_mark_follows_its_file_and_no_other() {
        let [marked, other] = [(); 2].map(|()| EventFd::new().unwrap());
        Window::below(4096).mark(marked.as_fd()).unwrap();
        let copy = marked.as_fd().try_clone_to_owned().unwrap();
        drop(marked);
        assert_eq!(Window::of(copy.as_fd()), Some(Window::below(4096)));
        assert_eq!(Window::of(other.as_fd()), None);
    }
}
