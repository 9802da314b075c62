//! The host's files. Only regular ones and folders can be opened.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, Access, AtFlags, CWD, Dir, FileType, Mode, OFlags, ResolveFlags};

use super::Node;
use super::folder::Entry;
use crate::kernel::abi::Status;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::HostFile;

/// The flags of a guest's `open` that the host gets.
const PASSED_FLAGS: i32 = libc::O_ACCMODE
    | libc::O_APPEND
    | libc::O_TRUNC
    | libc::O_SYNC
    | libc::O_DSYNC
    | libc::O_DIRECTORY;

pub(crate) struct HostNode {
    pub(super) path: PathBuf,
    pub(super) status: Status,
    pub(super) can_change: bool,
}

/// A guest that has just put a link in place of a folder gets `ELOOP`, and not the link's target.
fn open_exactly(path: &Path, flags: OFlags, mode: u32) -> Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    let mode = Mode::from(mode) - Mode::SUID - Mode::SGID;
    Ok(fs::openat2(
        CWD,
        path,
        flags,
        mode,
        ResolveFlags::NO_SYMLINKS,
    )?)
}

fn passed(flags: i32) -> OFlags {
    OFlags::from_bits_retain((flags & PASSED_FLAGS).cast_unsigned())
        | OFlags::NONBLOCK
        | OFlags::NOCTTY
}

pub(super) fn look_up(path: &Path, can_change: bool) -> Result<Node> {
    let status = if can_change {
        fs::fstat(open_exactly(path, OFlags::PATH, 0)?)?
    } else {
        fs::lstat(path)?
    };
    Ok(Node::Host(HostNode {
        path: path.into(),
        status: status.into(),
        can_change,
    }))
}

/// What guests may only read, if no name in `path` is a link.
pub(super) fn look_up_without_links(path: &Path) -> Result<Node> {
    let status = Status::from(fs::fstat(open_exactly(path, OFlags::PATH, 0)?)?);
    require(status.kind() != libc::S_IFLNK, Errno::ELOOP)?;
    Ok(Node::Host(HostNode {
        path: path.into(),
        status,
        can_change: false,
    }))
}

/// Makes a file in a folder that guests may change.
pub(super) fn create(path: &Path, flags: i32, mode: u32) -> Result<HostFile> {
    let how = if flags & libc::O_TMPFILE == libc::O_TMPFILE {
        OFlags::TMPFILE
    } else {
        OFlags::CREATE | OFlags::EXCL
    };
    Ok(HostFile::named(
        open_exactly(path, passed(flags) | how, mode)?,
        true,
    ))
}

/// The folder that has `path`, and its name there.
pub(super) fn split(path: &Path) -> Result<(OwnedFd, &OsStr)> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(Errno::EBUSY)?;
    Ok((
        open_exactly(folder, OFlags::PATH | OFlags::DIRECTORY, 0)?,
        name,
    ))
}

pub(super) fn list(folder: &Path) -> Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for entry in Dir::new(open_exactly(folder, OFlags::DIRECTORY, 0)?)? {
        let entry = entry?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let kind = Some(entry.file_type()).filter(|&kind| kind != FileType::Unknown);
        if name != "." && name != ".." {
            entries.push(Entry {
                name: name.into(),
                inode: entry.ino(),
                kind: kind.map_or(0, FileType::as_raw_mode),
            });
        }
    }
    Ok(entries)
}

impl HostNode {
    pub(super) fn read_link(&self) -> Result<PathBuf> {
        let link = open_exactly(&self.path, OFlags::PATH, 0)?;
        Ok(OsString::from_vec(fs::readlinkat(link, "", Vec::new())?.into_bytes()).into())
    }

    pub(super) fn check_access(&self, mode: i32) -> Result<()> {
        require(self.can_change || mode & libc::W_OK == 0, Errno::EROFS)?;
        if mode == libc::F_OK || self.status.kind() == libc::S_IFLNK {
            return Ok(());
        }
        // Without `EACCESS`, root would be judged with capabilities that the sentry has given up.
        let access = Access::from_bits_retain(mode.cast_unsigned());
        Ok(fs::accessat(CWD, &self.path, access, AtFlags::EACCESS)?)
    }

    pub(super) fn open(&self, flags: i32) -> Result<HostFile> {
        // Merely opening a device can have an effect, and a FIFO leads to a process of the host.
        let is_ordinary = [libc::S_IFREG, libc::S_IFDIR].contains(&self.status.kind());
        if flags & libc::O_PATH != 0 {
            let fd = open_exactly(&self.path, OFlags::PATH, 0)?;
            // The guest can open it through `/proc/self/fd`, so it is judged now.
            return Ok(if is_ordinary && self.check_kernel_file(&fd).is_ok() {
                HostFile::named(fd, self.can_change)
            } else {
                HostFile::unopenable(fd, self.can_change)
            });
        }
        require(is_ordinary, Errno::EACCES)?;
        require(
            self.can_change || flags & (libc::O_ACCMODE | libc::O_TRUNC) == 0,
            Errno::EROFS,
        )?;
        let fd = open_exactly(&self.path, passed(flags), 0)?;
        self.check_kernel_file(&fd)?;
        Ok(HostFile::named(fd, self.can_change))
    }

    /// Of the host kernel's own files, a guest reads only those that everybody may, and only in
    /// `/proc` and `/sys`, where the sentry has chosen which to show.
    fn check_kernel_file(&self, fd: &OwnedFd) -> Result<()> {
        let home = match fs::fstatfs(fd)?.f_type {
            libc::PROC_SUPER_MAGIC => "/proc",
            libc::SYSFS_MAGIC => "/sys",
            _ => return Ok(()),
        };
        require(
            self.path.starts_with(home) && self.status.mode & libc::S_IROTH != 0,
            Errno::EACCES,
        )
    }
}
