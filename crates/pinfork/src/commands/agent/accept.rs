//! The agent proper: takes runtimes' handshakes and passes each to its container's serving process.
//!
//! It never touches a guest, and nothing that it does for one peer can block.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{self, SocketAddr, UnixDatagram};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io};

use anyhow::{Context, ensure};
use pinfork_seccomp::oci::{Handshake, HandshakeReader};
use rustix::process::geteuid;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{self, JoinHandle};
use tokio::time;
use tracing::{Instrument, Span, error, error_span, info, warn};

use super::log_limit::LogLimit;
use super::sockets::{self, Folder};

/// Runtimes send the whole handshake at once, right after they connect.
pub(super) const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Past this many unfinished handshakes the oldest is dropped, so idle peers cannot lock others out.
const MAX_PENDING: usize = 256;

#[derive(Debug)]
pub(super) struct Agent {
    pub(super) folder: Folder,
    /// The command line of a serving process, less `--serve`.
    pub(super) arguments: Vec<OsString>,
}

impl Agent {
    /// Returns on SIGTERM or SIGINT. Serving processes carry on.
    pub(super) async fn run(
        self: Arc<Self>,
        listener: net::UnixListener,
        log: &LogLimit,
    ) -> io::Result<()> {
        let listener = UnixListener::from_std(listener)?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut pending: VecDeque<JoinHandle<()>> = VecDeque::new();
        if let Err(error) = tell_systemd() {
            warn!("cannot tell systemd that the agent is ready: {error}");
        }
        info!("listening");
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            };
            log.report();
            pending.retain(|handshake| !handshake.is_finished());
            if (accepted.is_err() || pending.len() == MAX_PENDING)
                && let Some(oldest) = pending.pop_front()
            {
                oldest.abort();
                warn!("dropped the oldest unfinished handshake to make room");
            }
            match accepted {
                Ok((peer, _)) => pending.push_back(task::spawn(self.clone().admit(peer))),
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    time::sleep(Duration::from_millis(50)).await;
                }
            }
            // A handshake that has already arrived is finished before it can count as pending.
            task::yield_now().await;
        }
        // A runtime does not wait for an answer, so what is queued belongs to running containers.
        rustix::net::shutdown(&listener, rustix::net::Shutdown::Read)?;
        let listener: net::UnixListener = listener.into_std()?;
        while let Ok((peer, _)) = listener.accept() {
            peer.set_nonblocking(true)?;
            pending.push_back(task::spawn(self.clone().admit(UnixStream::from_std(peer)?)));
        }
        let finish = async {
            for handshake in pending {
                let _ = handshake.await;
            }
        };
        task::yield_now().await;
        let _ = time::timeout(Duration::from_secs(1), finish).await;
        Ok(())
    }

    async fn admit(self: Arc<Self>, peer: UnixStream) {
        let pid: Option<i32> = peer.peer_cred().ok().and_then(|peer| peer.pid());
        let handshake: Handshake = match receive(peer).await {
            Ok(handshake) => handshake,
            Err(error) => return warn!(peer = pid, "refused a connection: {error:#}"),
        };
        let span = error_span!("container", container = handshake.container_id());
        if let Err(error) = self.pass_on(&handshake, &span) {
            error!(parent: &span, "its trapped calls will fail with ENOSYS: {error:#}");
        }
    }

    fn pass_on(self: &Arc<Self>, handshake: &Handshake, span: &Span) -> anyhow::Result<()> {
        let name: String = self.folder.name_for(handshake);
        let path: PathBuf = self.folder.path(&name);
        // A new container may reuse the id of one whose serving process has not quite ended.
        if !handshake.is_new_container() {
            use io::ErrorKind::{ConnectionRefused, NotFound};
            match sockets::connect(&path).and_then(|server| handshake.send(server)) {
                Err(error) if matches!(error.kind(), ConnectionRefused | NotFound) => {}
                result => return result.context("cannot reach its serving process"),
            }
        }
        let _ = fs::remove_file(&path);
        let started: io::Result<Child> = sockets::listen(&path).and_then(|listener| {
            // Queued first, so that the process needs nothing more from us once it exists.
            handshake.send(sockets::connect(&path)?)?;
            self.start(&name, listener.into())
        });
        if started.is_err() {
            sockets::remove_if_stale(&path);
        }
        let mut server: Child = started.context("cannot start a serving process")?;
        let agent: Arc<Self> = self.clone();
        let reap = async move {
            if let Ok(status) = server.wait().await
                && !status.success()
            {
                sockets::remove_if_stale(&agent.folder.path(&name));
                error!("its serving process ended with {status}; restart the container");
            }
        };
        task::spawn(reap.instrument(span.clone()));
        Ok(())
    }

    fn start(&self, name: &str, listener: OwnedFd) -> io::Result<Child> {
        // This very program, even if an upgrade has replaced its file.
        Command::new("/proc/self/exe")
            .arg0("pinfork")
            .args(&self.arguments)
            .args(["--serve", name])
            .env_remove("NOTIFY_SOCKET")
            .stdin(listener)
            .stdout(Stdio::null())
            .spawn()
    }
}

async fn receive(peer: UnixStream) -> anyhow::Result<Handshake> {
    let uid: u32 = peer.peer_cred()?.uid();
    ensure!(
        uid == geteuid().as_raw() || uid == 0,
        "user {uid} does not own this agent"
    );
    let mut reader = HandshakeReader::new();
    let mut step = || (reader.read(&peer).transpose()).ok_or(io::ErrorKind::WouldBlock.into());
    let read = async {
        // Usually it is all there, and need not wait for the reactor to notice.
        match step() {
            Err(_) => peer.async_io(Interest::READABLE, step).await,
            done => done,
        }
    };
    let late = || format!("no complete handshake came in {HANDSHAKE_TIME:?}");
    let handshake: Handshake = time::timeout(HANDSHAKE_TIME, read)
        .await
        .ok()
        .with_context(late)???;
    // Any other descriptor would keep a serving process waiting for ever.
    let kind: PathBuf = fs::read_link(format!(
        "/proc/self/fd/{}",
        handshake.listener().as_raw_fd()
    ))?;
    ensure!(
        kind == *"anon_inode:seccomp notify",
        "its seccompFd is not a seccomp listener"
    );
    Ok(handshake)
}

/// sd_notify(3), so that units ordered after ours start only once containers can.
fn tell_systemd() -> io::Result<()> {
    let Some(path) = env::var_os("NOTIFY_SOCKET") else {
        return Ok(());
    };
    let address: SocketAddr = match path.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(&path)?,
    };
    UnixDatagram::unbound()?
        .send_to_addr(b"READY=1", &address)
        .map(drop)
}
