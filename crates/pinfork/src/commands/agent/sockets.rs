//! The agent's socket, and beside it the folder in which each serving process has one.
//!
//! By those sockets a restarted agent finds every running container.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use pinfork_seccomp::oci::Handshake;
use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use super::record;

/// What `sun_path` holds before its NUL.
const MAX_SOCKET_PATH: usize = 107;
const BACKLOG: i32 = 1024;
/// How long a new agent lets the acceptor of a killed one take to stop listening.
const HANDOVER_TIME: Duration = Duration::from_secs(5);

/// Fails if no socket could have this path.
pub(crate) fn check_path(socket: &Path) -> anyhow::Result<()> {
    ensure!(
        !socket.as_os_str().as_encoded_bytes().ends_with(b"/") && !socket.is_dir(),
        "{} names a folder; give the path of the socket itself, such as /run/pinfork/agent.sock",
        socket.display()
    );
    ensure!(
        socket.as_os_str().len() <= MAX_SOCKET_PATH,
        "{} is too long for a socket; choose a path of at most {MAX_SOCKET_PATH} bytes",
        socket.display()
    );
    Ok(())
}

/// `PATH.d`, which only its owner can enter.
#[derive(Debug)]
pub(super) struct Folder(File);

impl Folder {
    /// Opens the one beside the agent's `socket`, and first makes it and its parents if need be.
    pub(super) fn open(socket: &Path) -> anyhow::Result<Self> {
        let path = socket.with_added_extension("d");
        (DirBuilder::new().recursive(true).mode(0o700).create(&path))
            .with_context(|| format!("cannot make the folder {}", path.display()))?;
        Self::open_existing(socket)
    }

    pub(super) fn open_existing(socket: &Path) -> anyhow::Result<Self> {
        let path = socket.with_added_extension("d");
        let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let folder = rustix::fs::open(&path, flags, Mode::empty())
            .map(File::from)
            .with_context(|| format!("cannot use the folder {}", path.display()))?;
        let status = folder.metadata()?;
        ensure!(
            status.uid() == geteuid().as_raw() && status.mode() & 0o077 == 0,
            "{} is not private to this user; remove it, or choose another --socket",
            path.display()
        );
        Ok(Self(folder))
    }

    /// Through our descriptor, so that it is short enough for a socket however deep the folder is.
    pub(super) fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.0.as_raw_fd()).into()
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = PathBuf> {
        let entries = fs::read_dir(self.path("")).into_iter().flatten().flatten();
        entries.map(|entry| entry.path())
    }

    /// The name of a container's socket, from its id and, since ids may clash, its bundle.
    pub(super) fn name_for(&self, container: &Handshake) -> String {
        let prefix = prefix(container.container_id());
        // For `exec`, crun gives "." as the bundle. The id is then enough if only one has it.
        if !container.is_new_container() && !container.bundle().starts_with('/') {
            let name = |path: PathBuf| Some(path.file_name()?.to_str()?.to_owned());
            let names = self.entries().filter_map(name);
            let mut names = names.filter(|name| name.starts_with(&prefix));
            if let (Some(name), None) = (names.next(), names.next()) {
                return name;
            }
            // Otherwise no guess: ports of its own are better than another container's view.
            return format!("{prefix}{}", container.pid());
        }
        format!("{prefix}{:016x}", hash(container.bundle()))
    }

    /// Removes what serving processes that were killed have left.
    pub(super) fn sweep(&self) {
        for path in self.entries() {
            remove_if_stale(&path);
            record::remove_if_stale(&path);
        }
    }
}

/// What the names of the sockets of all containers with this id begin with.
fn prefix(id: &str) -> String {
    let hint = id.chars().filter(char::is_ascii_alphanumeric).take(12);
    format!("{}.{:016x}.", String::from_iter(hint), hash(id))
}

/// FNV-1a. Later versions must keep it, to find the processes that this one started.
fn hash(text: &str) -> u64 {
    (text.bytes()).fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte: u8| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// The agent's claim on its path, which ends with this value or with the process.
#[derive(Debug)]
pub(super) struct Claim {
    path: PathBuf,
    inode: u64,
}

impl Claim {
    /// Replaces a stale socket, and nothing else. It lasts while `folder` is open.
    pub(super) fn new(path: &Path, folder: &Folder) -> anyhow::Result<(Self, UnixListener)> {
        let shown = path.display();
        // Without the lock, two agents that start together could each find the socket stale.
        match folder.0.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("an agent is already running at {shown}; stop it, or choose another --socket")
            }
            result => result.with_context(|| format!("cannot lock {shown}.d"))?,
        }
        for _ in 0..100 {
            if connect(path).is_err() {
                break;
            }
            thread::sleep(HANDOVER_TIME / 100);
        }
        remove_if_stale(path);
        if let Ok(status) = fs::symlink_metadata(path) {
            let is_socket = status.file_type().is_socket();
            let why = if is_socket {
                "is in use"
            } else {
                "is not a socket"
            };
            bail!("{shown} {why}, so it is left alone; choose another --socket");
        }
        let listener = listen(path).with_context(|| format!("cannot listen on {shown}"))?;
        let inode = fs::symlink_metadata(path)?.ino();
        let path = path.to_owned();
        Ok((Self { path, inode }, listener))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|status| status.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn stream_socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        flags,
        None,
    )?)
}

/// A non-blocking listener, which is private before anyone can connect.
pub(super) fn listen(path: &Path) -> io::Result<UnixListener> {
    let socket = stream_socket()?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// Never waits: if the other side has stopped accepting, that is an error.
pub(super) fn connect(path: &Path) -> io::Result<UnixStream> {
    let socket = stream_socket()?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket.into())
}

/// Removes `path` if it is a socket on which nobody listens.
pub(super) fn remove_if_stale(path: &Path) {
    if fs::symlink_metadata(path).is_ok_and(|status| status.file_type().is_socket())
        && connect(path).is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        let _ = fs::remove_file(path);
    }
}
