//! What a path of the tree leads to.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

/// sysfs gives every text file this size, whatever it holds.
const FILE_SIZE: u64 = 4096;

/// The kinds of entry in a [`SysfsTree`](crate::SysfsTree).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SysfsKind {
    /// A directory.
    Folder,
    /// A regular file.
    File,
    /// A symbolic link, always to a folder of the tree.
    Link,
}

/// A folder, file or link, with what a guest's `stat` needs. Its owner is root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SysfsEntry {
    path: PathBuf,
    kind: SysfsKind,
}

impl SysfsEntry {
    pub(super) fn new(path: PathBuf, kind: SysfsKind) -> Self {
        Self { path, kind }
    }

    /// The root is its own parent.
    pub(super) fn into_parent(mut self) -> Self {
        self.path.pop();
        self
    }

    /// Where it is, with no link and no leading `/`. The root's path is empty.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What it is.
    pub fn kind(&self) -> SysfsKind {
        self.kind
    }

    /// Its `st_mode`. No file can be written.
    pub fn mode(&self) -> u32 {
        match self.kind {
            SysfsKind::Folder => FileType::Directory.as_raw_mode() | 0o755,
            SysfsKind::File => FileType::RegularFile.as_raw_mode() | 0o444,
            SysfsKind::Link => FileType::Symlink.as_raw_mode() | 0o777,
        }
    }

    /// Its `st_ino`, which is never 0. It depends only on the path, so a new tree keeps it.
    pub fn inode(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.path.hash(&mut hasher);
        hasher.finish().max(1)
    }

    /// Its `st_size`, which says nothing of how much a file holds.
    pub fn size(&self) -> u64 {
        match self.kind {
            SysfsKind::File => FILE_SIZE,
            SysfsKind::Folder | SysfsKind::Link => 0,
        }
    }
}
