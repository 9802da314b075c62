//! The acceptor: takes runtimes' handshakes and passes each to its container's serving process.
//!
//! Its standard input is the agent's socket, and its standard output closes when the agent ends. It
//! never touches a guest, and never waits for one peer while another could be served.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, ensure};
use pinfork_seccomp::oci::{Handshake, HandshakeReader};
use rustix::net::{RecvFlags, Shutdown};
use rustix::process::geteuid;
use tokio::io::Interest;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{self, JoinHandle};
use tokio::time;
use tracing::{Instrument, Span, error, error_span, warn};

use super::log_limit::LogLimit;
use super::namespace::RuntimeNamespace;
use super::process::{self, ACCEPTOR_NAME};
use super::sockets::{self, Folder};
use super::{old_profile, view};
use crate::devices::DeviceOptions;
use crate::launch::mark::SERVER_NAME;

/// From the first byte. Runtimes send the whole handshake at once.
pub(super) const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Each may hold a megabyte.
const MAX_UNFINISHED: usize = 256;
/// crun connects at `create` and sends after the hooks or at `start`, which may be days later. So
/// a silent connection has no time limit, and there may be one for each container of a node.
const MAX_SILENT: usize = 4096;

/// Returns once the agent has ended and every connection made before that has been dealt with.
pub(super) async fn run(socket: &Path, devices: DeviceOptions) -> anyhow::Result<()> {
    let listener = UnixListener::from_std(process::begin(ACCEPTOR_NAME)?)?;
    let lifeline = net::UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    lifeline.set_nonblocking(true)?;
    let lifeline = UnixStream::from_std(lifeline)?;
    let log = LogLimit::new();
    let acceptor = Arc::new(Acceptor {
        socket: socket.to_owned(),
        devices,
        folder: Folder::open(socket)?,
        silent: Tasks::new("silent connection", MAX_SILENT),
        unfinished: Tasks::new("unfinished handshake", MAX_UNFINISHED),
    });
    tokio::select! {
        _ = lifeline.readable() => {}
        () = acceptor.accept(&listener, &log) => {}
    }

    // From here on a runtime is refused, and its container does not start.
    rustix::net::shutdown(&listener, Shutdown::Read)?;
    let listener = listener.into_std()?;
    while let Ok((peer, _)) = listener.accept() {
        peer.set_nonblocking(true)?;
        acceptor.admit(UnixStream::from_std(peer)?);
    }
    acceptor.silent.finish().await;
    acceptor.unfinished.finish().await;
    Ok(())
}

#[derive(Debug)]
struct Acceptor {
    socket: PathBuf,
    devices: DeviceOptions,
    folder: Folder,
    silent: Tasks,
    unfinished: Tasks,
}

impl Acceptor {
    async fn accept(self: &Arc<Self>, listener: &UnixListener, log: &LogLimit) {
        loop {
            match listener.accept().await {
                Ok((peer, _)) => self.admit(peer),
                Err(error) => {
                    warn!("cannot accept a connection: {error}");
                    self.silent.drop_oldest();
                    time::sleep(Duration::from_millis(50)).await;
                }
            }
            log.report();
        }
    }

    fn admit(self: &Arc<Self>, peer: UnixStream) {
        let runtime = match identify(&peer) {
            Ok(runtime) => runtime,
            Err(error) => return warn!("refused a connection: {error:#}"),
        };
        let acceptor = self.clone();
        self.silent.start(async move {
            // A peer that leaves without a byte is a deleted container, or a test that we are alive.
            if speaks(&peer).await {
                let mut handshake = Box::pin(acceptor.clone().take_handshake(peer, runtime));
                // One that is all there must not count as unfinished, and risk being pushed out.
                tokio::select! {
                    biased;
                    () = &mut handshake => {}
                    () = std::future::ready(()) => acceptor.unfinished.start(handshake),
                }
            }
        });
    }

    async fn take_handshake(self: Arc<Self>, peer: UnixStream, runtime: RuntimeNamespace) {
        let handshake = match receive(&peer).await {
            Ok(handshake) => handshake,
            Err(error) => {
                let peer = peer.peer_cred().ok().and_then(|peer| peer.pid());
                return warn!(peer, "refused a connection: {error:#}");
            }
        };
        let span = error_span!("container", container = handshake.container_id());
        if let Err(error) = self.pass_on(&handshake, runtime, &span) {
            error!(parent: &span, "it is not served, so restart it: {error:#}");
        }
    }

    fn pass_on(
        self: &Arc<Self>,
        handshake: &Handshake,
        runtime: RuntimeNamespace,
        span: &Span,
    ) -> anyhow::Result<()> {
        let name = self.folder.name_for(handshake);
        let path = self.folder.path(&name);
        // A new container may reuse the id of one whose serving process has not quite ended.
        if !handshake.is_new_container() {
            use io::ErrorKind::{ConnectionRefused, NotFound};
            match sockets::connect(&path).and_then(|server| handshake.send(server)) {
                Err(error) if matches!(error.kind(), ConnectionRefused | NotFound) => {}
                result => return result.context("cannot reach its serving process"),
            }
        }
        // Here, and not in a serving process, since the runtime goes on meanwhile.
        if !handshake.has_current_profile() && view::is_chosen(handshake, &self.devices) {
            span.in_scope(|| old_profile::refuse(handshake, runtime, &self.socket));
            return Ok(());
        }
        let _ = fs::remove_file(&path);
        let started = sockets::listen(&path).and_then(|listener| {
            // Queued first, so that the process needs nothing more from us once it exists.
            handshake.send(sockets::connect(&path)?)?;
            process::command(SERVER_NAME, OwnedFd::from(listener))
                .args(["--serve", &name, "--runtime-namespace", runtime.name()])
                .spawn()
        });
        if started.is_err() {
            sockets::remove_if_stale(&path);
        }
        let mut server = started.context("cannot start a serving process")?;
        let acceptor = self.clone();
        let reap = async move {
            if let Ok(status) = server.wait().await
                && !status.success()
            {
                acceptor.folder.sweep();
                error!("its serving process ended with {status}; restart the container");
            }
        };
        task::spawn(reap.instrument(span.clone()));
        Ok(())
    }
}

/// Tasks that each wait for a peer. Past the limit the oldest is dropped, so that idle peers cannot
/// lock others out.
#[derive(Debug)]
struct Tasks {
    what: &'static str,
    limit: usize,
    running: Mutex<VecDeque<JoinHandle<()>>>,
}

impl Tasks {
    fn new(what: &'static str, limit: usize) -> Self {
        let running = Mutex::default();
        Self {
            what,
            limit,
            running,
        }
    }

    fn running(&self) -> MutexGuard<'_, VecDeque<JoinHandle<()>>> {
        let mut running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        running.retain(|task| !task.is_finished());
        running
    }

    fn start(&self, task: impl Future<Output = ()> + Send + 'static) {
        if self.running().len() >= self.limit {
            self.drop_oldest();
        }
        self.running().push_back(task::spawn(task));
    }

    fn drop_oldest(&self) {
        if let Some(oldest) = self.running().pop_front() {
            oldest.abort();
            warn!("dropped the oldest {} to make room", self.what);
        }
    }

    async fn finish(&self) {
        let running = std::mem::take(&mut *self.running());
        for task in running {
            let _ = task.await;
        }
    }
}

/// Done at once, while the process that connected still exists.
fn identify(peer: &UnixStream) -> anyhow::Result<RuntimeNamespace> {
    let peer = peer.peer_cred()?;
    let uid = peer.uid();
    ensure!(
        uid == geteuid().as_raw() || uid == 0,
        "user {uid} does not own this agent"
    );
    Ok(RuntimeNamespace::of(peer.pid().unwrap_or(0)))
}

/// Waits for the first byte. False if the peer hangs up instead.
async fn speaks(peer: &UnixStream) -> bool {
    let peek = || Ok(rustix::net::recv(peer, &mut [0], RecvFlags::PEEK)?.1);
    (peer.async_io(Interest::READABLE, peek).await).is_ok_and(|count| count > 0)
}

async fn receive(peer: &UnixStream) -> anyhow::Result<Handshake> {
    let mut reader = HandshakeReader::new();
    let step = || (reader.read(peer).transpose()).ok_or(io::ErrorKind::WouldBlock.into());
    let read = time::timeout(HANDSHAKE_TIME, peer.async_io(Interest::READABLE, step));
    let late = || format!("no complete handshake came in {HANDSHAKE_TIME:?}");
    let handshake = read.await.ok().with_context(late)???;
    // Any other descriptor would keep a serving process waiting for ever.
    let link = format!("/proc/self/fd/{}", handshake.listener().as_raw_fd());
    ensure!(
        fs::read_link(link)? == *"anon_inode:seccomp notify",
        "its seccompFd is not a seccomp listener"
    );
    Ok(handshake)
}
