//! A guest's `/sys`: a read-only tree of just the devices that it may see.
//!
//! The tree's folders and links are chosen once (`select.rs`), and lie where the host has them. A
//! folder can stand for one of the host's, of which it then shows the files that a rule names
//! (`rules.rs`), as they are when the guest asks (`live.rs`).
//!
//! Paths are walked here and never by the host's kernel, and every link leads to a folder of the
//! tree. So no path leads out of it.

mod entry;
mod live;
mod options;
mod rules;
mod select;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use pinfork_provider::{Errno, Inventory};

pub use entry::{SysfsEntry, SysfsKind};
pub use options::SysfsOptions;

use live::HostFolder;

/// The part of the host's `/sys` that libibverbs, librdmacm, UCX, libfabric and NCCL read, for the
/// devices of one inventory. Serve it as the guest's `/sys`.
///
/// ```
/// use pinfork_devices::{Devices, SysfsOptions, SysfsTree};
///
/// let inventory = Devices::host()?.read()?;
/// let tree = SysfsTree::new(&inventory, &SysfsOptions::default());
/// for (name, _) in tree.list("class/infiniband").unwrap_or_default() {
///     let state = tree.read(format!("class/infiniband/{name}/ports/1/state"))?;
///     print!("{name}: {}", String::from_utf8_lossy(&state));
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Paths start at the tree's root, with or without a `/`, and `..` goes no higher. Ports, GIDs and
/// counters are read from the host at each call. Make a new tree when the inventory changes: until
/// then a device that has gone is empty, even if another has taken its name.
#[derive(Debug)]
pub struct SysfsTree {
    /// By their paths, which have no link in them. Each one's parent is here too.
    nodes: BTreeMap<PathBuf, Node>,
}

#[derive(Debug)]
enum Node {
    /// It holds the nodes below it, and what may be shown of a folder of the host's.
    Folder(Option<HostFolder>),
    /// To this folder among the nodes.
    Link(PathBuf),
}

impl SysfsTree {
    /// The tree of those devices of `inventory` that the host has, by name and GUID.
    pub fn new(inventory: &Inventory, options: &SysfsOptions) -> Self {
        Self {
            nodes: select::nodes(inventory, options),
        }
    }

    /// What `path` leads to, as `stat` and `realpath` find it.
    pub fn resolve(&self, path: impl AsRef<Path>) -> Result<SysfsEntry, Errno> {
        Ok(self.follow(self.lookup(path)?))
    }

    /// What is at `path`, which may be a link, as `lstat` finds it.
    pub fn lookup(&self, path: impl AsRef<Path>) -> Result<SysfsEntry, Errno> {
        let mut entry = SysfsEntry::new(PathBuf::new(), SysfsKind::Folder);
        // `Path::components` would drop a final `/` or `.`, and each of those needs a folder.
        for name in path.as_ref().as_os_str().as_bytes().split(|&b| b == b'/') {
            entry = self.follow(entry);
            if entry.kind() != SysfsKind::Folder {
                return Err(Errno::ENOTDIR);
            }
            entry = match name {
                b"" | b"." => entry,
                b".." => entry.into_parent(),
                name => self.entry_at(entry.path().join(OsStr::from_bytes(name)))?,
            };
        }
        Ok(entry)
    }

    /// The names in the folder at `path`, in order, without `.` and `..`.
    pub fn list(&self, path: impl AsRef<Path>) -> Result<Vec<(String, SysfsKind)>, Errno> {
        let folder = self.resolve(path)?;
        if folder.kind() != SysfsKind::Folder {
            return Err(Errno::ENOTDIR);
        }
        let folder = folder.path();
        let mut names = BTreeMap::new();
        if let Some((host, below)) = self.host_folder(folder) {
            match host.list(below) {
                Ok(found) => names.extend(found),
                // The device has gone.
                Err(Errno::ENOENT) => {}
                Err(error) => return Err(error),
            }
        }
        let from_here = self.nodes.range(folder.to_owned()..);
        for (path, node) in from_here.take_while(|(path, _)| path.starts_with(folder)) {
            if path.parent() == Some(folder)
                && let Some(name) = path.file_name().and_then(OsStr::to_str)
            {
                names.insert(name.to_owned(), node.kind());
            }
        }
        Ok(names.into_iter().collect())
    }

    /// What the file at `path` holds now.
    ///
    /// Call it at the guest's first `read`, and again when it reads from the start. Linux opens the
    /// file of an empty GID slot, and only reading it gives `EINVAL`.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>, Errno> {
        let file = self.resolve(path)?;
        if file.kind() != SysfsKind::File {
            return Err(Errno::EISDIR);
        }
        let (host, below) = self.host_folder(file.path()).ok_or(Errno::ENOENT)?;
        host.read(below)
    }

    /// The text of the link at `path`, which is relative, and the same as on the host.
    #[doc(alias = "kernfs_get_target_path")]
    pub fn read_link(&self, path: impl AsRef<Path>) -> Result<PathBuf, Errno> {
        let link = self.lookup(path)?;
        let Some(Node::Link(target)) = self.nodes.get(link.path()) else {
            return Err(Errno::EINVAL);
        };
        // Linux always ends a link with its target's name, even if that is a folder above it.
        let mut text = PathBuf::new();
        for base in link.path().ancestors().skip(1) {
            match target.strip_prefix(base) {
                Ok(rest) if base != target => return Ok(text.join(rest)),
                _ => text.push(".."),
            }
        }
        Ok(text)
    }

    fn follow(&self, entry: SysfsEntry) -> SysfsEntry {
        match self.nodes.get(entry.path()) {
            Some(Node::Link(target)) => SysfsEntry::new(target.clone(), SysfsKind::Folder),
            _ => entry,
        }
    }

    /// `path`'s parent is known to be a folder.
    fn entry_at(&self, path: PathBuf) -> Result<SysfsEntry, Errno> {
        let kind = match self.nodes.get(&path) {
            Some(node) => node.kind(),
            None => {
                let (host, below) = self.host_folder(&path).ok_or(Errno::ENOENT)?;
                host.kind(below)?
            }
        };
        Ok(SysfsEntry::new(path, kind))
    }

    /// The host's folder behind the nearest node at or above `path`, and the way from there.
    fn host_folder<'a>(&self, path: &'a Path) -> Option<(&HostFolder, &'a Path)> {
        let mut ancestors = path.ancestors();
        match ancestors.find_map(|above| self.nodes.get_key_value(above))? {
            (above, Node::Folder(Some(host))) => Some((host, path.strip_prefix(above).ok()?)),
            _ => None,
        }
    }
}

impl Node {
    fn kind(&self) -> SysfsKind {
        match self {
            Self::Folder(_) => SysfsKind::Folder,
            Self::Link(_) => SysfsKind::Link,
        }
    }
}
