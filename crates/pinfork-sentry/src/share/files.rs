//! The host's files, read-only.

use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use pinfork_mm::manager::{Address, Manager, Mapping, PAGE_SIZE, Protection};
use rustix::fs::{Access, CWD, FileType, Mode, OFlags, RawDir, ResolveFlags, SeekFrom, Stat};

use crate::file::{File, Status};
use crate::memory::MapRequest;
use crate::task::{CallError, CallResult, INVALID, Task, capped};
use crate::transfer::Vector;

const FORBIDDEN: CallError = CallError::Errno(libc::EACCES);
const READ_ONLY: CallError = CallError::Errno(libc::EROFS);

/// `null`, `zero`, `random` and `urandom`. Merely opening another device can have an effect.
const HARMLESS_DEVICES: [u64; 4] = [
    NULL,
    libc::makedev(1, 5),
    libc::makedev(1, 8),
    libc::makedev(1, 9),
];
const NULL: u64 = libc::makedev(1, 3);

struct HostFile(OwnedFd);

impl File for HostFile {
    fn read(&self, buffer: &mut [u8]) -> CallResult<usize> {
        Ok(rustix::io::read(&self.0, buffer)?)
    }

    /// Only `/dev/null` can be opened for writing.
    fn write(&self, bytes: &[u8]) -> CallResult<usize> {
        Ok(bytes.len())
    }

    fn seek(&self, offset: u64, whence: i32) -> CallResult {
        let position = match whence {
            libc::SEEK_SET => SeekFrom::Start(offset),
            libc::SEEK_CUR => SeekFrom::Current(offset.cast_signed()),
            libc::SEEK_END => SeekFrom::End(offset.cast_signed()),
            _ => return Err(INVALID),
        };
        Ok(rustix::fs::seek(&self.0, position)?)
    }

    /// Maps a copy, in the manager's frames, of that part of the file.
    fn map(&self, manager: &Manager, task: &Task, request: MapRequest) -> CallResult<Address> {
        let stat = rustix::fs::fstat(&self.0)?;
        if !FileType::from_raw_mode(stat.st_mode).is_file() {
            return Err(CallError::Errno(libc::ENODEV));
        }
        if request.shared && request.protection.contains(Protection::WRITE) {
            return Err(FORBIDDEN);
        }
        let pages = request.len.checked_next_multiple_of(PAGE_SIZE);
        let len = pages
            .filter(|_| request.offset.is_multiple_of(PAGE_SIZE))
            .ok_or(INVALID)?;
        let len = len.min(stat.st_size.cast_unsigned().saturating_sub(request.offset));
        let (copy, mut part, mut done) = (manager.file()?, vec![0; capped(len).min(1 << 20)], 0);
        while done < len {
            let wanted = part.len().min(capped(len - done));
            let read = rustix::io::pread(&self.0, &mut part[..wanted], request.offset + done)?;
            if read == 0 {
                break;
            }
            copy.write(done, &part[..read])?;
            done += read as u64;
        }
        task.map(request, Mapping::PrivateFile(&copy, 0))
    }

    fn status(&self) -> CallResult<Status> {
        Ok(encode(&rustix::fs::fstat(&self.0)?))
    }

    fn host(&self) -> Option<BorrowedFd<'_>> {
        Some(self.0.as_fd())
    }
}

fn encode(stat: &Stat) -> Status {
    let owner = u64::from(stat.st_mode) | u64::from(stat.st_uid) << 32;
    let [size, block_size, blocks, accessed, modified, changed] = [
        stat.st_size,
        stat.st_blksize,
        stat.st_blocks,
        stat.st_atime,
        stat.st_mtime,
        stat.st_ctime,
    ]
    .map(i64::cast_unsigned);
    #[rustfmt::skip]
    let words = [
        stat.st_dev, stat.st_ino, stat.st_nlink, owner, stat.st_gid.into(), stat.st_rdev,
        size, block_size, blocks,
        accessed, stat.st_atime_nsec, modified, stat.st_mtime_nsec, changed, stat.st_ctime_nsec,
        0, 0, 0,
    ];
    words
}

/// Calls `action` with the host's descriptor for `fd`, or fails with `otherwise` if it has none.
fn with_host_file<T>(
    task: &Task,
    fd: i32,
    otherwise: i32,
    action: impl FnOnce(&OwnedFd) -> rustix::io::Result<T>,
) -> CallResult<T> {
    let open = task.descriptors.get(fd)?;
    let HostFile(file) = open.as_a().ok_or(CallError::Errno(otherwise))?;
    Ok(action(file)?)
}

/// The name by which an `O_PATH` descriptor can be opened or asked about.
fn proc_path(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Finds a file without opening it. Processes' folders in `/proc` are hidden: `self` would be the
/// sentry, with every guest's memory.
fn find(task: &Task, folder: i32, path: &[u8], flags: OFlags) -> CallResult<OwnedFd> {
    let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
    let from = |folder: BorrowedFd<'_>| {
        rustix::fs::openat2(
            folder,
            path,
            flags,
            Mode::empty(),
            ResolveFlags::NO_MAGICLINKS,
        )
    };
    let found = if folder == libc::AT_FDCWD || path.starts_with(b"/") {
        from(CWD)?
    } else {
        with_host_file(task, folder, libc::ENOTDIR, |folder| from(folder.as_fd()))?
    };
    if rustix::fs::fstatfs(&found)?.f_type == rustix::fs::PROC_SUPER_MAGIC {
        let is_number = |name: &std::ffi::OsStr| name.as_bytes().iter().all(u8::is_ascii_digit);
        if fs::read_link(proc_path(&found))?.iter().any(is_number) {
            return Err(CallError::Errno(libc::ENOENT));
        }
    }
    Ok(found)
}

pub(crate) fn open(task: &Task, folder: i32, path: &[u8], flags: i32) -> CallResult {
    let asked = OFlags::from_bits_retain(flags.cast_unsigned());
    let found = match find(
        task,
        folder,
        path,
        asked & (OFlags::NOFOLLOW | OFlags::DIRECTORY),
    ) {
        Err(CallError::Errno(libc::ENOENT)) if asked.contains(OFlags::CREATE) => Err(READ_ONLY),
        found => found,
    }?;
    let stat = rustix::fs::fstat(&found)?;
    let changes = asked.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::TRUNC | OFlags::EXCL);
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::CharacterDevice if stat.st_rdev == NULL => {}
        FileType::Symlink => return Err(CallError::Errno(libc::ELOOP)),
        FileType::RegularFile | FileType::Directory if changes => return Err(READ_ONLY),
        FileType::RegularFile | FileType::Directory => {}
        FileType::CharacterDevice if HARMLESS_DEVICES.contains(&stat.st_rdev) && !changes => {}
        _ => return Err(FORBIDDEN),
    }
    let reading = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = rustix::fs::open(proc_path(&found), reading, Mode::empty())?;
    task.descriptors.open(HostFile(file), flags)
}

pub(crate) fn stat(task: &Task, folder: i32, path: &[u8], flags: i32) -> CallResult<Status> {
    let follow = match flags & libc::AT_SYMLINK_NOFOLLOW {
        0 => OFlags::empty(),
        _ => OFlags::NOFOLLOW,
    };
    Ok(encode(&rustix::fs::fstat(find(
        task, folder, path, follow,
    )?)?))
}

pub(crate) fn access(task: &Task, folder: i32, path: &[u8], mode: i32) -> CallResult {
    let found = find(task, folder, path, OFlags::empty())?;
    let mode = Access::from_bits_retain(mode.cast_unsigned());
    if mode.contains(Access::WRITE_OK) && rustix::fs::fstat(&found)?.st_rdev != NULL {
        return Err(READ_ONLY);
    }
    rustix::fs::access(proc_path(&found), mode)?;
    Ok(0)
}

pub(super) fn readlink(
    task: &Task,
    program: &Path,
    folder: i32,
    path: u64,
    [address, room]: Vector,
) -> CallResult {
    let target = match &task.read_path(path)?[..] {
        b"/proc/self/exe" => program.as_os_str().as_bytes().to_vec(),
        path => {
            match rustix::fs::readlinkat(find(task, folder, path, OFlags::NOFOLLOW)?, c"", []) {
                // With an empty path, that is how Linux says that the file is no link.
                Err(rustix::io::Errno::NOENT) => return Err(INVALID),
                target => target?.into_bytes(),
            }
        }
    };
    let len = target.len().min(capped(room));
    task.write(address, &target[..len]).and(Ok(len as u64))
}

pub(super) fn getcwd(task: &Task, [address, room]: Vector) -> CallResult {
    let path = rustix::process::getcwd([])?.into_bytes_with_nul();
    if path.len() > capped(room) {
        return Err(CallError::Errno(libc::ERANGE));
    }
    task.write(address, &path).and(Ok(path.len() as u64))
}

pub(super) fn getdents(task: &Task, fd: i32, [address, room]: Vector) -> CallResult {
    let mut buffer = vec![MaybeUninit::uninit(); capped(room).min(64 << 10)];
    let mut records = Vec::new();
    with_host_file(task, fd, libc::ENOTDIR, |folder| {
        // One buffer's worth, which takes as much room in the guest's `linux_dirent64`s.
        let mut entries = RawDir::new(folder, &mut buffer);
        while let Some(entry) = entries.next().transpose()? {
            let (start, name) = (records.len(), entry.file_name().to_bytes_with_nul());
            let len = (19 + name.len()).next_multiple_of(8);
            let kind = match entry.file_type() {
                FileType::Unknown => libc::DT_UNKNOWN,
                known => known.as_raw_mode().to_le_bytes()[1] >> 4,
            };
            records.extend(entry.ino().to_le_bytes());
            records.extend(entry.next_entry_cookie().to_le_bytes());
            records.extend([&len.to_le_bytes()[..2], &[kind], name].concat());
            records.resize(start + len, 0);
            if entries.is_buffer_empty() {
                break;
            }
        }
        Ok(())
    })?;
    task.write(address, &records).and(Ok(records.len() as u64))
}

pub(super) fn pread(task: &Task, fd: i32, [address, room]: Vector, offset: u64) -> CallResult {
    let mut buffer = vec![0; capped(room)];
    let read = |file: &OwnedFd| rustix::io::pread(file, &mut buffer[..], offset);
    let len = with_host_file(task, fd, libc::ESPIPE, read)?;
    task.write(address, &buffer[..len]).and(Ok(len as u64))
}
