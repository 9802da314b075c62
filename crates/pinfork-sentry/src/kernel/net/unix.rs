//! The names of Unix sockets, and the files that travel through them.
//!
//! Whatever name a guest binds, the host sees an abstract one of the sentry's making. So no name of
//! the host's can be reached.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::event::PollFlags;
use rustix::net::AddressFamily;
use rustix::net::sockopt::socket_peercred;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::rand::{GetRandomFlags, getrandom};

use super::{Socket, sys};
use crate::kernel::Task;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::{OpenFile, poll_host};
use crate::kernel::fs::Creation;

/// What every address starts with. By itself it is that of a socket without a name.
const FAMILY: [u8; 2] = AddressFamily::UNIX.as_raw().to_ne_bytes();
/// Messages with files in them that have been sent and not received.
const MAX_PARCELS: usize = 1024;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Abstract(Vec<u8>),
    /// A file's device and inode.
    File((u64, u64)),
}

pub(super) struct Name {
    /// The whole `sockaddr_un`, for the guest and for the host.
    in_guest: Vec<u8>,
    pub(super) on_host: Vec<u8>,
}

/// Files on their way. The message holds one end of a pipe in their place, and this the other.
struct Parcel {
    files: Vec<Arc<OpenFile>>,
    other_end: OwnedFd,
}

pub(in crate::kernel) struct Unix {
    /// Random, so that no process of the host can take a name first.
    prefix: u64,
    last_number: AtomicU32,
    /// A name lasts as long as the socket that is bound to it.
    names: Mutex<BTreeMap<Key, Weak<Name>>>,
    /// By the inode of each one's pipe.
    parcels: Mutex<BTreeMap<u64, Parcel>>,
}

/// Any process of the host can connect to an abstract name.
pub(super) fn is_from_a_guest(connection: BorrowedFd<'_>) -> bool {
    socket_peercred(connection).is_ok_and(|peer| peer.pid == rustix::process::getpid())
}

impl Unix {
    pub(in crate::kernel) fn new() -> io::Result<Self> {
        let mut prefix = [0; 8];
        getrandom(&mut prefix, GetRandomFlags::empty())?;
        Ok(Self {
            prefix: u64::from_ne_bytes(prefix),
            last_number: AtomicU32::new(0),
            names: Mutex::default(),
            parcels: Mutex::default(),
        })
    }

    pub(super) fn to_guest(&self, on_host: &[u8]) -> Vec<u8> {
        let names = self.names.lock();
        let name = names
            .values()
            .filter_map(Weak::upgrade)
            .find(|name| name.on_host == on_host);
        name.map_or(FAMILY.into(), |name| name.in_guest.clone())
    }

    /// Returns the descriptor that is sent in place of `files`.
    pub(super) fn pack(&self, files: Vec<Arc<OpenFile>>) -> Result<OwnedFd> {
        let (other_end, token) = pipe_with(PipeFlags::CLOEXEC)?;
        let inode = rustix::fs::fstat(&token)?.st_ino;
        let mut parcels = self.parcels.lock();
        require(parcels.len() < MAX_PARCELS, Errno::ETOOMANYREFS)?;
        parcels.insert(inode, Parcel { files, other_end });
        Ok(token)
    }

    /// The parcel stays until the next [`sweep`](Self::sweep), since the guest may only have peeked.
    pub(super) fn unpack(&self, token: OwnedFd) -> Vec<Arc<OpenFile>> {
        let inode = rustix::fs::fstat(token).map(|status| status.st_ino);
        let parcels = self.parcels.lock();
        let parcel = inode.ok().and_then(|inode| parcels.get(&inode));
        parcel
            .map(|parcel| parcel.files.clone())
            .unwrap_or_default()
    }

    /// Lets go of the files of each message that is no longer queued anywhere.
    pub(in crate::kernel) fn sweep(&self) {
        let is_gone = |_: &u64, parcel: &mut Parcel| {
            !poll_host(parcel.other_end.as_fd(), PollFlags::IN).is_empty()
        };
        loop {
            let gone: Vec<_> = self.parcels.lock().extract_if(.., is_gone).collect();
            // Those may be sockets with more in their queues.
            if gone.is_empty() {
                return;
            }
        }
    }
}

/// What follows the family in an address.
fn name_in(address: &[u8]) -> Result<&[u8]> {
    require(
        address.len() <= size_of::<libc::sockaddr_un>(),
        Errno::EINVAL,
    )?;
    address.strip_prefix(&FAMILY).ok_or(Errno::EINVAL)
}

/// The path in a name that is not abstract.
fn path_in(name: &[u8]) -> Option<&Path> {
    let path = name
        .split(|&byte| byte == 0)
        .next()
        .filter(|path| !path.is_empty());
    path.map(|path| Path::new(OsStr::from_bytes(path)))
}

impl Task {
    fn unix_key(&self, name: &[u8]) -> Result<Key> {
        Ok(match path_in(name) {
            Some(path) => Key::File(
                self.find(libc::AT_FDCWD, path, 0)?
                    .node()?
                    .status()?
                    .identity(),
            ),
            None => Key::Abstract(name.into()),
        })
    }

    pub(super) fn find_unix_name(&self, address: &[u8]) -> Result<Arc<Name>> {
        let key = self.unix_key(name_in(address)?)?;
        self.kernel
            .unix
            .names
            .lock()
            .get(&key)
            .and_then(Weak::upgrade)
            .ok_or(Errno::ECONNREFUSED)
    }

    pub(super) fn bind_unix(&self, socket: &Socket, mut in_guest: Vec<u8>) -> Result<()> {
        // A datagram has no connection at which a process of the host could be turned away.
        require(
            socket.kind != libc::SOCK_DGRAM || self.kernel.settings.shares_host,
            Errno::EACCES,
        )?;
        let unix = &self.kernel.unix;
        let mut own_name = socket.name.lock();
        require(own_name.is_none(), Errno::EINVAL)?;
        let number = unix.last_number.fetch_add(1, Relaxed);
        if name_in(&in_guest)?.is_empty() {
            in_guest.extend(format!("\0{number:05x}").bytes());
        }
        if let Some(path) = path_in(name_in(&in_guest)?) {
            match self.create(libc::AT_FDCWD, path, Creation::Socket) {
                Err(Errno::EEXIST) => Err(Errno::EADDRINUSE),
                created => created,
            }?;
            in_guest = [&FAMILY, path.as_os_str().as_bytes(), &[0]].concat();
        }
        let key = self.unix_key(&in_guest[FAMILY.len()..])?;

        let mut names = unix.names.lock();
        names.retain(|_, name| name.strong_count() > 0);
        // The host may give a new file the inode of one that has been removed.
        require(
            matches!(key, Key::File(_)) || !names.contains_key(&key),
            Errno::EADDRINUSE,
        )?;
        let on_host = [
            &FAMILY,
            format!("\0pinfork-sentry/{:x}/{number}", unix.prefix).as_bytes(),
        ]
        .concat();
        sys::bind(socket.fd.as_fd(), &on_host)?;
        let name = Arc::new(Name { in_guest, on_host });
        names.insert(key, Arc::downgrade(&name));
        *own_name = Some(name);
        Ok(())
    }
}
