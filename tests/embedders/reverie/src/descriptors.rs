//! Descriptors for files that live in the tracer.
//!
//! Each is a real Unix socket in the guest, so `dup`, `fork`, `exec`, `close`, `fstat` and `poll`
//! are the host's. The tracer knows it by its inode, and makes it readable by sending it a byte.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use pinfork_sandbox::File;
use reverie::syscalls::{Recvfrom, Socket};
use reverie::{Errno, Guest, Pid, Tool};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFlags, epoll};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::process::{PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

pub struct Descriptors {
    /// By the inode of the guest's socket.
    entries: Mutex<HashMap<u64, Arc<Entry>>>,
    /// Watches the readiness of every file.
    epoll: OwnedFd,
}

/// A file, and the tracer's way to the guest's socket, which does not keep that open.
struct Entry {
    file: File,
    sender: UnixDatagram,
    address: SocketAddr,
    /// Held from a look at the file until the guest's socket shows what was seen.
    showing: Mutex<()>,
}

/// A descriptor that a call is made on, with the tracer's copy of it.
struct Open {
    number: i32,
    copy: UnixDatagram,
    entry: Arc<Entry>,
}

/// One system call's view of its process's descriptors.
pub struct Task<'a> {
    descriptors: &'a Descriptors,
    pid: Pid,
    used: OnceCell<Open>,
    /// A new file, and whether to close it on exec. Only the guest can give it a number.
    installed: Option<(File, bool)>,
}

impl Descriptors {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            entries: Mutex::default(),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
        })
    }

    pub fn task(&self, pid: Pid) -> Task<'_> {
        Task {
            descriptors: self,
            pid,
            used: OnceCell::new(),
            installed: None,
        }
    }

    /// Shows guests the input that comes between their calls, as monitor events do. It never returns.
    pub fn watch(&self) {
        let mut events = Vec::with_capacity(16);
        loop {
            let _ = epoll::wait(&self.epoll, spare_capacity(&mut events), None);
            for event in events.drain(..) {
                let entry = self.entries.lock().unwrap().get(&event.data.u64()).cloned();
                if let Some(entry) = entry {
                    entry.show(None);
                }
            }
        }
    }

    fn insert(&self, pid: Pid, number: i32, file: File) -> io::Result<()> {
        let (inode, copy) = copy(pid, number)?;
        // With no name given, Linux picks one.
        net::bind(&copy, &net::SocketAddrUnix::new_unnamed())?;
        let entry = Arc::new(Entry {
            file,
            sender: UnixDatagram::unbound()?,
            address: copy.local_addr()?,
            showing: Mutex::default(),
        });
        entry.sender.connect_addr(&entry.address)?;
        self.open_entries().insert(inode, entry.clone());
        let (data, edges) = (epoll::EventData::new_u64(inode), epoll::EventFlags::ET);
        let readiness = entry.file.readiness()?;
        Ok(epoll::add(
            &self.epoll,
            readiness,
            data,
            epoll::EventFlags::IN | edges,
        )?)
    }

    fn get(&self, pid: Pid, number: i32) -> Option<Open> {
        let entries = Some(self.open_entries()).filter(|entries| !entries.is_empty())?;
        let (inode, copy) = copy(pid, number).ok()?;
        let entry = entries.get(&inode)?.clone();
        Some(Open {
            number,
            copy,
            entry,
        })
    }

    /// Drops the files whose last descriptor was closed, which took its name away.
    fn open_entries(&self) -> MutexGuard<'_, HashMap<u64, Arc<Entry>>> {
        let mut entries = self.entries.lock().unwrap();
        entries.retain(|_, entry| entry.sender.connect_addr(&entry.address).is_ok());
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

impl Entry {
    /// Makes the guest's socket readable if the file has input or an error. With a `copy` of that
    /// socket, it otherwise makes it not so.
    fn show(&self, copy: Option<&UnixDatagram>) {
        let _showing = self.showing.lock().unwrap();
        if let Some(copy) = copy {
            while net::recv(copy, &mut [0], RecvFlags::DONTWAIT).is_ok() {}
        }
        if self.file.poll().cast_unsigned() & (PollFlags::IN | PollFlags::ERR).bits() != 0 {
            // If this fails, the socket is full of such bytes, or closed.
            let _ = net::send(&self.sender, &[0], SendFlags::DONTWAIT);
        }
    }
}

impl pinfork_sandbox::Task for Task<'_> {
    fn pid(&self) -> u32 {
        self.pid.as_raw().cast_unsigned()
    }

    /// [`finish`](Self::finish) gives the guest the real number.
    fn install(&mut self, file: File, close_on_exec: bool) -> Result<i32, pinfork_sandbox::Errno> {
        self.installed = Some((file, close_on_exec));
        Ok(0)
    }

    fn file(&self, number: i32) -> Option<File> {
        let open = self.descriptors.get(self.pid, number)?;
        Some(self.used.get_or_init(|| open).entry.file.clone())
    }

    fn close(&mut self, _: i32) {
        self.installed = None;
    }
}

impl Task<'_> {
    /// Makes the descriptor that the call used as readable as its file is.
    pub fn show_readiness(&self) {
        if let Some(open) = self.used.get() {
            open.entry.show(Some(&open.copy));
        }
    }

    /// What the call returns: `result`, or the number of the file that it has opened.
    pub async fn finish<G: Guest<impl Tool>>(
        self,
        guest: &mut G,
        result: u64,
    ) -> Result<i64, reverie::Error> {
        let Some((file, close_on_exec)) = self.installed else {
            return Ok(result.cast_signed());
        };
        let kind =
            SocketType::DGRAM.as_raw() | (SocketFlags::CLOEXEC.bits() * close_on_exec as u32);
        let socket = Socket::new().with_family(AddressFamily::UNIX.as_raw().into());
        let number = guest.inject_with_retry(socket.with_type(kind as i32));
        let number = number.await?;
        self.descriptors.insert(self.pid, number as i32, file)?;
        Ok(number)
    }

    /// Blocks the guest's thread until the descriptor that the call used is readable. The error is
    /// what Linux makes of a signal.
    pub async fn sleep<G: Guest<impl Tool>>(
        &mut self,
        guest: &mut G,
        timeout: Option<Duration>,
    ) -> Result<(), Errno> {
        let open = self.used.take().ok_or(Errno::EBADF)?;
        open.copy.set_read_timeout(timeout).or(Err(Errno::EIO))?;
        let peek = Recvfrom::new().with_flags(RecvFlags::PEEK.bits() as i32);
        match guest.inject(peek.with_fd(open.number)).await {
            Ok(_) | Err(Errno::EAGAIN) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}
