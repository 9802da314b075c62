//! The guest's tree of files. The first of these that has a path answers for it:
//!
//! 1. `/proc`, `/sys` and `/dev`, which the sentry makes up.
//! 2. The host's folders that guests may change.
//! 3. `/tmp` and `/dev/shm`, which are the sandbox's own, in the manager's memory.
//! 4. The rest of the host's files, to read, if they are shared. Those in `/tmp` show there too.
//! 5. The folders that lead to any of those.
//!
//! The sentry follows every link itself, and tells the host to follow none.

mod calls;
mod changes;
mod dev;
mod folder;
mod host;
mod memory;
mod node;
mod proc;

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::errno::{Errno, Result, require};
use super::file::OpenFile;
use super::process::Id;
use super::{Kernel, Task};
pub(super) use changes::Creation;
pub(crate) use node::{Made, Node};

/// Linux's `MAXSYMLINKS`.
const MAX_LINKS: u32 = 40;
/// The folders that every guest has.
const OWN_FOLDERS: [&str; 5] = ["/dev", "/proc", "/sys", "/tmp", "/dev/shm"];
/// What is shown of the host's `/sys`. No RDMA device, hidden or not, is in these.
const SHARED_SYSFS: [&str; 4] = [
    "/sys/devices/system",
    "/sys/kernel/mm",
    "/sys/fs/cgroup",
    "/sys/bus/cpu",
];

pub(super) struct FileSystem {
    memory: memory::Tree,
    /// The sentry's own folder in the host's `/proc`.
    own_proc: PathBuf,
    /// Sets the inode numbers of what is made up apart from another sandbox's. By those of
    /// `/proc/self/ns`, UCX learns that a peer does not share its memory.
    salt: u64,
}

impl FileSystem {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            memory: memory::Tree::new(&["/tmp", "/dev/shm"]),
            own_proc: std::fs::canonicalize("/proc/self")?,
            salt: std::process::id().into(),
        })
    }
}

/// Where a path leads.
pub(super) struct Found {
    /// Without links or dots.
    pub(super) path: PathBuf,
    /// `None` if only the folder exists that would have it.
    node: Option<Node>,
}

impl Found {
    pub(super) fn node(&self) -> Result<&Node> {
        self.node.as_ref().ok_or(Errno::ENOENT)
    }
}

/// The tree as one thread sees it.
pub(super) struct View<'a> {
    pub(super) kernel: &'a Kernel,
    pid: Id,
    tid: Id,
    pub(super) working_folder: PathBuf,
}

/// The names in `path`, last first.
fn names_reversed(path: &Path) -> impl Iterator<Item = OsString> {
    let names = path.as_os_str().as_bytes().rsplit(|&byte| byte == b'/');
    names
        .filter(|name| !name.is_empty())
        .map(|name| OsStr::from_bytes(name).into())
}

impl<'a> View<'a> {
    pub(super) fn new(kernel: &'a Kernel, pid: Id, working_folder: PathBuf) -> Self {
        Self {
            kernel,
            pid,
            tid: pid,
            working_folder,
        }
    }

    /// What is at a path that has no link but maybe its last name.
    fn look_up(&self, path: &Path) -> Result<Node> {
        let settings = &self.kernel.settings;
        let is_below = |folder| path.starts_with(folder);
        if let Ok(rest) = path.strip_prefix("/proc") {
            return self.look_up_proc(path, rest);
        }
        if let Ok(rest) = path.strip_prefix("/sys") {
            if settings.shares_host && SHARED_SYSFS.into_iter().any(is_below) {
                return host::look_up(path, false);
            }
            return self.or_leading_folder(path, self.kernel.embedding.look_up_sysfs(rest));
        }
        if let Ok(rest) = path.strip_prefix("/dev")
            && !is_below("/dev/shm")
        {
            return self.look_up_dev(path, rest);
        }
        if settings
            .writable
            .iter()
            .any(|folder| path.starts_with(folder))
        {
            return host::look_up(path, true);
        }
        let found = match self.kernel.files.memory.get(path) {
            Some(inode) => Ok(Node::Memory(inode)),
            None if settings.shares_host && !is_below("/dev/shm") => host::look_up(path, false),
            None => Err(Errno::ENOENT),
        };
        self.or_leading_folder(path, found)
    }

    fn or_leading_folder(&self, path: &Path, found: Result<Node>) -> Result<Node> {
        match found {
            Err(Errno::ENOENT) if self.mounted_in(path).next().is_some() => {
                Ok(self.made(path, Made::Folder(Vec::new())))
            }
            found => found,
        }
    }

    /// The names in `folder` that are, or lead to, a part of the tree that has another source.
    fn mounted_in(&self, folder: &Path) -> impl Iterator<Item = OsString> {
        let settings = &self.kernel.settings;
        let shared = SHARED_SYSFS.iter().filter(|_| settings.shares_host);
        let fixed = OWN_FOLDERS.iter().chain(shared).map(Path::new);
        let all = fixed.chain(settings.writable.iter().map(PathBuf::as_path));
        all.filter_map(move |mount| Some(mount.strip_prefix(folder).ok()?.iter().next()?.into()))
    }

    /// Walks `path` from the folder `start`. A link that is its last name is followed if `follows`.
    pub(super) fn resolve(&self, start: &Path, path: &Path, follows: bool) -> Result<Found> {
        require(!path.as_os_str().is_empty(), Errno::ENOENT)?;
        let wants_folder = path.as_os_str().as_bytes().ends_with(b"/");
        let mut current = PathBuf::from(if path.has_root() {
            Path::new("/")
        } else {
            start
        });
        let mut rest: Vec<OsString> = names_reversed(path).collect();
        if !wants_folder && let Some(found) = self.resolve_at_once(&current, &rest) {
            return Ok(found);
        }
        let (mut last, mut links) = (None, 0);
        while let Some(name) = rest.pop() {
            if name == "." {
                continue;
            }
            last = None;
            if name == ".." {
                current.pop();
                continue;
            }
            require(name.len() <= libc::NAME_MAX as usize, Errno::ENAMETOOLONG)?;
            current.push(name);
            require(
                current.as_os_str().len() < libc::PATH_MAX as usize,
                Errno::ENAMETOOLONG,
            )?;
            let mut node = match self.look_up(&current) {
                Err(Errno::ENOENT) if rest.is_empty() => {
                    return Ok(Found {
                        path: current,
                        node: None,
                    });
                }
                found => found?,
            };
            let must_be_folder = wants_folder || !rest.is_empty();
            if follows || must_be_folder {
                node = node.through_descriptor()?;
                if node.kind()? == libc::S_IFLNK {
                    links += 1;
                    require(links <= MAX_LINKS, Errno::ELOOP)?;
                    let target = node.read_link()?;
                    current.pop();
                    if target.has_root() {
                        current = "/".into();
                    }
                    rest.extend(names_reversed(&target));
                    continue;
                }
            }
            require(
                !must_be_folder || node.kind()? == libc::S_IFDIR,
                Errno::ENOTDIR,
            )?;
            last = Some(node);
        }
        let node = last.map_or_else(|| self.look_up(&current), Ok)?;
        Ok(Found {
            path: current,
            node: Some(node),
        })
    }

    /// Most paths name a file that the host shares, by no link and no dot. Those need no walk.
    fn resolve_at_once(&self, start: &Path, names_reversed: &[OsString]) -> Option<Found> {
        let settings = &self.kernel.settings;
        if !settings.shares_host
            || names_reversed
                .iter()
                .any(|name| name == "." || name == "..")
        {
            return None;
        }
        let mut path = start.to_owned();
        path.extend(names_reversed.iter().rev());
        let own = OWN_FOLDERS.iter().map(Path::new);
        let mut others = own.chain(settings.writable.iter().map(PathBuf::as_path));
        if others.any(|folder| path.starts_with(folder)) {
            return None;
        }
        let node = Some(host::look_up_without_links(&path).ok()?);
        Some(Found { path, node })
    }

    pub(super) fn is_folder(&self, path: &Path) -> bool {
        let found = self.resolve(&self.working_folder, path, true);
        found.and_then(|found| found.node()?.kind()) == Ok(libc::S_IFDIR)
    }

    /// Opens a program, for the sentry itself to read.
    pub(super) fn open_executable(&self, found: &Found) -> Result<Arc<OpenFile>> {
        let node = found.node()?;
        require(node.kind()? == libc::S_IFREG, Errno::EACCES)?;
        node.check_access(libc::X_OK)?;
        self.open(found, libc::O_RDONLY)
    }
}

impl Kernel {
    /// Whether guests can make files in `folder`.
    pub(crate) fn is_writable_folder(&self, folder: &Path) -> bool {
        let found = View::new(self, 0, "/".into()).resolve(Path::new("/"), &folder.join(""), true);
        found
            .and_then(|found| found.node()?.check_access(libc::W_OK))
            .is_ok()
    }
}

impl Task {
    pub(super) fn view(&self) -> View<'_> {
        let working_folder = self.resources.place.lock().working_folder.clone();
        View {
            tid: self.tid,
            ..View::new(&self.kernel, self.pid, working_folder)
        }
    }

    /// Resolves a path as the calls do whose names end in `at`, with their `AT_*` flags.
    pub(super) fn find(&self, folder: i32, path: &Path, flags: i32) -> Result<Found> {
        let view = self.view();
        let follows = flags & libc::AT_SYMLINK_NOFOLLOW == 0;
        let is_itself = path.as_os_str().is_empty() && flags & libc::AT_EMPTY_PATH != 0;
        if folder == libc::AT_FDCWD || path.has_root() {
            return view.resolve(
                &view.working_folder,
                if is_itself { Path::new(".") } else { path },
                follows,
            );
        }
        let open = self.file(folder)?;
        if is_itself {
            return Ok(Found {
                path: open.name(),
                node: Some(Node::of_open(open)),
            });
        }
        let start = open
            .path
            .as_ref()
            .filter(|_| open.as_a::<folder::Folder>().is_some());
        view.resolve(start.ok_or(Errno::ENOTDIR)?, path, follows)
    }
}
