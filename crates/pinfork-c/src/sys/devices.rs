//! The devices that a sandbox's guests see, and what they may do with them.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::c_char;
use core::ops::RangeInclusive;
use core::slice;

use pinfork_provider::Inventory;

use super::pointers::{check, structure, text};
use crate::failure::{Failure, Result};

/// The host's devices, kept fresh. Only these can be opened.
pub const PINFORK_DEVICES_HOST: u32 = 1;
/// The devices of an inventory file.
pub const PINFORK_DEVICES_INVENTORY: u32 = 2;
/// No list, so that libibverbs looks in sysfs.
pub const PINFORK_DEVICES_UNLISTED: u32 = 3;

/// Open devices and files of events.
pub const PINFORK_LIMIT_FILES: usize = 0;
/// Protection domains, regions, queues and the like.
pub const PINFORK_LIMIT_OBJECTS: usize = 1;
/// Guests' memory that is pinned.
pub const PINFORK_LIMIT_PINNED_BYTES: usize = 2;
/// The host kernel's memory in queues.
pub const PINFORK_LIMIT_QUEUE_BYTES: usize = 3;
/// Registered bytes of dma-bufs.
pub const PINFORK_LIMIT_DMA_BUF_BYTES: usize = 4;
/// The inputs and outputs of one call.
pub const PINFORK_LIMIT_REQUEST_BYTES: usize = 5;
/// Ids of rdma_cm.
pub const PINFORK_LIMIT_CONNECTION_IDS: usize = 6;
/// The backlogs of rdma_cm's listeners.
pub const PINFORK_LIMIT_BACKLOG: usize = 7;

/// Some ports of some IP addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Network {
    /// Such as "10.1.0.0/16" or "::/0". A null ends a list of networks.
    pub prefix: *const c_char,
    /// The lowest port.
    pub first_port: u16,
    /// The highest.
    pub last_port: u16,
}

/// The devices that a sandbox's guests see, and what they may do with them.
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
    /// The fields from here on are optional, and are for `PINFORK_DEVICES_HOST`.
    ///
    /// Hides all devices but those of these names. A null ends the list.
    pub only: *const *const c_char,
    /// Where guests may bind, listen and connect from, through rdma_cm. By default, nowhere.
    pub local: *const Network,
    /// Where they may connect to. They hear requests from any port there. By default, nowhere.
    pub peers: *const Network,
    /// Other PCI devices for sysfs to show, such as a GPU's "0000:3b:00.0". A null ends the list.
    pub pci_devices: *const *const c_char,
    /// 1 if sysfs is to show the host's other network interfaces too.
    pub shows_interfaces: u64,
    /// What all guests together may use of each `PINFORK_LIMIT_*`, or 0 for the default.
    pub limits: [u64; 8],
}

/// A [`DeviceSource`] that has been checked and copied.
pub(crate) enum Source {
    #[cfg_attr(not(feature = "std"), expect(dead_code, reason = "there is no host"))]
    Host(HostOptions),
    Fixed(Inventory),
}

#[derive(Default, PartialEq)]
pub(crate) struct HostOptions {
    pub(crate) only: Option<Vec<String>>,
    pub(crate) local: Vec<(String, RangeInclusive<u16>)>,
    pub(crate) peers: Vec<(String, RangeInclusive<u16>)>,
    pub(crate) pci_devices: Vec<String>,
    pub(crate) shows_interfaces: bool,
    pub(crate) limits: [u64; 8],
}

impl Source {
    /// # Safety
    ///
    /// `devices` and its pointers are null, or are as the header says.
    pub(super) unsafe fn from_pointer(devices: *const DeviceSource) -> Result<Self> {
        // SAFETY: the caller's promise.
        let devices = unsafe { structure(devices, "devices") }?;
        // SAFETY: as above.
        let options = unsafe {
            HostOptions {
                only: names(devices.only, "devices->only")?,
                local: networks(devices.local, "devices->local")?,
                peers: networks(devices.peers, "devices->peers")?,
                pci_devices: names(devices.pci_devices, "devices->pci_devices")?
                    .unwrap_or_default(),
                shows_interfaces: devices.shows_interfaces != 0,
                limits: devices.limits,
            }
        };
        let inventory = match devices.source {
            PINFORK_DEVICES_HOST => return Ok(Self::Host(options)),
            // SAFETY: as above.
            PINFORK_DEVICES_INVENTORY => unsafe { inventory(&devices) }?,
            PINFORK_DEVICES_UNLISTED => Inventory::unlisted(),
            other => {
                let message =
                    format!("devices->source is {other}; set it to one of PINFORK_DEVICES_*");
                return Err(Failure::invalid(message));
            }
        };
        if options != HostOptions::default() {
            let message = "devices->only and what follows it are for PINFORK_DEVICES_HOST";
            return Err(Failure::invalid(message));
        }
        Ok(Self::Fixed(inventory))
    }
}

/// The items before the first that `is_end`, or `None` if there is no list.
///
/// # Safety
///
/// `first` is null, or leads to items up to such a one.
unsafe fn list<T: Copy>(
    first: *const T,
    name: &str,
    is_end: fn(&T) -> bool,
) -> Result<Option<Vec<T>>> {
    if first.is_null() {
        return Ok(None);
    }
    check(first, name)?;
    // SAFETY: the caller's promise, since nothing after the end is read.
    let items = (0..).map(|index| unsafe { first.add(index).read() });
    Ok(Some(items.take_while(|item| !is_end(item)).collect()))
}

/// # Safety
///
/// `first` is null, or leads to strings and then a null.
unsafe fn names(first: *const *const c_char, name: &str) -> Result<Option<Vec<String>>> {
    // SAFETY: the caller's promise.
    let Some(pointers) = unsafe { list(first, name, |pointer| pointer.is_null()) }? else {
        return Ok(None);
    };
    // SAFETY: as above.
    let copy = |pointer| unsafe { text(pointer, name) };
    pointers
        .into_iter()
        .map(copy)
        .collect::<Result<_>>()
        .map(Some)
}

/// # Safety
///
/// `first` is null, or leads to networks up to one with a null prefix.
unsafe fn networks(
    first: *const Network,
    name: &str,
) -> Result<Vec<(String, RangeInclusive<u16>)>> {
    // SAFETY: the caller's promise.
    let given = unsafe { list(first, name, |network| network.prefix.is_null()) }?;
    let mut networks = Vec::new();
    for network in given.unwrap_or_default() {
        // SAFETY: as above.
        let prefix = unsafe { text(network.prefix, name) }?;
        let ports = network.first_port..=network.last_port;
        if ports.is_empty() {
            let message = format!("in {name}, {prefix:?} has its last_port below its first_port");
            return Err(Failure::invalid(message));
        }
        networks.push((prefix, ports));
    }
    Ok(networks)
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
