//! Starts a command under the filter, with a supervisor in a process of its own.
//!
//! As a rule we [`detach`] the supervisor and then become the command, as `env` does, so that its
//! process id, signals, terminal and exit status need no imitating. Where that cannot work we stay
//! between the caller and the command, and [`relay`] them.

mod detach;
pub(crate) mod mark;
mod relay;
mod sys;

use std::cell::RefCell;
use std::convert::Infallible;
use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;

use anyhow::Context;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType};
use nix::sys::{prctl, signal::SigSet};
use nix::unistd::{self, Pid};
use pinfork_devices::Devices;
use pinfork_mm::Identity;
use pinfork_provider::Provider;
use pinfork_seccomp::Supervisor;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use crate::logging::report;

/// The exit statuses of `env` for its own failures.
pub(crate) const FAILED: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// A provider of `devices`, and its supervisor, which keeps them up to date.
pub(crate) fn supervisor_of(devices: Devices) -> anyhow::Result<(Provider, Supervisor)> {
    let provider = Provider::new(&Identity::HOST, devices.inventory());
    let mut supervisor = Supervisor::new(provider.clone())?;
    let events = devices.events().map(|events| events.try_clone_to_owned());
    let devices = Rc::new(RefCell::new(devices));
    if let Some(events) = events {
        let devices = devices.clone();
        supervisor.watch(events?, move |provider| {
            devices.borrow_mut().update(provider)
        })?;
    }
    supervisor
        .before_request(move |provider, request| devices.borrow_mut().refresh(provider, request));
    Ok((provider, supervisor))
}

/// Returns only on a failure before the command was started.
pub(crate) fn serve(supervisor: Supervisor, command: &[OsString]) -> anyhow::Result<Infallible> {
    // Orphans return to an init or a subreaper, so the command would find a detached supervisor
    // among its children, and might wait for it forever.
    let adopts_orphans = Pid::this().as_raw() == 1 || prctl::get_child_subreaper() == Ok(true);
    if adopts_orphans || pinfork_seccomp::must_be_ancestor() {
        relay::launch(supervisor, command)
    } else {
        detach::launch(supervisor, command)
    }
}

fn channel() -> anyhow::Result<(OwnedFd, OwnedFd)> {
    let (family, flags) = (AddressFamily::Unix, SockFlag::SOCK_CLOEXEC);
    socket::socketpair(family, SockType::SeqPacket, None, flags)
        .context("cannot make a socket pair")
}

fn fork() -> anyhow::Result<Option<Pid>> {
    sys::fork().context("cannot start a process; check the limit on their number (ulimit -u)")
}

/// Runs `body` as all that is left of this forked process's life.
fn finish_with(body: impl FnOnce() -> anyhow::Result<()>) -> ! {
    let result = body().inspect_err(report);
    sys::exit_now(result.map_or(FAILED.into(), |()| 0))
}

/// Installs the filter, sends its listener over `channel` and executes `command`.
fn become_guest(channel: &OwnedFd, command: &[OsString]) -> anyhow::Result<Infallible> {
    send_listener(channel, pinfork_seccomp::install()?).context("cannot reach the supervisor")?;
    mark::set();
    execute(command)
}

fn send_listener(channel: &OwnedFd, listener: OwnedFd) -> rustix::io::Result<()> {
    let listener = [listener.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&listener));
    sendmsg(
        channel,
        &[IoSlice::new(&[0])],
        &mut control,
        SendFlags::NOSIGNAL,
    )
    .map(drop)
}

/// `None` if the sender left without sending one.
fn receive_listener(channel: &OwnedFd) -> rustix::io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(
        channel,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        RecvFlags::CMSG_CLOEXEC,
    )?;
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut listeners) => listeners.next(),
        _ => None,
    }))
}

/// Becomes `command`, as `env` does.
pub(crate) fn execute(command: &[OsString]) -> anyhow::Result<Infallible> {
    let arguments = command.iter().map(|word| CString::new(word.as_bytes()));
    let arguments: Vec<CString> = arguments.collect::<Result<_, _>>()?;
    let program = arguments.first().context("there is no command")?;
    sys::restore_inheritance();
    let Err(errno) = unistd::execvp(program, &arguments);
    tracing::error!("cannot run {}: {}", program.to_string_lossy(), errno.desc());
    sys::exit_now(match errno {
        Errno::ENOENT => NOT_FOUND.into(),
        _ => CANNOT_EXECUTE.into(),
    })
}

/// A supervisor hears no signal, since a job that is told to end may need its sockets to do so.
fn leave_job() -> nix::Result<()> {
    SigSet::all().thread_block()?;
    unistd::setsid().map(drop)
}

/// Makes this forked process the supervisor of the guest at the other end of `channel`.
///
/// It must last as long as any guest does, yet keep nothing of the caller's alive: no pipe, terminal
/// or mount.
fn become_supervisor(supervisor: &mut Supervisor, channel: OwnedFd) -> anyhow::Result<()> {
    unistd::chdir("/")?;
    release_all_but_stderr()?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    // None comes from a guest that failed to install the filter, and has said why.
    if let Some(listener) = receive_listener(&channel)? {
        supervisor.add_listener(listener);
    }
    Ok(())
}

/// A pipe that the command closes must end then, so it alone may hold what the caller gave us.
fn release_all_but_stderr() -> anyhow::Result<()> {
    let null = null()?;
    unistd::dup2_stdin(&null)?;
    unistd::dup2_stdout(&null)?;
    sys::close_inherited().context("cannot close inherited descriptors")
}

/// Once the command has ended, whoever reads its standard error must not wait for us.
fn release_stderr() -> anyhow::Result<()> {
    Ok(unistd::dup2_stderr(null()?)?)
}

fn null() -> anyhow::Result<File> {
    // A root file system may have no /dev. Any descriptor that leads nowhere will do.
    let null = File::options().read(true).write(true).open("/dev/null");
    Ok(null.or_else(|_| File::open("/"))?)
}
