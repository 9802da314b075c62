//! What each driver adds to the allowlist.

mod efa;
mod mlx5;
mod rxe;

use pinfork_provider::{CharDevice, Errno};

use crate::abi::methods::MethodId;
use crate::abi::{DRIVER_IN, DRIVER_OUT, EXTENDED};
use crate::allowlist::{COMMANDS, METHODS};
use crate::queue::{Queue, Storage};
use crate::schema::{Command, Kind, Layout, Method, NOTHING, Object, Rule, Verb};

static DRIVERS: [&Driver; 3] = [&mlx5::MLX5, &efa::EFA, &rxe::RXE];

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
    /// Its own attributes of the common methods.
    attributes: &'static [(MethodId, u16, Kind)],
    methods: &'static [Method],
    commands: &'static [Command],
    /// What memory it takes for a queue, given the whole of its private input. It clears any
    /// address there that is not to be pinned.
    pub(crate) storage: fn(Queue, &mut [u8]) -> Result<Storage, Errno>,
}

/// Why the proxy does not serve a device. A guest's `open` of it gets `EOPNOTSUPP`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct Unsupported(Reason);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
enum Reason {
    #[error(
        "the proxy does not know the private data of the {0} driver; it serves mlx5, efa and rxe"
    )]
    Driver(&'static str),
    #[error("the proxy does not know the driver with id {0}; it serves mlx5, efa and rxe")]
    DriverId(u32),
    #[error("the node's driver is not known; list the host's devices over netlink, which names it")]
    NoDriver,
    #[error("the driver's ABI has version {found}, and the proxy knows only {known}")]
    Abi { found: u64, known: u64 },
}

impl Driver {
    pub(crate) fn of(node: &CharDevice) -> Result<&'static Self, Unsupported> {
        let id = node.driver_id().filter(|&id| id != 0);
        let id = id.ok_or(Unsupported(Reason::NoDriver))?;
        let known = DRIVERS.into_iter().find(|driver| driver.id == id);
        let reason = match (known, NAMES.get(id as usize - 1)) {
            (None, Some(name)) => Reason::Driver(name),
            (None, None) => Reason::DriverId(id),
            (Some(driver), _) if driver.abi != node.abi() => Reason::Abi {
                found: node.abi(),
                known: driver.abi,
            },
            (Some(driver), _) => return Ok(driver),
        };
        Err(Unsupported(reason))
    }

    /// On `EPROTONOSUPPORT`, libibverbs tries the command that does the same.
    pub(crate) fn method(&self, id: MethodId) -> Result<&'static Method, Errno> {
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

    /// How the proxy itself destroys an object: by a command where there is one, since older kernels
    /// lack the methods.
    pub(crate) fn destroyer(&self, object: Object) -> Option<Rule> {
        let verb = Verb::Destroy(object);
        let commands = COMMANDS.iter().map(Rule::Command);
        let methods = self.methods.iter().map(Rule::Method);
        commands.chain(methods).find(|rule| rule.verb() == verb)
    }

    /// Its private input and output in a call that `rule` allows, if that takes any.
    pub(crate) fn private_data(&self, rule: Rule) -> Option<(Layout, Layout)> {
        let data = self.data.iter().find(|(verb, ..)| *verb == rule.verb());
        match (data, rule) {
            (Some(&(_, input, output)), _) => Some((input, output)),
            // Linux takes private data with every command, but only with some methods.
            (None, Rule::Command(_)) => Some((NOTHING, NOTHING)),
            (None, Rule::Method(_)) => None,
        }
    }

    /// What the attribute `id` holds in a call that `rule` allows.
    pub(crate) fn attribute(&self, rule: Rule, id: u16) -> Option<Kind> {
        if let Some(kind) = rule.attribute(id) {
            return Some(kind);
        }
        match (id, rule) {
            (DRIVER_IN, _) => Some(Kind::Input(self.private_data(rule)?.0)),
            (DRIVER_OUT, _) => Some(Kind::Output(self.private_data(rule)?.1)),
            (_, Rule::Method(method)) => (self.attributes.iter())
                .find(|(of, known, _)| (*of, *known) == (method.id, id))
                .map(|(.., kind)| *kind),
            (_, Rule::Command(_)) => None,
        }
    }
}
