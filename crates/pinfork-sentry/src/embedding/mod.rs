//! All that the sentry does for pinfork's sake. A kernel of your own needs about this much.
//!
//! | File | Shows |
//! |---|---|
//! | This one | Making the sandbox, its guests, and their `/dev/infiniband` and `/sys` |
//! | `calls` | Giving pinfork its system calls, and keeping its files among the guest's |
//! | `platform` | The page tables that the manager fills |
//! | `experiment` | Running the probe guest, by which the sentry earns its 1 |
//! | `dma` | A device of your own, which RDMA does not need |

mod calls;
mod dma;
mod experiment;
mod platform;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::Context;
use pinfork_sandbox::manager::{self, Manager, Region};
use pinfork_sandbox::{
    Addresses, Answer, CharDevice, Devices, Experiment, Limit, Managed, Options, Proxy, Sandbox,
    SysfsKind, SysfsOptions,
};
use rustix::process::{Resource, getrlimit};

use crate::kernel::abi::Status;
use crate::kernel::errno::{Errno, Result};
use crate::kernel::fs::{Made, Node};
use crate::stub::{GUEST_ADDRESSES, Stub};
pub(crate) use dma::Dma;
pub(crate) use platform::PlantedBug;
use platform::{PageTables, Stubs};

/// An address space, as pinfork knows it.
pub(crate) type Guest = pinfork_sandbox::Guest<Managed<Stubs>>;

/// What the operator has chosen about RDMA and fork.
pub(crate) struct Choices {
    pub(crate) devices: Devices,
    pub(crate) has_host_devices: bool,
    pub(crate) shares_network: bool,
    pub(crate) plain_copy_on_write: bool,
    pub(crate) experiment: Experiment,
    pub(crate) planted_bug: Option<PlantedBug>,
}

#[derive(Clone)]
pub(crate) struct Embedding {
    sandbox: Sandbox<Managed<Stubs>>,
    has_host_devices: bool,
}

/// The proxy's default limits suit one job. These grow with the machine, for a node full of ranks.
fn proxy_for(manager: &Manager) -> anyhow::Result<Proxy> {
    let memory = manager.limit(manager::Limit::Memory)?;
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let shares = [
        (Limit::Files, descriptors / 2),
        (Limit::Objects, memory / (256 << 10)),
        // A buffer counts once for each card that it is registered with.
        (Limit::PinnedBytes, memory.saturating_mul(8)),
        (Limit::QueueBytes, memory / 64),
    ];
    Ok(shares
        .into_iter()
        .fold(Proxy::new(), |proxy, (limit, share)| {
            let default = proxy.limit(limit);
            proxy.with_limit(limit, share.max(default))
        }))
}

impl Embedding {
    pub(crate) fn new(choices: Choices) -> anyhow::Result<Self> {
        let mut memory = manager::Options::default()
            .addresses(GUEST_ADDRESSES)
            .lend_threads(|work| {
                thread::scope(|scope| {
                    // Without a second thread, this one does it all.
                    let _ = thread::Builder::new().spawn_scoped(scope, work);
                    work();
                });
            });
        if choices.plain_copy_on_write {
            memory = memory.plain_copy_on_write();
        }
        let manager = Manager::new(memory)?;
        let first = Stub::first(manager.frames()?).context(
            "cannot start a host process under ptrace and seccomp; both must be allowed here",
        )?;
        let machine = Stubs {
            first,
            planted_bug: choices.planted_bug,
        };

        // Most programs never ask about fork, so the experiment waits for the first that does.
        let mut options = Options::default().experiment(choices.experiment).lazy();
        options = options.proxy(proxy_for(&manager)?);
        if choices.shares_network {
            options = options
                .addresses(Addresses::any())
                .sysfs(SysfsOptions::default().with_interfaces());
        }
        let sandbox =
            Sandbox::with_options(Managed::new(manager, machine), choices.devices, options)?;
        if choices.has_host_devices {
            warn_of_unsupported_devices(&sandbox);
        }
        Ok(Self {
            sandbox,
            has_host_devices: choices.has_host_devices,
        })
    }

    /// What a guest hears now. This runs the experiment, unless that has been done.
    pub(crate) fn copy_on_fork(&self) -> Answer {
        self.sandbox.copy_on_fork()
    }

    pub(crate) fn manager(&self) -> &Manager {
        self.sandbox.kernel().manager()
    }

    fn machine(&self) -> &Stubs {
        self.sandbox.kernel().machine()
    }

    /// An empty address space, for the first process or an `execve`.
    pub(crate) fn spawn(&self) -> Result<(Guest, Stub)> {
        let stub = self.machine().first.fork().map_err(|_| Errno::EAGAIN)?;
        Ok((
            self.sandbox.spawn(PageTables::new(self.machine(), &stub))?,
            stub,
        ))
    }

    /// A guest's `fork`. The caller keeps other threads from mapping a device meanwhile.
    pub(crate) fn fork(&self, parent: &Guest, parents_stub: &Stub) -> Result<(Guest, Stub)> {
        // A driver lets a queue be mapped only once, so a child gets it by a fork on the host.
        let has_queues = parent.space().regions()?.iter().any(Region::is_device);
        let origin = if has_queues {
            parents_stub
        } else {
            &self.machine().first
        };
        let stub = origin.fork().map_err(|_| Errno::EAGAIN)?;
        Ok((parent.fork(PageTables::new(self.machine(), &stub))?, stub))
    }

    /// What `/dev/infiniband` holds.
    pub(crate) fn nodes(&self) -> Vec<CharDevice> {
        self.sandbox.nodes()
    }

    /// What is at `path` below `/sys`. A link there is not followed.
    pub(crate) fn look_up_sysfs(&self, path: &Path) -> Result<Node> {
        let (tree, path) = (self.sandbox.sysfs(), PathBuf::from(path));
        let entry = tree.lookup(&path)?;
        let mut status = Status::new(entry.mode());
        (status.inode, status.size) = (entry.inode(), entry.size());
        let made = match entry.kind() {
            SysfsKind::Folder => Made::Folder(
                tree.list(&path)?
                    .into_iter()
                    .map(|(name, _)| OsString::from(name))
                    .collect(),
            ),
            SysfsKind::Link => Made::Link(tree.read_link(&path)?),
            _ => Made::text(move || Ok(tree.read(&path)?)),
        };
        Ok(Node::Made(status, made))
    }
}

fn warn_of_unsupported_devices(sandbox: &Sandbox<Managed<Stubs>>) {
    for device in sandbox.inventory().devices() {
        if let Some(Err(why)) = device.uverbs().map(|node| sandbox.proxy().supports(node)) {
            eprintln!(
                "pinfork-sentry: {:?} is listed, but cannot be opened: {why}",
                device.name()
            );
        }
    }
}

impl From<pinfork_sandbox::Errno> for Errno {
    fn from(errno: pinfork_sandbox::Errno) -> Self {
        Self(errno.raw())
    }
}
