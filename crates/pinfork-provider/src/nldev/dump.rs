//! Dumps. Like Linux's, they hold only a position and write each datagram when it is wanted.

use pinfork_nldev::{Command, MessageView};

use super::reply::{Progress, ReplyWriter};
use super::request::{Complaint, Request};
use super::resource::{self, Listing};
use super::{device, stat};
use crate::inventory::ResourceKind;
use crate::{Errno, Inventory};

#[derive(Debug)]
enum Subject {
    Nothing,
    Devices,
    Summaries,
    Ports(Request),
    Resources(Listing, Request),
}

#[derive(Debug)]
pub(crate) struct Dump {
    /// Linux parses a dump's request once it runs, so a bad one ends in `NLMSG_DONE` with an error.
    subject: Result<Subject, Errno>,
    position: usize,
}

impl Dump {
    /// Fails if `command` has no dump.
    pub(crate) fn new(
        command: Command,
        message: &MessageView<'_>,
        inventory: &Inventory,
    ) -> Result<Self, Errno> {
        let parse = || Request::parse(message, &mut Complaint::default()).or(Err(Errno::EINVAL));
        let subject = match command {
            // Not at the end of the dump: libnl takes `NLMSG_DONE` for success, whatever it holds.
            Command::GET | Command::RES_GET if !inventory.is_listed() => {
                return Err(Errno::EOPNOTSUPP);
            }
            Command::GET => Ok(Subject::Devices),
            Command::RES_GET => Ok(Subject::Summaries),
            Command::PORT_GET => parse().map(Subject::Ports),
            Command::STAT_GET => parse()
                .and_then(|request| Ok(Subject::Resources(stat::listing(&request)?, request))),
            _ => {
                let kind = ResourceKind::listed_by(command).ok_or(Errno::EINVAL)?;
                parse().map(|request| Subject::Resources(Listing::of(kind), request))
            }
        };
        Ok(Self {
            subject,
            position: 0,
        })
    }

    /// A dump that ends at once, with this outcome.
    pub(crate) fn empty(outcome: Result<(), Errno>) -> Self {
        Self {
            subject: outcome.map(|()| Subject::Nothing),
            position: 0,
        }
    }

    /// Writes the next datagram. Unless there is more, it writes nothing.
    pub(crate) fn advance(
        &mut self,
        inventory: &Inventory,
        reply: &mut ReplyWriter<'_>,
    ) -> Result<Progress, Errno> {
        let position = &mut self.position;
        // `ib_enum_all_devs` stops after each device, so each has a datagram to itself.
        let describe = match self.subject.as_ref().map_err(|errno| *errno)? {
            Subject::Nothing => return Ok(Progress::Done),
            Subject::Devices => device::describe,
            Subject::Summaries => resource::summary,
            Subject::Ports(request) => return ports(request, position, inventory, reply),
            Subject::Resources(listing, request) => {
                return resource::dump(*listing, request, position, inventory, reply);
            }
        };
        let Some(device) = inventory.listed().get(*position) else {
            return Ok(Progress::Done);
        };
        describe(device, reply)?;
        *position += 1;
        Ok(Progress::More)
    }
}

fn ports(
    request: &Request,
    position: &mut usize,
    inventory: &Inventory,
    reply: &mut ReplyWriter<'_>,
) -> Result<Progress, Errno> {
    let device = request.device(inventory)?;
    for port in device.ports.iter().skip(*position) {
        // As in Linux, a port whose query fails ends the dump, with no error.
        if device::describe_port(Command::PORT_GET, device, port, reply).is_err() {
            break;
        }
        *position += 1;
    }
    Ok(if reply.len == 0 {
        Progress::Done
    } else {
        Progress::More
    })
}
