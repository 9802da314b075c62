//! `RES_GET` and the commands that list resources, after `res_get_common_doit` and its dump.

use pinfork_nldev::{AttributeId as Id, Command, Writer};

use super::reply::{Progress, ReplyWriter};
use super::request::Request;
use crate::inventory::{Resource, ResourceKind};
use crate::{Device, Errno, Inventory};

/// A kind of resource, and the command that asks about it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Listing {
    pub(super) command: Command,
    pub(super) kind: ResourceKind,
}

impl Listing {
    pub(super) fn of(kind: ResourceKind) -> Self {
        Self {
            command: kind.layout().command,
            kind,
        }
    }

    fn fill(self, writer: &mut Writer<'_>, resource: &Resource) {
        if self.command == Command::STAT_GET {
            writer.u32(self.kind.layout().id, resource.id);
        } else {
            writer.raw(&resource.attributes);
        }
    }

    /// Whether a request for `port` sees `resource`. Port 0 stands for all.
    fn admits(self, resource: &Resource, port: u32) -> bool {
        port == 0 || !self.kind.layout().per_port || port == resource.port
    }
}

/// As `fill_res_info`.
pub(super) fn summary(device: &Device, reply: &mut ReplyWriter<'_>) -> Result<(), Errno> {
    reply.put(Command::RES_GET, |writer| {
        device.identify(writer);
        writer.unmarked_nest(Id::RES_SUMMARY, |writer| {
            for kind in ResourceKind::COUNTED {
                writer.unmarked_nest(Id::RES_SUMMARY_ENTRY, |writer| {
                    writer.string(Id::RES_SUMMARY_ENTRY_NAME, kind.layout().name);
                    writer.u64(Id::RES_SUMMARY_ENTRY_CURR, device.resources(kind).count);
                });
            }
        });
    })
}

pub(super) fn answer(
    listing: Listing,
    request: &Request,
    inventory: &Inventory,
    reply: &mut ReplyWriter<'_>,
) -> Result<(), Errno> {
    let id = request.ids[listing.kind as usize].ok_or(Errno::EINVAL)?;
    let device = request.device(inventory)?;
    let port = request.port(device)?.map_or(0, |port| port.number);
    if listing.kind.layout().per_port != (port != 0) {
        return Err(Errno::EINVAL);
    }
    let resource = device
        .resources(listing.kind)
        .get(id)
        .ok_or(Errno::ENOENT)?;
    if !listing.admits(resource, port) {
        return Err(Errno::EAGAIN);
    }
    reply.put(listing.command, |writer| {
        device.identify(writer);
        listing.fill(writer, resource);
    })
}

/// Writes one table with as many resources as fit, starting at `position`.
pub(super) fn dump(
    listing: Listing,
    request: &Request,
    position: &mut usize,
    inventory: &Inventory,
    reply: &mut ReplyWriter<'_>,
) -> Result<Progress, Errno> {
    /// An entry's own header, and for `STAT_GET` the one attribute in it.
    const ENTRY_OVERHEAD: usize = 4;
    const STAT_ENTRY_LEN: usize = 8;

    let device = request.device(inventory)?;
    let port = request.port(device)?.map_or(0, |port| port.number);
    let listed = &device.resources(listing.kind).listed;
    let Some(rest @ [_, ..]) = listed.get(*position..) else {
        return Ok(Progress::Done);
    };
    let (layout, room) = (listing.kind.layout(), reply.room);
    reply.put(listing.command, |writer| {
        device.identify(writer);
        // Linux sends the table even if the port asked for leaves it empty.
        writer.unmarked_nest(layout.table, |writer| {
            for resource in rest {
                let len = match listing.command {
                    _ if !listing.admits(resource, port) => None,
                    Command::STAT_GET => Some(STAT_ENTRY_LEN),
                    _ => Some(resource.attributes.len()),
                };
                if writer.written() + ENTRY_OVERHEAD + len.unwrap_or(0) > room {
                    break;
                }
                if len.is_some() {
                    writer.unmarked_nest(layout.entry, |writer| listing.fill(writer, resource));
                }
                *position += 1;
            }
        });
    })?;
    Ok(Progress::More)
}
