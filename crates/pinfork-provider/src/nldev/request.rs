//! A request's attributes, checked as `__nla_validate_parse` checks them in its liberal mode.

use pinfork_nldev::{AttributeId as Id, AttributeView, Command, MessageView, Policy, Violation};

use crate::inventory::ResourceKind;
use crate::{Device, Errno, Inventory, Port};

/// What an extended acknowledgement reports: Linux's `netlink_ext_ack`.
#[derive(Debug, Default)]
pub(crate) struct Complaint {
    pub(crate) text: Option<&'static str>,
    /// The policy that an attribute broke.
    pub(crate) policy: Option<Policy>,
    /// Where that attribute is, if it is in the message being acknowledged.
    pub(crate) offset: Option<u32>,
}

/// The kind of character device asked for.
#[derive(Clone, Copy, Debug)]
pub(super) enum CharDeviceKind {
    Uverbs,
    Umad,
    Issm,
    RdmaCm,
    Unknown,
}

impl CharDeviceKind {
    fn named(name: Option<&str>) -> Self {
        match name {
            Some("uverbs") => Self::Uverbs,
            Some("umad") => Self::Umad,
            Some("issm") => Self::Issm,
            Some("rdma_cm") => Self::RdmaCm,
            _ => Self::Unknown,
        }
    }
}

/// The attributes that some command reads. Of two with one number, the last counts.
#[derive(Clone, Debug, Default)]
pub(crate) struct Request {
    pub(super) device: Option<u32>,
    pub(super) port: Option<u32>,
    pub(super) char_device: Option<CharDeviceKind>,
    pub(super) stat_resource: Option<u32>,
    pub(super) has_stat_mode: bool,
    /// The number of the resource wanted, for each kind.
    pub(super) ids: [Option<u32>; ResourceKind::ALL.len()],
}

impl Request {
    /// Parses a request that is no dump.
    #[inline]
    pub(crate) fn for_answer(
        command: Command,
        message: &MessageView<'_>,
        complaint: &mut Complaint,
    ) -> Result<Self, Errno> {
        if command.name().is_none() || command == Command::MONITOR {
            return Err(Errno::EINVAL);
        }
        Self::parse(message, complaint).map_err(|violation| match (command, violation) {
            (Command::SYS_GET, Violation::Length) => Errno::ERANGE,
            _ => Errno::EINVAL,
        })
    }

    #[inline]
    pub(super) fn parse(
        message: &MessageView<'_>,
        complaint: &mut Complaint,
    ) -> Result<Self, Violation> {
        let mut request = Self::default();
        let mut attributes = message.attributes();
        loop {
            let offset = message.bytes().len() - attributes.remainder().len();
            let Some(attribute) = attributes.next() else {
                break;
            };
            let policy = attribute.id().policy();
            policy.check(attribute.payload()).inspect_err(|_| {
                *complaint = Complaint {
                    text: Some("Attribute failed policy validation"),
                    policy: Some(policy),
                    offset: offset.try_into().ok(),
                };
            })?;
            request.note(attribute);
        }
        // A ragged tail is only worth a warning.
        if !attributes.remainder().is_empty() {
            complaint.text = Some("bytes leftover after parsing attributes");
        }
        Ok(request)
    }

    fn note(&mut self, attribute: AttributeView<'_>) {
        match attribute.id() {
            Id::DEV_INDEX => self.device = attribute.as_u32(),
            Id::PORT_INDEX => self.port = attribute.as_u32(),
            Id::CHARDEV_TYPE => self.char_device = Some(CharDeviceKind::named(attribute.as_str())),
            Id::STAT_RES => self.stat_resource = attribute.as_u32(),
            Id::STAT_MODE => self.has_stat_mode = true,
            id => {
                if let Some(kind) = ResourceKind::ALL.into_iter().find(|k| k.layout().id == id) {
                    self.ids[kind as usize] = attribute.as_u32();
                }
            }
        }
    }

    pub(super) fn device<'a>(&self, inventory: &'a Inventory) -> Result<&'a Device, Errno> {
        (self.device)
            .and_then(|index| inventory.device(index))
            .ok_or(Errno::EINVAL)
    }

    /// The port of `device` that the request names, if it names one.
    pub(super) fn port<'a>(&self, device: &'a Device) -> Result<Option<&'a Port>, Errno> {
        (self.port)
            .map(|number| device.port(number).ok_or(Errno::EINVAL))
            .transpose()
    }

    pub(super) fn device_and_port<'a>(
        &self,
        inventory: &'a Inventory,
    ) -> Result<(&'a Device, &'a Port), Errno> {
        let device = self.device(inventory)?;
        Ok((device, self.port(device)?.ok_or(Errno::EINVAL)?))
    }
}
