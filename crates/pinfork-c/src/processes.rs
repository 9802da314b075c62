//! The two ways in which a kernel written in C gives the experiment processes to work on.

use alloc::sync::Arc;

use pinfork_mm::probe::Runner;
use pinfork_mm::{Backing, Feature, Processes};
use pinfork_provider::Errno;

use crate::backend;
use crate::handles::AnySandbox;

type Result<T> = core::result::Result<T, Errno>;

/// The platform of the address spaces that the experiment makes by itself.
const NO_PLATFORM: usize = 0;

/// Calls straight into the kernel's memory manager.
pub(crate) struct Direct<'a> {
    pub(crate) sandbox: &'a backend::Sandbox,
}

impl<'a> Direct<'a> {
    pub(crate) fn new(sandbox: &'a backend::Sandbox) -> Self {
        Self { sandbox }
    }
}

impl Processes for Direct<'_> {
    type Space = backend::Guest;
    type Error = Errno;

    fn lacks(&self, feature: Feature) -> bool {
        self.sandbox.kernel().lacks(feature)
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        self.sandbox.kernel().page_size(backing)
    }

    fn new_space(&mut self) -> Result<Self::Space> {
        self.sandbox.spawn(NO_PLATFORM)
    }

    fn map(&mut self, guest: &mut Self::Space, len: usize, backing: Backing) -> Result<u64> {
        guest.space().map(len, backing)
    }

    fn read(&mut self, guest: &mut Self::Space, address: u64, bytes: &mut [u8]) -> Result<()> {
        guest.space().load(address, bytes)
    }

    fn write(&mut self, guest: &mut Self::Space, address: u64, bytes: &[u8]) -> Result<()> {
        guest.space().store(address, bytes)
    }

    fn fork(&mut self, parent: &mut Self::Space) -> Result<Self::Space> {
        parent.fork(NO_PLATFORM)
    }

    fn exit(&mut self, guest: Self::Space) -> Result<()> {
        drop(guest);
        Ok(())
    }

    fn replace(&mut self, guest: &mut Self::Space, address: u64, len: usize) -> Result<()> {
        guest.space().replace(address, len)
    }

    fn request(
        &mut self,
        guest: &mut Self::Space,
        request: pinfork_mm::Request<'_>,
    ) -> Result<u64> {
        guest.space().request(request)
    }
}

/// A probe guest that the kernel has launched. Dropping this has the kernel kill it.
pub(crate) struct Launched<'a> {
    pub(crate) sandbox: &'a backend::Sandbox,
    /// The kernel has a pointer to this until it has killed the guest.
    _handle: Arc<crate::Sandbox>,
}

impl<'a> Launched<'a> {
    pub(crate) fn new(sandbox: &'a backend::Sandbox, program: &[u8]) -> Result<Self> {
        let handle = Arc::new(crate::Sandbox(AnySandbox::Own(sandbox.clone())));
        sandbox.kernel().launch(&handle, program)?;
        Ok(Self {
            sandbox,
            _handle: handle,
        })
    }

    /// A guest of another sandbox has another kernel, so it is no answer.
    pub(crate) fn guest(&self, pid: u32) -> Result<backend::Guest> {
        let kernel = self.sandbox.kernel();
        let guest = kernel.guest(pid).ok_or(Errno::ESRCH)?;
        if !guest.space().belongs_to(kernel) {
            return Err(Errno::EXDEV);
        }
        Ok(guest)
    }
}

impl Runner for Launched<'_> {
    type Error = Errno;

    fn exchange(&mut self, request: &[u8], reply: &mut [u8]) -> Result<()> {
        self.sandbox.kernel().exchange(request, reply)
    }

    fn lacks(&self, feature: Feature) -> bool {
        self.sandbox.kernel().lacks(feature)
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        self.sandbox.kernel().page_size(backing)
    }

    fn request(&mut self, pid: u32, request: pinfork_mm::Request<'_>) -> Result<u64> {
        self.guest(pid)?.space().request(request)
    }
}

impl Drop for Launched<'_> {
    fn drop(&mut self) {
        self.sandbox.kernel().kill();
    }
}
