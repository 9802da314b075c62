//! `--share-host`: what stock programs need of the host. Nothing here is about pinfork, so a reader
//! who is after the embedding can skip this folder.
//!
//! The sentry makes each call itself, with arguments that it has copied and checked.

mod files;
mod system;
mod tcp;

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::Access;

use crate::task::{CallError, CallResult, NOT_SERVED, Task, int};

pub(crate) use files::{access, open, stat};

pub(crate) struct Share {
    /// What `/proc/self/exe` points to, where the dynamic loader finds `$ORIGIN`.
    program: PathBuf,
}

/// Looks for a name without a slash on `PATH`, and then in the working folder.
pub(crate) fn find_program(name: &OsStr) -> PathBuf {
    let folders = env::var_os("PATH").filter(|_| !name.as_bytes().contains(&b'/'));
    let mut candidates = folders
        .iter()
        .flat_map(env::split_paths)
        .map(|folder| folder.join(name));
    let found =
        candidates.find(|path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok());
    found.unwrap_or_else(|| name.into())
}

pub(crate) fn environment() -> Vec<OsString> {
    let variables = env::vars_os().map(|(name, value)| [name, value].join(OsStr::new("=")));
    variables.collect()
}

impl Share {
    pub(crate) fn new(program: PathBuf) -> Self {
        Self {
            program: program.canonicalize().unwrap_or(program),
        }
    }

    /// The calls that the sentry does not serve by itself.
    pub(crate) fn system_call(
        &self,
        task: &mut Task,
        number: i64,
        arguments: [u64; 6],
    ) -> CallResult {
        let [a, b, c, d, e, f] = arguments;
        let (fd, here) = (int(a), libc::AT_FDCWD);
        match number {
            libc::SYS_readlink => files::readlink(task, &self.program, here, a, [b, c]),
            libc::SYS_readlinkat => files::readlink(task, &self.program, fd, b, [c, d]),
            libc::SYS_getcwd => files::getcwd(task, [a, b]),
            libc::SYS_getdents64 => files::getdents(task, fd, [b, c]),
            libc::SYS_pread64 => files::pread(task, fd, [b, c], d),
            libc::SYS_creat
            | libc::SYS_mkdir
            | libc::SYS_mkdirat
            | libc::SYS_rmdir
            | libc::SYS_unlink
            | libc::SYS_unlinkat
            | libc::SYS_rename
            | libc::SYS_renameat
            | libc::SYS_renameat2 => Err(CallError::Errno(libc::EROFS)),

            libc::SYS_clock_gettime => system::clock_gettime(task, int(a), b),
            libc::SYS_clock_getres => system::clock_getres(task, int(a), b),
            libc::SYS_clock_nanosleep => system::sleep_until(task, int(a), c),
            libc::SYS_gettimeofday => system::gettimeofday(task, a),
            libc::SYS_time => system::time(task, a),
            libc::SYS_getuid | libc::SYS_geteuid => Ok(rustix::process::geteuid().as_raw().into()),
            libc::SYS_getgid | libc::SYS_getegid => Ok(rustix::process::getegid().as_raw().into()),
            libc::SYS_getrandom => system::getrandom(task, [a, b]),
            libc::SYS_sched_getaffinity => system::sched_getaffinity(task, b, c),
            libc::SYS_sysinfo => system::sysinfo(task, a),
            libc::SYS_uname => system::uname(task, a),

            libc::SYS_socket => tcp::socket(task, int(a), int(b), int(c)),
            libc::SYS_bind => tcp::bind(task, fd, [b, c]),
            libc::SYS_listen => tcp::listen(task, fd, int(b)),
            libc::SYS_accept => tcp::accept(task, fd, [b, c], 0),
            libc::SYS_accept4 => tcp::accept(task, fd, [b, c], int(d)),
            libc::SYS_connect => tcp::connect(task, fd, [b, c]),
            libc::SYS_shutdown => tcp::shutdown(task, fd, int(b)),
            libc::SYS_getsockname => tcp::getsockname(task, fd, [b, c]),
            libc::SYS_getpeername => tcp::getpeername(task, fd, [b, c]),
            libc::SYS_setsockopt => tcp::setsockopt(task, fd, (int(b), int(c)), [d, e]),
            libc::SYS_getsockopt => tcp::getsockopt(task, fd, (int(b), int(c)), [d, e]),
            libc::SYS_sendto => tcp::send(task, fd, [b, c], int(d)),
            libc::SYS_recvfrom => tcp::receive(task, fd, [b, c], int(d), [e, f]),
            _ => Err(NOT_SERVED),
        }
    }
}
