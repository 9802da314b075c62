//! The processes that an agent starts. Each is this program again, under a name of its own.

use std::env;
use std::ffi::{CStr, OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::process::Stdio;

use anyhow::Context;
use nix::sys::signal::{SigSet, Signal};
use tokio::process::Command;

/// Takes the runtimes' handshakes. There is one for each agent.
pub(super) const ACCEPTOR_NAME: &CStr = c"pinfork-accept";

/// Starts the process `name` with the agent's options. Its standard input is `listener`.
pub(super) fn command(name: &CStr, listener: impl Into<Stdio>) -> Command {
    let mut options: Vec<OsString> = env::args_os().skip(1).collect();
    options.pop_if(|last| last == "--" || last == "--accept");
    // This very program, even if an upgrade has replaced its file.
    let mut command = Command::new("/proc/self/exe");
    command
        .arg0(OsStr::from_bytes(name.to_bytes()))
        .args(options)
        .env_remove("NOTIFY_SOCKET")
        .stdin(listener)
        .stdout(Stdio::null());
    command
}

/// What a process started by [`command`] does first. Returns its listener.
///
/// Containers depend on it, so it ignores what is meant for the agent: signals to a terminal, to a
/// process group, or to every process whose name has "pinfork" in it.
pub(super) fn begin(name: &CStr) -> anyhow::Result<UnixListener> {
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    (listener.local_addr()).context("--accept and --serve are for the agent's own use")?;
    use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    // Blocked and not handled, so that our own children are safe from their first moment.
    SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM]).thread_block()?;
    let _ = rustix::process::setsid();
    // Otherwise `ps` would call this "exe".
    let _ = rustix::thread::set_name(name);
    Ok(listener)
}
