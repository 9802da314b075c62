//! What the experiment needs from a memory manager.

use core::fmt::Display;

use crate::{Feature, Identity, Request};

/// What a kernel's guests do with their memory: map, load, store, fork and exit.
///
/// The verdict is only as true as this adapter. Each method must go through the code that a
/// guest's request goes through, so [`write`](Self::write) takes the fault that a guest's store
/// would.
///
/// An error leaves the verdict unconfirmed. Only the steps that try large counts and sizes excuse
/// one: a request that is refused again when the step is repeated counts as one of the subject's
/// limits, and the evidence says so. None is met with 48 MiB of 4 KiB pages, 1,030 pins and 257
/// address spaces.
///
/// Any space may be asked to fork, and a parent may exit before its children. The experiment
/// releases everything, even after an error, before it asks for a [`new_space`](Self::new_space).
pub trait Processes {
    /// An address space.
    type Space;
    /// Why an operation failed. The text ends up in the report.
    type Error: Display;

    /// Declares that no guest can ever use `feature`. All others must work.
    ///
    /// The evidence lists it as [assumed](crate::Evidence::assumed). A small kernel names the few
    /// that it has, as in `!matches!(feature, Feature::Fork | Feature::Protect)`.
    fn lacks(&self, feature: Feature) -> bool;

    /// The size in bytes of a page of `backing`: a power of two from 64 bytes to 2 MiB, or to
    /// 1 GiB for a huge page.
    ///
    /// `None` declares that no guest can ever get such memory. It is also the answer for a backing
    /// that you do not know. If guests can get it but there is none to spare, give the size and
    /// fail in [`map`](Self::map).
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

    /// Loads bytes as the CPU does. They may span mappings that lie side by side.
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

    /// Ends an address space, as a process's exit does.
    fn exit(&mut self, space: Self::Space) -> Result<(), Self::Error>;

    /// Puts new private pages of zeros in place of whole pages, as `mmap` does with `MAP_FIXED`.
    ///
    /// Pins keep the old ones. This is the control that exposes a "device" that follows addresses,
    /// so a kernel that forks cannot lack it.
    fn replace(
        &mut self,
        space: &mut Self::Space,
        address: u64,
        len: usize,
    ) -> Result<(), Self::Error>;

    /// Carries out `request`, whose [feature](Request::feature) the kernel does not lack.
    ///
    /// Returns the address of the pages, if the request makes or moves any. Otherwise the number
    /// is not used. Fail if you do not know the request.
    fn request(
        &mut self,
        space: &mut Self::Space,
        request: Request<'_>,
    ) -> Result<u64, Self::Error>;
}

/// A memory manager, as the experiment sees it: its guests' [`Processes`], and its pins.
///
/// A device must reach the frames that its pin holds, never the page tables. Any space may be
/// asked to pin, and may [`exit`](Processes::exit) while its pins are held, as a process does whose
/// child has inherited the device's file. Those pins keep their frames.
pub trait Subject: Processes {
    /// A long-term pin, as `ibv_reg_mr` takes.
    type Pin;

    /// Whom the evidence will name. [`Identity::HOST`] is not yours to claim: in its place the
    /// evidence names an identity that nobody else has.
    fn identity(&self) -> Identity;

    /// Pins `len` bytes at `address`. They may be unaligned and may overlap other pins.
    ///
    /// If the kernel has read-only pages or holes, a writable pin is also asked for across one. It
    /// is expected to fail, and to leave the other pins as they were.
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

    /// Releases a pin.
    fn unpin(&mut self, pin: Self::Pin) -> Result<(), Self::Error>;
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
