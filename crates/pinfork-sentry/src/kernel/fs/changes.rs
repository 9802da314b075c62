//! The calls that make, remove, rename and change files.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, CWD, FileType, Mode, RenameFlags, Timestamps};

use super::memory::{Content, Inode, MemoryHandle};
use super::{Found, Node, host};
use crate::kernel::Task;
use crate::kernel::abi::{Status, Timespec};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::{Change, File, HostFile, OpenFile};

const STAY: i32 = libc::AT_SYMLINK_NOFOLLOW;

/// Where what can be changed is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Store {
    Memory,
    Host,
}

/// Something new that is no regular file.
pub(in crate::kernel) enum Creation {
    Folder(u32),
    Link(PathBuf),
    Socket,
}

impl Node {
    fn store(&self) -> Result<Store> {
        match self {
            Self::Memory(_) => Ok(Store::Memory),
            Self::Host(node) if node.can_change => Ok(Store::Host),
            Self::Open(open) if open.as_a().is_some_and(HostFile::can_change) => Ok(Store::Host),
            _ => Err(Errno::EROFS),
        }
    }
}

impl Task {
    /// Where the folder is kept that has, or would have, what was `found`.
    fn store_of(&self, found: &Found) -> Result<Store> {
        let store = self
            .view()
            .look_up(found.path.parent().ok_or(Errno::EBUSY)?)?
            .store()?;
        if let Some(node) = &found.node {
            require(node.store()? == store, Errno::EBUSY)?;
        }
        Ok(store)
    }

    fn without_umask(&self, mode: u32) -> u32 {
        mode & !libc::S_IFMT & !self.resources.place.lock().umask
    }

    /// With `O_TMPFILE`, `found` is the folder, and the file gets no name.
    pub(super) fn create_file(
        &self,
        found: &Found,
        flags: i32,
        mode: u32,
    ) -> Result<Arc<OpenFile>> {
        let (mode, path) = (self.without_umask(mode), &found.path);
        let store = match &found.node {
            Some(folder) => {
                require(folder.kind()? == libc::S_IFDIR, Errno::ENOTDIR)?;
                folder.store()?
            }
            None => self.store_of(found)?,
        };
        let file: Arc<dyn File> = match store {
            Store::Host => Arc::new(host::create(path, flags, mode)?),
            Store::Memory => {
                let inode = Inode::empty_file(self.kernel.embedding.manager(), mode)?;
                if found.node.is_none() {
                    self.kernel.files.memory.link(path, &inode)?;
                }
                Arc::new(MemoryHandle::new(&inode, flags))
            }
        };
        Ok(OpenFile::at(
            Some(path.clone()),
            file,
            flags & !libc::O_DIRECTORY,
        ))
    }

    pub(in crate::kernel) fn create(&self, folder: i32, path: &Path, creation: Creation) -> Result {
        let found = self.find(folder, path, STAY)?;
        require(found.node.is_none(), Errno::EEXIST)?;
        if let Creation::Link(target) = &creation {
            require(!target.as_os_str().is_empty(), Errno::ENOENT)?;
        }
        if self.store_of(&found)? == Store::Memory {
            let inode = match creation {
                Creation::Folder(mode) => Inode::new(Content::Folder, self.without_umask(mode)),
                Creation::Link(target) => Inode::new(Content::Link(target), 0o777),
                Creation::Socket => Inode::new(Content::Socket, self.without_umask(0o777)),
            };
            return self
                .kernel
                .files
                .memory
                .link(&found.path, &inode)
                .map(|()| 0);
        }
        let (folder, name) = host::split(&found.path)?;
        let permissions = |mode| Mode::from(self.without_umask(mode));
        match creation {
            Creation::Folder(mode) => fs::mkdirat(folder, name, permissions(mode))?,
            Creation::Link(target) => fs::symlinkat(target, folder, name)?,
            Creation::Socket => fs::mknodat(folder, name, FileType::Socket, permissions(0o777), 0)?,
        }
        Ok(0)
    }

    /// `unlinkat`.
    pub(in crate::kernel) fn unlink(&self, folder: i32, path_at: u64, flags: i32) -> Result {
        require(flags & !libc::AT_REMOVEDIR == 0, Errno::EINVAL)?;
        let found = self.find_at(folder, path_at, STAY)?;
        found.node()?;
        match self.store_of(&found)? {
            Store::Memory => self.kernel.files.memory.remove(&found.path, flags != 0)?,
            Store::Host => {
                let (folder, name) = host::split(&found.path)?;
                fs::unlinkat(
                    folder,
                    name,
                    AtFlags::from_bits_retain(flags.cast_unsigned()),
                )?;
            }
        }
        Ok(0)
    }

    /// `renameat2`. Each name is a folder's descriptor and the address of a path.
    pub(in crate::kernel) fn rename(&self, from: (i32, u64), to: (i32, u64), flags: u32) -> Result {
        require(flags & !libc::RENAME_NOREPLACE == 0, Errno::EINVAL)?;
        let (from, to) = (
            self.find_at(from.0, from.1, STAY)?,
            self.find_at(to.0, to.1, STAY)?,
        );
        from.node()?;
        match (self.store_of(&from)?, self.store_of(&to)?) {
            (Store::Memory, Store::Memory) => {
                self.kernel
                    .files
                    .memory
                    .rename(&from.path, &to.path, flags == 0)?
            }
            (Store::Host, Store::Host) => {
                let (old, new) = (host::split(&from.path)?, host::split(&to.path)?);
                fs::renameat_with(
                    old.0,
                    old.1,
                    new.0,
                    new.1,
                    RenameFlags::from_bits_retain(flags),
                )?;
            }
            _ => return Err(Errno::EXDEV),
        }
        // The working folder is kept by its name.
        let mut place = self.resources.place.lock();
        if let Ok(rest) = place.working_folder.strip_prefix(&from.path) {
            place.working_folder = to.path.iter().chain(rest).collect();
        }
        Ok(0)
    }

    /// `linkat`. A file that guests may only read gets no second name where they could write it.
    pub(in crate::kernel) fn link(&self, from: (i32, u64), to: (i32, u64), flags: i32) -> Result {
        let stay = if flags & libc::AT_SYMLINK_FOLLOW == 0 {
            STAY
        } else {
            0
        };
        let from = self.find_at(from.0, from.1, stay | flags & libc::AT_EMPTY_PATH)?;
        let (node, to) = (from.node()?, self.find_at(to.0, to.1, STAY)?);
        require(to.node.is_none(), Errno::EEXIST)?;
        require(node.store() == Ok(self.store_of(&to)?), Errno::EXDEV)?;
        require(node.kind()? != libc::S_IFDIR, Errno::EPERM)?;
        if let Node::Memory(inode) = node {
            return self.kernel.files.memory.link(&to.path, inode).map(|()| 0);
        }
        let (file, (folder, name)) = (node.handle()?, host::split(&to.path)?);
        let link = format!(
            "/proc/self/fd/{}",
            file.host().ok_or(Errno::EXDEV)?.as_raw_fd()
        );
        fs::linkat(CWD, link, folder, name, AtFlags::SYMLINK_FOLLOW)?;
        Ok(0)
    }

    /// With no `path_at`, it is the file that `folder` itself is.
    fn file_at(&self, folder: i32, path_at: Option<u64>, flags: i32) -> Result<Arc<dyn File>> {
        match path_at {
            Some(path_at) => self.find_at(folder, path_at, flags)?.node()?.handle(),
            None => Ok(Arc::clone(&self.file(folder)?.file)),
        }
    }

    pub(in crate::kernel) fn chmod(&self, folder: i32, path_at: Option<u64>, mode: u32) -> Result {
        self.file_at(folder, path_at, 0)?
            .change(Change::Mode(mode & !libc::S_IFMT))
            .map(|()| 0)
    }

    /// A guest can give a file only to the owner that it has.
    pub(in crate::kernel) fn chown(
        &self,
        folder: i32,
        path_at: Option<u64>,
        [user, group]: [u32; 2],
        flags: i32,
    ) -> Result {
        const UNCHANGED: u32 = u32::MAX;
        let status: Status = self.file_at(folder, path_at, flags)?.status()?;
        let is_same =
            [UNCHANGED, status.user].contains(&user) && [UNCHANGED, status.group].contains(&group);
        require(is_same, Errno::EPERM).map(|()| 0)
    }

    pub(in crate::kernel) fn utimensat(
        &self,
        folder: i32,
        path_at: u64,
        times_at: u64,
        flags: i32,
    ) -> Result {
        let now = Timespec {
            seconds: 0,
            nanoseconds: libc::UTIME_NOW,
        };
        let [accessed, modified] = self.read_if_given(times_at)?.unwrap_or([now; 2]);
        let times = Timestamps {
            last_access: accessed.into(),
            last_modification: modified.into(),
        };
        let file = self.file_at(folder, Some(path_at).filter(|&address| address != 0), flags)?;
        file.change(Change::Times(times)).map(|()| 0)
    }

    pub(in crate::kernel) fn truncate(&self, path_at: u64, len: u64) -> Result {
        require(len.cast_signed() >= 0, Errno::EINVAL)?;
        let open = self
            .view()
            .open(&self.find_at(libc::AT_FDCWD, path_at, 0)?, libc::O_WRONLY)?;
        open.file.change(Change::Size(len)).map(|()| 0)
    }
}
