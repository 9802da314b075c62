//! The devices that a sandbox's guests see.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::c_char;
use core::slice;

use pinfork_provider::{CharDevice, Inventory};

use super::pointers::{check, structure, text};
use crate::failure::{Failure, Result};

/// The host's devices, kept fresh. Only these can be opened.
pub const PINFORK_DEVICES_HOST: u32 = 1;
/// The devices of an inventory file.
pub const PINFORK_DEVICES_INVENTORY: u32 = 2;
/// No list, so that libibverbs looks in sysfs.
pub const PINFORK_DEVICES_UNLISTED: u32 = 3;

const S_IFCHR: u32 = 0o20_000;

/// The devices that a sandbox's guests see.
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
    /// Optional, for `PINFORK_DEVICES_HOST`: hides all but these names. A null ends the list.
    pub only: *const *const c_char,
}

/// What `stat` reports of a node in /dev/infiniband, or of an open file.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Node {
    /// Such as "uverbs0". It is empty for a file that is no device.
    pub name: [c_char; 32],
    /// `st_mode`.
    pub mode: u32,
    /// Of `st_rdev`.
    pub major: u32,
    /// Of `st_rdev`.
    pub minor: u32,
}

impl Node {
    pub(super) fn of_device(device: &CharDevice) -> Self {
        let mut node = Self::without_device(S_IFCHR | 0o666);
        // Linux's limit is the same, so no name is cut.
        let [name @ .., _nul] = &mut node.name;
        for (to, from) in name.iter_mut().zip(device.name().bytes()) {
            *to = c_char::from_ne_bytes([from]);
        }
        node.major = device.major();
        node.minor = device.minor();
        node
    }

    pub(super) fn without_device(mode: u32) -> Self {
        Self {
            name: [0; 32],
            mode,
            major: 0,
            minor: 0,
        }
    }
}

/// A [`DeviceSource`] that has been checked and copied.
pub(crate) enum Source {
    Host {
        #[cfg_attr(not(feature = "std"), expect(dead_code, reason = "there is no host"))]
        only: Option<Vec<String>>,
    },
    Fixed(Inventory),
}

impl Source {
    /// # Safety
    ///
    /// `devices` and its pointers are null, or are as the header says.
    pub(super) unsafe fn from_pointer(devices: *const DeviceSource) -> Result<Self> {
        // SAFETY: the caller's promise.
        let devices = unsafe { structure(devices, "devices") }?;
        // SAFETY: as above.
        let only = unsafe { names(devices.only) }?;
        let inventory = match devices.source {
            PINFORK_DEVICES_HOST => return Ok(Self::Host { only }),
            // SAFETY: as above.
            PINFORK_DEVICES_INVENTORY => unsafe { inventory(&devices) }?,
            PINFORK_DEVICES_UNLISTED => Inventory::unlisted(),
            other => {
                let message =
                    format!("devices->source is {other}; set it to one of PINFORK_DEVICES_*");
                return Err(Failure::invalid(message));
            }
        };
        if only.is_some() {
            let message = "devices->only is for PINFORK_DEVICES_HOST; set it to null";
            return Err(Failure::invalid(message));
        }
        Ok(Self::Fixed(inventory))
    }
}

/// # Safety
///
/// `list` is null, or leads to strings and then a null.
unsafe fn names(mut list: *const *const c_char) -> Result<Option<Vec<String>>> {
    if list.is_null() {
        return Ok(None);
    }
    check(list, "devices->only")?;
    let mut names = Vec::new();
    loop {
        // SAFETY: the list has not ended yet.
        let name = unsafe { list.read() };
        if name.is_null() {
            return Ok(Some(names));
        }
        // SAFETY: the caller's promise.
        names.push(unsafe { text(name, "devices->only") }?);
        list = list.wrapping_add(1);
    }
}

/// # Safety
///
/// `devices.inventory` is null or has `devices.inventory_len` bytes.
unsafe fn inventory(devices: &DeviceSource) -> Result<Inventory> {
    check(devices.inventory, "devices->inventory")?;
    if devices.inventory_len.cast_signed() < 0 {
        return Err(Failure::invalid("devices->inventory_len is negative"));
    }
    // SAFETY: the caller's promise.
    let json = unsafe { slice::from_raw_parts(devices.inventory.cast(), devices.inventory_len) };
    Inventory::from_json(json)
        .map_err(|error| Failure::invalid(format!("in the inventory, {error}")))
}
