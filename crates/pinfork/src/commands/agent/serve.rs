//! One container's serving process, which needs nothing of the agent once it has started.
//!
//! Its standard input is a listening socket, on which the container's handshakes arrive: the first
//! is already queued, and each `exec` brings another.

use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitCode;

use anyhow::Context;
use pinfork_mm::Identity;
use pinfork_provider::{Inventory, Provider};
use pinfork_seccomp::oci::{Handshake, HandshakeReader};
use pinfork_seccomp::{Stop, Supervisor};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tracing::{debug, error, error_span, info, warn};

use super::accept::HANDSHAKE_TIME;
use super::log_limit::LogLimit;
use super::namespace::RuntimeNamespace;
use super::record::{Record, Server};
use super::sockets::{self, Folder};
use super::view::View;
use super::{Args, DESCRIPTION, step_aside};
use super::{old_profile, process};
use crate::evidence::Decision;
use crate::launch::mark::SERVER_NAME;
use crate::{launch, logging};

/// Serves until the container's last process is gone. `name` is our socket's, in the agent's folder.
pub(super) fn serve(args: &Args, name: &str) -> anyhow::Result<ExitCode> {
    let entrance = process::begin(SERVER_NAME)?;
    let first = next_handshake(&entrance).context("--serve is for the agent's own use")?;
    let _span = error_span!("container", container = first.container_id()).entered();
    // Reported here, so that the line names the container.
    let served = serve_container(args, name, &entrance, first).inspect_err(logging::report);
    Ok(served.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}

fn serve_container(
    args: &Args,
    name: &str,
    entrance: &UnixListener,
    first: Handshake,
) -> anyhow::Result<()> {
    let log = LogLimit::new();
    let folder = Folder::open(&args.socket)?;
    let (mut supervisor, server) = prepare(args, &folder, &first)?;
    let record = (args.runtime_namespace == RuntimeNamespace::Same && first.is_new_container())
        .then(|| Record::new(&folder, first.pid(), server))
        .and_then(|made| made.inspect_err(|error| debug!("no record: {error}")).ok());

    supervisor.add_listener(first.into_listener());
    let admit = |supervisor: &mut Supervisor| {
        while let Some(handshake) = next_handshake(entrance) {
            debug!("a process joins");
            supervisor.add_listener(handshake.into_listener());
        }
    };
    while supervisor.serve_until(entrance.as_fd())? == Stop::Readable {
        admit(&mut supervisor);
        log.report();
    }

    // From here on the acceptor is refused and starts another process. What it has sent is still ours.
    rustix::net::shutdown(entrance, rustix::net::Shutdown::Read)?;
    sockets::remove_if_stale(&folder.path(name));
    admit(&mut supervisor);
    supervisor.serve()?;
    if let Some(record) = record {
        record.remove();
    }
    info!("ended");
    Ok(())
}

/// Decides what the container hears, and makes the supervisor that sees to it.
fn prepare(
    args: &Args,
    folder: &Folder,
    container: &Handshake,
) -> anyhow::Result<(Supervisor, Server)> {
    if args.runtime_namespace == RuntimeNamespace::Outside {
        error!(
            "it is left to the kernel, because the agent's PID namespace does not contain its \
             runtime; run the agent in the runtime's PID namespace"
        );
        return leave_to_kernel();
    }
    if !container.has_current_profile() {
        warn!(
            "it is left to the kernel, because {}",
            old_profile::cause_and_cure(&args.socket)
        );
        return leave_to_kernel();
    }
    let view = View::of(
        container,
        args.runtime_namespace,
        &args.devices,
        &folder.path(DESCRIPTION),
    );
    let decision = args.evidence.decide(step_aside(view.is_chosen));
    if let Ok(Decision::Kernel) = decision {
        info!("stepping aside, since copy-on-fork is unconfirmed and the kernel says 1");
        return leave_to_kernel();
    }
    let devices = view.devices.inventory().devices().len();
    let (provider, supervisor) = launch::supervisor_of(view.devices)?;
    // The container is already running, so even --require-copy-on-fork can only answer 0.
    if let Err(error) = decision.and_then(|decision| decision.give_to(&provider)) {
        warn!(
            "answering COPY_ON_FORK=0, whatever the kernel says, since a running container cannot \
             be refused: {error:#}"
        );
    }
    let copy_on_fork = provider.evidence()?.is_some();
    info!(devices, copy_on_fork, "serving");
    Ok((supervisor, Server::Answers(copy_on_fork)))
}

/// The calls are trapped all the same, so there must be a supervisor that lets them continue.
fn leave_to_kernel() -> anyhow::Result<(Supervisor, Server)> {
    let mut supervisor = Supervisor::new(Provider::new(&Identity::HOST, Inventory::no_devices()))?;
    supervisor.step_aside();
    Ok((supervisor, Server::StepsAside))
}

/// `None` once no more are queued. Connections that bring none only test whether we are alive.
fn next_handshake(entrance: &UnixListener) -> Option<Handshake> {
    loop {
        let (acceptor, _) = entrance.accept().ok()?;
        if let Some(handshake) = receive(&acceptor) {
            return Some(handshake);
        }
    }
}

/// The acceptor sends as soon as it has connected, so this hardly ever waits.
fn receive(acceptor: &UnixStream) -> Option<Handshake> {
    let mut reader = HandshakeReader::new();
    let limit = Timespec::try_from(HANDSHAKE_TIME).ok()?;
    loop {
        if let Some(handshake) = reader.read(acceptor).ok()? {
            return Some(handshake);
        }
        if poll(&mut [PollFd::new(acceptor, PollFlags::IN)], Some(&limit)) == Ok(0) {
            return None;
        }
    }
}
