//! Lets `doctor` tell from outside whether a container's serving process is alive.
//!
//! `/proc` does not link a filter to its listener. So a serving process keeps a locked file in the
//! agent's folder, named after the container's first process. One that is not locked was left by a
//! process that died.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::process::ACCEPTOR_NAME;
use super::sockets::Folder;
use crate::launch::mark::SERVER_NAME;
use crate::procfs;

/// That of the systemd unit and of the docs.
const USUAL_SOCKET: &str = "/run/pinfork/agent.sock";
const SUFFIX: &str = ".served";

/// The state of a container's serving process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Server {
    /// With this value of COPY_ON_FORK.
    Answers(bool),
    /// It lets every call through to the kernel.
    StepsAside,
    Dead,
}

impl Server {
    fn word(self) -> &'static str {
        match self {
            Self::Answers(true) => "1",
            Self::Answers(false) => "0",
            Self::StepsAside => "kernel",
            Self::Dead => "",
        }
    }
}

/// A serving process's record, which is locked while this lives.
#[derive(Debug)]
pub(super) struct Record {
    _file: File,
    path: PathBuf,
}

impl Record {
    pub(super) fn new(folder: &Folder, container: u32, server: Server) -> io::Result<Self> {
        let name = name_of(&container.to_string()).ok_or(io::ErrorKind::NotFound)?;
        let (draft, path) = (folder.path(&format!("{name}.draft")), folder.path(&name));
        let mut file = File::create(&draft)?;
        file.lock()?;
        file.write_all(server.word().as_bytes())?;
        fs::rename(draft, &path)?;
        Ok(Self { _file: file, path })
    }

    /// For when the container has ended. A process that fails leaves its record behind.
    pub(super) fn remove(self) {
        let _ = fs::remove_file(self.path);
    }
}

/// The process's id and its start time, since an id is used again.
fn name_of(pid: &str) -> Option<String> {
    let started = procfs::start_time(pid.parse().ok()?)?;
    Some(format!("{pid}.{started}{SUFFIX}"))
}

/// The id of the process that the record at `path` is named after, if that still runs.
fn container_of(path: &Path) -> Option<&str> {
    let name = path.file_name()?.to_str()?;
    let (pid, _) = name.split_once('.')?;
    (name_of(pid)? == name).then_some(pid)
}

/// Removes `path` if it is the record of a container that has ended.
pub(super) fn remove_if_stale(path: &Path) {
    if path.to_string_lossy().ends_with(SUFFIX) && container_of(path).is_none() {
        let _ = fs::remove_file(path);
    }
}

/// The serving process of the container that `pid` is in, if one of this user's agents knows it.
pub(crate) fn server_of(pid: i32) -> Option<Server> {
    let mounts = |pid: &str| fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
    let wanted = mounts(&pid.to_string())?;
    let in_folder = |folder: Folder| {
        let is_wanted =
            |path: &PathBuf| container_of(path).and_then(mounts).as_ref() == Some(&wanted);
        let file = File::open(folder.entries().find(is_wanted)?).ok()?;
        if file.try_lock_shared().is_ok() {
            return Some(Server::Dead);
        }
        let word = io::read_to_string(file).ok()?;
        let alive = [
            Server::Answers(true),
            Server::Answers(false),
            Server::StepsAside,
        ];
        alive.into_iter().find(|server| server.word() == word)
    };
    let sockets = agent_sockets().into_iter();
    (sockets.flat_map(|socket| Folder::open_existing(&socket))).find_map(in_folder)
}

/// The `--socket` of every process that an agent has started, and the usual one.
fn agent_sockets() -> BTreeSet<PathBuf> {
    let socket_of = |process: u32| {
        let line = fs::read_to_string(procfs::path(process, "cmdline")).ok()?;
        let mut words = line.split('\0');
        let name = words.next()?.as_bytes();
        [ACCEPTOR_NAME, SERVER_NAME]
            .iter()
            .find(|own| own.to_bytes() == name)?;
        let option = words.find_map(|word| word.strip_prefix("--socket"))?;
        let socket = option.strip_prefix('=').or_else(|| words.next())?;
        Some(procfs::path(process, "cwd").join(socket))
    };
    let sockets = procfs::processes().filter_map(socket_of);
    sockets.chain([USUAL_SOCKET.into()]).collect()
}
