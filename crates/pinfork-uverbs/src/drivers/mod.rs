//! What each driver adds to the allowlist.

mod efa;
mod rxe;

use pinfork_provider::{CharDevice, Errno};

use crate::abi::{DRIVER_IN, DRIVER_OUT, EXTENDED};
use crate::allowlist::{COMMANDS, METHODS};
use crate::schema::{Command, Kind, Layout, Method, NOTHING, Rule, Verb};

/// The names in Linux's `enum rdma_driver_id`, from 1.
const NAMES: [&str; 21] = [
    "mlx5",
    "mlx4",
    "cxgb3",
    "cxgb4",
    "mthca",
    "bnxt_re",
    "ocrdma",
    "nes",
    "irdma",
    "vmw_pvrdma",
    "qedr",
    "hns",
    "usnic",
    "rxe",
    "hfi1",
    "qib",
    "efa",
    "siw",
    "erdma",
    "mana",
    "ionic",
];

/// A driver's extension of the allowlist.
#[derive(Debug)]
pub(crate) struct Driver {
    pub(crate) id: u32,
    abi: u64,
    /// Its private input and output for each verb that has any.
    data: &'static [(Verb, Layout, Layout)],
    methods: &'static [Method],
    commands: &'static [Command],
}

/// Why the proxy does not serve a device. A guest's `open` of it gets `EOPNOTSUPP`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct Unsupported(Reason);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
enum Reason {
    #[error("the proxy does not know the private data of the {0} driver; it serves rxe and efa")]
    Driver(&'static str),
    #[error("the proxy does not know the driver with id {0}; it serves rxe and efa")]
    DriverId(u32),
    #[error("the node's driver is not known; list the host's devices over netlink, which names it")]
    NoDriver,
    #[error("efa is off, because it was never run on a card; turn it on with Proxy::with_efa")]
    EfaOff,
    #[error("the driver's ABI has version {found}, and the proxy knows only {known}")]
    Abi { found: u64, known: u64 },
}

impl Driver {
    pub(crate) fn of(node: &CharDevice, efa_is_on: bool) -> Result<&'static Self, Unsupported> {
        let id = node.driver_id().filter(|&id| id != 0);
        let id = id.ok_or(Unsupported(Reason::NoDriver))?;
        let known = [&rxe::RXE, &efa::EFA].into_iter().find(|d| d.id == id);
        let reason = match (known, NAMES.get(id as usize - 1)) {
            (None, Some(name)) => Reason::Driver(name),
            (None, None) => Reason::DriverId(id),
            (Some(_), _) if id == efa::EFA.id && !efa_is_on => Reason::EfaOff,
            (Some(driver), _) if driver.abi != node.abi() => Reason::Abi {
                found: node.abi(),
                known: driver.abi,
            },
            (Some(driver), _) => return Ok(driver),
        };
        Err(Unsupported(reason))
    }

    /// On `EPROTONOSUPPORT`, libibverbs tries the command that does the same.
    pub(crate) fn method(&self, id: (u16, u16)) -> Result<&'static Method, Errno> {
        (METHODS.iter().chain(self.methods))
            .find(|method| method.id == id)
            .ok_or(Errno::EPROTONOSUPPORT)
    }

    /// With the errors of Linux's `uapi_get_method`.
    pub(crate) fn command(&self, number: u32) -> Result<&'static Command, Errno> {
        if number & !(EXTENDED | 0xff) != 0 {
            return Err(Errno::EINVAL);
        }
        (COMMANDS.iter().chain(self.commands))
            .find(|command| command.number == number)
            .ok_or(Errno::EOPNOTSUPP)
    }

    /// The command with which the proxy itself does `verb`.
    pub(crate) fn command_for(&self, verb: Verb) -> Result<&'static Command, Errno> {
        (COMMANDS.iter().chain(self.commands))
            .find(|command| command.verb == verb)
            .ok_or(Errno::EOPNOTSUPP)
    }

    /// What the attribute `id` holds in a call that `rule` allows.
    pub(crate) fn attribute(&self, rule: Rule, id: u16) -> Option<Kind> {
        if let Some(kind) = rule.attribute(id) {
            return Some(kind);
        }
        let data = self.data.iter().find(|(verb, ..)| *verb == rule.verb());
        let (input, output) = match (data, rule) {
            (Some(&(_, input, output)), _) => (input, output),
            // Linux takes private data with every command, but only with some methods.
            (None, Rule::Command(_)) => (NOTHING, NOTHING),
            (None, Rule::Method(_)) => return None,
        };
        match id {
            DRIVER_IN => Some(Kind::Input(input)),
            DRIVER_OUT => Some(Kind::Output(output)),
            _ => None,
        }
    }
}
