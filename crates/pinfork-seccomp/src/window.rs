//! Which real descriptor numbers a listener traps, and how its supervisor gets to know.
//!
//! Linux cannot be asked what a listener's filter is, and a listener may cross several processes as
//! a bare descriptor. So that is written on the open file itself. Its F_SETSIG signal, which a listener
//! never sends, names the kind of filter. A window that depends on a limit is also held as a read lock
//! on that range of offsets, which follows the file and ends with it.

use std::fs;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nix::fcntl::{FcntlArg, fcntl};

use crate::sys;
use crate::trap::{PROFILE_WINDOW, WINDOW_LEN};

/// The hard limit below which the window is left out of the guest's reach, even though only a
/// privileged supervisor can then use it: a program may well fill so small a table.
const SMALLEST_LIMIT: u32 = 2048;

/// The marks. A file starts with 0, which stands for a filter of the first release.
const PROFILE_MARK: libc::c_int = 1;
const LOCKED_MARK: libc::c_int = 2;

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

    /// One that could not be recorded. It has no numbers, so all sockets get virtual ones.
    const UNKNOWN: Self = Self { first: 0 };

    /// The last numbers that a guest with this hard RLIMIT_NOFILE would come to use.
    pub(crate) fn below(hard_limit: u64) -> Self {
        let limit = u32::try_from(hard_limit).unwrap_or(u32::MAX);
        let first = (limit.max(SMALLEST_LIMIT) / WINDOW_LEN - 1) * WINDOW_LEN;
        Self {
            first: first.min(Self::PROFILE.first),
        }
    }

    pub(crate) fn numbers(self) -> Range<RawFd> {
        let len = if self == Self::UNKNOWN { 0 } else { WINDOW_LEN };
        self.first.cast_signed()..(self.first + len).cast_signed()
    }

    /// Records on `listener` that its filter traps this window and the virtual numbers.
    pub(crate) fn mark(self, listener: BorrowedFd<'_>) -> nix::Result<()> {
        if self == Self::PROFILE {
            return sys::set_signal(listener, PROFILE_MARK);
        }
        // All listeners, eventfds and epolls share one inode, so any process can hold these offsets.
        if let Err(errno) = lock(listener, libc::F_RDLCK, self) {
            tracing::debug!(%errno, "the window cannot be recorded, so sockets get virtual numbers");
        }
        sys::set_signal(listener, LOCKED_MARK)
    }

    #[cfg(feature = "oci")]
    pub(crate) fn unmark(listener: BorrowedFd<'_>) -> nix::Result<()> {
        sys::set_signal(listener, 0)
    }

    /// What [`mark`](Self::mark) recorded.
    pub(crate) fn of(listener: BorrowedFd<'_>) -> Option<Self> {
        match sys::signal(listener) {
            Ok(PROFILE_MARK) => Some(Self::PROFILE),
            Ok(LOCKED_MARK) => Some(Self::locked_by(listener).unwrap_or(Self::UNKNOWN)),
            _ => None,
        }
    }

    fn locked_by(listener: BorrowedFd<'_>) -> Option<Self> {
        let path = format!("/proc/thread-self/fdinfo/{}", listener.as_raw_fd());
        let info = fs::read_to_string(path).ok()?;
        // The line ends with the first and the last offset.
        let lock = info.lines().find(|line| line.starts_with("lock:"))?;
        let first = lock.split_whitespace().nth_back(1)?.parse().ok()?;
        (first <= Self::PROFILE.first).then_some(Self { first })
    }
}

#[expect(clippy::cast_possible_truncation)] // The constants are small.
fn lock(file: BorrowedFd<'_>, kind: libc::c_int, window: Window) -> nix::Result<()> {
    let range = libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: window.first.into(),
        l_len: WINDOW_LEN.into(),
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
        Window::PROFILE.mark(other.as_fd()).unwrap();
        assert_eq!(Window::of(other.as_fd()), Some(Window::PROFILE));
    }

    #[test]
    fn a_strangers_lock_leaves_the_virtual_numbers() {
        // No other test has this window.
        let window = Window::below(7777);
        let [stranger, listener] = [(); 2].map(|()| EventFd::new().unwrap());
        lock(stranger.as_fd(), libc::F_WRLCK, window).unwrap();
        window.mark(listener.as_fd()).unwrap();
        assert!(Window::of(listener.as_fd()).unwrap().numbers().is_empty());
    }
}
