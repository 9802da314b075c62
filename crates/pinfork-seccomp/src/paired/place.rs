//! Putting a file into a guest's descriptor table without ever replacing one of its own.
//!
//! ADDFD closes whatever has the number that it is told to use, and no check beforehand is safe
//! from the guest's other threads. So only a process with one thread gets a number in the window.
//! That thread is waiting for us, and so it also never sees the raised limit that the number may need.

use std::os::fd::{AsFd, BorrowedFd, RawFd};

use nix::errno::Errno;
use nix::unistd::Pid;

use crate::call::{Call, Ending};
use crate::procfs::Procfs;
use crate::sys;
use crate::window::Window;

#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    /// `None` for the lowest that is free.
    pub(super) number: Option<RawFd>,
    /// The RLIMIT_NOFILE that the guest needs in order to take it, if its own is too low.
    limit: Option<libc::rlimit>,
}

impl Place {
    const LOWEST: Self = Self {
        number: None,
        limit: None,
    };

    /// Where a socket can go, at `minimum` or above.
    pub(super) fn find(procfs: &Procfs, call: &Call, minimum: RawFd) -> Option<Self> {
        let in_window = |window: Window| {
            let thread = Some(call.thread()).filter(|&thread| procfs.is_only_thread(thread))?;
            let numbers = window.numbers().filter(|&number| number >= minimum);
            let number = procfs.free_number(thread, numbers)?;
            let needed = u64::from(number.cast_unsigned()) + 1;
            // Another user's limit may be closed to us, and yet be high enough.
            let own = sys::swap_file_limit(thread, None).ok();
            let too_low = own.filter(|own| own.rlim_cur < needed);
            Some(Self {
                number: Some(number),
                limit: too_low.map(|own| libc::rlimit {
                    rlim_cur: needed,
                    rlim_max: needed.max(own.rlim_max),
                }),
            })
        };
        match call.window() {
            Some(window) => in_window(window),
            None => in_window(Window::FIRST_RELEASE).or(Some(Self::LOWEST)),
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Placer {
    warned: bool,
}

impl Placer {
    /// `None` if the guest cannot take the file there.
    pub(super) fn put(
        &mut self,
        call: &Call,
        file: BorrowedFd<'_>,
        place: Place,
        close_on_exec: bool,
    ) -> nix::Result<Option<Ending>> {
        // A limit must be back in place before the call returns.
        let add = || call.add_file(file, place.number, close_on_exec, place.limit.is_none());
        let added = match place.limit {
            None => add(),
            Some(limit) => with_limit(call.thread(), limit, add).unwrap_or(Err(Errno::EBADF)),
        };
        match added {
            Ok(ending) => Ok(Some(ending)),
            // The number is above the guest's limit, or reserved by a call in progress.
            Err(Errno::EBADF | Errno::EBUSY | Errno::EMFILE) if place.number.is_some() => {
                match call.window() {
                    Some(_) => Ok(None),
                    None => self.put(call, file, Place::LOWEST, close_on_exec),
                }
            }
            // The guest's table is full, or it has left the call.
            Err(errno @ (Errno::EMFILE | Errno::ENOENT | Errno::ESRCH)) => Err(errno),
            Err(errno) => {
                if !std::mem::replace(&mut self.warned, true) {
                    warn_of_refusal(call, errno);
                }
                Ok(None)
            }
        }
    }

    /// Makes a `dup` in the window too, where its calls are trapped. `None` leaves it to the kernel.
    pub(super) fn duplicate(
        &mut self,
        procfs: &mut Procfs,
        call: &Call,
        close_on_exec: bool,
    ) -> nix::Result<Option<Ending>> {
        let minimum = match call.number() {
            libc::SYS_fcntl => call.int(2),
            _ => 0,
        };
        let place = Place::find(procfs, call, minimum).filter(|_| minimum >= 0);
        match (place, procfs.copy_file(call.thread(), call.int(0))) {
            (Some(place), Ok(file)) => self.put(call, file.as_fd(), place, close_on_exec),
            _ => Ok(None),
        }
    }
}

/// `None` if we may not give the thread that limit.
fn with_limit<T>(thread: Pid, limit: libc::rlimit, work: impl FnOnce() -> T) -> Option<T> {
    let own = sys::swap_file_limit(thread, Some(limit)).ok()?;
    let result = work();
    // A signal may have let the thread go on, and it may have set a limit itself.
    if let Ok(latest) = sys::swap_file_limit(thread, Some(own))
        && (latest.rlim_cur, latest.rlim_max) != (limit.rlim_cur, limit.rlim_max)
    {
        let _ = sys::swap_file_limit(thread, Some(latest));
    }
    Some(result)
}

fn warn_of_refusal(call: &Call, errno: Errno) {
    let consequence = match call.window() {
        Some(_) => "Its NETLINK_RDMA sockets work, but not with poll or select",
        None => "It gets no NETLINK_RDMA socket, and so hears no copy-on-fork",
    };
    tracing::warn!(
        "thread {} cannot be handed a descriptor ({}). {consequence}. If SELinux or AppArmor \
         denies it, allow the guest to use pinfork's descriptors and Unix sockets, or start a \
         container with --security-opt label=disable",
        call.thread(),
        errno.desc(),
    );
}
