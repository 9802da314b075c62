//! `--pid`: what `/proc` shows of a running process. It is only read, so the job notices nothing.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use pinfork_devices::Netlink;

use super::libraries::Libraries;
use super::memory::{HugePool, KIB, Memory};
use super::variables::Variable;
use crate::commands::agent;
use crate::launch::mark;

/// `SECCOMP_MODE_FILTER`.
const FILTERED: u64 = 2;
const CAP_IPC_LOCK: u64 = 1 << 14;

pub(super) struct Job {
    pub(super) pid: i32,
    pub(super) name: String,
    /// That of one of its living threads, in `/proc`.
    folder: PathBuf,
    pub(super) libraries: Libraries,
    /// Those that it started with.
    pub(super) variables: Vec<Variable>,
    pub(super) mappings: Usage,
    /// In bytes.
    pub(super) memlock: Usage,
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
    /// `thread` is one of the process's that still has its namespaces.
    fn of(pid: i32, thread: i32) -> Option<Self> {
        let of_run = mark::server_of(pid.cast_unsigned()).map(|server| match server {
            mark::Server::Alive { says_one } => Self::Answers(says_one),
            mark::Server::Dead => Self::Dead,
            mark::Server::Unknown => Self::Unknown,
        });
        of_run.or_else(|| {
            agent::server_of(thread).map(|server| match server {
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
    /// The pinned memory of the process or thread in `folder`.
    fn of_memlock(folder: &Path) -> io::Result<Self> {
        let status = read_text(&folder.join("status"))?;
        let uid_map = read_text(&folder.join("uid_map")).unwrap_or_default();
        Ok(Self {
            used: number_after("VmPin:", &status).unwrap_or(0) * KIB,
            limit: number_after("Max locked memory", &read_text(&folder.join("limits"))?),
            is_exempt: may_lock_any_amount(&status, &uid_map),
        })
    }

    /// The memlock limit of a job that is started from here.
    pub(super) fn of_own_memlock() -> Self {
        let own = Self::of_memlock(Path::new("/proc/self")).unwrap_or_default();
        Self { used: 0, ..own }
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
    pub(super) fn examine(pid: i32) -> Result<Self> {
        let failed = |error: io::Error| unreadable(pid, &error);
        let thread = living_thread(pid).map_err(failed)?.ok_or_else(|| {
            anyhow!(
                "process {pid} has no memory: it has exited or is a kernel thread. Name a live one"
            )
        })?;
        let (name, folder) = (read_text(&folder(pid).join("comm")), folder(thread));
        let smaps = File::open(folder.join("smaps")).map_err(failed)?;
        let memory = Memory::read(BufReader::new(smaps)).map_err(failed)?;
        let status = read_text(&folder.join("status")).map_err(failed)?;
        let memlock = Usage::of_memlock(&folder).map_err(failed)?;
        let environment = fs::read(folder.join("environ")).map_err(failed)?;
        let lookup = |name: &str| {
            let mut entries = environment.split(|&byte| byte == 0);
            let value =
                entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            value.map(|value| OsStr::from_bytes(value).to_owned())
        };
        let most_mappings = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        let is_filtered = number_after("Seccomp:", &status) == Some(FILTERED);
        // Tools such as top show the ids of threads too.
        let process = number_after("Tgid:", &status).and_then(|id| id.try_into().ok());
        Ok(Self {
            pid,
            name: name.map_err(failed)?.trim_end().to_owned(),
            libraries: mapped_libraries(&folder, &memory),
            variables: Variable::all(lookup),
            mappings: Usage {
                used: memory.mappings,
                limit: number_after("", &most_mappings),
                is_exempt: false,
            },
            memlock,
            hidden: memory.hidden,
            has_hugetlb: memory.has_hugetlb,
            huge_pools: memory.huge_pools(memlock.used),
            is_filtered,
            server: (is_filtered.then(|| Server::of(process.unwrap_or(pid), thread))).flatten(),
            folder,
        })
    }

    /// A socket in its network namespace, or `None` if we may not go there.
    pub(super) fn netlink(&self) -> Option<io::Result<Netlink>> {
        let namespace = self.folder.join("ns/net");
        if fs::read_link(&namespace).ok() == fs::read_link("/proc/self/ns/net").ok() {
            return Some(Netlink::open());
        }
        let socket = Netlink::open_in(File::open(namespace).ok()?.as_fd());
        let is_denied = |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied;
        (!socket.as_ref().is_err_and(is_denied)).then_some(socket)
    }
}

fn folder(pid: i32) -> PathBuf {
    format!("/proc/{pid}").into()
}

fn read_text(file: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(file)?).into_owned())
}

/// A process lives on after its main thread has exited, but only the others still show its memory.
fn living_thread(pid: i32) -> io::Result<Option<i32>> {
    let threads = fs::read_dir(folder(pid).join("task"))?.flatten();
    let mut threads = threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok());
    let has_memory = |status: String| number_after("VmSize:", &status).is_some();
    Ok(threads.find(|&thread| read_text(&folder(thread).join("status")).is_ok_and(has_memory)))
}

fn unreadable(pid: i32, error: &io::Error) -> anyhow::Error {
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

/// The number that follows `label` at the start of a line. `None` for `unlimited`.
fn number_after(label: &str, text: &str) -> Option<u64> {
    let rest = text.lines().find_map(|line| line.strip_prefix(label))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// The capability counts only in the first user namespace, which maps every id.
fn may_lock_any_amount(status: &str, uid_map: &str) -> bool {
    let set = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let set = set.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    set.is_some_and(|set| set & CAP_IPC_LOCK != 0)
        && uid_map.split_whitespace().eq(["0", "0", "4294967295"])
}

fn mapped_libraries(folder: &Path, memory: &Memory) -> Libraries {
    let mut libraries = Libraries::default();
    for ((path, inode), range) in &memory.code {
        libraries.add(path, readable_copy(folder, path, *inode, *range).as_deref());
    }
    libraries
}

/// Where we can read a mapped file. Only root can follow `map_files`, which has deleted ones too.
/// The path is from the job's root if it has its own mounts, and otherwise from ours.
fn readable_copy(
    folder: &Path,
    path: &Path,
    inode: u64,
    (start, end): (u64, u64),
) -> Option<PathBuf> {
    let exact = folder.join(format!("map_files/{start:x}-{end:x}"));
    if exact.exists() {
        return Some(exact);
    }
    let in_its_root = folder.join("root").join(path.strip_prefix("/").ok()?);
    let is_same = |path: &PathBuf| fs::metadata(path).is_ok_and(|file| file.ino() == inode);
    [in_its_root, path.to_owned()].into_iter().find(is_same)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_hosts_cap_ipc_lock_lifts_the_memlock_limit() {
        let (host, rootless) = ("  0  0 4294967295\n", "  0  1000  1\n");
        let (all, dockers) = ("CapEff:\t000001ffffffffff\n", "CapEff:\t00000000a80425fb\n");
        assert!(may_lock_any_amount(all, host));
        assert!(!may_lock_any_amount(all, rootless) && !may_lock_any_amount(dockers, host));
    }
}
