//! The host's driver, and the one call into it.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use pinfork_provider::{CharDevice, Errno};
use rustix::fs::{FileType, Mode, OFlags};

use super::errno;
use crate::abi::VERBS_IOCTL;
use crate::request::Request;

/// An open uverbs file of the host, or something that acts as one.
///
/// [`Proxy::open`](crate::Proxy::open) has one for `/dev/infiniband`. Write your own if your kernel
/// gets its descriptors or makes its system calls in another way, or to test without a device.
/// [`as_fd`](AsFd::as_fd) is the file that the guest's queues are mapped from.
///
/// # Safety
///
/// [`ioctl`](Self::ioctl) acts as Linux does. In particular:
///
/// - it touches only the request and what that points at, and only the memory of a region or of
///   a queue stays in use after it returns;
/// - one that failed, was destroyed or was moved by a resize no longer uses that memory;
/// - a descriptor that it returns is new, and the caller's to close.
///
/// Nothing but the proxy sends requests to the same open file.
pub unsafe trait Host: AsFd + Send + Sync + 'static {
    /// `ioctl(RDMA_VERBS_IOCTL)` on `request`, which is an `ib_uverbs_ioctl_hdr` and its attributes.
    ///
    /// # Safety
    ///
    /// Each pointer in the request is valid for what Linux does with it, and each descriptor is
    /// open. The memory of a region or a queue stays valid for as long as the driver uses it.
    unsafe fn ioctl(&self, request: &mut [u8]) -> Result<(), Errno>;
}

/// A node under the host's `/dev/infiniband`, open.
pub(crate) struct Node(OwnedFd);

impl Node {
    pub(crate) fn open(node: &CharDevice) -> Result<Self, Errno> {
        let number = node.name().strip_prefix("uverbs");
        if number.is_none_or(|number| number.parse::<u32>().is_err()) {
            return Err(Errno::ENOENT);
        }
        let path = format!("/dev/infiniband/{}", node.name());
        open_node(&path, node, OFlags::empty()).map(Self)
    }
}

/// Opens `path` for reading and writing, if it really is `node`.
pub(crate) fn open_node(path: &str, node: &CharDevice, flags: OFlags) -> Result<OwnedFd, Errno> {
    let flags = flags | OFlags::RDWR | OFlags::CLOEXEC;
    let file = rustix::fs::open(path, flags, Mode::empty()).map_err(errno)?;
    // In a container, the name can belong to a device that the guest was not to have.
    let found = rustix::fs::fstat(&file).map_err(errno)?;
    if FileType::from_raw_mode(found.st_mode) != FileType::CharacterDevice
        || found.st_rdev != rustix::fs::makedev(node.major(), node.minor())
    {
        return Err(Errno::ENODEV);
    }
    Ok(file)
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

// SAFETY: this is Linux. It refuses a request that names another driver than the device's, so a
// wrong description of the device cannot make it read private data by another layout.
unsafe impl Host for Node {
    unsafe fn ioctl(&self, request: &mut [u8]) -> Result<(), Errno> {
        // SAFETY: the caller vouches for the request.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), VERBS_IOCTL as _, request.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error().into()),
        }
    }
}

/// Has the driver run `request`, and returns the event file that it made, if any.
pub(crate) fn submit(host: &dyn Host, request: &mut Request) -> Result<Option<OwnedFd>, Errno> {
    let mut wire = request.encode();
    // SAFETY: a `Request` has only what the allowlist names, and holds its descriptors open. Its
    // pointers are to its own buffers, or to a pin that `Context` keeps until the driver lets go.
    unsafe { host.ioctl(&mut wire) }?;
    request.take_results(&wire);
    let Some(slot) = request.new_event_file else {
        return Ok(None);
    };
    let descriptor = RawFd::try_from(request.get(slot)?).or(Err(Errno::EIO))?;
    // SAFETY: the call succeeded, so the driver has put a new descriptor of ours there.
    Ok(Some(unsafe { OwnedFd::from_raw_fd(descriptor) }))
}
