//! `STAT_GET` and `STAT_GET_STATUS`.

use pinfork_nldev::{AttributeId as Id, Command, Writer};

use super::reply::ReplyWriter;
use super::request::Request;
use super::resource::{self, Listing};
use crate::inventory::{Counter, ResourceKind};
use crate::{Errno, Inventory};

/// Which resources a `STAT_GET` is about.
pub(super) fn listing(request: &Request) -> Result<Listing, Errno> {
    let is_about = |table: Id| request.stat_resource == Some(table.number().into());
    let kind = if is_about(Id::RES_QP) {
        ResourceKind::CounterSet
    } else if is_about(Id::RES_MR) {
        ResourceKind::Mr
    } else {
        return Err(Errno::EINVAL);
    };
    Ok(Listing {
        command: Command::STAT_GET,
        kind,
    })
}

pub(super) fn answer(
    request: &Request,
    inventory: &Inventory,
    reply: &mut ReplyWriter<'_>,
) -> Result<(), Errno> {
    if request.stat_resource.is_none() {
        return values(request, inventory, reply);
    }
    let listing = listing(request)?;
    if listing.kind == ResourceKind::CounterSet && request.ids[listing.kind as usize].is_none() {
        return binding_mode(request, inventory, reply);
    }
    resource::answer(listing, request, inventory, reply)
}

/// As `stat_get_doit_qp`. Binding a counter needs `STAT_SET`, so the mode is always "none".
fn binding_mode(
    request: &Request,
    inventory: &Inventory,
    reply: &mut ReplyWriter<'_>,
) -> Result<(), Errno> {
    if !request.has_stat_mode {
        return Err(Errno::EINVAL);
    }
    let (device, port) = request.device_and_port(inventory)?;
    reply.put(Command::STAT_GET, |writer| {
        device.identify(writer);
        writer.u32(Id::PORT_INDEX, port.number);
        writer.u32(Id::STAT_MODE, 0);
    })
}

/// As `stat_get_doit_default_counter`.
fn values(
    request: &Request,
    inventory: &Inventory,
    reply: &mut ReplyWriter<'_>,
) -> Result<(), Errno> {
    table(
        Command::STAT_GET,
        request,
        inventory,
        reply,
        |writer, _, counter| {
            if counter.enabled != Some(false) {
                writer.nest(Id::STAT_HWCOUNTER_ENTRY, |writer| {
                    writer.string(Id::STAT_HWCOUNTER_ENTRY_NAME, &counter.name);
                    writer.u64(Id::STAT_HWCOUNTER_ENTRY_VALUE, counter.value);
                });
            }
        },
    )
}

pub(super) fn status(
    request: &Request,
    inventory: &Inventory,
    reply: &mut ReplyWriter<'_>,
) -> Result<(), Errno> {
    table(
        Command::STAT_GET_STATUS,
        request,
        inventory,
        reply,
        |writer, index, counter| {
            writer.nest(Id::STAT_HWCOUNTER_ENTRY, |writer| {
                writer.string(Id::STAT_HWCOUNTER_ENTRY_NAME, &counter.name);
                writer.u32(Id::STAT_HWCOUNTER_INDEX, index);
                if let Some(enabled) = counter.enabled {
                    writer.u8(Id::STAT_HWCOUNTER_DYNAMIC, enabled.into());
                }
            });
        },
    )
}

/// A reply with a table in which `entry` writes each counter of the port asked for.
fn table(
    command: Command,
    request: &Request,
    inventory: &Inventory,
    reply: &mut ReplyWriter<'_>,
    entry: impl Fn(&mut Writer<'_>, u32, &Counter),
) -> Result<(), Errno> {
    let (device, port) = request.device_and_port(inventory)?;
    let counters = port.counters.as_ref().ok_or(Errno::EINVAL)?;
    reply.put(command, |writer| {
        device.identify(writer);
        writer.u32(Id::PORT_INDEX, port.number);
        writer.nest(Id::STAT_HWCOUNTERS, |writer| {
            for (index, counter) in (0..).zip(counters) {
                entry(writer, index, counter);
            }
        });
    })
}
