//! The calls that open files and ask about them.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use pinfork_mm::manager::{Limit, PAGE_SIZE};
use zerocopy::{Immutable, IntoBytes};

use super::dev::Device;
use super::memory::{self, Content, Inode, MemoryHandle};
use super::{Found, Made, Node};
use crate::kernel::Task;
use crate::kernel::abi::size;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::OpenFile;

/// Linux's `MFD_NAME_MAX_LEN`, with the terminator.
const MAX_MEMFD_NAME_LEN: usize = 250;

/// `struct statfs`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct FileSystemStatus {
    kind: i64,
    block_len: u64,
    /// In all, free, and free for a user.
    blocks: [u64; 3],
    /// In all, and free.
    inodes: [u64; 2],
    id: u64,
    name_len: u64,
    fragment_len: u64,
    flags: u64,
    reserved: [u64; 4],
}

impl Task {
    pub(super) fn find_at(&self, folder: i32, path_at: u64, flags: i32) -> Result<Found> {
        self.find(folder, &self.read_path(path_at)?, flags)
    }

    pub(in crate::kernel) fn open(
        &self,
        folder: i32,
        path_at: u64,
        flags: i32,
        mode: u32,
    ) -> Result {
        let flags = match flags & libc::O_PATH {
            0 => flags,
            _ => flags & (libc::O_PATH | libc::O_DIRECTORY | libc::O_NOFOLLOW | libc::O_CLOEXEC),
        };
        let has = |flag| flags & flag == flag;
        let is_exclusive = has(libc::O_CREAT | libc::O_EXCL);
        let stays = has(libc::O_NOFOLLOW) || is_exclusive;
        loop {
            let found = self.find_at(
                folder,
                path_at,
                if stays { libc::AT_SYMLINK_NOFOLLOW } else { 0 },
            )?;
            let open = match &found.node {
                Some(_) if is_exclusive => Err(Errno::EEXIST),
                Some(_) if has(libc::O_TMPFILE) => self.create_file(&found, flags, mode),
                None if has(libc::O_CREAT) => match self.create_file(&found, flags, mode) {
                    // Another process was quicker.
                    Err(Errno::EEXIST) if !is_exclusive => continue,
                    created => created,
                },
                Some(Node::Made(_, Made::Device(Device::Rdma(..)))) if !has(libc::O_PATH) => {
                    let name = found.path.file_name().unwrap_or_default();
                    return self.open_rdma_device(&name.to_string_lossy(), flags);
                }
                _ => self.view().open(&found, flags),
            };
            return self.install(open?, flags);
        }
    }

    pub(in crate::kernel) fn memfd_create(&self, name_at: u64, flags: u32) -> Result {
        let known =
            libc::MFD_CLOEXEC | libc::MFD_ALLOW_SEALING | libc::MFD_HUGETLB | libc::MFD_HUGE_2MB;
        require(flags & !known == 0, Errno::EINVAL)?;
        let name = self
            .read_string(name_at, MAX_MEMFD_NAME_LEN)?
            .ok_or(Errno::EINVAL)?;
        let frames = Arc::new(self.kernel.embedding.manager().file()?);
        let content = if flags & libc::MFD_HUGETLB == 0 {
            Content::File(frames)
        } else {
            Content::HugeFile(frames)
        };
        let file = Arc::new(MemoryHandle::new(&Inode::new(content, 0o777), 0));
        let path = format!("/memfd:{} (deleted)", name.display());
        let on_exec = if flags & libc::MFD_CLOEXEC == 0 {
            0
        } else {
            libc::O_CLOEXEC
        };
        self.install(OpenFile::at(Some(path.into()), file, libc::O_RDWR), on_exec)
    }

    /// `newfstatat`.
    pub(in crate::kernel) fn stat(
        &self,
        folder: i32,
        path_at: u64,
        status_at: u64,
        flags: i32,
    ) -> Result {
        self.write(
            status_at,
            &self.find_at(folder, path_at, flags)?.node()?.status()?,
        )
    }

    /// `faccessat2`.
    pub(in crate::kernel) fn access(
        &self,
        folder: i32,
        path_at: u64,
        mode: i32,
        flags: i32,
    ) -> Result {
        require(
            mode & !(libc::R_OK | libc::W_OK | libc::X_OK) == 0,
            Errno::EINVAL,
        )?;
        self.find_at(folder, path_at, flags)?
            .node()?
            .check_access(mode)
            .map(|()| 0)
    }

    pub(in crate::kernel) fn readlink(
        &self,
        folder: i32,
        path_at: u64,
        buffer_at: u64,
        room: i32,
    ) -> Result {
        require(room > 0, Errno::EINVAL)?;
        let target = self
            .find_at(folder, path_at, libc::AT_SYMLINK_NOFOLLOW)?
            .node()?
            .read_link()?;
        let bytes = target.as_os_str().as_bytes();
        let bytes = &bytes[..bytes.len().min(room.unsigned_abs() as usize)];
        self.write(buffer_at, bytes)?;
        Ok(bytes.len() as u64)
    }

    pub(in crate::kernel) fn getcwd(&self, buffer_at: u64, room: u64) -> Result {
        let bytes = [self.view().working_folder.as_os_str().as_bytes(), &[0]].concat();
        require(bytes.len() <= size(room), Errno::ERANGE)?;
        self.write(buffer_at, &bytes[..])?;
        Ok(bytes.len() as u64)
    }

    pub(in crate::kernel) fn chdir(&self, folder: i32, path: &Path) -> Result {
        let found = self.find(folder, path, 0)?;
        require(found.node()?.kind()? == libc::S_IFDIR, Errno::ENOTDIR)?;
        found.node()?.check_access(libc::X_OK)?;
        self.resources.place.lock().working_folder = found.path;
        Ok(0)
    }

    pub(in crate::kernel) fn umask(&self, mask: u32) -> u64 {
        std::mem::replace(&mut self.resources.place.lock().umask, mask & 0o777).into()
    }

    /// `statfs`, and with an empty `path` `fstatfs`.
    pub(in crate::kernel) fn statfs(
        &self,
        folder: i32,
        path: &Path,
        flags: i32,
        answer_at: u64,
    ) -> Result {
        let found = self.find(folder, path, flags)?;
        let file = found.node()?.handle()?;
        let mut answer = FileSystemStatus {
            block_len: PAGE_SIZE,
            fragment_len: PAGE_SIZE,
            name_len: libc::NAME_MAX as u64,
            ..FileSystemStatus::default()
        };
        if file.status()?.device == memory::DEVICE {
            let manager = self.kernel.embedding.manager();
            let all = manager.limit(Limit::Memory)? / PAGE_SIZE;
            let free = all.saturating_sub(manager.counters()?.allocated_bytes() / PAGE_SIZE);
            (answer.kind, answer.blocks) = (libc::TMPFS_MAGIC, [all, free, free]);
        } else if let Some(fd) = file.host().or_else(|| file.lockable().ok()) {
            let host = rustix::fs::fstatfs(fd)?;
            answer.kind = host.f_type;
            (answer.block_len, answer.fragment_len) =
                (host.f_bsize.cast_unsigned(), host.f_frsize.cast_unsigned());
            answer.blocks = [host.f_blocks, host.f_bfree, host.f_bavail];
            answer.inodes = [host.f_files, host.f_ffree];
        } else if found.path.starts_with("/proc") {
            answer.kind = libc::PROC_SUPER_MAGIC;
        } else if found.path.starts_with("/sys") {
            answer.kind = libc::SYSFS_MAGIC;
        } else {
            answer.kind = libc::TMPFS_MAGIC;
        }
        self.write(answer_at, &answer)
    }
}
