//! A kernel's callbacks and its address spaces, as safe Rust.

use alloc::format;
use alloc::sync::Arc;
use core::ffi::{c_int, c_void};
use core::ptr::{self, NonNull};

use pinfork_mm::{Access, Backing, Feature};
use pinfork_provider::{Errno, GuestMemory};

use super::kernel::{
    Kernel, PINFORK_PAGES_BASE, PINFORK_PAGES_HUGETLB, PINFORK_PAGES_TRANSPARENT_HUGE,
};
use super::pin::Pin;
use super::pointers::shared;
use super::requests::{PINFORK_FEATURE_FORK, Request, flag_of};
use crate::failure::Failure;
use crate::{Sandbox, backend};

type Result<T> = core::result::Result<T, Errno>;

/// The smallest page of any host. A driver takes a pin's place in its first page from the host
/// address, and the card takes it from the guest's.
const HOST_PAGE: u64 = 4096;

/// Calls a callback of `$kernel`, and gives what it returns, or `None` if it is null.
macro_rules! call {
    ($kernel:expr, $name:ident($($argument:expr),*)) => {{
        let kernel: &Kernel = &$kernel.0;
        // SAFETY: whoever made `Callbacks` vouched for them. Spaces and pins are ones that they
        // gave and have not had back, and buffers are as long as said.
        kernel.$name.map(|callback| unsafe { callback(kernel.context, $($argument),*) })
    }};
}

/// The names of those of these callbacks that are null.
macro_rules! nulls {
    ($kernel:ident: $($name:ident),+) => {
        [$($kernel.$name.is_none().then_some(stringify!($name))),+].into_iter().flatten()
    };
}

fn status(returned: Option<c_int>) -> Result<()> {
    match returned {
        Some(0) => Ok(()),
        Some(errno) => Err(Errno::from_raw(errno)),
        None => Err(Errno::ENOSYS),
    }
}

/// A kernel that has every callback that it needs. Clones are the same kernel.
#[derive(Clone, Debug)]
pub(crate) struct Callbacks(Arc<Kernel>);

// SAFETY: nobody changes the structure, and the header says that callbacks run on any thread that
// calls pinfork.
unsafe impl Send for Kernel {}
// SAFETY: as above.
unsafe impl Sync for Kernel {}

impl Callbacks {
    /// # Safety
    ///
    /// The callbacks do what the header says, for as long as it says.
    pub(super) unsafe fn new(kernel: Kernel) -> crate::failure::Result<Self> {
        let mut missing = nulls!(kernel: new_space, exit, read, write, pin, unpin).next();
        if kernel.lacks & PINFORK_FEATURE_FORK == 0 {
            missing = missing.or(nulls!(kernel: fork).next());
        }
        if kernel.launch.is_none() {
            missing = missing.or(nulls!(kernel: map, load, store, replace).next());
        } else if kernel.map.is_none() {
            missing = missing.or(nulls!(kernel: exchange, guest, kill).next());
        } else {
            let message = "kernel has both launch and map; keep the four callbacks from launch";
            return Err(Failure::invalid(message));
        }
        match missing {
            Some(name) => Err(Failure::null(&format!("kernel->{name}"))),
            None => Ok(Self(Arc::new(kernel))),
        }
    }

    pub(crate) fn lacks(&self, feature: Feature) -> bool {
        self.0.lacks & flag_of(feature) != 0
    }

    pub(crate) fn page_size(&self, backing: Backing) -> Option<usize> {
        let size = self.0.page_sizes[pages(backing)? as usize];
        (size != 0).then_some(size)
    }

    pub(crate) fn new_space(&self, platform: usize) -> Result<Space> {
        let mut handle = ptr::null_mut();
        status(call!(self, new_space(platform, &mut handle)))?;
        Ok(self.space(handle))
    }

    fn space(&self, handle: *mut c_void) -> Space {
        let kernel = self.clone();
        Space { kernel, handle }
    }

    /// Whether the experiment takes the probe guest.
    pub(crate) fn runs_programs(&self) -> bool {
        self.0.launch.is_some()
    }

    pub(crate) fn launch(&self, sandbox: &Sandbox, program: &[u8]) -> Result<()> {
        let bytes = program.as_ptr().cast();
        status(call!(self, launch(sandbox, bytes, program.len())))
    }

    pub(crate) fn exchange(&self, request: &[u8], reply: &mut [u8]) -> Result<()> {
        let (from, to) = (request.as_ptr().cast(), reply.as_mut_ptr().cast());
        status(call!(self, exchange(from, request.len(), to, reply.len())))
    }

    pub(crate) fn guest(&self, pid: u32) -> Option<backend::Guest> {
        let guest = call!(self, guest(pid))?;
        // SAFETY: it is null or a live guest, as the header asks.
        let guest = unsafe { shared(guest, "guest") }.ok()?;
        guest.of_own_kernel().cloned()
    }

    pub(crate) fn kill(&self) {
        call!(self, kill());
    }

    /// # Safety
    ///
    /// `pin` came from this kernel, and is not used again.
    pub(super) unsafe fn unpin(&self, pin: *mut c_void) {
        call!(self, unpin(pin));
    }
}

fn pages(backing: Backing) -> Option<u32> {
    match backing {
        Backing::Base => Some(PINFORK_PAGES_BASE),
        Backing::TransparentHuge => Some(PINFORK_PAGES_TRANSPARENT_HUGE),
        Backing::Hugetlb => Some(PINFORK_PAGES_HUGETLB),
        _ => None,
    }
}

/// An address space of a kernel. Dropping it is the exit.
#[derive(Debug)]
pub(crate) struct Space {
    kernel: Callbacks,
    handle: *mut c_void,
}

// SAFETY: the handle is only ever given to the callbacks, which any thread may call.
unsafe impl Send for Space {}
// SAFETY: as above.
unsafe impl Sync for Space {}

impl Space {
    pub(super) fn handle(&self) -> *mut c_void {
        self.handle
    }

    pub(crate) fn belongs_to(&self, kernel: &Callbacks) -> bool {
        Arc::ptr_eq(&self.kernel.0, &kernel.0)
    }

    pub(crate) fn fork(&self, platform: usize) -> Result<Self> {
        let mut child = ptr::null_mut();
        status(call!(self.kernel, fork(self.handle, platform, &mut child)))?;
        Ok(self.kernel.space(child))
    }

    /// A pin whose address no driver could use is released, and gives `EADDRNOTAVAIL`.
    pub(crate) fn pin(&self, address: u64, len: usize, access: Access) -> Result<Pin> {
        let writable = (access == Access::ReadWrite).into();
        let (mut start, mut handle) = (ptr::null_mut(), ptr::null_mut());
        status(call!(
            self.kernel,
            pin(self.handle, address, len, writable, &mut start, &mut handle)
        ))?;
        let is_in_place = start.addr() as u64 % HOST_PAGE == address % HOST_PAGE;
        let Some(start) = NonNull::new(start.cast()).filter(|_| is_in_place) else {
            // SAFETY: the kernel has just given it.
            unsafe { self.kernel.unpin(handle) };
            return Err(Errno::EADDRNOTAVAIL);
        };
        let bytes = NonNull::slice_from_raw_parts(start, len);
        // SAFETY: the kernel has just given both, for this length and access.
        Ok(unsafe { Pin::new(self.kernel.clone(), handle, bytes, access) })
    }

    pub(crate) fn map(&self, len: usize, backing: Backing) -> Result<u64> {
        let pages = pages(backing).ok_or(Errno::EINVAL)?;
        let mut address = 0;
        status(call!(
            self.kernel,
            map(self.handle, len, pages, &mut address)
        ))?;
        Ok(address)
    }

    pub(crate) fn load(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let (to, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        status(call!(self.kernel, load(self.handle, address, to, len)))
    }

    pub(crate) fn store(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let (from, len) = (bytes.as_ptr().cast(), bytes.len());
        status(call!(self.kernel, store(self.handle, address, from, len)))
    }

    pub(crate) fn replace(&self, address: u64, len: usize) -> Result<()> {
        status(call!(self.kernel, replace(self.handle, address, len)))
    }

    pub(crate) fn request(&self, request: pinfork_mm::Request<'_>) -> Result<u64> {
        let mut request = Request::new(request).ok_or(Errno::ENOSYS)?;
        status(call!(self.kernel, request(self.handle, &mut request)))?;
        Ok(request.address)
    }
}

impl GuestMemory for Space {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let (to, len) = (bytes.as_mut_ptr().cast(), bytes.len());
        status(call!(self.kernel, read(self.handle, address, to, len))).or(Err(Errno::EFAULT))
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let (from, len) = (bytes.as_ptr().cast(), bytes.len());
        status(call!(self.kernel, write(self.handle, address, from, len))).or(Err(Errno::EFAULT))
    }
}

impl Drop for Space {
    fn drop(&mut self) {
        call!(self.kernel, exit(self.handle));
    }
}
