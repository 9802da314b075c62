//! GDRCopy: GPU memory, pinned and mapped for the CPU.

use std::ffi::{c_int, c_uint, c_ulong, c_void};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{io, ptr};

use super::cuda::{CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NOT_SUPPORTED, Context, DeviceMemory};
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
        GDR_ATTR_USING_DMA_BUF_MMAP: gdr_attr_t = 3;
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

/// How the library reaches the GPU's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Backend {
    /// Through its own kernel module. A pin fails with an errno.
    Gdrdrv { can_force_pcie: bool },
    /// Through a dma-buf that CUDA exports, from 2.6. A pin fails with an errno or a `CUresult`.
    DmaBuf,
}

/// The kernel's own "not supported", which NVIDIA's driver lets out when it will not map a dma-buf.
const ENOTSUPP: c_int = 524;

/// An open GDRCopy.
#[derive(Debug)]
pub(crate) struct Gdr {
    pub(super) context: Arc<Context>,
    functions: Functions,
    handle: gdr_t,
    backend: Backend,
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
            return Err(PinError::unavailable(
                "gdr_open failed: load the gdrdrv module and pass /dev/gdrdrv in, or use GDRCopy \
                 2.6 with a driver for CUDA 13.3",
            ));
        }
        // An older library lacks the call, or does not know the attribute.
        let has = |attribute| {
            let mut value = 0;
            // SAFETY: the handle is open, and `value` is valid for writing.
            let result = (functions.gdr_get_attribute)
                .map(|get| unsafe { get(handle, attribute, &mut value) });
            result == Some(0) && value != 0
        };
        let backend = if has(GDR_ATTR_USING_DMA_BUF_MMAP) {
            Backend::DmaBuf
        } else {
            let can_force_pcie = has(GDR_ATTR_SUPPORT_PIN_FLAG_FORCE_PCIE);
            Backend::Gdrdrv { can_force_pcie }
        };
        Ok(Arc::new(Self {
            context: context.clone(),
            functions,
            handle,
            backend,
        }))
    }

    /// Whether a pin by the newer call, if it succeeds, shows that mappings can be forced to PCIe.
    pub(crate) fn vouches_for_force_pcie(&self, is_requested: bool) -> bool {
        match self.backend {
            Backend::Gdrdrv { can_force_pcie } => can_force_pcie,
            // It claims the flag on every machine, but hands it to CUDA, which knows.
            Backend::DmaBuf => is_requested,
        }
    }

    /// The caller holds the lock.
    fn pin(&self, memory: &DeviceMemory, call: PinCall) -> Result<Handle> {
        let (address, len, mut pin) = (memory.address(), memory.len(), Handle(0));
        // A dma-buf is exported in the thread's current context, which may be another GPU's.
        let code = self.context.while_current(|| match call {
            PinCall::Older => {
                let older = self.functions.gdr_pin_buffer;
                // SAFETY: the handle is open, and `pin` is valid for writing.
                Ok(unsafe { older(self.handle, address, len, 0, 0, &mut pin) })
            }
            PinCall::Newer { force_pcie } => {
                let absent = || PinError::unavailable("libgdrapi has it only from 2.5");
                let newer = self.functions.gdr_pin_buffer_v2.ok_or_else(absent)?;
                let flags = match force_pcie {
                    true => GDR_PIN_FLAG_FORCE_PCIE,
                    false => GDR_PIN_FLAG_DEFAULT,
                };
                // SAFETY: as for the older call.
                Ok(unsafe { newer(self.handle, address, len, flags, &mut pin) })
            }
        })?;
        match (code, self.backend) {
            (0, _) => Ok(pin),
            (errno, Backend::Gdrdrv { .. }) => Err(gdrdrv_error(errno, call)),
            (code, Backend::DmaBuf) => Err(self.dma_buf_error(code, call)),
        }
    }

    /// The library's own three errnos are numbers that CUDA does not use. The rest are CUDA's.
    fn dma_buf_error(&self, code: c_int, call: PinCall) -> PinError {
        let result = match code {
            // `gdr_open` is content if any of the machine's GPUs can.
            libc::ENOTSUP => return PinError::unavailable("this GPU cannot export a dma-buf"),
            libc::ENOMEM | libc::EINVAL => {
                return PinError::failed("pinning", &io::Error::from_raw_os_error(code));
            }
            _ => code.cast_unsigned(),
        };
        let force_pcie = matches!(call, PinCall::Newer { force_pcie: true });
        let (kind, what) = match result {
            CUDA_ERROR_NOT_SUPPORTED | CUDA_ERROR_INVALID_VALUE if force_pcie => (
                PinErrorKind::Refused,
                "the driver does not support FORCE_PCIE",
            ),
            CUDA_ERROR_NOT_SUPPORTED => (
                PinErrorKind::Unavailable,
                "this GPU cannot export a dma-buf",
            ),
            _ => (PinErrorKind::Failed, "pinning"),
        };
        PinError::new(kind, format!("{what}: {}", self.context.describe(result)))
    }

    /// The caller holds the lock, and `pin` is of `len` bytes.
    fn map(&self, pin: Handle, len: usize) -> Result<*mut c_void> {
        let mut pointer = ptr::null_mut();
        // SAFETY: the pin is of this length, and `pointer` is valid for writing.
        let errno = unsafe { (self.functions.gdr_map)(self.handle, pin, &mut pointer, len) };
        if self.backend == Backend::DmaBuf && matches!(errno, ENOTSUPP | libc::ENOTSUP) {
            let why = "the driver does not let the CPU map this GPU's dma-bufs";
            return Err(PinError::unavailable(why));
        }
        check("gdr_map", errno).map(|()| pointer)
    }
}

/// The memory is whole pages of our own, so `EINVAL` and `ENOTTY` can mean only the call or the flag.
fn gdrdrv_error(errno: c_int, call: PinCall) -> PinError {
    let error = io::Error::from_raw_os_error(errno);
    let (libc::EINVAL | libc::ENOTTY, PinCall::Newer { force_pcie }) = (errno, call) else {
        return PinError::failed("pinning", &error);
    };
    let (kind, what) = match force_pcie {
        true => (PinErrorKind::Refused, "FORCE_PCIE"),
        false => (PinErrorKind::Unavailable, "this call"),
    };
    PinError::new(kind, format!("the driver does not support {what}: {error}"))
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
        let pin = gdr.pin(&memory, call)?;
        let pointer = gdr.map(pin, memory.len()).inspect_err(|_| {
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
