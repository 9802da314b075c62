//! What `/proc` tells about a guest's descriptors, and whether guests are within reach at all.

use std::fs;
use std::io::{IoSliceMut, Read};
use std::os::fd::{OwnedFd, RawFd};

use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat, readlinkat};
use nix::sys::stat::{Mode, fstat};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::Error;
use crate::trap::WINDOW;

/// ADDFD replaces whatever has the number that it is told to use. So that the guest's other threads
/// cannot take that number between our check and its use, a guest within this many descriptors of
/// the window gets none in it.
const MARGIN: usize = 128;

const READ: OFlag = OFlag::O_RDONLY.union(OFlag::O_CLOEXEC);

#[derive(Debug)]
pub(crate) struct Procfs {
    root: OwnedFd,
    /// The descriptor folder of the thread that last opened a socket. Walking to it is a good part
    /// of a trap's cost.
    recent: Option<(Pid, OwnedFd)>,
}

impl Procfs {
    /// Fails where no guest could be served.
    pub(crate) fn open() -> Result<Self, Error> {
        let root: OwnedFd = open("/proc", READ, Mode::empty()).map_err(|_| Error::ForeignProc)?;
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
        Ok(Self { root, recent: None })
    }

    /// A number in the window that is free in `thread`, and can be expected to stay so.
    pub(crate) fn free_slot(&mut self, thread: Pid) -> Option<RawFd> {
        let limit: usize = usize::try_from(*WINDOW.start()).ok()? - MARGIN;
        // The folder of a thread that is gone has no entries, even if its id is in use again.
        let count = |folder: &OwnedFd| count_entries(folder, limit).ok().filter(|&n| n > 0);
        let open: usize = match self.folder_of(thread).and_then(count) {
            Some(open) => open,
            None => {
                let path: String = format!("{thread}/fd");
                let folder: OwnedFd =
                    openat(&self.root, path.as_str(), READ, Mode::empty()).ok()?;
                count_entries(&self.recent.insert((thread, folder)).1, limit).ok()?
            }
        };
        let folder: &OwnedFd = self.folder_of(thread).filter(|_| open < limit)?;
        let is_free =
            |fd: &RawFd| readlinkat(folder, fd.to_string().as_str()) == Err(Errno::ENOENT);
        WINDOW.into_iter().find(is_free)
    }

    /// The inode of the socket that `thread` has open as `fd`, if it is one.
    pub(crate) fn socket_inode(&self, thread: Pid, fd: RawFd) -> Option<u64> {
        // Reading the link, unlike following it, never waits for the file system behind it.
        let link = (self.folder_of(thread))
            .and_then(|folder| readlinkat(folder, fd.to_string().as_str()).ok())
            .or_else(|| readlinkat(&self.root, format!("{thread}/fd/{fd}").as_str()).ok())?;
        let inode: &str = link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?;
        inode.parse().ok()
    }

    fn folder_of(&self, thread: Pid) -> Option<&OwnedFd> {
        let (recent, folder) = self.recent.as_ref()?;
        (*recent == thread).then_some(folder)
    }

    /// What `getpid` returns in `thread`, which may be in a PID namespace below ours.
    pub(crate) fn process_id(&self, thread: Pid) -> Option<u32> {
        let path: String = format!("{thread}/status");
        let mut file: fs::File = openat(&self.root, path.as_str(), READ, Mode::empty())
            .ok()?
            .into();
        let mut status: Vec<u8> = Vec::with_capacity(4096);
        file.read_to_end(&mut status).ok()?;
        // The guest chooses its name, which need not be UTF-8, but Linux escapes its line breaks.
        let status = String::from_utf8_lossy(&status);
        let ids: &str = field(&status, "NStgid:").or_else(|| field(&status, "Tgid:"))?;
        ids.split_whitespace().last()?.parse().ok()
    }
}

/// How many descriptors a thread's folder lists. Exact below `limit`.
fn count_entries(folder: &OwnedFd, limit: usize) -> nix::Result<usize> {
    // From Linux 6.2 the folder's size is the count.
    match fstat(folder)?.st_size {
        0 => {
            let mut entries = Dir::openat(folder, ".", READ, Mode::empty())?;
            let count: usize = entries.iter().take(limit + 2).map_while(Result::ok).count();
            Ok(count.saturating_sub([".", ".."].len()))
        }
        count => Ok(count.try_into().unwrap_or(limit)),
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
        let status: Vec<u8> = fs::read("/proc/thread-self/status").ok()?;
        u64::from_str_radix(field(&String::from_utf8_lossy(&status), "CapEff:")?, 16).ok()
    };
    match scope.trim().parse().unwrap_or(0) {
        1 | 2 if capabilities().is_some_and(|set| set & CAP_SYS_PTRACE != 0) => 0,
        scope => scope,
    }
}

fn field<'a>(status: &'a str, name: &str) -> Option<&'a str> {
    let value: &str = status.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Other folders of `/proc` still have the size 0, as this one had before Linux 6.2.
    #[test]
    fn a_folder_with_no_size_is_counted_by_reading_it() {
        let folder = open("/proc/self/ns", READ, Mode::empty()).unwrap();
        assert_eq!(fstat(&folder).unwrap().st_size, 0);
        let entries = fs::read_dir("/proc/self/ns").unwrap().count();
        assert_eq!(count_entries(&folder, 100), Ok(entries));
        assert_eq!(count_entries(&folder, 3), Ok(3));
    }
}
