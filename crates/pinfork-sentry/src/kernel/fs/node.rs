//! What a path can lead to, and how each such thing is opened.

use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::dev::Device;
use super::folder::Folder;
use super::host::HostNode;
use super::memory::{Inode, MemoryHandle};
use super::{Found, View};
use crate::kernel::abi::{Status, size};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::{File, HostFile, OpenFile, seek_position};

/// Gives the present contents of a file that is made up.
pub(crate) type Generator = Arc<dyn Fn() -> Result<Vec<u8>> + Send + Sync>;

pub(crate) enum Node {
    Host(HostNode),
    Memory(Arc<Inode>),
    Made(Status, Made),
    /// A file that is named by its descriptor.
    Open(Arc<OpenFile>),
}

/// What the sentry makes up.
pub(crate) enum Made {
    Folder(Vec<OsString>),
    Link(PathBuf),
    /// A link in `/proc` that leads to an open file, whatever has become of its name.
    LinkToOpen(Arc<OpenFile>),
    Text(Generator),
    Device(Device),
}

impl Made {
    pub(crate) fn text(generate: impl Fn() -> Result<Vec<u8>> + Send + Sync + 'static) -> Self {
        Self::Text(Arc::new(generate))
    }

    pub(super) fn folder(names: impl IntoIterator<Item: ToString>) -> Self {
        Self::Folder(
            names
                .into_iter()
                .map(|name| name.to_string().into())
                .collect(),
        )
    }
}

impl Node {
    pub(super) fn of_open(open: Arc<OpenFile>) -> Self {
        match open.as_a::<MemoryHandle>() {
            Some(handle) => Self::Memory(Arc::clone(&handle.inode)),
            None => Self::Open(open),
        }
    }

    pub(in crate::kernel) fn status(&self) -> Result<Status> {
        match self {
            Self::Host(node) => Ok(node.status),
            Self::Memory(inode) => inode.status(),
            Self::Made(status, _) => Ok(*status),
            Self::Open(open) => open.file.status(),
        }
    }

    pub(super) fn kind(&self) -> Result<u32> {
        Ok(self.status()?.kind())
    }

    pub(super) fn read_link(&self) -> Result<PathBuf> {
        require(self.kind()? == libc::S_IFLNK, Errno::EINVAL)?;
        match self {
            Self::Host(node) => node.read_link(),
            Self::Memory(inode) => inode.read_link(),
            Self::Made(_, Made::Link(target)) => Ok(target.clone()),
            Self::Made(_, Made::LinkToOpen(open)) => Ok(open.name()),
            _ => Err(Errno::EINVAL),
        }
    }

    /// Follows a link to an open file. One to a folder stays a link, since a walk goes on by name.
    pub(super) fn through_descriptor(self) -> Result<Self> {
        Ok(match self {
            Self::Made(_, Made::LinkToOpen(open)) if open.as_a::<Folder>().is_none() => {
                Self::of_open(open)
            }
            other => other,
        })
    }

    /// `access`. The sandbox has one user, who owns all that is the sandbox's own.
    pub(super) fn check_access(&self, mode: i32) -> Result<()> {
        let status = self.status()?;
        let can_change = match self {
            Self::Host(node) => return node.check_access(mode),
            Self::Memory(_) | Self::Made(_, Made::Device(_)) => true,
            Self::Made(..) => false,
            Self::Open(open) => open.can_write() || open.as_a().is_some_and(HostFile::can_change),
        };
        require(mode & libc::W_OK == 0 || can_change, Errno::EROFS)?;
        require(
            mode & libc::X_OK == 0 || status.mode & libc::S_IXUSR != 0,
            Errno::EACCES,
        )
    }

    /// A file through which it can be described and changed, but not read.
    pub(super) fn handle(&self) -> Result<Arc<dyn File>> {
        Ok(match self {
            Self::Host(node) => Arc::new(node.open(libc::O_PATH)?),
            Self::Memory(inode) => Arc::new(MemoryHandle::new(inode, 0)),
            Self::Made(status, _) => {
                Arc::new(TextFile::new(*status, Arc::new(|| Err(Errno::EBADF))))
            }
            Self::Open(open) => Arc::clone(&open.file),
        })
    }
}

impl View<'_> {
    pub(super) fn made(&self, path: &Path, made: Made) -> Node {
        let mut status = match &made {
            Made::Folder(_) => Status::new(libc::S_IFDIR | 0o555),
            Made::Link(_) | Made::LinkToOpen(_) => Status::new(libc::S_IFLNK | 0o777),
            Made::Text(_) => Status::new(libc::S_IFREG | 0o444),
            Made::Device(device) => return Node::Made(device.status(), made),
        };
        let mut hasher = DefaultHasher::new();
        (self.kernel.files.salt, path).hash(&mut hasher);
        status.inode = hasher.finish() >> u32::BITS;
        Node::Made(status, made)
    }

    /// Opens what exists, unless that is an RDMA device.
    pub(super) fn open(&self, found: &Found, flags: i32) -> Result<Arc<OpenFile>> {
        let node = found.node()?;
        let kind = node.kind()?;
        let writes = flags & (libc::O_ACCMODE | libc::O_TRUNC) != 0;
        require(
            kind == libc::S_IFDIR || flags & libc::O_DIRECTORY == 0,
            Errno::ENOTDIR,
        )?;
        let file: Arc<dyn File> = match node {
            _ if kind == libc::S_IFDIR => {
                require(!writes && flags & libc::O_CREAT == 0, Errno::EISDIR)?;
                Arc::new(Folder::open(node, flags)?)
            }
            _ if flags & libc::O_PATH != 0 => node.handle()?,
            _ if kind == libc::S_IFLNK => return Err(Errno::ELOOP),
            Node::Host(node) => Arc::new(node.open(flags)?),
            Node::Memory(inode) => Arc::new(MemoryHandle::open(inode, flags)?),
            Node::Made(status, Made::Text(generate)) => {
                require(!writes, Errno::EROFS)?;
                Arc::new(TextFile::new(*status, Arc::clone(generate)))
            }
            Node::Made(_, Made::Device(device)) => device.open()?,
            Node::Made(..) => return Err(Errno::ENXIO),
            Node::Open(open) => {
                let file = open
                    .file
                    .reopen(flags)?
                    .unwrap_or_else(|| Arc::clone(&open.file));
                return Ok(OpenFile::at(open.path.clone(), file, flags));
            }
        };
        Ok(OpenFile::at(Some(found.path.clone()), file, flags))
    }
}

/// A file whose contents are made when it is read from its start.
struct TextFile {
    status: Status,
    generate: Generator,
    /// The contents, and the position in them.
    state: Mutex<(Option<Vec<u8>>, u64)>,
}

impl TextFile {
    fn new(status: Status, generate: Generator) -> Self {
        Self {
            status,
            generate,
            state: Mutex::default(),
        }
    }
}

impl File for TextFile {
    fn status(&self) -> Result<Status> {
        Ok(self.status)
    }

    fn read(&self, buffer: &mut [u8], offset: Option<u64>) -> Result<usize> {
        let (contents, position) = &mut *self.state.lock();
        let start = offset.unwrap_or(*position);
        if start == 0 || contents.is_none() {
            *contents = Some((self.generate)()?);
        }
        let rest = contents
            .as_ref()
            .and_then(|bytes| bytes.get(size(start)..))
            .unwrap_or_default();
        let len = rest.len().min(buffer.len());
        buffer[..len].copy_from_slice(&rest[..len]);
        if offset.is_none() {
            *position += len as u64;
        }
        Ok(len)
    }

    fn is_regular(&self) -> bool {
        true
    }

    fn seek(&self, offset: i64, whence: i32) -> Result {
        let (_, position) = &mut *self.state.lock();
        *position = seek_position(*position, self.status.size, offset, whence)?;
        Ok(*position)
    }

    fn change(&self, _: crate::kernel::file::Change) -> Result<()> {
        Err(Errno::EROFS)
    }
}
