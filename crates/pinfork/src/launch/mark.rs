//! Telling from outside that a process is a guest of `run`, and whether its supervisor still lives.
//!
//! Linux shows that a process has a filter, but not whose, and a dead supervisor leaves no trace. So
//! the guest carries a mark that children inherit, that anyone may read, and that is neither in its
//! environment nor among its limits: its `coredump_filter` asks for private DAX pages but not for
//! shared ones. Hardly any process has such pages, and of the values that people set, only 0xff, which
//! is no mark, asks for that.

use std::ffi::CStr;
use std::os::fd::OwnedFd;
use std::{fs, iter};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::procfs::{self, field};

/// What `ps` calls a process that serves guests.
pub(crate) const SERVER_NAME: &CStr = c"pinfork-serve";

/// The name of an empty memfd, which a supervisor holds if it answers 1.
const SAYS_ONE: &str = "pinfork-says-1";

const PRIVATE_DAX: u32 = 1 << 7;
const SHARED_DAX: u32 = 1 << 8;

/// The supervisor of a guest of `run`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Server {
    Alive {
        says_one: bool,
    },
    Dead,
    /// One of the living supervisors may be its own, as when the guest is an orphan.
    Unknown,
}

impl Server {
    fn alive(server: u32) -> Self {
        let descriptors = fs::read_dir(format!("/proc/{server}/fd"))
            .into_iter()
            .flatten()
            .flatten();
        let mut files = descriptors.filter_map(|entry| fs::read_link(entry.path()).ok());
        Self::Alive {
            says_one: files.any(|file| file.to_string_lossy().contains(SAYS_ONE)),
        }
    }
}

/// What a supervisor holds to show that it answers 1.
pub(crate) fn sign_of_one() -> Option<OwnedFd> {
    memfd_create(SAYS_ONE, MemfdFlags::CLOEXEC).ok()
}

/// Marks this process. Without the mark only `doctor` is any the worse.
pub(super) fn set() {
    if let Some(filter) = coredump_filter(std::process::id()) {
        let _ = fs::write(
            "/proc/self/coredump_filter",
            (filter | PRIVATE_DAX).to_string(),
        );
    }
}

/// `None` unless `process` is a guest of `run`. It only reads `/proc`.
pub(crate) fn server_of(process: u32) -> Option<Server> {
    let ancestors = iter::successors(Some(process), |&process| parent(process));
    // A filter is inherited for good, but a guest can overwrite its mark.
    let filtered = ancestors.take_while(|&process| is_filtered(process));
    let eldest_guest = filtered.filter(|&process| is_marked(process)).last()?;
    let its_parent = parent(eldest_guest);
    if let Some(server) = its_parent.filter(|&parent| is_server(parent)) {
        return Some(Server::alive(server));
    }
    let mut found = Server::Dead;
    for server in procfs::processes().filter(|&process| is_server(process)) {
        match command_of(server) {
            Some(command) if command == i64::from(eldest_guest) => {
                return Some(Server::alive(server));
            }
            // The init or subreaper that adopted a supervisor also adopts its guests' orphans.
            _ if parent(server) == its_parent => found = Server::Unknown,
            // Root's is closed to us, and its command may have become our user.
            None if is_closed_and_roots(server) => found = Server::Unknown,
            _ => {}
        }
    }
    Some(found)
}

fn is_marked(process: u32) -> bool {
    let filter = coredump_filter(process).unwrap_or(0);
    filter & (PRIVATE_DAX | SHARED_DAX) == PRIVATE_DAX && filter != 0xff
}

fn is_filtered(process: u32) -> bool {
    field(process, "status", "Seccomp:").as_deref() == Some("2")
}

/// From any thread, since the main one shows none once it has exited.
fn coredump_filter(process: u32) -> Option<u32> {
    procfs::threads(process).find_map(|thread| {
        let text = fs::read_to_string(procfs::path(thread, "coredump_filter")).ok()?;
        u32::from_str_radix(text.trim(), 16).ok()
    })
}

fn is_server(process: u32) -> bool {
    field(process, "status", "Name:").is_some_and(|name| name.as_bytes() == SERVER_NAME.to_bytes())
        && field(process, "status", "State:").is_some_and(|state| !state.starts_with('Z'))
}

fn is_closed_and_roots(server: u32) -> bool {
    fs::read_dir(format!("/proc/{server}/fd")).is_err()
        && field(server, "status", "Uid:").is_some_and(|ids| ids.starts_with("0\t"))
}

/// The process whose pidfd a detached supervisor holds, or -1 once that has ended.
fn command_of(server: u32) -> Option<i64> {
    let mut descriptors = fs::read_dir(format!("/proc/{server}/fdinfo"))
        .ok()?
        .flatten();
    descriptors.find_map(|entry| {
        let file = format!("fdinfo/{}", entry.file_name().display());
        field(server, &file, "Pid:")?.parse().ok()
    })
}

fn parent(process: u32) -> Option<u32> {
    field(process, "status", "PPid:")?.parse().ok()
}
