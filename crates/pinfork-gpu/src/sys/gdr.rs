//! GDRCopy: GPU memory, pinned and mapped for the CPU.

use std::ffi::{c_int, c_uint, c_ulong, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use super::cuda::{Context, DeviceMemory};
use super::library::interface;
use crate::{PinError, PinErrorKind, Result};

/// C passes this struct by value.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Handle(c_ulong);

interface! {
    library "libgdrapi.so.2";
    types {
        gdr_t = *mut c_void;
        gdr_mh_t = Handle;
        gdr_attr_t = c_uint;
    }
    constants {
        GDR_PIN_FLAG_DEFAULT: u32 = 0;
        GDR_PIN_FLAG_FORCE_PCIE: u32 = 1;
        GDR_ATTR_SUPPORT_PIN_FLAG_FORCE_PCIE: gdr_attr_t = 2;
    }
    functions {
        gdr_open() -> gdr_t;
        gdr_close(gdr_t) -> c_int;
        gdr_pin_buffer(gdr_t, c_ulong, usize, u64, u32, *mut gdr_mh_t) -> c_int;
        gdr_unpin_buffer(gdr_t, gdr_mh_t) -> c_int;
        gdr_map(gdr_t, gdr_mh_t, *mut *mut c_void, usize) -> c_int;
        gdr_unmap(gdr_t, gdr_mh_t, *mut c_void, usize) -> c_int;
        gdr_copy_to_mapping(gdr_mh_t, *mut c_void, *const c_void, usize) -> c_int;
        gdr_copy_from_mapping(gdr_mh_t, *mut c_void, *const c_void, usize) -> c_int;
    }
    optional {
        gdr_pin_buffer_v2(gdr_t, c_ulong, usize, u32, *mut gdr_mh_t) -> c_int;
        gdr_get_attribute(gdr_t, gdr_attr_t, *mut c_int) -> c_int;
    }
}

/// The library has globals and no locks. Only its copies may run side by side.
static LIBRARY: Mutex<()> = Mutex::new(());

/// Fails in a forked child, before the lock that one of the parent's threads may have held.
fn lock(context: &Context) -> Result<MutexGuard<'static, ()>> {
    context.check_owner()?;
    Ok(LIBRARY.lock().unwrap_or_else(PoisonError::into_inner))
}

fn check(call: &str, errno: c_int) -> Result<()> {
    match errno {
        0 => Ok(()),
        _ => Err(PinError::failed(call, &io::Error::from_raw_os_error(errno))),
    }
}

/// An open connection to GDRCopy's driver.
#[derive(Debug)]
pub(crate) struct Gdr {
    pub(super) context: Arc<Context>,
    functions: Functions,
    handle: gdr_t,
    can_force_pcie: bool,
}

// SAFETY: the handle belongs to no thread, and is used only under `LIBRARY`.
unsafe impl Send for Gdr {}
// SAFETY: the same.
unsafe impl Sync for Gdr {}

/// Which of the library's calls takes a pin.
#[derive(Clone, Copy, Debug)]
pub(crate) enum PinCall {
    Newer { force_pcie: bool },
    Older,
}

impl Gdr {
    pub(crate) fn open(context: &Arc<Context>) -> Result<Arc<Self>> {
        let _library = lock(context)?;
        let functions = Functions::load()?;
        // SAFETY: it takes nothing.
        let handle = unsafe { (functions.gdr_open)() };
        if handle.is_null() {
            let why = "gdr_open failed: is the gdrdrv module loaded, and /dev/gdrdrv passed in?";
            return Err(PinError::unavailable(why));
        }
        let (attribute, mut supported) = (GDR_ATTR_SUPPORT_PIN_FLAG_FORCE_PCIE, 0);
        // SAFETY: the handle is open, and `supported` is valid for writing.
        let asked = (functions.gdr_get_attribute)
            .map(|ask| unsafe { ask(handle, attribute, &mut supported) });
        Ok(Arc::new(Self {
            context: context.clone(),
            functions,
            handle,
            can_force_pcie: asked == Some(0) && supported != 0,
        }))
    }

    pub(crate) fn can_force_pcie(&self) -> bool {
        self.can_force_pcie
    }

    /// The caller holds the lock.
    fn pin(&self, memory: &DeviceMemory, call: PinCall) -> Result<Handle> {
        let (address, len, mut pin) = (memory.address(), memory.len(), Handle(0));
        let PinCall::Newer { force_pcie } = call else {
            let older = self.functions.gdr_pin_buffer;
            // SAFETY: the handle is open, and `pin` is valid for writing.
            let errno = unsafe { older(self.handle, address, len, 0, 0, &mut pin) };
            return check("pinning", errno).map(|()| pin);
        };
        let absent = || PinError::unavailable("libgdrapi has it only from 2.5");
        let newer = self.functions.gdr_pin_buffer_v2.ok_or_else(absent)?;
        let flags = match force_pcie {
            true => GDR_PIN_FLAG_FORCE_PCIE,
            false => GDR_PIN_FLAG_DEFAULT,
        };
        // SAFETY: as for the older call.
        let errno = unsafe { newer(self.handle, address, len, flags, &mut pin) };
        // The memory is whole pages of our own, so these can mean only the call or the flag.
        let (kind, what) = match errno {
            libc::EINVAL | libc::ENOTTY if force_pcie => (PinErrorKind::Refused, "FORCE_PCIE"),
            libc::EINVAL | libc::ENOTTY => (PinErrorKind::Unavailable, "this call"),
            _ => return check("pinning", errno).map(|()| pin),
        };
        let error = io::Error::from_raw_os_error(errno);
        let why = format!("the driver does not support {what}: {error}");
        Err(PinError::new(kind, why))
    }
}

impl Drop for Gdr {
    fn drop(&mut self) {
        if let Ok(_library) = lock(&self.context) {
            // SAFETY: it is open, and every mapping held an `Arc` of this.
            unsafe { (self.functions.gdr_close)(self.handle) };
        }
    }
}

/// GPU memory with its pin and the CPU's mapping of it.
#[derive(Debug)]
pub(super) struct Mapping {
    gdr: Arc<Gdr>,
    pin: Handle,
    pub(super) pointer: *mut c_void,
    pub(super) memory: DeviceMemory,
}

impl Mapping {
    pub(super) fn new(gdr: &Arc<Gdr>, memory: DeviceMemory, call: PinCall) -> Result<Self> {
        let _library = lock(&gdr.context)?;
        let (pin, mut pointer) = (gdr.pin(&memory, call)?, ptr::null_mut());
        // SAFETY: the pin is of this length, and `pointer` is valid for writing.
        let errno = unsafe { (gdr.functions.gdr_map)(gdr.handle, pin, &mut pointer, memory.len()) };
        check("gdr_map", errno).inspect_err(|_| {
            // SAFETY: the pin is ours and is not mapped.
            unsafe { (gdr.functions.gdr_unpin_buffer)(gdr.handle, pin) };
        })?;
        Ok(Self {
            gdr: gdr.clone(),
            pin,
            pointer,
            memory,
        })
    }

    /// # Safety
    ///
    /// `source` is in this mapping, with room for `bytes`, and this process owns it.
    pub(super) unsafe fn load(&self, source: *const c_void, bytes: &mut [u8]) -> Result<()> {
        let copy = self.gdr.functions.gdr_copy_from_mapping;
        // SAFETY: the caller's promise.
        let errno = unsafe { copy(self.pin, bytes.as_mut_ptr().cast(), source, bytes.len()) };
        check("gdr_copy_from_mapping", errno)
    }

    /// # Safety
    ///
    /// As for [`load`](Self::load).
    pub(super) unsafe fn store(&self, target: *mut c_void, bytes: &[u8]) -> Result<()> {
        let copy = self.gdr.functions.gdr_copy_to_mapping;
        // SAFETY: the caller's promise.
        let errno = unsafe { copy(self.pin, target, bytes.as_ptr().cast(), bytes.len()) };
        check("gdr_copy_to_mapping", errno)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let (functions, gdr) = (&self.gdr.functions, self.gdr.handle);
        if let Ok(_library) = lock(&self.gdr.context) {
            // SAFETY: both are ours, and go in the library's order, before the memory is freed.
            unsafe {
                (functions.gdr_unmap)(gdr, self.pin, self.pointer, self.memory.len());
                (functions.gdr_unpin_buffer)(gdr, self.pin);
            }
        }
    }
}
