//! What `/proc` tells about guests, and whether they are within reach at all.

use std::fs;
use std::io::{IoSliceMut, Read};
use std::os::fd::{OwnedFd, RawFd};

use nix::errno::Errno;
use nix::fcntl::{AtFlags, OFlag, open, openat, readlinkat};
use nix::sys::stat::{FileStat, Mode, fstatat};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::{Error, sys};

const READ: OFlag = OFlag::O_RDONLY.union(OFlag::O_CLOEXEC);

#[derive(Debug)]
pub(crate) struct Procfs {
    root: OwnedFd,
    /// The descriptor folder of the thread that last used one. Walking to it is a good part
    /// of a trap's cost.
    recent_folder: Option<(Pid, OwnedFd)>,
    /// The process that was looked up last. That takes longer than a whole trap.
    recent_process: Option<ProcessIds>,
}

#[derive(Clone, Copy, Debug)]
struct ProcessIds {
    /// As we see it.
    id: Pid,
    /// What `getpid` returns in it, since it may be in a PID namespace below ours.
    own_id: u32,
}

impl Procfs {
    /// Fails where no guest could be served.
    pub(crate) fn open() -> Result<Self, Error> {
        let root = open("/proc", READ, Mode::empty()).map_err(|_| Error::ForeignProc)?;
        if readlinkat(&root, "self") != Ok(Pid::this().to_string().into()) {
            return Err(Error::ForeignProc);
        }
        let (source, mut target) = ([0u8], [0u8]);
        let own = RemoteIoVec {
            base: source.as_ptr().expose_provenance(),
            len: 1,
        };
        let read = process_vm_readv(Pid::this(), &mut [IoSliceMut::new(&mut target)], &[own]);
        if read.is_err() || yama_restriction() > 1 {
            return Err(Error::NoMemoryAccess);
        }
        Ok(Self {
            root,
            recent_folder: None,
            recent_process: None,
        })
    }

    pub(crate) fn is_only_thread(&self, thread: Pid) -> bool {
        // A folder has two links, and one more for each folder in it.
        (self.stat(&format!("{thread}/task"))).is_ok_and(|tasks| tasks.st_nlink == 3)
    }

    /// Whether `thread` leads a process whose parent we are, and so whose end we must wait for.
    pub(crate) fn leads_our_child(&self, thread: Pid) -> bool {
        let status = self.status(thread).unwrap_or_default();
        let id = |name| Some(Pid::from_raw(field(&status, name)?.parse().ok()?));
        id("Tgid:") == Some(thread) && id("PPid:") == Some(Pid::this())
    }

    /// Whether `thread` has no file under `number`. A call in progress may yet have reserved it.
    pub(crate) fn is_free(&self, thread: Pid, number: RawFd) -> nix::Result<bool> {
        // A miss in `/proc` also evicts the entry that `socket_inode` is about to need, and the two
        // are a tenth of a query. But a kernel may lack kcmp, and Docker's profile denies it.
        if let Ok(has_file) = sys::has_file(thread, number) {
            return Ok(!has_file);
        }
        // Not through `recent_folder`, which looks empty if it was that of an earlier thread.
        match readlinkat(&self.root, format!("{thread}/fd/{number}").as_str()) {
            Err(Errno::ENOENT) => Ok(true),
            link => link.map(|_| false),
        }
    }

    /// The inode of the socket that `thread` has open as `fd`, if it is one.
    pub(crate) fn socket_inode(&mut self, thread: Pid, fd: RawFd) -> Option<u64> {
        // Reading the link, unlike following it, never waits for the file system behind it.
        let read = |folder: &OwnedFd| readlinkat(folder, fd.to_string().as_str()).ok();
        let recent = (self.recent_folder.as_ref()).filter(|(recent, _)| *recent == thread);
        let link = recent.and_then(|(_, folder)| read(folder)).or_else(|| {
            let path = format!("{thread}/fd");
            // It may be that we have no descriptor to spare.
            match openat(&self.root, path.as_str(), READ, Mode::empty()) {
                Ok(folder) => read(&self.recent_folder.insert((thread, folder)).1),
                Err(_) => readlinkat(&self.root, format!("{path}/{fd}").as_str()).ok(),
            }
        })?;
        let inode = link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?;
        inode.parse().ok()
    }

    /// What `getpid` returns in `thread`, or 0 if it has ended.
    pub(crate) fn own_process_id(&mut self, thread: Pid) -> u32 {
        let has_thread = |recent: &ProcessIds| {
            let path = format!("{}/task/{thread}", recent.id);
            self.stat(&path).is_ok()
        };
        self.recent_process = self.recent_process.filter(has_thread).or_else(|| {
            let status = self.status(thread)?;
            let ids = field(&status, "NStgid:").or_else(|| field(&status, "Tgid:"))?;
            Some(ProcessIds {
                id: Pid::from_raw(ids.split_whitespace().next()?.parse().ok()?),
                own_id: ids.split_whitespace().last()?.parse().ok()?,
            })
        });
        self.recent_process.map_or(0, |process| process.own_id)
    }

    fn status(&self, thread: Pid) -> Option<String> {
        let path = format!("{thread}/status");
        let file = openat(&self.root, path.as_str(), READ, Mode::empty()).ok()?;
        let mut status = Vec::with_capacity(4096);
        fs::File::from(file).read_to_end(&mut status).ok()?;
        // The guest chooses its name, which need not be UTF-8, but Linux escapes its line breaks.
        Some(String::from_utf8_lossy(&status).into_owned())
    }

    fn stat(&self, path: &str) -> nix::Result<FileStat> {
        fstatat(&self.root, path, AtFlags::empty())
    }
}

/// Whether Yama lets this process reach the memory of its own descendants only.
///
/// The supervisor must then be an ancestor of its guests, and a subreaper so that it stays one
/// when they daemonise. This is the usual case for an ordinary user on Ubuntu.
pub fn must_be_ancestor() -> bool {
    yama_restriction() == 1
}

/// `kernel.yama.ptrace_scope`, or 0 where a capability lifts it.
fn yama_restriction() -> u8 {
    const CAP_SYS_PTRACE: u64 = 1 << 19;
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let capabilities = || -> Option<u64> {
        let status = fs::read("/proc/thread-self/status").ok()?;
        u64::from_str_radix(field(&String::from_utf8_lossy(&status), "CapEff:")?, 16).ok()
    };
    match scope.trim().parse().unwrap_or(0) {
        1 | 2 if capabilities().is_some_and(|set| set & CAP_SYS_PTRACE != 0) => 0,
        scope => scope,
    }
}

fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    let value = status.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim())
}
