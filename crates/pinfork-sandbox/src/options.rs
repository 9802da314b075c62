//! What is settled when a sandbox is made.

use pinfork_devices::SysfsOptions;
use pinfork_mm::Experiment;
use pinfork_provider::Provider;
use pinfork_uverbs::{Addresses, Proxy};

/// How to make a [`Sandbox`](crate::Sandbox). No option can turn a 0 into a 1.
#[derive(Debug)]
#[must_use]
pub struct Options {
    pub(crate) experiment: Experiment,
    pub(crate) is_lazy: bool,
    pub(crate) proxy: Proxy,
    pub(crate) socket_limit: usize,
    pub(crate) addresses: Addresses,
    pub(crate) sysfs: SysfsOptions,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            experiment: Experiment::default().brief(),
            is_lazy: false,
            proxy: Proxy::new(),
            socket_limit: Provider::DEFAULT_SOCKET_LIMIT,
            addresses: Addresses::none(),
            sysfs: SysfsOptions::default(),
        }
    }
}

impl Options {
    /// Runs this experiment in place of the [brief](Experiment::brief) one.
    pub fn experiment(self, experiment: Experiment) -> Self {
        Self { experiment, ..self }
    }

    /// Puts off the experiment until somebody asks about copy-on-fork, which most programs never do.
    ///
    /// It then runs inside that guest's [`syscall`](crate::Guest::syscall), so your kernel must be
    /// able to run the experiment's guests from there. Whoever else asks or uses that socket
    /// meanwhile waits for it, so the thread that runs it must serve no other guest until it ends.
    pub fn lazy(self) -> Self {
        Self {
            is_lazy: true,
            ..self
        }
    }

    /// Opens devices through this proxy, which has the limits on what guests may take of them.
    pub fn proxy(self, proxy: Proxy) -> Self {
        Self { proxy, ..self }
    }

    /// Lets guests make connections from and to these addresses, through `rdma_cm`. By default
    /// they may use none.
    pub fn addresses(self, addresses: Addresses) -> Self {
        Self { addresses, ..self }
    }

    /// Shows more than the RDMA devices in the guests' [sysfs](crate::Sandbox::sysfs), such as
    /// their GPUs.
    pub fn sysfs(self, sysfs: SysfsOptions) -> Self {
        Self { sysfs, ..self }
    }

    /// Lets all guests together have so many `NETLINK_RDMA` sockets. The default is 4,096, and one
    /// more gets `ENFILE`. Each that has been slept on holds two descriptors of this process.
    pub fn socket_limit(self, socket_limit: usize) -> Self {
        Self {
            socket_limit,
            ..self
        }
    }
}
