//! One container's serving process, which needs nothing of the agent once it has started.
//!
//! Its standard input is a listening socket, on which the container's handshakes arrive: the first
//! is already queued, and each `exec` brings another.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::Context;
use pinfork_provider::{Inventory, Provider};
use pinfork_seccomp::oci::{Handshake, HandshakeReader};
use pinfork_seccomp::{Stop, Supervisor};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tracing::{debug, error_span, info, warn};

use super::accept::HANDSHAKE_TIME;
use super::log_limit::LogLimit;
use super::sockets::{self, Folder};
use super::{Args, DESCRIPTION, view};
use crate::devices::Devices;
use crate::logging;

/// Serves until the container's last process is gone. `name` is our socket's, in the agent's folder.
pub(super) fn serve(args: &Args, name: &str) -> anyhow::Result<ExitCode> {
    // Out of reach of signals to the agent's terminal and process group.
    let _ = rustix::process::setsid();
    // Otherwise `ps` would call this "exe".
    let _ = rustix::thread::set_name(c"pinfork-serve");
    let entrance = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let first: Handshake =
        next_handshake(&entrance).context("--serve is for the agent's own use")?;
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
    let log = Rc::new(LogLimit::new());
    let folder = Folder::open(&args.socket)?;

    let (inventory, mut mirror): (Inventory, Option<Devices>) = match args.devices.mirrors_host() {
        true => {
            let mirror: Option<Devices> = view::of_host(&args.devices, &first);
            (
                mirror.as_ref().map(Devices::inventory).unwrap_or_default(),
                mirror,
            )
        }
        false => (
            view::of_description(&folder.path(DESCRIPTION), &first),
            None,
        ),
    };
    let devices: usize = inventory.devices().len();
    let provider = Provider::new(inventory);
    // The container is already running, so even --require-copy-on-fork can only answer 0.
    if let Err(error) = args.evidence.give_to(&provider) {
        warn!("answering COPY_ON_FORK=0, since a running container cannot be refused: {error:#}");
    }
    info!(
        devices,
        copy_on_fork = provider.evidence()?.is_some(),
        "serving"
    );

    let mut supervisor = Supervisor::new(provider)?;
    let reporter: Rc<LogLimit> = log.clone();
    supervisor.before_request(move |provider, request| {
        reporter.report();
        if let Some(mirror) = &mut mirror {
            mirror.refresh(provider, request);
        }
    });
    supervisor.add_listener(first.into_listener());
    let admit = |supervisor: &mut Supervisor| {
        while let Some(handshake) = next_handshake(entrance) {
            debug!("a process joins");
            supervisor.add_listener(handshake.into_listener());
        }
    };
    while supervisor.serve_until(entrance.as_fd())? == Stop::Readable {
        admit(&mut supervisor);
    }

    // From here on the agent is refused and starts another process. What it has sent is still ours.
    rustix::net::shutdown(entrance, rustix::net::Shutdown::Read)?;
    sockets::remove_if_stale(&folder.path(name));
    admit(&mut supervisor);
    supervisor.serve()?;
    info!("ended");
    Ok(())
}

/// `None` once no more are queued. Connections that bring none only test whether we are alive.
fn next_handshake(entrance: &UnixListener) -> Option<Handshake> {
    loop {
        let (agent, _) = entrance.accept().ok()?;
        if let Some(handshake) = receive(&agent) {
            return Some(handshake);
        }
    }
}

/// The agent sends as soon as it has connected, so this hardly ever waits.
fn receive(agent: &UnixStream) -> Option<Handshake> {
    let (mut reader, patience) = (
        HandshakeReader::new(),
        Timespec::try_from(HANDSHAKE_TIME).ok()?,
    );
    loop {
        if let Some(handshake) = reader.read(agent).ok()? {
            return Some(handshake);
        }
        if poll(&mut [PollFd::new(agent, PollFlags::IN)], Some(&patience)) == Ok(0) {
            return None;
        }
    }
}
