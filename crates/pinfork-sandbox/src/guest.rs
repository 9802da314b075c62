//! A guest's address space, and the calls that it makes on RDMA's files.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use pinfork_mm::Access;
use pinfork_provider::{Errno, GuestMemory, syscall};
use pinfork_uverbs::{PinMemory, Pinned};

use crate::{Call, File, Kernel, Outcome, Sandbox, Task};

/// One address space of a [`Sandbox`], through which its process makes RDMA's system calls.
///
/// Clones share the address space, as threads and the child of a `vfork` do. Dropping the last one
/// is the exit.
pub struct Guest<K: Kernel>(Arc<Shared<K>>);

/// The space comes first, so that it is gone before the kernel.
struct Shared<K: Kernel> {
    space: K::Space,
    sandbox: Sandbox<K>,
    serial: u32,
}

impl<K: Kernel> Guest<K> {
    pub(crate) fn new(sandbox: Sandbox<K>, space: K::Space) -> Self {
        static NEXT_SERIAL: AtomicU32 = AtomicU32::new(0);
        Self(Arc::new(Shared {
            space,
            sandbox,
            serial: NEXT_SERIAL.fetch_add(1, Ordering::Relaxed),
        }))
    }

    /// Its memory, for all the calls that are not pinfork's.
    pub fn space(&self) -> &K::Space {
        &self.0.space
    }

    /// The sandbox that it came from.
    pub fn sandbox(&self) -> &Sandbox<K> {
        &self.0.sandbox
    }

    /// The guest's `fork`. Copying its descriptors is up to you: a [`File`] is cloned.
    ///
    /// A kernel that has earned its 1 by lacking [`Fork`](crate::Feature::Fork) gets `ENOSYS`.
    pub fn fork(&self, platform: K::Platform) -> Result<Self, Errno> {
        let space = self.sandbox().fork(self.space(), platform)?;
        Ok(Self::new(self.sandbox().clone(), space))
    }

    /// Runs `call` if it asks for a `NETLINK_RDMA` socket, or is made on a [`File`].
    ///
    /// Give it every system call, or at least those of [`Arch::numbers`](crate::Arch::numbers). It
    /// never waits for a guest or for an event, though it may for the host's driver.
    pub fn syscall(&self, call: &mut Call, task: &mut impl Task) -> Outcome {
        let Some(decoded) = call.resume() else {
            return Outcome::NotOurs;
        };
        let Some(descriptor) = decoded.descriptor() else {
            return Outcome::Done(self.open_socket(decoded, task));
        };
        let Some(file) = task.file(descriptor) else {
            return Outcome::NotOurs;
        };
        let outcome = file.call(self, decoded, task);
        if matches!(outcome, Outcome::Wait { .. }) {
            call.suspend();
        }
        outcome
    }

    /// The guest's `open` of `name` in `/dev/infiniband`, with these `flags`. It returns the
    /// descriptor that `task` gave the file.
    ///
    /// A name that is not among the sandbox's [`nodes`](Sandbox::nodes) gets `ENOENT`.
    pub fn open_device(&self, name: &str, flags: i32, task: &mut impl Task) -> Result<i32, Errno> {
        let mut nodes = self.sandbox().nodes().into_iter();
        let node = nodes.find(|node| node.name() == name);
        let file = File::open_device(self, node.ok_or(Errno::ENOENT)?, flags, task)?;
        task.install(file, flags & libc::O_CLOEXEC != 0)
    }

    /// Pins its memory for a device of your own, just as the proxy and the experiment do.
    pub fn pin(&self, address: u64, len: u64, access: Access) -> Result<Pinned, Errno> {
        if len == 0 || address.checked_add(len).is_none() {
            return Err(Errno::EINVAL);
        }
        let kernel = self.sandbox().kernel();
        kernel.pin(self.space(), address, len, access)
    }

    /// A number that the threads of `task` share, and that differs after a fork or an exec.
    pub(crate) fn credentials(&self, task: &impl Task) -> u64 {
        u64::from(self.0.serial) << u32::BITS | u64::from(task.pid())
    }

    fn open_socket(&self, call: &syscall::Call, task: &mut impl Task) -> Result<u64, Errno> {
        let file = File::open_socket(self.sandbox().responder(), call)?;
        let descriptor = task.install(file, call.closes_on_exec())?;
        u64::try_from(descriptor).or(Err(Errno::EBADF))
    }
}

impl<K: Kernel> GuestMemory for Guest<K> {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        self.space().read(address, bytes)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        self.space().write(address, bytes)
    }
}

impl<K: Kernel> PinMemory for Guest<K> {
    fn pin(&self, address: u64, len: u64, access: Access) -> Result<Pinned, Errno> {
        Guest::pin(self, address, len, access)
    }
}

impl<K: Kernel> AsRef<Self> for Guest<K> {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl<K: Kernel> Clone for Guest<K> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<K: Kernel> fmt::Debug for Guest<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guest").field(&self.0.serial).finish()
    }
}
