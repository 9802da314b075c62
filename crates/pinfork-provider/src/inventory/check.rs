//! The limits that Linux sets on devices, and the error for breaking them.

use alloc::collections::{BTreeMap, BTreeSet};
use alloc::format;
use alloc::string::String;
use core::fmt;

use super::{CharDevice, Device, Inventory, Port};

/// `IB_DEVICE_NAME_MAX`, `IB_FW_VERSION_NAME_MAX` and `IFNAMSIZ`, less the NUL.
const MAX_NAME: usize = 63;
const MAX_FW_VERSION: usize = 31;
const MAX_NETDEV_NAME: usize = 15;
/// An mlx5 switch has a port for each function, and numbers those in 16 bits.
pub(super) const MAX_PORTS: usize = 1 << 16;
pub(super) const MAX_COUNTERS: usize = 1024;
/// The 12 and 20 bits of a `dev_t`.
const MAX_MAJOR: u32 = 0xfff;
const MAX_MINOR: u32 = 0xf_ffff;

/// Why devices were refused: the place, such as `devices[1].name`, and the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}{}{cause}", if place.is_empty() { "" } else { ": " })]
pub struct InventoryError {
    pub(super) place: String,
    pub(super) cause: String,
}

impl InventoryError {
    pub(super) fn new(place: impl Into<String>, cause: impl Into<String>) -> Self {
        Self {
            place: place.into(),
            cause: cause.into(),
        }
    }

    /// The same error, seen from the thing that holds its place.
    pub(super) fn within(self, outer: impl fmt::Display) -> Self {
        let dot = if self.place.is_empty() { "" } else { "." };
        Self::new(format!("{outer}{dot}{}", self.place), self.cause)
    }
}

type Checked = Result<(), InventoryError>;

pub(super) fn devices(devices: &[Device]) -> Checked {
    if devices.len() > Inventory::MAX_DEVICES {
        let cause = format!("too many: the limit is {}", Inventory::MAX_DEVICES);
        return Err(InventoryError::new("devices", cause));
    }
    let (mut names, mut indices) = (BTreeMap::new(), BTreeMap::new());
    for (at, each) in devices.iter().enumerate() {
        let unique = |field, value: &dyn fmt::Debug, other: Option<usize>| match other {
            Some(other) => Err(InventoryError::new(
                field,
                format!("duplicate {field} {value:?}: devices[{other}] has it too"),
            )),
            None => Ok(()),
        };
        device(each)
            .and_then(|()| unique("name", &each.name, names.insert(each.name(), at)))
            .and_then(|()| unique("index", &each.index, indices.insert(each.index, at)))
            .map_err(|error| error.within(format_args!("devices[{at}]")))?;
    }
    Ok(())
}

pub(super) fn rdma_cm(node: Option<&CharDevice>) -> Checked {
    char_device("rdma_cm", node)
}

/// What a kernel reports is taken as it is, if a reply can be made of it.
pub(super) fn reported(device: &Device, last_port: u32) -> Checked {
    let place = |error: InventoryError| error.within(format_args!("device {}", device.index));
    name("name", &device.name, usize::MAX)
        .and_then(|()| port_count(last_port.max(1) as usize))
        .map_err(place)
}

fn port_count(count: usize) -> Checked {
    if !(1..=MAX_PORTS).contains(&count) {
        let cause = format!("a device has 1 to {MAX_PORTS} ports, not {count}");
        return Err(InventoryError::new("ports", cause));
    }
    Ok(())
}

fn device(device: &Device) -> Checked {
    name("name", &device.name, MAX_NAME)?;
    text("fw_version", &device.fw_version, MAX_FW_VERSION)?;
    if let Some(parent) = &device.parent {
        name("parent", parent, MAX_NAME)?;
    }
    char_device("uverbs", device.uverbs.as_ref())?;
    port_count(device.ports.len())?;
    let first = u32::from(!matches!(&device.ports[..], [only] if only.number == 0));
    for ((at, each), expected) in device.ports.iter().enumerate().zip(first..) {
        port(each, expected).map_err(|error| error.within(format_args!("ports[{at}]")))?;
    }
    Ok(())
}

fn port(port: &Port, expected: u32) -> Checked {
    if port.number != expected {
        let cause = format!(
            "expected port {expected}, not {}: ports are numbered from 1, with no gap or duplicate",
            port.number
        );
        return Err(InventoryError::new("port", cause));
    }
    if let Some((_, name)) = &port.netdev {
        file_name("netdev_name", name, MAX_NETDEV_NAME)?;
    }
    char_device("umad", port.umad.as_ref())?;
    char_device("issm", port.issm.as_ref())?;
    let counters = port.counters.as_deref().unwrap_or_default();
    if counters.len() > MAX_COUNTERS {
        let cause = format!("there are more than {MAX_COUNTERS} counters");
        return Err(InventoryError::new("counters", cause));
    }
    let mut seen = BTreeSet::new();
    for counter in counters {
        name("counters", &counter.name, MAX_NAME)?;
        if !seen.insert(&counter.name) {
            let cause = format!("duplicate counter {:?}", counter.name);
            return Err(InventoryError::new("counters", cause));
        }
    }
    Ok(())
}

fn char_device(place: &str, node: Option<&CharDevice>) -> Checked {
    let Some(node) = node else { return Ok(()) };
    let number = |field, value, max| {
        if value > max {
            return Err(InventoryError::new(
                field,
                format!("{value} is more than {max}"),
            ));
        }
        Ok(())
    };
    file_name("name", &node.name, MAX_NAME)
        .and_then(|()| number("major", node.major, MAX_MAJOR))
        .and_then(|()| number("minor", node.minor, MAX_MINOR))
        .map_err(|error| error.within(place))
}

/// Linux allows even a slash in the name of a device.
fn name(place: &str, name: &str, max: usize) -> Checked {
    if name.is_empty() {
        return Err(InventoryError::new(place, "\"\" is no name"));
    }
    text(place, name, max)
}

/// For nodes and network interfaces, which Linux holds to this.
fn file_name(place: &str, name: &str, max: usize) -> Checked {
    text(place, name, max)?;
    if matches!(name, "" | "." | "..") || name.contains('/') {
        let cause = format!("{name:?} is no name: it must do as the name of a file");
        return Err(InventoryError::new(place, cause));
    }
    Ok(())
}

fn text(place: &str, text: &str, max: usize) -> Checked {
    let cause = if text.len() > max {
        let start = &text[..text.floor_char_boundary(max + 1)];
        let rest = if start.len() < text.len() { "..." } else { "" };
        format!(
            "{start:?}{rest} is too long: {} bytes, and Linux allows {max}",
            text.len()
        )
    } else if text.contains('\0') {
        format!("{text:?} has a NUL in it")
    } else {
        return Ok(());
    };
    Err(InventoryError::new(place, cause))
}
