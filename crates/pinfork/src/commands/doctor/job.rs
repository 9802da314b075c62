//! `--pid`: what `/proc` shows of a running process. It is only read, so the job notices nothing.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use pinfork_devices::Netlink;

use super::libraries::Libraries;
use super::memory::{HugePool, KIB, Memory};
use super::variables::Variable;
use crate::commands::agent;
use crate::launch::mark;
use crate::procfs;

/// `SECCOMP_MODE_FILTER`.
const FILTERED: u64 = 2;
const CAP_IPC_LOCK: u64 = 1 << 14;

pub(super) struct Job {
    pub(super) pid: u32,
    pub(super) name: String,
    /// One that lives. A main thread that has exited shows no memory and no namespaces.
    thread: u32,
    pub(super) libraries: Libraries,
    /// Those that it started with.
    pub(super) variables: Vec<Variable>,
    pub(super) mappings: Usage,
    /// In bytes.
    pub(super) memlock: Usage,
    pub(super) descriptor_limit: Option<u64>,
    /// The bytes that it keeps from its children.
    pub(super) hidden: u64,
    pub(super) has_hugetlb: bool,
    pub(super) huge_pools: Vec<HugePool>,
    /// Whether it has a seccomp filter, which may keep it from asking.
    pub(super) is_filtered: bool,
    pub(super) server: Option<Server>,
}

/// The pinfork process that answers a job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Server {
    Answers(bool),
    /// It lets every call through to the kernel.
    StepsAside,
    Dead,
    /// The job cannot be matched to one of the living servers, as when it is an orphan.
    Unknown,
}

impl Server {
    fn of(thread: u32) -> Option<Self> {
        let process = number(thread, "status", "Tgid:")?;
        let of_run = mark::server_of(process.try_into().ok()?).map(|server| match server {
            mark::Server::Alive { says_one } => Self::Answers(says_one),
            mark::Server::Dead => Self::Dead,
            mark::Server::Unknown => Self::Unknown,
        });
        of_run.or_else(|| {
            agent::server_of(thread.cast_signed()).map(|server| match server {
                agent::Server::Answers(answer) => Self::Answers(answer),
                agent::Server::StepsAside => Self::StepsAside,
                agent::Server::Dead => Self::Dead,
            })
        })
    }
}

/// How much is used, and the limit if there is one.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) used: u64,
    pub(super) limit: Option<u64>,
    /// Whether it has the privilege to pass the limit.
    is_exempt: bool,
}

impl Usage {
    /// The pinned memory of a process, against the limit that a child of it would have too.
    pub(super) fn of_memlock(process: u32) -> Self {
        let capabilities = procfs::field(process, "status", "CapEff:").unwrap_or_default();
        let uid_map = procfs::field(process, "uid_map", "").unwrap_or_default();
        Self {
            used: number(process, "status", "VmPin:").unwrap_or(0) * KIB,
            limit: number(process, "limits", "Max locked memory"),
            is_exempt: may_lock_any_amount(&capabilities, &uid_map),
        }
    }

    pub(super) fn binding_limit(self) -> Option<u64> {
        self.limit.filter(|_| !self.is_exempt)
    }

    pub(super) fn is_near_limit(self) -> bool {
        let is_near = |limit| self.used >= limit / 5 * 4;
        self.used > 0 && self.binding_limit().is_some_and(is_near)
    }
}

impl Job {
    pub(super) fn examine(pid: u32) -> Result<Self> {
        let failed = |error: io::Error| unreadable(pid, &error);
        let name = fs::read(procfs::path(pid, "comm")).map_err(failed)?;
        let has_memory = |&thread: &u32| number(thread, "status", "VmSize:").is_some();
        let Some(thread) = procfs::threads(pid).find(has_memory) else {
            bail!(
                "process {pid} has no memory: it has exited or is a kernel thread. Name a live one"
            );
        };
        let smaps = File::open(procfs::path(thread, "smaps")).map_err(failed)?;
        let memory = Memory::read(BufReader::new(smaps)).map_err(failed)?;
        let memlock = Usage::of_memlock(thread);
        let environment = fs::read(procfs::path(thread, "environ")).map_err(failed)?;
        let lookup = |name: &str| {
            let mut entries = environment.split(|&byte| byte == 0);
            let value =
                entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            value.map(|value| OsStr::from_bytes(value).to_owned())
        };
        let most_mappings = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        let is_filtered = number(thread, "status", "Seccomp:") == Some(FILTERED);
        Ok(Self {
            pid,
            name: String::from_utf8_lossy(name.trim_ascii_end()).into_owned(),
            thread,
            libraries: mapped_libraries(thread, &memory),
            variables: Variable::all(lookup),
            mappings: Usage {
                used: memory.mappings,
                limit: most_mappings.trim().parse().ok(),
                is_exempt: false,
            },
            memlock,
            descriptor_limit: number(thread, "limits", "Max open files"),
            hidden: memory.hidden,
            has_hugetlb: memory.has_hugetlb,
            huge_pools: memory.huge_pools(memlock.used),
            is_filtered,
            server: is_filtered.then(|| Server::of(thread)).flatten(),
        })
    }

    /// A socket in its network namespace, or `None` if we may not go there.
    pub(super) fn netlink(&self) -> Option<io::Result<Netlink>> {
        let namespace = procfs::path(self.thread, "ns/net");
        if fs::read_link(&namespace).ok() == fs::read_link("/proc/self/ns/net").ok() {
            return Some(Netlink::open());
        }
        let socket = Netlink::open_in(File::open(namespace).ok()?.as_fd());
        let is_denied = |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied;
        (!socket.as_ref().is_err_and(is_denied)).then_some(socket)
    }
}

fn unreadable(pid: u32, error: &io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::NotFound => anyhow!(
            "there is no process {pid} here. For a job in a container, give its id as this side \
             sees it, which `podman top CONTAINER hpid` and `docker top CONTAINER` show"
        ),
        io::ErrorKind::PermissionDenied => {
            anyhow!("may not examine process {pid}. Run this as its user, or as root")
        }
        _ => anyhow!("cannot examine process {pid}: {error}"),
    }
}

/// The number that follows `label` in a process's `file`. `None` for `unlimited`.
fn number(process: u32, file: &str, label: &str) -> Option<u64> {
    procfs::field(process, file, label)?
        .split_whitespace()
        .next()?
        .parse()
        .ok()
}

/// The capability counts only in the first user namespace, which maps every id.
fn may_lock_any_amount(capabilities: &str, uid_map: &str) -> bool {
    u64::from_str_radix(capabilities, 16).is_ok_and(|set| set & CAP_IPC_LOCK != 0)
        && uid_map.split_whitespace().eq(["0", "0", "4294967295"])
}

fn mapped_libraries(thread: u32, memory: &Memory) -> Libraries {
    let mut libraries = Libraries::default();
    for ((path, inode), range) in &memory.code {
        libraries.add(path, readable_copy(thread, path, *inode, *range).as_deref());
    }
    libraries
}

/// Where we can read a mapped file. Only root can follow `map_files`, which has deleted ones too.
/// The path is from the job's root if it has its own mounts, and otherwise from ours.
fn readable_copy(
    thread: u32,
    path: &Path,
    inode: u64,
    (start, end): (u64, u64),
) -> Option<PathBuf> {
    let exact = procfs::path(thread, &format!("map_files/{start:x}-{end:x}"));
    if exact.exists() {
        return Some(exact);
    }
    let in_its_root = procfs::path(thread, "root").join(path.strip_prefix("/").ok()?);
    let is_same = |path: &PathBuf| fs::metadata(path).is_ok_and(|file| file.ino() == inode);
    [in_its_root, path.to_owned()].into_iter().find(is_same)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hosts_cap_ipc_lock_lifts_the_memlock_limit() {
        let (host, rootless) = ("  0  0 4294967295\n", "  0  1000  1\n");
        let (all, dockers) = ("000001ffffffffff", "00000000a80425fb");
        assert!(may_lock_any_amount(all, host));
        assert!(!may_lock_any_amount(all, rootless) && !may_lock_any_amount(dockers, host));
    }
}
