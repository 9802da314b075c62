//! libibverbs, loaded at run time: devices and registrations.

mod abi;
mod loopback;
mod port;
mod queue_pair;

use std::error::Error;
use std::ffi::{CStr, c_int, c_uint};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{io, slice};

use super::span::Span;
use crate::Access;
use crate::host::PinError;
use abi::{Functions, Opaque};
pub(in crate::host) use loopback::Loopback;

/// Something that libibverbs made, and the function that destroys it.
struct Handle<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs' objects may be used from any thread, and from several at once.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    ///
    /// `object` is null with errno set, or is new and is what `destroy` takes.
    unsafe fn new(
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        let object = NonNull::new(object).ok_or_else(io::Error::last_os_error)?;
        Ok(Self { object, destroy })
    }

    fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and whatever depends on it is declared ahead of it.
        unsafe { (self.destroy)(self.as_ptr()) };
    }
}

/// The devices that libibverbs can drive.
pub(in crate::host) struct DeviceList {
    functions: Arc<Functions>,
    list: NonNull<*mut Opaque>,
    len: usize,
}

impl DeviceList {
    pub(in crate::host) fn list() -> Result<Self, PinError> {
        let functions = Arc::new(load()?);
        let mut len = 0;
        // SAFETY: `len` is valid for writing.
        let list = NonNull::new(unsafe { (functions.ibv_get_device_list)(&mut len) });
        let list = list.ok_or_else(|| match io::Error::last_os_error() {
            error if error.raw_os_error() == Some(libc::ENOSYS) => {
                PinError::unavailable("no RDMA device: the kernel has no uverbs support")
            }
            error => PinError::at_setup("ibv_get_device_list", &error),
        })?;
        Ok(Self {
            functions,
            list,
            len: usize::try_from(len).unwrap_or(0),
        })
    }

    /// Opens each in turn, and gives its name.
    pub(in crate::host) fn open_each(
        &self,
    ) -> impl Iterator<Item = (String, Result<Device, PinError>)> {
        // SAFETY: the list has `len` entries, and lives as long as `self`.
        let devices = unsafe { slice::from_raw_parts(self.list.as_ptr(), self.len) };
        devices.iter().map(|&device| {
            // SAFETY: the device is in the list, and its name is a terminated array inside it.
            let name = unsafe { CStr::from_ptr((self.functions.ibv_get_device_name)(device)) };
            (name.to_string_lossy().into_owned(), self.open(device))
        })
    }

    fn open(&self, device: *mut Opaque) -> Result<Device, PinError> {
        let f = &self.functions;
        // SAFETY: the device is in the list. An open one outlives the list.
        let context = unsafe { Handle::new((f.ibv_open_device)(device), f.ibv_close_device) }
            .map_err(|error| PinError::at_setup("ibv_open_device", &error))?;
        // SAFETY: the context is open.
        let domain = unsafe { Handle::new((f.ibv_alloc_pd)(context.as_ptr()), f.ibv_dealloc_pd) }
            .map_err(|error| PinError::at_setup("ibv_alloc_pd", &error))?;
        Ok(Device {
            domain,
            context,
            functions: f.clone(),
        })
    }
}

impl Drop for DeviceList {
    fn drop(&mut self) {
        // SAFETY: the list is ours.
        unsafe { (self.functions.ibv_free_device_list)(self.list.as_ptr()) };
    }
}

fn load() -> Result<Functions, PinError> {
    if cfg!(target_feature = "crt-static") {
        let why = "this build is statically linked, so it cannot load libibverbs";
        return Err(PinError::unavailable(why));
    }
    // The drivers that it loads in turn stay for good, and call back into it.
    let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
    // SAFETY: loading it runs nothing that makes demands on the caller.
    let library = unsafe { libloading::os::unix::Library::open(Some("libibverbs.so.1"), flags) };
    // SAFETY: it is libibverbs, and RTLD_NODELETE keeps it loaded.
    let functions = library.and_then(|library| unsafe { Functions::find(&library.into()) });
    functions.map_err(|error| {
        let cause = error.source().unwrap_or(&error);
        PinError::unavailable(format!("cannot load libibverbs: {cause}"))
    })
}

/// An open device with a protection domain.
pub(in crate::host) struct Device {
    domain: Handle<Opaque>,
    context: Handle<abi::Context>,
    functions: Arc<Functions>,
}

/// Registered memory. Dropping it releases the pin.
pub(in crate::host) struct Registration {
    registration: Handle<abi::Mr>,
    span: Span,
    device: Arc<Device>,
}

impl Registration {
    /// Pins `span` for this side's own requests. No peer can name it.
    pub(in crate::host) fn new(
        device: &Arc<Device>,
        span: Span,
        access: Access,
    ) -> io::Result<Self> {
        match access {
            Access::ReadOnly => Self::with_flags(device, span, 0),
            Access::ReadWrite => Self::with_flags(device, span, abi::ACCESS_LOCAL_WRITE),
        }
    }

    fn with_flags(device: &Arc<Device>, span: Span, flags: c_uint) -> io::Result<Self> {
        let (f, domain) = (&device.functions, device.domain.as_ptr());
        // SAFETY: a span may be written at any time, and we keep it mapped.
        let registration = unsafe {
            let registration = (f.ibv_reg_mr)(domain, span.as_ptr().cast(), span.len(), flags);
            Handle::new(registration, f.ibv_dereg_mr)
        }?;
        let device = device.clone();
        Ok(Self {
            registration,
            span,
            device,
        })
    }

    fn keys(&self) -> &abi::Mr {
        // SAFETY: the registration is registered, and libibverbs does not change it meanwhile.
        unsafe { self.registration.object.as_ref() }
    }

    fn address(&self, offset: usize) -> u64 {
        (self.span.as_ptr().addr() + offset) as u64
    }
}

/// Most of libibverbs returns the errno itself.
fn errno(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(result.abs())),
    }
}
