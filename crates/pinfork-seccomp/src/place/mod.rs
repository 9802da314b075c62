//! Giving a guest a file under a trapped number, without replacing one of its own.
//!
//! Linux lets a supervisor add a file at the lowest free number, or at a chosen one by closing
//! whatever is there. Looking first is exact only if no other thread can take the number meanwhile.
//! So a thread that has others gets the lowest number, and is then made to move the file itself.

mod held;
mod sys;

use std::mem;
use std::os::fd::RawFd;

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::Pid;
use tracing::warn;

use self::held::HeldThread;
use crate::notification::{Ending, NewFile, Notification};
use crate::procfs::Procfs;
use crate::trap::{WIDE_RUN, is_trapped_number, trapped_numbers};

/// A file that is in the guest's table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Placed {
    pub(crate) number: RawFd,
    /// Whether the call returned that number.
    pub(crate) was_heard: bool,
}

/// A guest can cause each warning at will, so each is given once.
#[derive(Debug, Default)]
pub(crate) struct Placer {
    warned_of_race: bool,
    warned_of_ordinary_number: bool,
    warned_of_refusal: bool,
}

impl Placer {
    /// Finishes the call with the file's number, unless it fails. With no trapped number free below
    /// the guest's limit, that is an ordinary one.
    pub(crate) fn place(
        &mut self,
        procfs: &Procfs,
        notification: &Notification<'_>,
        file: NewFile<'_>,
    ) -> nix::Result<Placed> {
        // A signal would interrupt the handing over, and a handler might wait for the held thread.
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let result = self.choose_way(procfs, notification, file);
        let _ = mask.thread_set_mask();
        self.warn_of_result(notification.thread(), result);
        result.map_err(guests_errno)
    }

    fn choose_way(
        &mut self,
        procfs: &Procfs,
        notification: &Notification<'_>,
        file: NewFile<'_>,
    ) -> nix::Result<Placed> {
        let thread = notification.thread();
        if procfs.is_only_thread(thread) {
            return look_and_place(procfs, notification, file, 0..0);
        }
        let cause = match HeldThread::seize(procfs, thread) {
            Ok(held) => return add_and_move(procfs, held, notification, file),
            Err(cause) => cause,
        };
        if notification.still_waits() && !mem::replace(&mut self.warned_of_race, true) {
            warn!(
                "thread {thread} cannot be held with ptrace ({}), as under strace or gdb. So a \
                 NETLINK_RDMA socket can replace a descriptor from {} up that another thread opens \
                 in the same instant. To rule that out, run without the tracer, or allow ptrace",
                cause.desc(),
                trapped_numbers().next().unwrap_or(0),
            );
        }
        // The other threads take the lowest free numbers, so keep as far from those as `select` allows.
        look_and_place(procfs, notification, file, WIDE_RUN.rev())
    }

    fn warn_of_result(&mut self, thread: Pid, result: nix::Result<Placed>) {
        match result {
            Ok(Placed { number, .. }) => {
                if !is_trapped_number(number)
                    && !mem::replace(&mut self.warned_of_ordinary_number, true)
                {
                    warn!(
                        "thread {thread} has no trapped number free below its limit on open files, \
                         so its NETLINK_RDMA socket cannot be bound, and libibverbs hears no \
                         copy-on-fork. Raise that limit (ulimit -n), to 1024 at the least"
                    );
                }
            }
            Err(errno) => {
                if guests_errno(errno) != errno && !mem::replace(&mut self.warned_of_refusal, true)
                {
                    warn!(
                        "thread {thread} cannot be handed a descriptor ({}). It gets no \
                         NETLINK_RDMA socket, and so hears no copy-on-fork. If SELinux or AppArmor \
                         denies it, allow the guest to use pinfork's descriptors and Unix sockets, \
                         or start a container with --security-opt label=disable",
                        errno.desc(),
                    );
                }
            }
        }
    }
}

fn guests_errno(errno: Errno) -> Errno {
    match errno {
        // The guest's table is full, or it has left the call.
        Errno::EMFILE | Errno::ENOENT | Errno::ESRCH => errno,
        // What a kernel without RDMA says.
        _ => Errno::EPROTONOSUPPORT,
    }
}

/// Takes the first free one of `preferred`, or else of all trapped numbers.
fn look_and_place(
    procfs: &Procfs,
    notification: &Notification<'_>,
    file: NewFile<'_>,
    preferred: impl Iterator<Item = RawFd>,
) -> nix::Result<Placed> {
    let try_each = |numbers: &mut dyn Iterator<Item = RawFd>| {
        for number in numbers {
            if !procfs.is_free(notification.thread(), number).ok()? {
                continue;
            }
            let number = Some(number);
            match hand_over(notification, NewFile { number, ..file }) {
                // A call in progress has reserved it.
                Err(Errno::EBUSY) => {}
                // It is above the guest's limit.
                Err(Errno::EBADF | Errno::EMFILE) => return None,
                result => return Some(result),
            }
        }
        None
    };
    try_each(&mut { preferred })
        .or_else(|| try_each(&mut trapped_numbers()))
        .unwrap_or_else(|| hand_over(notification, file))
}

fn hand_over(notification: &Notification<'_>, file: NewFile<'_>) -> nix::Result<Placed> {
    let (number, was_heard) = match notification.return_file(file) {
        Err(Errno::EINVAL) => {
            let number = notification.add_file(file)?;
            (number, notification.finish(Ok(Ending::descriptor(number))))
        }
        returned => (returned?, true),
    };
    Ok(Placed { number, was_heard })
}

/// Linux picks each number here, so nothing can be replaced. The call is over even on a failure.
fn add_and_move(
    procfs: &Procfs,
    mut held: HeldThread<'_>,
    notification: &Notification<'_>,
    file: NewFile<'_>,
) -> nix::Result<Placed> {
    let lowest = notification.add_file(file);
    let answer = lowest.map_err(guests_errno);
    if !held.stop_in(notification, answer)? {
        return Err(Errno::ENOENT);
    }
    let moved = answer.and_then(|lowest| move_file(procfs, &mut held, lowest, file));
    held.return_from_call(moved)?;
    lowest?;
    Ok(Placed {
        number: moved?,
        was_heard: true,
    })
}

/// Returns the file's new number, or `lowest` if there is no better.
fn move_file(
    procfs: &Procfs,
    held: &mut HeldThread<'_>,
    lowest: RawFd,
    file: NewFile<'_>,
) -> nix::Result<RawFd> {
    if is_trapped_number(lowest) {
        return Ok(lowest);
    }
    let command = match file.closes_on_exec {
        true => libc::F_DUPFD_CLOEXEC,
        false => libc::F_DUPFD,
    };
    for wanted in trapped_numbers() {
        match procfs.is_free(held.id(), wanted) {
            Ok(true) => {}
            Ok(false) => continue,
            Err(_) => break,
        }
        // It fails at the guest's limit.
        let Ok(copy) = held.call(libc::SYS_fcntl, [lowest, command, wanted])? else {
            break;
        };
        // Another thread may have taken `wanted`, and all that follow it.
        let is_good = is_trapped_number(copy);
        let spare = if is_good { lowest } else { copy };
        let _ = held.call(libc::SYS_close, [spare, 0, 0])?;
        if is_good {
            return Ok(copy);
        }
    }
    Ok(lowest)
}
