//! What the experiment needs from a memory manager.

use core::fmt::Display;

use crate::Identity;

/// A memory manager, as the experiment sees it: map, CPU access, pin, device access and fork.
///
/// The verdict is only as true as this adapter. Each method must go through the code that a
/// guest's request goes through: [`write`](Self::write) takes the fault that a guest's store
/// would, and a device reaches the frames that its pin holds, never the page tables.
///
/// The methods from [`replace`](Self::replace) on answer `Ok(None)` unless you write them. The
/// evidence is then not [complete](crate::Evidence::is_complete), except where you declare that the
/// kernel [`lacks`](Self::lacks) the feature.
///
/// An error leaves the verdict unconfirmed. But after [`Step::HugetlbPage`](crate::Step), a request
/// that is refused again when the step is repeated counts as one of the subject's limits, and the
/// evidence says so. None is met with 48 MiB of 4 KiB pages, 1,030 pins and 257 address spaces.
///
/// Any space may be asked to pin and to fork, and a parent may exit before its children. The
/// experiment hands a space's pins to [`unpin`](Self::unpin) before it hands the space to
/// [`exit`](Self::exit), and it releases everything, even after an error, before it asks for a
/// [`new_space`](Self::new_space).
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

    /// Whom the evidence will name. With `None`, the default, or with [`Identity::HOST`], it names
    /// an identity that nobody else has.
    fn identity(&self) -> Option<Identity> {
        None
    }

    /// Declares that no guest can ever use `feature`. Say no to one that you do not know.
    ///
    /// The evidence lists it as [assumed](crate::Evidence::assumed).
    fn lacks(&self, feature: Feature) -> bool {
        let _ = feature;
        false
    }

    /// Puts new private pages of zeros in place of whole pages, as `mmap` does with `MAP_FIXED`.
    ///
    /// Pins keep the old ones. This is the control that exposes a "device" that follows addresses,
    /// so no evidence about a fork is complete without it.
    fn replace(
        &mut self,
        space: &mut Self::Space,
        address: u64,
        len: usize,
    ) -> Result<Option<()>, Self::Error> {
        let _ = (space, address, len);
        Ok(None)
    }

    /// Sets what the CPU may do to whole pages, as `mprotect` does.
    fn protect(
        &mut self,
        space: &mut Self::Space,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<Option<()>, Self::Error> {
        let _ = (space, address, len, access);
        Ok(None)
    }

    /// Moves whole pages of one mapping to another address, as `mremap` does, and returns it.
    fn remap(
        &mut self,
        space: &mut Self::Space,
        address: u64,
        len: usize,
    ) -> Result<Option<u64>, Self::Error> {
        let _ = (space, address, len);
        Ok(None)
    }

    /// Makes a file of `contents`, which are whole pages, maps it writable and returns the address.
    fn map_file(
        &mut self,
        space: &mut Self::Space,
        contents: &[u8],
        sharing: Sharing,
    ) -> Result<Option<u64>, Self::Error> {
        let _ = (space, contents, sharing);
        Ok(None)
    }

    /// Leaves a fork of `space` the memory for only so many `pages`, until it is called with `None`.
    ///
    /// Only [`fork`](Self::fork) is called in between, and it may fail. So the limit can be on the
    /// whole kernel.
    fn limit_memory(
        &mut self,
        space: &mut Self::Space,
        pages: Option<usize>,
    ) -> Result<Option<()>, Self::Error> {
        let _ = (space, pages);
        Ok(None)
    }
}

/// Something that a kernel can declare that it [lacks](Subject::lacks).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// Any call that copies an address space. [`Subject::fork`] must then fail, and only
    /// [`Step::NoFork`](crate::Step::NoFork) runs.
    Fork,
    /// Changing the protection of pages.
    #[doc(alias = "mprotect")]
    Protect,
    /// Moving pages to another address.
    #[doc(alias = "mremap")]
    Remap,
    /// Shared mappings of files.
    SharedFiles,
    /// Private mappings of files.
    PrivateFiles,
    /// An allocation that can fail. A kernel lacks it if running out of memory ends the sandbox.
    MemoryLimit,
}

/// Who sees the stores to a mapping of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Sharing {
    /// Only the process that makes them.
    #[doc(alias = "MAP_PRIVATE")]
    Private,
    /// All who map the file.
    #[doc(alias = "MAP_SHARED")]
    Shared,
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
