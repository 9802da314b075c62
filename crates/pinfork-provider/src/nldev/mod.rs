//! nldev's commands, after Linux's `drivers/infiniband/core/nldev.c`.

mod chardev;
mod device;
mod dump;
mod reply;
mod request;
mod resource;
mod stat;

use pinfork_mm::Identity;
use pinfork_nldev::{AttributeId as Id, Command};

pub(crate) use self::dump::Dump;
pub(crate) use self::reply::{Progress, ReplyWriter};
pub(crate) use self::request::{Complaint, Request};
use crate::Errno;
use crate::facts::Facts;
use crate::inventory::ResourceKind;

/// Writes the one reply to a request that is no dump. On an error it writes nothing.
#[inline]
pub(crate) fn answer(
    command: Command,
    request: &Request,
    facts: &Facts,
    forked_by: &Identity,
    reply: &mut ReplyWriter<'_>,
) -> Result<(), Errno> {
    match command {
        Command::SYS_GET => system(facts, forked_by, reply),
        _ => answer_from_inventory(command, request, facts, reply),
    }
}

fn answer_from_inventory(
    command: Command,
    request: &Request,
    Facts { inventory, .. }: &Facts,
    reply: &mut ReplyWriter<'_>,
) -> Result<(), Errno> {
    match command {
        Command::GET => device::describe(request.device(inventory)?, reply),
        Command::PORT_GET => {
            let (device, port) = request.device_and_port(inventory)?;
            // Linux labels this reply GET, though it labels the parts of a dump PORT_GET.
            device::describe_port(Command::GET, device, port, reply)
        }
        Command::GET_CHARDEV => chardev::answer(request, inventory, reply),
        Command::RES_GET => resource::summary(request.device(inventory)?, reply),
        Command::STAT_GET => stat::answer(request, inventory, reply),
        Command::STAT_GET_STATUS => stat::status(request, inventory, reply),
        _ => {
            let kind = ResourceKind::listed_by(command).ok_or(Errno::EINVAL)?;
            resource::answer(resource::Listing::of(kind), request, inventory, reply)
        }
    }
}

#[inline]
fn system(facts: &Facts, forked_by: &Identity, reply: &mut ReplyWriter<'_>) -> Result<(), Errno> {
    let system = facts.inventory.system();
    // Departure: Linux always says 1.
    let copy_on_fork = facts.copy_on_fork(forked_by).is_on();
    reply.put(Command::SYS_GET, |writer| {
        writer.u8(Id::SYS_NETNS_MODE, system.shared_netns.into());
        writer.u8(Id::SYS_PRIVILEGED_QKEY_MODE, system.privileged_qkey.into());
        writer.u8(Id::SYS_MONITOR_MODE, system.monitor_mode.into());
        writer.u8(Id::SYS_COPY_ON_FORK, copy_on_fork.into());
    })
}
