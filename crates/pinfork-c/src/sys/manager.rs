//! A memory manager written in C, as a subject of the experiment.

use alloc::format;
use core::ffi::{c_int, c_void};
use core::ptr;

use pinfork_mm::{
    Access, Backing, Experiment, Feature, Identity, Processes, Report, Request, Sharing, Subject,
};
use pinfork_provider::Errno;

use crate::failure::Failure;

/// No call copies an address space.
pub const PINFORK_LACKS_FORK: u32 = 1;
/// No call changes the protection of pages.
pub const PINFORK_LACKS_PROTECT: u32 = 2;
/// No call moves pages to another address.
pub const PINFORK_LACKS_REMAP: u32 = 4;
/// No file can be mapped shared.
pub const PINFORK_LACKS_SHARED_FILES: u32 = 8;
/// No file can be mapped privately.
pub const PINFORK_LACKS_PRIVATE_FILES: u32 = 16;
/// Running out of memory ends the sandbox, so no fork fails for that.
pub const PINFORK_LACKS_MEMORY_LIMIT: u32 = 32;

/// Ordinary pages.
pub const PINFORK_PAGES_BASE: u32 = 0;
/// Huge pages that a guest gets in place of ordinary ones.
pub const PINFORK_PAGES_TRANSPARENT_HUGE: u32 = 1;
/// Huge pages that a guest asks for by name.
pub const PINFORK_PAGES_HUGETLB: u32 = 2;

/// Your memory manager, as the experiment sees it.
///
/// The verdict is only as true as these callbacks. Each must go through the code that a guest's
/// request goes through, and a device must reach the frames that its pin holds, never the page
/// tables. They return 0 or a negative errno. All fits in 48 MiB, 1,030 pins and 20 spaces.
///
/// Those from `fork` on may be null. Guests then hear 0, unless `lacks` declares the feature.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Manager {
    /// Of this structure.
    pub size: usize,
    /// For the callbacks.
    pub context: *mut c_void,
    /// The size of each kind of `PINFORK_PAGES_*`, or 0 for one that no guest can get.
    pub page_sizes: [usize; 3],
    /// `PINFORK_LACKS_*` for what no guest can ever do.
    pub lacks: u32,
    /// 1 for about 50 forks in place of thousands, if your own tests run the whole experiment.
    pub brief: u32,
    /// Makes an empty address space.
    pub new_space:
        Option<unsafe extern "C" fn(context: *mut c_void, space: *mut *mut c_void) -> c_int>,
    /// Ends one, whose pins have been released.
    pub exit: Option<unsafe extern "C" fn(context: *mut c_void, space: *mut c_void) -> c_int>,
    /// Maps private, anonymous, writable `pages`, at a multiple of their size.
    pub map: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            len: usize,
            pages: u32,
            address: *mut u64,
        ) -> c_int,
    >,
    /// Loads as the CPU does.
    pub load: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            address: u64,
            bytes: *mut c_void,
            len: usize,
        ) -> c_int,
    >,
    /// Stores as the CPU does.
    pub store: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            address: u64,
            bytes: *const c_void,
            len: usize,
        ) -> c_int,
    >,
    /// Pins as `ibv_reg_mr` does. The range may be unaligned, and may overlap other pins.
    pub pin: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            address: u64,
            len: usize,
            writable: c_int,
            pin: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Releases a pin.
    pub unpin: Option<unsafe extern "C" fn(context: *mut c_void, pin: *mut c_void) -> c_int>,
    /// Reads as a device does, from `offset` bytes after the pin's first.
    pub device_read: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            pin: *mut c_void,
            offset: usize,
            bytes: *mut c_void,
            len: usize,
        ) -> c_int,
    >,
    /// Writes as a device does.
    pub device_write: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            pin: *mut c_void,
            offset: usize,
            bytes: *const c_void,
            len: usize,
        ) -> c_int,
    >,
    /// Forks a space.
    pub fork: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            parent: *mut c_void,
            child: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Maps new zeros over whole pages, as MAP_FIXED does. A kernel with a fork must have it.
    pub replace: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            address: u64,
            len: usize,
        ) -> c_int,
    >,
    /// Makes whole pages read-only or writable, as `mprotect` does.
    pub protect: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            address: u64,
            len: usize,
            writable: c_int,
        ) -> c_int,
    >,
    /// Moves whole pages of one mapping elsewhere, as `mremap` does.
    pub remap: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            address: u64,
            len: usize,
            moved_to: *mut u64,
        ) -> c_int,
    >,
    /// Makes a file of whole pages of `contents`, and maps it writable.
    pub map_file: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            contents: *const c_void,
            len: usize,
            shared: c_int,
            address: *mut u64,
        ) -> c_int,
    >,
    /// Leaves a fork of `space` the memory for only so many pages. SIZE_MAX lifts that.
    pub limit_memory: Option<
        unsafe extern "C" fn(context: *mut c_void, space: *mut c_void, pages: usize) -> c_int,
    >,
}

type Result<T> = core::result::Result<T, Errno>;

pub(super) struct Callbacks {
    manager: Manager,
    identity: Identity,
}

/// Calls a callback, and gives `None` if it is null.
macro_rules! optional {
    ($self:ident.$name:ident($($argument:expr),*)) => {
        // SAFETY: whoever made `Callbacks` vouched for them. Spaces and pins are ones that they
        // gave and have not had back, and buffers are as long as said.
        match $self.manager.$name.map(|call| unsafe { call($self.manager.context, $($argument),*) }) {
            None => Ok(None),
            Some(0) => Ok(Some(())),
            Some(errno) => Err(Errno::from_raw(errno)),
        }
    };
}

macro_rules! required {
    ($($call:tt)+) => {
        optional!($($call)+)?.ok_or(Errno::ENOSYS)
    };
}

impl Callbacks {
    /// # Safety
    ///
    /// The callbacks do what the header says, for as long as this lives.
    pub(super) unsafe fn new(manager: Manager, identity: Identity) -> crate::failure::Result<Self> {
        macro_rules! require {
            ($($name:ident),+) => {
                $(manager.$name.ok_or_else(|| Failure::null(concat!("manager->", stringify!($name))))?;)+
            };
        }
        require!(
            new_space,
            exit,
            map,
            load,
            store,
            pin,
            unpin,
            device_read,
            device_write
        );
        if manager.lacks >= 2 * PINFORK_LACKS_MEMORY_LIMIT {
            let message = format!(
                "manager->lacks is {:#x}; use only PINFORK_LACKS_*",
                manager.lacks
            );
            return Err(Failure::invalid(message));
        }
        Ok(Self { manager, identity })
    }

    pub(super) fn confirm(mut self) -> Report {
        match self.manager.brief {
            0 => Experiment::default(),
            _ => Experiment::default().brief(),
        }
        .run(&mut self)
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

fn writable(access: Access) -> c_int {
    (access == Access::ReadWrite).into()
}

type Handle = *mut c_void;

impl Processes for Callbacks {
    type Space = Handle;
    type Error = Errno;

    fn page_size(&self, backing: Backing) -> Option<usize> {
        Some(self.manager.page_sizes[pages(backing)? as usize]).filter(|&size| size != 0)
    }

    fn lacks(&self, feature: Feature) -> bool {
        let flag = match feature {
            Feature::Fork => PINFORK_LACKS_FORK,
            Feature::Protect => PINFORK_LACKS_PROTECT,
            Feature::Remap => PINFORK_LACKS_REMAP,
            Feature::SharedFiles => PINFORK_LACKS_SHARED_FILES,
            Feature::PrivateFiles => PINFORK_LACKS_PRIVATE_FILES,
            Feature::MemoryLimit => PINFORK_LACKS_MEMORY_LIMIT,
            _ => return true,
        };
        self.manager.lacks & flag != 0
    }

    fn new_space(&mut self) -> Result<Handle> {
        let mut space = ptr::null_mut();
        required!(self.new_space(&mut space)).map(|()| space)
    }

    fn exit(&mut self, space: Handle) -> Result<()> {
        required!(self.exit(space))
    }

    fn map(&mut self, space: &mut Handle, len: usize, backing: Backing) -> Result<u64> {
        let (pages, mut address) = (pages(backing).ok_or(Errno::EINVAL)?, 0);
        required!(self.map(*space, len, pages, &mut address)).map(|()| address)
    }

    fn read(&mut self, space: &mut Handle, address: u64, bytes: &mut [u8]) -> Result<()> {
        required!(self.load(*space, address, bytes.as_mut_ptr().cast(), bytes.len()))
    }

    fn write(&mut self, space: &mut Handle, address: u64, bytes: &[u8]) -> Result<()> {
        required!(self.store(*space, address, bytes.as_ptr().cast(), bytes.len()))
    }

    fn fork(&mut self, parent: &mut Handle) -> Result<Handle> {
        let mut child = ptr::null_mut();
        required!(self.fork(*parent, &mut child)).map(|()| child)
    }

    fn replace(&mut self, space: &mut Handle, address: u64, len: usize) -> Result<()> {
        required!(self.replace(*space, address, len))
    }

    fn request(&mut self, space: &mut Handle, request: Request<'_>) -> Result<u64> {
        let mut result = 0;
        match request {
            Request::Protect {
                address,
                len,
                access,
            } => required!(self.protect(*space, address, len, writable(access))),
            Request::Remap { address, len } => {
                required!(self.remap(*space, address, len, &mut result))
            }
            Request::MapFile { contents, sharing } => {
                let (bytes, shared) = (
                    contents.as_ptr().cast(),
                    (sharing == Sharing::Shared).into(),
                );
                required!(self.map_file(*space, bytes, contents.len(), shared, &mut result))
            }
            Request::LimitMemory { pages } => {
                required!(self.limit_memory(*space, pages.unwrap_or(usize::MAX)))
            }
            _ => Err(Errno::ENOSYS),
        }?;
        Ok(result)
    }
}

impl Subject for Callbacks {
    type Pin = Handle;

    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn pin(
        &mut self,
        space: &mut Handle,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<Handle> {
        let mut pin = ptr::null_mut();
        required!(self.pin(*space, address, len, writable(access), &mut pin)).map(|()| pin)
    }

    fn device_read(&mut self, pin: &mut Handle, offset: usize, bytes: &mut [u8]) -> Result<()> {
        required!(self.device_read(*pin, offset, bytes.as_mut_ptr().cast(), bytes.len()))
    }

    fn device_write(&mut self, pin: &mut Handle, offset: usize, bytes: &[u8]) -> Result<()> {
        required!(self.device_write(*pin, offset, bytes.as_ptr().cast(), bytes.len()))
    }

    fn unpin(&mut self, pin: Handle) -> Result<()> {
        required!(self.unpin(pin))
    }
}
