//! The structure in which C describes its kernel.

use core::ffi::{c_int, c_void};

use crate::{Guest, Request, Sandbox};

/// Ordinary pages.
pub const PINFORK_PAGES_BASE: u32 = 0;
/// Huge pages that a guest gets in place of ordinary ones.
pub const PINFORK_PAGES_TRANSPARENT_HUGE: u32 = 1;
/// Huge pages that a guest asks for by name.
pub const PINFORK_PAGES_HUGETLB: u32 = 2;

/// Your memory manager: whatever forks the guests, and pins their memory.
///
/// It is sound if it keeps two rules, which the experiment tests:
/// - A private page that is pinned is never shared. So `pin` first gives the process its own copy,
///   even to read, and `fork` gives the child a copy at once, or fails.
/// - No page leaves a pinned frame, unless the guest itself unmaps or discards it.
///
/// Callbacks return 0 or a negative errno. They and `context` must last until the sandbox and all
/// its guests, files and mappings have been freed.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    /// Of this structure.
    pub size: usize,
    /// For the callbacks.
    pub context: *mut c_void,
    /// The size of each kind of `PINFORK_PAGES_*`, or 0 for one that no guest can get.
    pub page_sizes: [usize; 3],
    /// The `PINFORK_FEATURE_*` that no guest can ever use. All others must work. A small kernel
    /// names the few that it has, as in `~(PINFORK_FEATURE_FORK | PINFORK_FEATURE_PROTECT)`.
    /// The probe guest also tries the system calls itself, and uses those that work.
    pub lacks: u32,
    /// Makes an empty address space, for `pinfork_guest_spawn`.
    pub new_space: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            platform: usize,
            space: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Copies one, for `pinfork_guest_fork`. It may be null if you lack that feature.
    pub fork: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            parent: *mut c_void,
            platform: usize,
            child: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Ends one, for `pinfork_guest_free`. Its pins may outlive it.
    pub exit: Option<unsafe extern "C" fn(context: *mut c_void, space: *mut c_void)>,
    /// Copies all `len` bytes out of it, or fails. The range is the guest's, unchecked.
    pub read: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            address: u64,
            bytes: *mut c_void,
            len: usize,
        ) -> c_int,
    >,
    /// The same into it, as its own stores would: this breaks copy-on-write, and fails on a
    /// read-only page.
    pub write: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            address: u64,
            bytes: *const c_void,
            len: usize,
        ) -> c_int,
    >,
    /// Pins `len` bytes, and sets `bytes` to where they are in this process, as far into a page as
    /// `address` is. This is the only pin: a real driver gets `bytes`, and the experiment reads
    /// and writes there. Until `unpin`, the guest and `bytes` must show the same, through any fork.
    ///
    /// The range may be unaligned and may overlap other pins. It is never empty, and never wraps
    /// around. Fail with -EFAULT unless the guest itself may read all of it, or write if `writable`.
    pub pin: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            address: u64,
            len: usize,
            writable: c_int,
            bytes: *mut *mut c_void,
            pin: *mut *mut c_void,
        ) -> c_int,
    >,
    /// Releases a pin. Any call on a device may do this, and so may closing it.
    pub unpin: Option<unsafe extern "C" fn(context: *mut c_void, pin: *mut c_void)>,
    /// For the experiment, give either the four callbacks from here or the four from `map`. These
    /// are the best, since they take your real faults and system calls.
    ///
    /// Starts `program` like any other, as a guest of `sandbox`, with blocking pipes as its standard
    /// input and output. It is the probe guest: a static Linux program of about 1 KiB that maps,
    /// loads, stores and forks when told to. You may keep `sandbox` until `kill` returns.
    pub launch: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            sandbox: *const Sandbox,
            program: *const c_void,
            len: usize,
        ) -> c_int,
    >,
    /// Puts `request` on its input, and fills `reply` from its output. If one of its processes dies
    /// of a signal no reply will come, so fail then, or after a time.
    pub exchange: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            request: *const c_void,
            request_len: usize,
            reply: *mut c_void,
            reply_len: usize,
        ) -> c_int,
    >,
    /// Finds its process that knows itself as `pid`, or returns null. The guest stays yours.
    pub guest: Option<unsafe extern "C" fn(context: *mut c_void, pid: u32) -> *const Guest>,
    /// Ends what is left of its processes. It follows each `launch` that succeeded.
    pub kill: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// These four are for a kernel that cannot run a program yet. Each must go through the code that
    /// a guest's request goes through. Their spaces are made with a `platform` of 0.
    ///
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
    /// Maps new zeros over whole pages, as MAP_FIXED does. Pins keep the old ones.
    pub replace: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            address: u64,
            len: usize,
        ) -> c_int,
    >,
    /// Uses a feature that you do not lack, for the experiment. With the probe guest, that is only
    /// MEMORY_LIMIT or DEVICE_MAPPINGS. Fail if you do not know the feature. It may be null.
    pub request: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            space: *mut c_void,
            request: *mut Request,
        ) -> c_int,
    >,
}
