//! The guest's program, and the host memory that KVM is given.

#![allow(unsafe_code)]

use std::arch::global_asm;
use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::{io, ptr};

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VcpuFd, VmFd};

global_asm!(
    ".pushsection .rodata",
    include_str!("guest.s"),
    ".popsection"
);

/// The guest's machine code, which runs at any address.
pub(crate) fn guest() -> &'static [u8] {
    // SAFETY: `guest.s` defines it, as constant bytes padded to this size.
    unsafe extern "C" {
        safe static GUEST: [u8; 512];
    }
    &GUEST
}

/// Host memory for a slot. The one vCPU runs only inside a call, so it never races with the host.
pub(crate) struct Mapping {
    start: *mut u8,
    len: u64,
}

// SAFETY: the memory belongs to no thread, and the example has only one.
unsafe impl Send for Mapping {}
// SAFETY: the same.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Shared memory: a file's, or else new zeros.
    pub(crate) fn new(len: u64, file: Option<&File>) -> io::Result<Self> {
        let (fd, anonymous) = file.map_or((-1, libc::MAP_ANONYMOUS), |file| (file.as_raw_fd(), 0));
        let flags = libc::MAP_SHARED | libc::MAP_NORESERVE | anonymous;
        let writable = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks an address that nothing uses.
        match unsafe { libc::mmap(ptr::null_mut(), size(len), writable, flags, fd, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self {
                start: start.cast(),
                len,
            }),
        }
    }

    fn at(&self, offset: u64, len: usize) -> *mut u8 {
        assert!(offset + len as u64 <= self.len, "outside the mapping");
        self.start.wrapping_add(size(offset))
    }

    pub(crate) fn word(&self, offset: u64) -> &AtomicU64 {
        // SAFETY: it is aligned, and inside a mapping that outlives the reference.
        unsafe { AtomicU64::from_ptr(self.at(offset & !7, 8).cast()) }
    }

    pub(crate) fn read(&self, offset: u64, bytes: &mut [u8]) {
        // SAFETY: `at` checks the range, and no slice points into the mapping.
        unsafe {
            self.at(offset, bytes.len())
                .copy_to(bytes.as_mut_ptr(), bytes.len())
        }
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) {
        // SAFETY: as for `read`.
        unsafe {
            self.at(offset, bytes.len())
                .copy_from(bytes.as_ptr(), bytes.len())
        }
    }

    /// Drops the host's page-table entries for whole pages.
    pub(crate) fn drop_entries(&self, range: Range<u64>) {
        let len = size(range.end - range.start);
        // SAFETY: the mapping is shared, so its contents stay.
        let result =
            unsafe { libc::madvise(self.at(range.start, len).cast(), len, libc::MADV_DONTNEED) };
        assert_eq!(
            result, 0,
            "a vCPU may still reach frames that were taken away"
        );
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is ours, and nothing borrows from it.
        unsafe { libc::munmap(self.start.cast(), size(self.len)) };
    }
}

fn size(number: u64) -> usize {
    usize::try_from(number).expect("x86-64 has 64-bit addresses")
}

/// A virtual machine and its memory, which is dropped after it.
pub(crate) struct Vm {
    fd: VmFd,
    slots: [(u64, Mapping); 2],
}

impl Vm {
    /// Each slot is a physical address and the memory to show there.
    pub(crate) fn new(kvm: &Kvm, slots: [(u64, Mapping); 2]) -> io::Result<Self> {
        let fd = kvm.create_vm()?;
        for (slot, (guest_phys_addr, mapping)) in (0..).zip(&slots) {
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: *guest_phys_addr,
                memory_size: mapping.len,
                userspace_addr: mapping.start as u64,
            };
            // SAFETY: the mapping holds no Rust object, and the vCPU's owner keeps this alive.
            unsafe { fd.set_user_memory_region(region) }?;
        }
        Ok(Self { fd, slots })
    }

    pub(crate) fn slot(&self, index: usize) -> &Mapping {
        &self.slots[index].1
    }

    pub(crate) fn create_vcpu(&self) -> io::Result<VcpuFd> {
        Ok(self.fd.create_vcpu(0)?)
    }
}
