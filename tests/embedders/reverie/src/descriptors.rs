//! Descriptors for objects that live in the tracer.
//!
//! Each is a real Unix socket in the guest, so `dup`, `fork`, `exec`, `close`, `fstat` and `poll`
//! are the host's. The tracer knows it by its inode, and makes it readable by sending it a byte.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use reverie::syscalls::{Recvfrom, Socket};
use reverie::{Errno, Guest, Pid, Tool};
use rustix::event::PollFlags;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

/// The objects, by the inode of the guest's socket.
pub struct Descriptors<T>(Mutex<HashMap<u64, Arc<Entry<T>>>>);

struct Entry<T> {
    object: Mutex<T>,
    bell: Arc<Bell>,
}

/// The tracer's way to the guest's socket, which does not keep that open.
struct Bell {
    sender: UnixDatagram,
    address: SocketAddr,
}

/// A descriptor that a call is made on.
pub struct File<T> {
    pub number: i32,
    copy: UnixDatagram,
    entry: Arc<Entry<T>>,
}

impl<T> Default for Descriptors<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Descriptors<T> {
    pub async fn open<G: Guest<impl Tool>>(
        &self,
        guest: &mut G,
        object: T,
        close_on_exec: bool,
    ) -> Result<File<T>, reverie::Error> {
        let kind =
            SocketType::DGRAM.as_raw() | (SocketFlags::CLOEXEC.bits() * close_on_exec as u32);
        let socket = Socket::new().with_family(AddressFamily::UNIX.as_raw().into());
        let number = guest.inject_with_retry(socket.with_type(kind as i32));
        let number = number.await? as i32;
        Ok(self.insert(guest.pid(), number, object)?)
    }

    fn insert(&self, pid: Pid, number: i32, object: T) -> io::Result<File<T>> {
        let (inode, copy) = copy(pid, number)?;
        // With no name given, Linux picks one.
        net::bind(&copy, &net::SocketAddrUnix::new_unnamed())?;
        let (sender, address) = (UnixDatagram::unbound()?, copy.local_addr()?);
        let (object, bell) = (Mutex::new(object), Arc::new(Bell { sender, address }));
        let entry = Arc::new(Entry { object, bell });
        self.open_entries().insert(inode, entry.clone());
        Ok(File {
            number,
            copy,
            entry,
        })
    }

    pub fn get(&self, pid: Pid, number: i32) -> Option<File<T>> {
        let entries = Some(self.open_entries()).filter(|entries| !entries.is_empty())?;
        let (inode, copy) = copy(pid, number).ok()?;
        let entry = entries.get(&inode)?.clone();
        Some(File {
            number,
            copy,
            entry,
        })
    }

    /// Drops the objects whose last descriptor was closed, which took its name away.
    fn open_entries(&self) -> MutexGuard<'_, HashMap<u64, Arc<Entry<T>>>> {
        let mut entries = self.0.lock().unwrap();
        entries.retain(|_, entry| entry.bell.sender.connect_addr(&entry.bell.address).is_ok());
        entries
    }
}

/// The inode and a copy of a guest's socket.
fn copy(pid: Pid, number: i32) -> io::Result<(u64, UnixDatagram)> {
    let path = format!("/proc/{pid}/fd/{number}");
    let status = rustix::fs::stat(path)?;
    if !rustix::fs::FileType::from_raw_mode(status.st_mode).is_socket() {
        return Err(rustix::io::Errno::NOTSOCK.into());
    }
    let pid = rustix::process::Pid::from_raw(pid.as_raw()).ok_or(rustix::io::Errno::SRCH)?;
    let process = pidfd_open(pid, PidfdFlags::empty())?;
    let copy: OwnedFd = pidfd_getfd(process, number, PidfdGetfdFlags::empty())?;
    Ok((status.st_ino, copy.into()))
}

impl<T> File<T> {
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.entry.object.lock().unwrap()
    }

    /// It makes the descriptor readable.
    pub fn waker(&self) -> Waker {
        self.entry.bell.clone().into()
    }

    /// Makes the descriptor readable if `poll` reports input or an error, and otherwise not.
    pub fn show(&self, poll: impl FnOnce() -> i16) {
        while net::recv(&self.copy, &mut [0], RecvFlags::DONTWAIT).is_ok() {}
        if poll().cast_unsigned() & (PollFlags::IN | PollFlags::ERR).bits() != 0 {
            self.entry.bell.wake_by_ref();
        }
    }

    /// Blocks the guest's thread until the descriptor is readable, and says for how long. The error
    /// is what Linux makes of a signal.
    pub async fn sleep<G: Guest<impl Tool>>(
        &self,
        guest: &mut G,
        timeout: Option<Duration>,
    ) -> Result<Duration, Errno> {
        self.copy.set_read_timeout(timeout).or(Err(Errno::EIO))?;
        let peek = Recvfrom::new().with_flags(RecvFlags::PEEK.bits() as i32);
        let start = Instant::now();
        match guest.inject(peek.with_fd(self.number)).await {
            Ok(_) | Err(Errno::EAGAIN) => Ok(start.elapsed()),
            Err(errno) => Err(errno),
        }
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        // If this fails, the socket is full of such bytes, or closed.
        let _ = net::send(&self.sender, &[0], SendFlags::DONTWAIT);
    }
}
