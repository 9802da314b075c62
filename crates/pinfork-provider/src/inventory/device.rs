//! One RDMA device.

use alloc::string::String;
use alloc::vec::Vec;
use alloc::{format, vec};

use pinfork_nldev::{AttributeId as Id, Writer};

use super::drivers::Driver;
use super::name::Name;
use super::resource::{ResourceKind, Resources};
use super::{CharDevice, NodeType, Port, Protocol};

/// An RDMA device, as nldev describes it. [`Inventory::new`](super::Inventory::new) checks it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub(crate) index: u32,
    pub(crate) name: Name,
    pub(crate) cap_flags: u64,
    /// Empty if it has no firmware.
    pub(crate) fw_version: String,
    pub(crate) node_guid: u64,
    pub(crate) sys_image_guid: u64,
    pub(crate) node_type: NodeType,
    pub(crate) dim: bool,
    /// 0 unless it is a sub-device.
    pub(crate) sub_type: u8,
    pub(crate) parent: Option<Name>,
    pub(crate) name_assign_type: u8,
    pub(crate) protocol: Option<Protocol>,
    pub(crate) uverbs: Option<CharDevice>,
    pub(crate) ports: Vec<Port>,
    /// Indexed by [`ResourceKind`].
    pub(crate) resources: [Resources; ResourceKind::ALL.len()],
}

impl Device {
    /// A device that libibverbs accepts: it has one active port, a GUID made from `index`, the
    /// node `uverbs<index>`, and the driver and protocol that its name suggests.
    pub fn new(index: u32, name: impl Into<String>) -> Self {
        /// The bit of an EUI-64 that says that no vendor assigned it.
        const LOCAL_GUID: u64 = 0x0200_00ff_0000_0000;

        let name = name.into();
        let driver = Driver::suggested_by(&name);
        let guid = LOCAL_GUID + u64::from(index) + 1;
        // Linux has 32 fixed numbers for these nodes, and takes a major from its pool for more.
        let (major, minor) = if index < 32 {
            (231, 192 + index)
        } else {
            (511, index - 32)
        };
        let uverbs = CharDevice::new(
            format!("uverbs{index}"),
            major,
            minor & 0xf_ffff,
            driver.abi,
        );
        Self {
            index,
            name: name.into(),
            cap_flags: 0,
            fw_version: String::new(),
            node_guid: guid,
            sys_image_guid: guid,
            node_type: NodeType::usual_for(driver.protocol),
            dim: false,
            sub_type: 0,
            parent: None,
            name_assign_type: 0,
            protocol: driver.protocol,
            uverbs: Some(uverbs.with_driver_id(driver.id)),
            ports: vec![match driver.protocol {
                Some(protocol) if protocol.has_subnet() => Port::new(1).with_lid(0, 0),
                _ => Port::new(1),
            }],
            resources: Default::default(),
        }
    }

    /// With this node GUID and system image GUID.
    #[must_use]
    pub fn with_guids(self, node_guid: u64, sys_image_guid: u64) -> Self {
        Self {
            node_guid,
            sys_image_guid,
            ..self
        }
    }

    /// With these capability bits.
    #[must_use]
    pub fn with_cap_flags(self, cap_flags: u64) -> Self {
        Self { cap_flags, ..self }
    }

    /// With this firmware.
    #[must_use]
    pub fn with_fw_version(self, fw_version: impl Into<String>) -> Self {
        Self {
            fw_version: fw_version.into(),
            ..self
        }
    }

    /// As this kind of node.
    #[must_use]
    pub fn with_node_type(self, node_type: NodeType) -> Self {
        Self { node_type, ..self }
    }

    /// Speaking this protocol, or none that Linux names. An InfiniBand device's ports also need
    /// [`Port::with_lid`].
    #[must_use]
    pub fn with_protocol(self, protocol: Option<Protocol>) -> Self {
        Self { protocol, ..self }
    }

    /// With the node that libibverbs opens, or with none.
    #[must_use]
    pub fn with_uverbs(self, uverbs: Option<CharDevice>) -> Self {
        Self { uverbs, ..self }
    }

    /// With these ports in place of its own. They must be numbered in order, from 1.
    #[must_use]
    pub fn with_ports(self, ports: impl IntoIterator<Item = Port>) -> Self {
        Self {
            ports: ports.into_iter().collect(),
            ..self
        }
    }

    /// The index by which requests name it.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Its name, such as `mlx5_0`. Bytes that are not UTF-8 show here as U+FFFD.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its node GUID.
    pub fn node_guid(&self) -> u64 {
        self.node_guid
    }

    /// The protocol of its first port.
    pub fn protocol(&self) -> Option<Protocol> {
        self.protocol
    }

    /// The node that libibverbs opens.
    pub fn uverbs(&self) -> Option<&CharDevice> {
        self.uverbs.as_ref()
    }

    /// Its ports, in order.
    pub fn ports(&self) -> &[Port] {
        &self.ports
    }

    /// The two attributes with which every message about a device begins.
    pub(crate) fn identify(&self, writer: &mut Writer<'_>) {
        writer.u32(Id::DEV_INDEX, self.index);
        self.name.write(writer, Id::DEV_NAME);
    }

    pub(crate) fn port(&self, number: u32) -> Option<&Port> {
        let offset = number.checked_sub(self.ports.first()?.number)?;
        self.ports.get(usize::try_from(offset).ok()?)
    }

    pub(crate) fn resources(&self, kind: ResourceKind) -> &Resources {
        &self.resources[kind as usize]
    }
}
