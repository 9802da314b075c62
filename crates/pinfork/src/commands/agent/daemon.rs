//! The process that the operator starts and stops. It owns the socket, and keeps an acceptor on it.
//!
//! A runtime does not wait for an answer, so a handshake that dies with its reader leaves a running
//! container unserved. This process therefore reads none. However it ends, its acceptor notices,
//! refuses new connections, and finishes those that were made.

use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::time::Duration;
use std::{env, io};

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{error, info, warn};

use super::process::{self, ACCEPTOR_NAME};

/// Before an acceptor is replaced. Connections wait in the socket's queue meanwhile.
const RESTART_DELAY: Duration = Duration::from_secs(1);

/// Returns on SIGTERM or SIGINT. Serving processes carry on.
pub(super) async fn run(listener: UnixListener) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (_our_end, lifeline) = UnixStream::pair()?;
    let start = || {
        process::command(ACCEPTOR_NAME, OwnedFd::from(listener.try_clone()?))
            .arg("--accept")
            .stdout(OwnedFd::from(lifeline.try_clone()?))
            .spawn()
    };
    let mut acceptor = start().context("cannot start a process")?;
    if let Err(error) = tell_systemd() {
        warn!("cannot tell systemd that the agent is ready: {error}");
    }
    info!("listening");
    loop {
        let status = tokio::select! {
            status = acceptor.wait() => status?,
            _ = terminate.recv() => return Ok(()),
            _ = interrupt.recv() => return Ok(()),
        };
        error!(
            "{ACCEPTOR_NAME:?} ended with {status}, and is started again; restart any container that \
             was starting just now"
        );
        tokio::time::sleep(RESTART_DELAY).await;
        acceptor = start().context("cannot start a process")?;
    }
}

/// sd_notify(3), so that units ordered after ours start only once containers can.
fn tell_systemd() -> io::Result<()> {
    let Some(path) = env::var_os("NOTIFY_SOCKET") else {
        return Ok(());
    };
    let address = match path.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(&path)?,
    };
    UnixDatagram::unbound()?
        .send_to_addr(b"READY=1", &address)
        .map(drop)
}
