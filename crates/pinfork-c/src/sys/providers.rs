//! The functions on a provider.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::task::Wake;
use core::ffi::{c_char, c_int, c_void};
use core::slice;

use pinfork_provider::Inventory;

use super::manager::{Callbacks, Manager};
use super::pointers::{boundary, free, output, shared, structure};
use crate::Provider;
use crate::failure::{Failure, Result};

/// The host's devices, kept fresh.
pub const PINFORK_DEVICES_HOST: u32 = 1;
/// The devices of an inventory file.
pub const PINFORK_DEVICES_INVENTORY: u32 = 2;
/// No list, so that libibverbs looks in sysfs.
pub const PINFORK_DEVICES_UNLISTED: u32 = 3;

/// The devices that a provider tells its guests about.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct DeviceSource {
    /// Of this structure.
    pub size: usize,
    /// One of `PINFORK_DEVICES_*`.
    pub source: u32,
    /// For `PINFORK_DEVICES_INVENTORY`: the file's JSON, which need not end in a NUL.
    pub inventory: *const c_char,
    /// How many bytes that has.
    pub inventory_len: usize,
    /// Optional, for `PINFORK_DEVICES_HOST`: an event has come for some socket, so wake all who wait.
    /// Any call on the provider or its sockets may call this, and it must not call pinfork.
    pub wake: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// For `wake`, until the provider and all its sockets are gone.
    pub context: *mut c_void,
}

struct Wakes {
    wake: unsafe extern "C" fn(*mut c_void),
    context: *mut c_void,
}

// SAFETY: the header says that any thread may call it.
unsafe impl Send for Wakes {}
// SAFETY: as above.
unsafe impl Sync for Wakes {}

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        // SAFETY: the embedder gave the two together, and we still have its provider or a socket.
        unsafe { (self.wake)(self.context) }
    }
}

/// Makes a provider, which says COPY_ON_FORK=0 until one of the next two functions returns 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_provider_new(
    devices: *const DeviceSource,
    provider: *mut *mut Provider,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let (provider, devices) = unsafe {
            (
                output(provider, "provider")?,
                structure(devices, "devices")?,
            )
        };
        let made = match devices.source {
            PINFORK_DEVICES_HOST => {
                let context = devices.context;
                Provider::of_host(
                    devices
                        .wake
                        .map(|wake| Arc::new(Wakes { wake, context }).into()),
                )
            }
            // SAFETY: as above.
            PINFORK_DEVICES_INVENTORY => Provider::new(unsafe { inventory(&devices) }?),
            PINFORK_DEVICES_UNLISTED => Provider::new(Inventory::unlisted()),
            other => Err(Failure::invalid(format!(
                "devices->source is {other}; set it to one of PINFORK_DEVICES_*"
            ))),
        };
        *provider = Box::into_raw(Box::new(made?));
        Ok(0)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// # Safety
///
/// `devices.inventory` is null or has `devices.inventory_len` bytes.
unsafe fn inventory(devices: &DeviceSource) -> Result<Inventory> {
    if devices.inventory.is_null() {
        return Err(Failure::null("devices->inventory"));
    }
    if devices.inventory_len.cast_signed() < 0 {
        return Err(Failure::invalid("devices->inventory_len is negative"));
    }
    // SAFETY: the caller's promise.
    let json = unsafe { slice::from_raw_parts(devices.inventory.cast(), devices.inventory_len) };
    Inventory::from_json(json)
        .map_err(|error| Failure::invalid(format!("in the inventory, {error}")))
}

fn one_or_why(why_not: Option<String>, message: &mut String) -> c_int {
    why_not.map_or(1, |why| {
        *message = why;
        0
    })
}

/// Runs the experiment on the kernel that runs this process. Use it if that kernel forks the guests.
///
/// Returns what they hear from now on: 1, or 0 with a message that says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_provider_confirm_host(
    provider: *const Provider,
    message: *mut c_char,
) -> c_int {
    let body = |message: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let provider = unsafe { shared(provider, "provider") }?;
        Ok(one_or_why(provider.confirm_host()?, message))
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Runs the experiment on your memory manager. Use it if that forks the guests.
///
/// Returns what they hear from now on: 1, or 0 with a message that says why. A provider that is
/// given to both functions says 0 for good, since only one thing can fork its guests.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_provider_confirm_manager(
    provider: *const Provider,
    manager: *const Manager,
    message: *mut c_char,
) -> c_int {
    let body = |message: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let provider = unsafe { shared(provider, "provider") }?;
        let experiment = || {
            // SAFETY: as above.
            let manager = unsafe { structure(manager, "manager") }?;
            // SAFETY: so are its callbacks.
            Ok(unsafe { Callbacks::new(manager, provider.manager.clone()) }?.confirm())
        };
        let why_not = provider.confirm(&provider.manager, experiment)?;
        Ok(one_or_why(why_not, message))
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Returns what a guest that asks now would hear, 1 or 0, with a message that says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_provider_copy_on_fork(
    provider: *const Provider,
    message: *mut c_char,
) -> c_int {
    let body = |message: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let answer = unsafe { shared(provider, "provider") }?.answer()?;
        *message = answer.to_string();
        Ok(answer.is_on().into())
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Passes on the host's monitor events, for a provider of `PINFORK_DEVICES_HOST`.
///
/// Returns a descriptor, always the same, that is readable when there are more. Do not close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_provider_update(
    provider: *const Provider,
    message: *mut c_char,
) -> c_int {
    // SAFETY: the embedder's pointers are as the header says.
    unsafe { boundary(message, |_| shared(provider, "provider")?.update()) }
}

/// Frees a provider, unless it is null. Its open sockets go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_provider_free(provider: *mut Provider) {
    // SAFETY: it came from `pinfork_provider_new`, and the embedder is done with it.
    unsafe { free(provider) }
}
