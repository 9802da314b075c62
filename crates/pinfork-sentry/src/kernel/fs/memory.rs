//! Files of the sandbox's own. Their pages are the manager's frames, so they can be mapped and pinned.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use pinfork_mm::manager::{Manager, MemoryFile};
use rustix::fs::{MemfdFlags, OFlags, memfd_create};

use super::folder::Entry;
use crate::kernel::abi::{Status, Timespec};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::{Change, File, Mappable, reopen, seek_position};
use crate::kernel::memory::MapRequest;

/// Of all files, folders and links together.
const MAX_NAMES: usize = 1 << 18;
/// Their `st_dev`: the last number that Linux could give a file system without a disk.
pub(super) const DEVICE: u64 = libc::makedev(0, 0xf_ffff);
const BLOCK_LEN: u64 = 512;

pub(super) enum Content {
    File(Arc<MemoryFile>),
    /// That of a memfd with `MFD_HUGETLB`.
    HugeFile(Arc<MemoryFile>),
    Folder,
    Link(PathBuf),
    Socket,
}

pub(crate) struct Inode {
    content: Content,
    /// All but its size.
    status: Mutex<Status>,
    /// An empty file of the host's, which stands in for this one when it is locked.
    lock_file: OnceLock<OwnedFd>,
}

impl Inode {
    pub(super) fn new(content: Content, permissions: u32) -> Arc<Self> {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(1);
        let kind = match content {
            Content::File(_) | Content::HugeFile(_) => libc::S_IFREG,
            Content::Folder => libc::S_IFDIR,
            Content::Link(_) => libc::S_IFLNK,
            Content::Socket => libc::S_IFSOCK,
        };
        let mut status = Status::new(kind | permissions & !libc::S_IFMT);
        (status.device, status.inode, status.links) =
            (DEVICE, NEXT_NUMBER.fetch_add(1, Relaxed), 0);
        let now = Timespec::now();
        (status.accessed, status.modified, status.changed) = (now, now, now);
        Arc::new(Self {
            content,
            status: Mutex::new(status),
            lock_file: OnceLock::new(),
        })
    }

    pub(super) fn empty_file(manager: &Manager, permissions: u32) -> Result<Arc<Self>> {
        Ok(Self::new(
            Content::File(Arc::new(manager.file()?)),
            permissions,
        ))
    }

    pub(super) fn status(&self) -> Result<Status> {
        let mut status = *self.status.lock();
        status.size = match &self.content {
            Content::File(frames) | Content::HugeFile(frames) => frames.size()?,
            Content::Link(target) => target.as_os_str().len() as u64,
            Content::Folder | Content::Socket => 0,
        };
        status.blocks = status.size.div_ceil(BLOCK_LEN);
        Ok(status)
    }

    pub(super) fn read_link(&self) -> Result<PathBuf> {
        match &self.content {
            Content::Link(target) => Ok(target.clone()),
            _ => Err(Errno::EINVAL),
        }
    }

    fn is_folder(&self) -> bool {
        matches!(self.content, Content::Folder)
    }

    fn frames(&self) -> Result<&Arc<MemoryFile>> {
        match &self.content {
            Content::File(frames) | Content::HugeFile(frames) => Ok(frames),
            Content::Folder => Err(Errno::EISDIR),
            _ => Err(Errno::ENXIO),
        }
    }

    /// Changes the contents, with other writers kept out.
    fn modify<T>(&self, change: impl FnOnce(&MemoryFile) -> Result<T>) -> Result<T> {
        let mut status = self.status.lock();
        let result = change(self.frames()?).map_err(|errno| match errno {
            Errno::ENOMEM => Errno::ENOSPC,
            other => other,
        })?;
        status.modified = Timespec::now();
        status.changed = status.modified;
        Ok(result)
    }
}

/// Every name, by its whole path. Those in a folder follow that folder's.
pub(super) struct Tree(Mutex<Names>);

type Names = BTreeMap<PathBuf, Arc<Inode>>;

/// `folder` and all that is below it.
fn subtree<'a>(
    names: &'a Names,
    folder: &'a Path,
) -> impl Iterator<Item = (&'a PathBuf, &'a Arc<Inode>)> {
    names
        .range(folder.to_owned()..)
        .take_while(move |(path, _)| path.starts_with(folder))
}

fn check_parent(names: &Names, path: &Path) -> Result<()> {
    let parent = path.parent().and_then(|parent| names.get(parent));
    require(
        parent.is_some_and(|parent| parent.is_folder()),
        Errno::ENOENT,
    )
}

fn unlink(names: &mut Names, path: &Path, is_folder: bool) -> Result<()> {
    let inode = names.get(path).ok_or(Errno::ENOENT)?;
    require(
        inode.is_folder() == is_folder,
        if is_folder {
            Errno::ENOTDIR
        } else {
            Errno::EISDIR
        },
    )?;
    require(subtree(names, path).nth(1).is_none(), Errno::ENOTEMPTY)?;
    inode.status.lock().links -= 1;
    names.remove(path);
    Ok(())
}

impl Tree {
    pub(super) fn new(roots: &[&str]) -> Self {
        let root = |&path: &&str| {
            let inode = Inode::new(Content::Folder, libc::S_ISVTX | 0o777);
            inode.status.lock().links = 1;
            (path.into(), inode)
        };
        Self(Mutex::new(roots.iter().map(root).collect()))
    }

    pub(super) fn get(&self, path: &Path) -> Option<Arc<Inode>> {
        self.0.lock().get(path).cloned()
    }

    pub(super) fn list(&self, folder: &Path) -> Vec<Entry> {
        let names = self.0.lock();
        let children = subtree(&names, folder).filter(|(path, _)| path.parent() == Some(folder));
        let entry = |(path, inode): (&PathBuf, &Arc<Inode>)| {
            Some(Entry::new(path.file_name()?.into(), &inode.status.lock()))
        };
        children.filter_map(entry).collect()
    }

    pub(super) fn link(&self, path: &Path, inode: &Arc<Inode>) -> Result<()> {
        let mut names = self.0.lock();
        require(!names.contains_key(path), Errno::EEXIST)?;
        require(names.len() < MAX_NAMES, Errno::ENOSPC)?;
        check_parent(&names, path)?;
        inode.status.lock().links += 1;
        names.insert(path.into(), Arc::clone(inode));
        Ok(())
    }

    pub(super) fn remove(&self, path: &Path, is_folder: bool) -> Result<()> {
        unlink(&mut self.0.lock(), path, is_folder)
    }

    pub(super) fn rename(&self, from: &Path, to: &Path, may_replace: bool) -> Result<()> {
        let mut names = self.0.lock();
        let inode = Arc::clone(names.get(from).ok_or(Errno::ENOENT)?);
        check_parent(&names, to)?;
        if let Some(replaced) = names.get(to) {
            require(may_replace, Errno::EEXIST)?;
            if Arc::ptr_eq(replaced, &inode) {
                return Ok(());
            }
        }
        require(!to.starts_with(from), Errno::EINVAL)?;
        let moved_name = |path: &PathBuf| {
            to.iter()
                .chain(path.iter().skip(from.iter().count()))
                .collect()
        };
        let moves: Vec<(PathBuf, PathBuf)> = subtree(&names, from)
            .map(|(path, _)| (path.clone(), moved_name(path)))
            .collect();
        let fits =
            |(_, path): &(PathBuf, PathBuf)| path.as_os_str().len() < libc::PATH_MAX as usize;
        require(moves.iter().all(fits), Errno::ENAMETOOLONG)?;
        if names.contains_key(to) {
            unlink(&mut names, to, inode.is_folder())?;
        }
        for (old, new) in moves {
            if let Some(inode) = names.remove(&old) {
                names.insert(new, inode);
            }
        }
        Ok(())
    }
}

/// An open one.
pub(super) struct MemoryHandle {
    pub(super) inode: Arc<Inode>,
    position: Mutex<u64>,
    appends: AtomicBool,
    lock_file: OnceLock<OwnedFd>,
}

impl MemoryHandle {
    pub(super) fn new(inode: &Arc<Inode>, flags: i32) -> Self {
        Self {
            inode: Arc::clone(inode),
            position: Mutex::new(0),
            appends: AtomicBool::new(flags & libc::O_APPEND != 0),
            lock_file: OnceLock::new(),
        }
    }

    pub(super) fn open(inode: &Arc<Inode>, flags: i32) -> Result<Self> {
        inode.frames()?;
        let handle = Self::new(inode, flags);
        if flags & libc::O_TRUNC != 0 {
            handle.change(Change::Size(0))?;
        }
        Ok(handle)
    }
}

fn get_or_make(
    cell: &OnceLock<OwnedFd>,
    make: impl FnOnce() -> Result<OwnedFd>,
) -> Result<BorrowedFd<'_>> {
    if let Some(fd) = cell.get() {
        return Ok(fd.as_fd());
    }
    let made = make()?;
    Ok(cell.get_or_init(|| made).as_fd())
}

impl File for MemoryHandle {
    fn status(&self) -> Result<Status> {
        self.inode.status()
    }

    fn read(&self, buffer: &mut [u8], offset: Option<u64>) -> Result<usize> {
        let mut position = self.position.lock();
        let len = self
            .inode
            .frames()?
            .read(offset.unwrap_or(*position), buffer)?;
        if offset.is_none() {
            *position += len as u64;
        }
        Ok(len)
    }

    fn write(&self, bytes: &[u8], offset: Option<u64>) -> Result<usize> {
        let mut position = self.position.lock();
        self.inode.modify(|frames| {
            let start = if self.appends.load(Relaxed) {
                frames.size()?
            } else {
                offset.unwrap_or(*position)
            };
            frames.write(start, bytes)?;
            if offset.is_none() {
                *position = start + bytes.len() as u64;
            }
            Ok(bytes.len())
        })
    }

    fn is_regular(&self) -> bool {
        true
    }

    fn seek(&self, offset: i64, whence: i32) -> Result {
        let mut position = self.position.lock();
        *position = seek_position(*position, self.status()?.size, offset, whence)?;
        Ok(*position)
    }

    fn set_append(&self, is_on: bool) -> Result<()> {
        self.appends.store(is_on, Relaxed);
        Ok(())
    }

    fn change(&self, change: Change) -> Result<()> {
        match change {
            Change::Size(len) => self.inode.modify(|frames| Ok(frames.resize(len)?))?,
            Change::Allocate {
                mode: 0,
                offset,
                len,
            } => {
                self.inode
                    .modify(|frames| Ok(frames.resize(frames.size()?.max(offset + len))?))?;
            }
            Change::Allocate { mode, .. } => {
                require(
                    mode.cast_signed() == libc::FALLOC_FL_KEEP_SIZE,
                    Errno::EOPNOTSUPP,
                )?;
            }
            Change::Mode(mode) => {
                let mut status = self.inode.status.lock();
                status.mode = status.kind() | mode & !libc::S_IFMT;
            }
            Change::Times(times) => {
                let status = &mut *self.inode.status.lock();
                for (time, new) in [
                    (&mut status.accessed, times.last_access),
                    (&mut status.modified, times.last_modification),
                ] {
                    match new.tv_nsec {
                        libc::UTIME_OMIT => {}
                        libc::UTIME_NOW => *time = Timespec::now(),
                        _ => *time = new.into(),
                    }
                }
            }
        }
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        Ok(())
    }

    fn mappable(&self, _: &MapRequest) -> Result<Mappable> {
        match &self.inode.content {
            Content::File(frames) => Ok(Mappable::Frames(Arc::clone(frames))),
            Content::HugeFile(frames) => Ok(Mappable::HugeFrames(Arc::clone(frames))),
            _ => Err(Errno::ENODEV),
        }
    }

    fn lockable(&self) -> Result<BorrowedFd<'_>> {
        let shared = get_or_make(&self.inode.lock_file, || {
            Ok(memfd_create("lock", MemfdFlags::CLOEXEC)?)
        })?;
        get_or_make(&self.lock_file, || reopen(shared, OFlags::RDWR))
    }
}
