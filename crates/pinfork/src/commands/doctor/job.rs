//! `--pid`: what `/proc` shows of a running process. It is only read, so the job notices nothing.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use pinfork_devices::Netlink;

use super::libraries::Libraries;
use super::variables::Variable;
use crate::commands::agent;
use crate::launch::mark;

/// `SECCOMP_MODE_FILTER`.
const FILTERED: u64 = 2;
const CAP_IPC_LOCK: u64 = 1 << 14;

pub(super) struct Job {
    pub(super) pid: i32,
    pub(super) name: String,
    pub(super) libraries: Libraries,
    /// Those that it started with.
    pub(super) variables: Vec<Variable>,
    pub(super) mappings: Usage,
    /// In bytes.
    pub(super) memlock: Usage,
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
    fn of(pid: i32) -> Option<Self> {
        let of_run = mark::server_of(pid.cast_unsigned()).map(|server| match server {
            mark::Server::Alive { says_one } => Self::Answers(says_one),
            mark::Server::Dead => Self::Dead,
            mark::Server::Unknown => Self::Unknown,
        });
        of_run.or_else(|| {
            agent::server_of(pid).map(|server| match server {
                agent::Server::Answers(answer) => Self::Answers(answer),
                agent::Server::StepsAside => Self::StepsAside,
                agent::Server::Dead => Self::Dead,
            })
        })
    }
}

/// How much is used, and the limit if there is one.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    pub(super) used: u64,
    pub(super) limit: Option<u64>,
    /// Whether it has the privilege to pass the limit.
    is_exempt: bool,
}

impl Usage {
    pub(super) fn is_near_limit(self) -> bool {
        let is_near = |limit| self.used >= limit / 5 * 4;
        self.used > 0 && !self.is_exempt && self.limit.is_some_and(is_near)
    }
}

impl Job {
    pub(super) fn examine(pid: i32) -> Result<Self> {
        let folder = folder(pid);
        let read =
            |name: &str| fs::read(folder.join(name)).map_err(|error| unreadable(pid, &error));
        let text = |name| read(name).map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let (maps, status) = (read("maps")?, text("status")?);
        ensure!(
            !maps.is_empty(),
            "process {pid} has no memory: it has exited or is a kernel thread. Name a live one"
        );
        let environment = read("environ")?;
        let lookup = |name: &str| {
            let mut entries = environment.split(|&byte| byte == 0);
            let value =
                entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            value.map(|value| OsStr::from_bytes(value).to_owned())
        };
        let lines = || {
            maps.split(|&byte| byte == b'\n')
                .filter(|line| !line.is_empty())
        };
        let most_mappings = fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
        let is_filtered = number_after("Seccomp:", &status) == Some(FILTERED);
        Ok(Self {
            pid,
            name: text("comm")?.trim_end().to_owned(),
            libraries: mapped_libraries(&folder, lines()),
            variables: Variable::all(lookup),
            mappings: Usage {
                used: lines().count() as u64,
                limit: number_after("", &most_mappings),
                is_exempt: false,
            },
            memlock: Usage {
                used: number_after("VmPin:", &status).unwrap_or(0) * 1024,
                limit: number_after("Max locked memory", &text("limits")?),
                is_exempt: may_lock_any_amount(&status, &text("uid_map").unwrap_or_default()),
            },
            is_filtered,
            server: is_filtered.then(|| Server::of(pid)).flatten(),
        })
    }

    /// A socket in its network namespace, or `None` if we may not go there.
    pub(super) fn netlink(&self) -> Option<io::Result<Netlink>> {
        let namespace = folder(self.pid).join("ns/net");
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

fn mapped_libraries<'a>(folder: &Path, maps: impl Iterator<Item = &'a [u8]>) -> Libraries {
    let files = maps
        .filter_map(MappedCode::parse)
        .map(|code| ((code.path, code.inode), code));
    let mut libraries = Libraries::default();
    for code in files.collect::<BTreeMap<_, _>>().values() {
        libraries.add(code.path, code.source(folder).as_deref());
    }
    libraries
}

/// An executable mapping of a file.
struct MappedCode<'a> {
    range: (u64, u64),
    inode: u64,
    path: &'a Path,
}

impl<'a> MappedCode<'a> {
    /// From `START-END PERMISSIONS OFFSET DEVICE INODE PATH`.
    fn parse(line: &'a [u8]) -> Option<Self> {
        let (fields, path) = line.split_at(line.iter().position(|&byte| byte == b'/')?);
        let fields = str::from_utf8(fields)
            .ok()?
            .split_whitespace()
            .collect::<Vec<_>>();
        let [range, permissions, _, _, inode] = fields[..] else {
            return None;
        };
        let (start, end) = range
            .split_once('-')
            .filter(|_| permissions.contains('x'))?;
        let address = |hex| u64::from_str_radix(hex, 16).ok();
        Some(Self {
            range: (address(start)?, address(end)?),
            inode: inode.parse().ok()?,
            path: Path::new(OsStr::from_bytes(
                path.strip_suffix(b" (deleted)").unwrap_or(path),
            )),
        })
    }

    /// Where we can read the file. Only root can follow `map_files`, which has deleted ones too.
    /// The path is from the job's root if it has its own mounts, and otherwise from ours.
    fn source(&self, folder: &Path) -> Option<PathBuf> {
        let (start, end) = self.range;
        let exact =
            Some(folder.join(format!("map_files/{start:x}-{end:x}"))).filter(|file| file.exists());
        let in_its_root = folder.join("root").join(self.path.strip_prefix("/").ok()?);
        let is_same =
            |path: &PathBuf| fs::metadata(path).is_ok_and(|file| file.ino() == self.inode);
        exact.or_else(|| {
            [in_its_root, self.path.to_owned()]
                .into_iter()
                .find(is_same)
        })
    }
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
