//! What the experiment needs from a memory manager.

use core::fmt::Display;

/// A memory manager, as the experiment sees it: map, CPU access, pin, device access and fork.
///
/// The verdict is only as true as this adapter. Each method must go through the code that a
/// guest's request goes through: [`write`](Self::write) takes the fault that a guest's store
/// would, and a device reaches the frames that its pin holds, never the page tables.
///
/// Any error leaves the verdict unconfirmed. The experiment hands every pin to
/// [`unpin`](Self::unpin), and then every space to [`exit`](Self::exit), even after an error.
pub trait Subject {
    /// An address space.
    type Space;
    /// A long-term pin, as `ibv_reg_mr` takes.
    type Pin;
    /// Why an operation failed. The text ends up in the report.
    type Error: Display;

    /// The size in bytes of a page of `backing`: a power of two from 64 bytes to 2 MiB, or to
    /// 1 GiB for a huge page.
    ///
    /// `None` declares that no guest can ever get such memory, and leaves out the step for it.
    /// It is also the answer for a backing that you do not know. If guests can get it but there
    /// is none to spare, give the size and fail in [`map`](Self::map).
    fn page_size(&self, backing: Backing) -> Option<usize>;

    /// Makes an empty address space.
    fn new_space(&mut self) -> Result<Self::Space, Self::Error>;

    /// Maps `len` bytes of private, anonymous, writable memory and returns their address.
    ///
    /// `len` is a multiple of the backing's page size, and so must the address be.
    fn map(
        &mut self,
        space: &mut Self::Space,
        len: usize,
        backing: Backing,
    ) -> Result<u64, Self::Error>;

    /// Loads bytes as the CPU does.
    fn read(
        &mut self,
        space: &mut Self::Space,
        address: u64,
        bytes: &mut [u8],
    ) -> Result<(), Self::Error>;

    /// Stores bytes as the CPU does.
    fn write(
        &mut self,
        space: &mut Self::Space,
        address: u64,
        bytes: &[u8],
    ) -> Result<(), Self::Error>;

    /// Forks `parent`. The child lives until it is handed to [`exit`](Self::exit).
    fn fork(&mut self, parent: &mut Self::Space) -> Result<Self::Space, Self::Error>;

    /// Pins `len` bytes at `address`. They may be unaligned and may overlap other pins.
    fn pin(
        &mut self,
        space: &mut Self::Space,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<Self::Pin, Self::Error>;

    /// Reads as a device does, from `offset` bytes after the pin's first byte.
    fn device_read(
        &mut self,
        pin: &mut Self::Pin,
        offset: usize,
        bytes: &mut [u8],
    ) -> Result<(), Self::Error>;

    /// Writes as a device does, from `offset` bytes after the pin's first byte.
    fn device_write(
        &mut self,
        pin: &mut Self::Pin,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Self::Error>;

    /// Releases a pin. The default drops it.
    fn unpin(&mut self, pin: Self::Pin) -> Result<(), Self::Error> {
        drop(pin);
        Ok(())
    }

    /// Ends an address space, as a process's exit does. The default drops it.
    fn exit(&mut self, space: Self::Space) -> Result<(), Self::Error> {
        drop(space);
        Ok(())
    }
}

/// The kind of page behind a mapping. Each kind has its own path through a kernel's fork.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backing {
    /// Ordinary pages. Every subject has them.
    Base,
    /// Huge pages that a guest gets in place of ordinary ones.
    #[doc(alias = "THP")]
    TransparentHuge,
    /// Huge pages that a guest asks for by name.
    #[doc(alias = "MAP_HUGETLB")]
    Hugetlb,
}

/// What a device may do to pinned memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Access {
    /// It only reads.
    ReadOnly,
    /// It reads and writes.
    #[doc(alias = "IBV_ACCESS_LOCAL_WRITE")]
    ReadWrite,
}
