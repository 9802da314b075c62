//! Reading below one folder of the host's sysfs.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use pinfork_provider::Errno;
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags};

use super::SysfsKind;
use super::rules::{Rule, shown_len};

/// A folder of the host's, and the rule for what is shown of it.
///
/// The paths that its methods take start there, and have only plain names in them. None of the
/// folders on the way is a link, since the tree has asked for the kind of each.
#[derive(Debug)]
pub(super) struct HostFolder {
    path: PathBuf,
    /// A device that takes this one's name gets another.
    inode: u64,
    rule: &'static Rule,
}

impl HostFolder {
    pub(super) fn new(path: PathBuf, rule: &'static Rule) -> Option<Self> {
        let inode = rustix::fs::stat(&path).ok()?.st_ino;
        Some(Self { path, inode, rule })
    }

    pub(super) fn kind(&self, path: &Path) -> Result<SysfsKind, Errno> {
        self.shown_kind(&self.open()?, path)
    }

    pub(super) fn list(&self, path: &Path) -> Result<Vec<(String, SysfsKind)>, Errno> {
        let top = self.open()?;
        let folder = open_in(&top, &Path::new(".").join(path), OFlags::DIRECTORY)?;
        let mut shown = Vec::new();
        for entry in Dir::new(folder).map_err(errno)? {
            let entry = entry.map_err(errno)?;
            if let Ok(name) = entry.file_name().to_str()
                && !matches!(name, "." | "..")
                && let Ok(kind) = self.shown_kind(&top, &path.join(name))
            {
                shown.push((name.to_owned(), kind));
            }
        }
        Ok(shown)
    }

    pub(super) fn read(&self, path: &Path) -> Result<Vec<u8>, Errno> {
        let file = File::from(open_in(self.open()?, path, OFlags::empty())?);
        let mut contents = Vec::new();
        file.take(shown_len(path)).read_to_end(&mut contents)?;
        Ok(contents)
    }

    /// The line in `file`, if it can be read.
    pub(super) fn text(&self, file: &str) -> Option<String> {
        let text = String::from_utf8(self.read(Path::new(file)).ok()?).ok()?;
        Some(text.trim_end().to_owned())
    }

    fn open(&self) -> Result<OwnedFd, Errno> {
        let folder = open_in(CWD, &self.path, OFlags::DIRECTORY)?;
        if rustix::fs::fstat(&folder).map_err(errno)?.st_ino != self.inode {
            return Err(Errno::ENOENT);
        }
        Ok(folder)
    }

    fn shown_kind(&self, top: &OwnedFd, path: &Path) -> Result<SysfsKind, Errno> {
        let found = rustix::fs::statat(top, path, AtFlags::SYMLINK_NOFOLLOW).map_err(errno)?;
        let kind = match FileType::from_raw_mode(found.st_mode) {
            FileType::Directory => SysfsKind::Folder,
            FileType::RegularFile => SysfsKind::File,
            _ => return Err(Errno::ENOENT),
        };
        // The guest gets nothing from this process's being root.
        let is_public = Mode::from_raw_mode(found.st_mode).contains(Mode::ROTH);
        if !is_public || !self.rule.shows(path, kind) {
            return Err(Errno::ENOENT);
        }
        Ok(kind)
    }
}

fn open_in(folder: impl AsFd, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    let flags = flags | OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(folder, path, flags, Mode::empty()).map_err(errno)
}

fn errno(error: rustix::io::Errno) -> Errno {
    Errno::from_raw(error.raw_os_error())
}
