//! `/dev`. None of it is the host's.

use std::path::Path;
use std::sync::Arc;

use rustix::rand::{GetRandomFlags, getrandom};

use super::{Made, Node, View};
use crate::embedding::Dma;
use crate::kernel::abi::Status;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::{File, Mappable};
use crate::kernel::memory::MapRequest;

const MEMORY_MAJOR: u32 = 1;
const DEVICES: [(&str, Device); 6] = [
    ("null", Device::Simple(Simple::Null)),
    ("zero", Device::Simple(Simple::Zero)),
    ("full", Device::Simple(Simple::Full)),
    ("random", Device::Simple(Simple::Random)),
    ("urandom", Device::Simple(Simple::Urandom)),
    ("dma", Device::Dma),
];
const LINKS: [(&str, &str); 4] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
];
const RDMA_FOLDER: &str = "infiniband";

#[derive(Clone, Copy)]
pub(crate) enum Device {
    Simple(Simple),
    Dma,
    /// A node of `/dev/infiniband`, with its major and minor number. The embedding opens it.
    Rdma(u32, u32),
}

/// Each is its minor number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Simple {
    Null = 3,
    Zero = 5,
    Full = 7,
    Random = 8,
    Urandom = 9,
}

impl Device {
    pub(super) fn status(self) -> Status {
        match self {
            Self::Simple(simple) => Status::of_device(MEMORY_MAJOR, simple as u32),
            Self::Dma => Dma::node(),
            Self::Rdma(major, minor) => Status::of_device(major, minor),
        }
    }

    pub(super) fn open(self) -> Result<Arc<dyn File>> {
        match self {
            Self::Simple(simple) => Ok(Arc::new(simple)),
            Self::Dma => Ok(Arc::new(Dma::default())),
            Self::Rdma(..) => Err(Errno::ENXIO),
        }
    }
}

impl File for Simple {
    fn status(&self) -> Result<Status> {
        Ok(Device::Simple(*self).status())
    }

    fn read(&self, buffer: &mut [u8], _: Option<u64>) -> Result<usize> {
        match self {
            Self::Null => Ok(0),
            Self::Random | Self::Urandom => Ok(getrandom(buffer, GetRandomFlags::empty())?),
            Self::Zero | Self::Full => {
                buffer.fill(0);
                Ok(buffer.len())
            }
        }
    }

    fn write(&self, bytes: &[u8], _: Option<u64>) -> Result<usize> {
        require(*self != Self::Full, Errno::ENOSPC)?;
        Ok(bytes.len())
    }

    fn is_regular(&self) -> bool {
        true
    }

    fn seek(&self, _: i64, _: i32) -> Result {
        Ok(0)
    }

    fn mappable(&self, _: &MapRequest) -> Result<Mappable> {
        require(*self == Self::Zero, Errno::ENODEV)?;
        Ok(Mappable::Zeros)
    }
}

impl View<'_> {
    /// `rest` is what follows `/dev` in `path`.
    pub(super) fn look_up_dev(&self, path: &Path, rest: &Path) -> Result<Node> {
        let name = rest.to_str().ok_or(Errno::ENOENT)?;
        let made = if name.is_empty() {
            let names = DEVICES
                .map(|(name, _)| name)
                .into_iter()
                .chain(LINKS.map(|(name, _)| name));
            Made::folder(names.chain([RDMA_FOLDER]))
        } else if let Some((_, device)) = DEVICES.into_iter().find(|&(known, _)| known == name) {
            Made::Device(device)
        } else if let Some((_, target)) = LINKS.into_iter().find(|&(known, _)| known == name) {
            Made::Link(target.into())
        } else {
            let name = rest.strip_prefix(RDMA_FOLDER).map_err(|_| Errno::ENOENT)?;
            let nodes = self.kernel.embedding.nodes();
            match nodes.iter().find(|node| Path::new(node.name()) == name) {
                Some(node) => Made::Device(Device::Rdma(node.major(), node.minor())),
                None if name == "" && !nodes.is_empty() => {
                    Made::folder(nodes.iter().map(|node| node.name()))
                }
                None => return Err(Errno::ENOENT),
            }
        };
        Ok(self.made(path, made))
    }
}
