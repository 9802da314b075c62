//! CUDA's driver API: a context, and the three kinds of memory that it owns.

use std::alloc::{self, Layout};
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::Arc;

use pinfork_mm::host::Owner;

use super::library::interface;
use super::{GPU_PAGE_SIZE, failed};
use crate::{PinError, PinErrorKind, Result};

interface! {
    library "libcuda.so.1";
    types {
        CUresult = c_uint;
        CUdevice = c_int;
        CUcontext = *mut c_void;
        CUdeviceptr = u64;
        CUpointer_attribute = c_uint;
    }
    constants {
        CUDA_SUCCESS: CUresult = 0;
        CUDA_ERROR_INVALID_VALUE: CUresult = 1;
        CUDA_ERROR_STUB_LIBRARY: CUresult = 34;
        CUDA_ERROR_NO_DEVICE: CUresult = 100;
        CUDA_ERROR_INVALID_DEVICE: CUresult = 101;
        CUDA_ERROR_NOT_SUPPORTED: CUresult = 801;
        CU_MEMHOSTALLOC_DEVICEMAP: c_uint = 2;
        CU_MEMHOSTREGISTER_DEVICEMAP: c_uint = 2;
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: CUpointer_attribute = 6;
    }
    functions {
        cuInit(c_uint) -> CUresult;
        cuGetErrorName(CUresult, *mut *const c_char) -> CUresult;
        cuDeviceGet(*mut CUdevice, c_int) -> CUresult;
        cuDeviceGetName(*mut c_char, c_int, CUdevice) -> CUresult;
        cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice) -> CUresult;
        cuDevicePrimaryCtxRelease_v2(CUdevice) -> CUresult;
        cuCtxPushCurrent_v2(CUcontext) -> CUresult;
        cuCtxPopCurrent_v2(*mut CUcontext) -> CUresult;
        cuCtxSynchronize() -> CUresult;
        cuMemAlloc_v2(*mut CUdeviceptr, usize) -> CUresult;
        cuMemFree_v2(CUdeviceptr) -> CUresult;
        cuPointerSetAttribute(*const c_void, CUpointer_attribute, CUdeviceptr) -> CUresult;
        cuMemHostAlloc(*mut *mut c_void, usize, c_uint) -> CUresult;
        cuMemFreeHost(*mut c_void) -> CUresult;
        cuMemHostRegister_v2(*mut c_void, usize, c_uint) -> CUresult;
        cuMemHostUnregister(*mut c_void) -> CUresult;
        cuMemHostGetDevicePointer_v2(*mut CUdeviceptr, *mut c_void, c_uint) -> CUresult;
        cuMemcpyHtoD_v2(CUdeviceptr, *const c_void, usize) -> CUresult;
        cuMemcpyDtoH_v2(*mut c_void, CUdeviceptr, usize) -> CUresult;
        cuMemcpyDtoD_v2(CUdeviceptr, CUdeviceptr, usize) -> CUresult;
    }
    optional {}
}

/// Calls a function, and names it if it fails. The caller's `unsafe` block covers the call.
macro_rules! cuda {
    ($functions:expr, $name:ident($($argument:expr),*)) => {
        $functions.check(stringify!($name), ($functions.$name)($($argument),*))
    };
}

impl Functions {
    fn check(&self, call: &str, result: CUresult) -> Result<()> {
        match result {
            CUDA_SUCCESS => Ok(()),
            _ => Err(failed(format!("{call}: {}", self.describe(result)))),
        }
    }

    fn describe(&self, result: CUresult) -> String {
        let mut name = ptr::null();
        match result {
            CUDA_ERROR_STUB_LIBRARY => "this libcuda is the stub for linking, not a driver".into(),
            CUDA_ERROR_NO_DEVICE => "the driver sees none; check CUDA_VISIBLE_DEVICES".into(),
            CUDA_ERROR_INVALID_DEVICE => "none has that ordinal".into(),
            // SAFETY: `name` is valid for writing.
            _ if unsafe { (self.cuGetErrorName)(result, &mut name) } == CUDA_SUCCESS => {
                // SAFETY: on success it points to a static string.
                unsafe { CStr::from_ptr(name) }
                    .to_string_lossy()
                    .into_owned()
            }
            _ => format!("CUDA's error {result}"),
        }
    }
}

/// A hold on one GPU's primary context.
#[derive(Debug)]
pub(crate) struct Context {
    functions: Functions,
    device: CUdevice,
    handle: CUcontext,
    name: String,
    owner: Owner,
}

// SAFETY: a context may be current on any number of threads, and the driver API is thread-safe.
unsafe impl Send for Context {}
// SAFETY: the same.
unsafe impl Sync for Context {}

impl Context {
    pub(crate) fn open(ordinal: u32) -> Result<Arc<Self>> {
        let context = Self::retain(c_int::try_from(ordinal).unwrap_or(c_int::MAX));
        context.map_err(|error| PinError::unavailable(format!("no GPU: {error}")))
    }

    fn retain(ordinal: c_int) -> Result<Arc<Self>> {
        let functions = Functions::load()?;
        let (mut device, mut handle, mut name) = (0, ptr::null_mut(), [0; 256]);
        // SAFETY: every pointer is valid for writing, and `name` for more than the length given.
        unsafe {
            cuda!(functions, cuInit(0))?;
            cuda!(functions, cuDeviceGet(&mut device, ordinal))?;
            cuda!(functions, cuDeviceGetName(name.as_mut_ptr(), 255, device))?;
            cuda!(functions, cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        Ok(Arc::new(Self {
            functions,
            device,
            handle,
            // SAFETY: its last byte is still zero.
            name: (unsafe { CStr::from_ptr(name.as_ptr()) }.to_string_lossy()).into_owned(),
            owner: Owner::new(),
        }))
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn check_owner(&self) -> Result<()> {
        let why = "GPU memory belongs to the process that made it, and this is a forked child of \
                   it, where CUDA cannot be used: start workers with spawn, or fork before opening \
                   the GPU";
        match self.owner.is_here() {
            true => Ok(()),
            false => Err(PinError::new(PinErrorKind::Inherited, why)),
        }
    }

    /// The name or the meaning of a `CUresult` that another library has passed on.
    pub(super) fn describe(&self, result: CUresult) -> String {
        self.functions.describe(result)
    }

    /// Runs another library's `calls` with this context current.
    pub(super) fn while_current<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.enter(|_| calls())
    }

    /// Runs `calls` with this context current. In a forked child it runs nothing.
    fn enter<T>(&self, calls: impl FnOnce(&Functions) -> Result<T>) -> Result<T> {
        self.check_owner()?;
        // SAFETY: the context is retained.
        unsafe { cuda!(self.functions, cuCtxPushCurrent_v2(self.handle)) }?;
        let result = calls(&self.functions);
        // SAFETY: it pops what was pushed above, into a valid place.
        unsafe { (self.functions.cuCtxPopCurrent_v2)(&mut ptr::null_mut()) };
        result
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.owner.is_here() {
            // SAFETY: it was retained once, and all that used it held an `Arc` of this.
            unsafe { (self.functions.cuDevicePrimaryCtxRelease_v2)(self.device) };
        }
    }
}

/// Whole pages on the GPU.
#[derive(Debug)]
pub(super) struct DeviceMemory {
    context: Arc<Context>,
    allocation: CUdeviceptr,
    len: usize,
}

impl DeviceMemory {
    /// `len` is a multiple of the page size, and at most `isize::MAX`.
    pub(super) fn new(context: &Arc<Context>, len: usize) -> Result<Self> {
        context.enter(|cuda| {
            let mut allocation = 0;
            // CUDA promises less alignment than a page, so there is one to spare.
            // SAFETY: `allocation` is valid for writing.
            unsafe { cuda!(cuda, cuMemAlloc_v2(&mut allocation, len + GPU_PAGE_SIZE)) }?;
            let memory = Self {
                context: context.clone(),
                allocation,
                len,
            };
            // Without this, a CUDA copy can return before the CPU's mapping shows its bytes.
            let (on, sync) = (ptr::from_ref(&1u32), CU_POINTER_ATTRIBUTE_SYNC_MEMOPS);
            // SAFETY: the attribute's value is an unsigned int.
            unsafe { cuda!(cuda, cuPointerSetAttribute(on.cast(), sync, allocation)) }?;
            Ok(memory)
        })
    }

    pub(super) fn address(&self) -> u64 {
        self.allocation.next_multiple_of(GPU_PAGE_SIZE as u64)
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Has the GPU copy from `source` into this memory, and returns what arrived.
    pub(super) fn fetch(&self, source: u64) -> Result<Vec<u8>> {
        let (mut bytes, here) = (vec![0u8; self.len], self.address());
        // SAFETY: only this memory and `bytes` are written, and CUDA checks `source`.
        self.context.enter(|cuda| unsafe {
            cuda!(cuda, cuMemcpyDtoD_v2(here, source, self.len))?;
            cuda!(
                cuda,
                cuMemcpyDtoH_v2(bytes.as_mut_ptr().cast(), here, self.len)
            )
        })?;
        Ok(bytes)
    }

    /// Puts `bytes` into this memory, and has the GPU copy them from there to `target`.
    ///
    /// # Safety
    ///
    /// `bytes` fit in this memory, and the caller may write as many at `target`.
    pub(super) unsafe fn deliver(&self, bytes: &[u8], target: u64) -> Result<()> {
        let (here, len) = (self.address(), bytes.len());
        // SAFETY: the caller's promise.
        self.context.enter(|cuda| unsafe {
            cuda!(cuda, cuMemcpyHtoD_v2(here, bytes.as_ptr().cast(), len))?;
            cuda!(cuda, cuMemcpyDtoD_v2(target, here, len))?;
            cuda!(cuda, cuCtxSynchronize())
        })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // SAFETY: it is ours, and nothing maps it any more.
        let _ = (self.context).enter(|cuda| unsafe { cuda!(cuda, cuMemFree_v2(self.allocation)) });
    }
}

/// Page-locked host memory, mapped for the GPU.
#[derive(Debug)]
pub(super) struct HostMemory {
    context: Arc<Context>,
    pub(super) pointer: *mut c_void,
    /// That of our own allocation. `None` if the memory is the runtime's.
    registered: Option<Layout>,
}

impl HostMemory {
    pub(super) fn allocate(context: &Arc<Context>, layout: Layout) -> Result<Self> {
        let (mut pointer, flags) = (ptr::null_mut(), CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: `pointer` is valid for writing.
        context.enter(|cuda| unsafe {
            cuda!(cuda, cuMemHostAlloc(&mut pointer, layout.size(), flags))
        })?;
        Ok(Self {
            context: context.clone(),
            pointer,
            registered: None,
        })
    }

    /// `layout` is not empty.
    pub(super) fn register(context: &Arc<Context>, layout: Layout) -> Result<Self> {
        // SAFETY: the layout is not empty.
        let pointer = unsafe { alloc::alloc_zeroed(layout) }.cast::<c_void>();
        if pointer.is_null() {
            return Err(failed("there is no memory to register"));
        }
        let flags = CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the memory is ours, and is freed only once it is unregistered.
        let registered = context.enter(|cuda| unsafe {
            cuda!(cuda, cuMemHostRegister_v2(pointer, layout.size(), flags))
        });
        // SAFETY: it was allocated above, and CUDA did not take it.
        registered.inspect_err(|_| unsafe { alloc::dealloc(pointer.cast(), layout) })?;
        Ok(Self {
            context: context.clone(),
            pointer,
            registered: Some(layout),
        })
    }

    pub(super) fn device_address(&self) -> Result<u64> {
        let mut address = 0;
        // SAFETY: `address` is valid for writing.
        self.context.enter(|cuda| unsafe {
            cuda!(
                cuda,
                cuMemHostGetDevicePointer_v2(&mut address, self.pointer, 0)
            )
        })?;
        Ok(address)
    }
}

impl Drop for HostMemory {
    fn drop(&mut self) {
        // SAFETY: each is released as it was obtained, and ours only after the GPU has let go.
        let _ = self.context.enter(|cuda| unsafe {
            let Some(layout) = self.registered else {
                return cuda!(cuda, cuMemFreeHost(self.pointer));
            };
            cuda!(cuda, cuMemHostUnregister(self.pointer))?;
            alloc::dealloc(self.pointer.cast(), layout);
            Ok(())
        });
    }
}
