//! The usual way to launch: the supervisor becomes an orphan, and this process becomes the command.

use std::convert::Infallible;
use std::ffi::OsString;
use std::os::fd::AsFd;

use anyhow::Context;
use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::wait::{WaitStatus, waitpid};
use pinfork_seccomp::Supervisor;
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::mark::SERVER_NAME;
use super::{
    FAILED, become_guest, become_supervisor, channel, finish_with, fork, leave_job, release_stderr,
    sys,
};

pub(super) fn launch(
    mut supervisor: Supervisor,
    command: &[OsString],
) -> anyhow::Result<Infallible> {
    let (guest_end, supervisor_end) = channel()?;
    // It is also how `mark` finds the command's supervisor.
    let command_exit = pidfd_open(getpid(), PidfdFlags::empty()).context("cannot open a pidfd")?;

    let Some(go_between) = fork()? else {
        finish_with(|| {
            // Here, since the command waits for this process and may signal its group at once.
            leave_job()?;
            prctl::set_name(SERVER_NAME)?;
            if fork()?.is_some() {
                return Ok(());
            }
            drop(guest_end);
            become_supervisor(&mut supervisor, supervisor_end)?;
            supervisor.serve_until(command_exit.as_fd())?;
            release_stderr()?;
            Ok(supervisor.serve()?)
        })
    };
    drop(supervisor_end);
    match waitpid(go_between, None) {
        // There is no status to collect if we inherited an ignored SIGCHLD.
        Ok(WaitStatus::Exited(_, 0)) | Err(Errno::ECHILD) => {}
        _ => sys::exit_now(FAILED.into()),
    }
    sys::discard_pending_sigchld();
    become_guest(&guest_end, command)
}
