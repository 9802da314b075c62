//! A container whose profile an earlier pinfork merged. That traps other calls, so it cannot be served.

use std::path::Path;

use anyhow::{Context, ensure};
use pinfork_seccomp::oci::Handshake;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tracing::error;

use super::namespace::RuntimeNamespace;

/// `socket` is the agent's.
pub(super) fn cause_and_cure(socket: &Path) -> String {
    format!(
        "its seccomp profile is not of the current format; upgrade that with `pinfork profile \
         --socket {} OLD.json > NEW.json`, and create the container again",
        socket.display()
    )
}

/// For a container that was to see only some devices, or described ones. Left to the kernel, it would
/// see all the real ones. A runtime waits for no answer, so the only refusal is to kill it.
pub(super) fn refuse(container: &Handshake, runtime: RuntimeNamespace, socket: &Path) {
    let why = cause_and_cure(socket);
    match kill(container, runtime) {
        Ok(()) => error!("it is killed, since its devices cannot be chosen: {why}"),
        Err(error) => error!(
            "its NETLINK_RDMA sockets fail, since its devices cannot be chosen and it cannot be \
             killed ({error:#}): {why}"
        ),
    }
}

fn kill(container: &Handshake, runtime: RuntimeNamespace) -> anyhow::Result<()> {
    ensure!(container.is_new_container(), "it was already running");
    ensure!(
        runtime == RuntimeNamespace::Same,
        "its runtime is in another PID namespace"
    );
    let pid = i32::try_from(container.pid()).ok().and_then(Pid::from_raw);
    let process = pidfd_open(pid.context("it has no process")?, PidfdFlags::empty())?;
    // If so, that id may be a stranger's by now.
    ensure!(!has_ended(container), "it has ended");
    Ok(pidfd_send_signal(process, Signal::KILL)?)
}

fn has_ended(container: &Handshake) -> bool {
    let listener = PollFd::from_borrowed_fd(container.listener(), PollFlags::empty());
    poll(&mut [listener], Some(&Timespec::default())) == Ok(1)
}
