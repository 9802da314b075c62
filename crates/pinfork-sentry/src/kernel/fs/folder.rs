//! Open folders, and what they list.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use zerocopy::{Immutable, IntoBytes};

use super::{Made, Node, View, host};
use crate::kernel::Task;
use crate::kernel::abi::{Status, size};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::{CHUNK_LEN, Change, File, seek_position};

/// From an `S_IF*` to a `DT_*`.
const KIND_SHIFT: u32 = 12;

pub(super) struct Entry {
    pub(super) name: OsString,
    pub(super) inode: u64,
    /// An `S_IF*`, or 0 if that is not known.
    pub(super) kind: u32,
}

impl Entry {
    pub(super) fn new(name: OsString, status: &Status) -> Self {
        Self {
            name,
            inode: status.inode,
            kind: status.kind(),
        }
    }

    /// Its `struct linux_dirent64`. `next` is the position of the entry after it.
    fn record(&self, next: u64) -> Result<Vec<u8>> {
        let len =
            (size_of::<RecordHeader>() + self.name.len() + 1).next_multiple_of(size_of::<u64>());
        let header = RecordHeader {
            inode: self.inode,
            next,
            len: len.try_into().map_err(|_| Errno::ENAMETOOLONG)?,
            kind: (self.kind >> KIND_SHIFT)
                .try_into()
                .unwrap_or(libc::DT_UNKNOWN),
        };
        let mut record = [header.as_bytes(), self.name.as_bytes()].concat();
        record.resize(len, 0);
        Ok(record)
    }
}

#[derive(IntoBytes, Immutable)]
#[repr(C, packed)]
struct RecordHeader {
    inode: u64,
    next: u64,
    len: u16,
    kind: u8,
}

pub(super) struct Folder {
    /// For all but listing.
    handle: Arc<dyn File>,
    /// What it had when it was last read from its start, and the position in that.
    state: Mutex<(Vec<Entry>, u64)>,
}

impl Folder {
    pub(super) fn open(node: &Node, flags: i32) -> Result<Self> {
        let handle = match node {
            Node::Host(node) => Arc::new(node.open(flags)?),
            other => other.handle()?,
        };
        Ok(Self {
            handle,
            state: Mutex::default(),
        })
    }
}

impl File for Folder {
    fn status(&self) -> Result<Status> {
        self.handle.status()
    }

    fn read(&self, _: &mut [u8], _: Option<u64>) -> Result<usize> {
        Err(Errno::EISDIR)
    }

    fn seek(&self, offset: i64, whence: i32) -> Result {
        let (entries, position) = &mut *self.state.lock();
        *position = seek_position(*position, entries.len() as u64, offset, whence)?;
        Ok(*position)
    }

    fn change(&self, change: Change) -> Result<()> {
        self.handle.change(change)
    }

    fn sync(&self) -> Result<()> {
        self.handle.sync()
    }

    fn lockable(&self) -> Result<BorrowedFd<'_>> {
        self.handle.lockable()
    }
}

impl View<'_> {
    fn list(&self, folder: &Path) -> Result<Vec<Entry>> {
        let node = self.look_up(folder)?;
        let mut entries = Vec::from([".", ".."].map(|name| Entry {
            name: name.into(),
            inode: 1,
            kind: libc::S_IFDIR,
        }));
        // Names that it has if a look-up finds them.
        let mut candidates: BTreeSet<OsString> = self.mounted_in(folder).collect();
        match node {
            Node::Host(node) => entries.extend(host::list(&node.path)?),
            Node::Memory(_) => entries.extend(self.kernel.files.memory.list(folder)),
            Node::Made(_, Made::Folder(names)) => candidates.extend(names),
            _ => return Err(Errno::ENOTDIR),
        }
        if self.kernel.settings.shares_host && ["/tmp", "/proc"].map(Path::new).contains(&folder) {
            candidates.extend(
                host::list(folder)
                    .into_iter()
                    .flatten()
                    .map(|entry| entry.name),
            );
        }
        for entry in &entries {
            candidates.remove(&entry.name);
        }
        for name in candidates {
            if let Ok(status) = self
                .look_up(&folder.join(&name))
                .and_then(|node| node.status())
            {
                entries.push(Entry::new(name, &status));
            }
        }
        Ok(entries)
    }
}

impl Task {
    pub(in crate::kernel) fn getdents(&self, fd: i32, buffer_at: u64, room: u32) -> Result {
        let open = self.file(fd)?;
        let (folder, path) = open
            .as_a::<Folder>()
            .zip(open.path.as_ref())
            .ok_or(Errno::ENOTDIR)?;
        require(open.can_read(), Errno::EBADF)?;
        let (entries, position) = &mut *folder.state.lock();
        if *position == 0 {
            *entries = self.view().list(path)?;
        }
        let (mut records, mut next) = (Vec::new(), *position);
        for entry in entries.iter().skip(size(*position)) {
            let record = entry.record(next + 1)?;
            if records.len() + record.len() > CHUNK_LEN.min(room as usize) {
                require(!records.is_empty(), Errno::EINVAL)?;
                break;
            }
            records.extend(record);
            next += 1;
        }
        self.write(buffer_at, &records[..])?;
        *position = next;
        Ok(records.len() as u64)
    }
}
