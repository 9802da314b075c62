//! Memory with two addresses, the CPU's and the GPU's, and checked copies through each.

use std::alloc::Layout;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::cuda::{Context, DeviceMemory, HostMemory};
use super::gdr::{Gdr, Mapping, PinCall};
use super::{GPU_PAGE_SIZE, failed};
use crate::Result;

#[derive(Debug)]
pub(crate) struct Memory {
    context: Arc<Context>,
    backing: Backing,
    device_address: u64,
    size: usize,
}

#[derive(Debug)]
enum Backing {
    Device(Mapping),
    Host(HostMemory),
}

// SAFETY: the memory belongs to no thread, and the CPU stores to it only through `&mut`.
unsafe impl Send for Memory {}
// SAFETY: the same.
unsafe impl Sync for Memory {}

/// The whole pages that hold `size` bytes.
fn pages(size: usize) -> Result<Layout> {
    match Layout::from_size_align(size, GPU_PAGE_SIZE) {
        Ok(layout) if size > 0 => Ok(layout.pad_to_align()),
        _ => Err(failed(format!("a buffer cannot have {size} bytes"))),
    }
}

impl Memory {
    pub(crate) fn gdr_mapped(gdr: &Arc<Gdr>, size: usize, call: PinCall) -> Result<Self> {
        let memory = DeviceMemory::new(&gdr.context, pages(size)?.size())?;
        Ok(Self {
            context: gdr.context.clone(),
            device_address: memory.address(),
            backing: Backing::Device(Mapping::new(gdr, memory, call)?),
            size,
        })
    }

    pub(crate) fn host_allocated(context: &Arc<Context>, size: usize) -> Result<Self> {
        Self::on_host(context, HostMemory::allocate(context, pages(size)?)?, size)
    }

    pub(crate) fn host_registered(context: &Arc<Context>, size: usize) -> Result<Self> {
        Self::on_host(context, HostMemory::register(context, pages(size)?)?, size)
    }

    fn on_host(context: &Arc<Context>, memory: HostMemory, size: usize) -> Result<Self> {
        Ok(Self {
            context: context.clone(),
            device_address: memory.device_address()?,
            backing: Backing::Host(memory),
            size,
        })
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    pub(crate) fn device_address(&self) -> Result<u64> {
        self.context.check_owner().map(|()| self.device_address)
    }

    /// The CPU's address of `len` bytes at `offset`, if they are inside and this process owns them.
    pub(super) fn locate(&self, offset: usize, len: usize) -> Result<*mut c_void> {
        self.context.check_owner()?;
        if offset.checked_add(len).is_none_or(|end| end > self.size) {
            return Err(failed(format!(
                "{len} bytes at offset {offset} do not fit in a buffer of {}",
                self.size
            )));
        }
        let start = match &self.backing {
            Backing::Device(mapping) => mapping.pointer,
            Backing::Host(memory) => memory.pointer,
        };
        Ok(start.wrapping_byte_add(offset))
    }

    pub(crate) fn load(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let source = self.locate(offset, bytes.len())?;
        if let Backing::Device(mapping) = &self.backing {
            // SAFETY: `locate` checked the range and the owner.
            return unsafe { mapping.load(source, bytes) };
        }
        // A loop that polls for the GPU's store must load anew each time.
        fence(Ordering::SeqCst);
        // SAFETY: the same.
        unsafe { ptr::copy_nonoverlapping(source.cast(), bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    pub(crate) fn store(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let target = self.locate(offset, bytes.len())?;
        if let Backing::Device(mapping) = &self.backing {
            // SAFETY: `locate` checked the range and the owner.
            return unsafe { mapping.store(target, bytes) };
        }
        // SAFETY: the same.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target.cast(), bytes.len()) };
        // GDRCopy's copy ends with a fence too.
        fence(Ordering::SeqCst);
        Ok(())
    }

    /// Has the GPU read whole pages. They go through its own memory, since CUDA would copy from
    /// host to host with the CPU.
    pub(crate) fn gpu_load(&self, offset: usize, len: usize) -> Result<Vec<u8>> {
        self.locate(offset, len)?;
        DeviceMemory::new(&self.context, len)?.fetch(self.device_address + offset as u64)
    }

    /// Has the GPU write whole pages, in the same way.
    pub(crate) fn gpu_store(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.locate(offset, bytes.len())?;
        let staging = DeviceMemory::new(&self.context, bytes.len())?;
        // SAFETY: the staging memory is as long as `bytes`, and `locate` checked the target.
        unsafe { staging.deliver(bytes, self.device_address + offset as u64) }
    }
}
