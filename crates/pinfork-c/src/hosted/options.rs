//! What C asks of the host's devices, as `pinfork-sandbox` takes it.

use alloc::format;
use core::error::Error;

use pinfork_provider::Errno;
use pinfork_sandbox::{
    Addresses, Devices, DevicesError, IpNet, Kernel, Limit, Options, Proxy, Sandbox, SysfsOptions,
};

use crate::failure::{Failure, Result};
use crate::sys::devices::{self, HostOptions, Source};

const LIMITS: [(usize, Limit); 8] = [
    (devices::PINFORK_LIMIT_FILES, Limit::Files),
    (devices::PINFORK_LIMIT_OBJECTS, Limit::Objects),
    (devices::PINFORK_LIMIT_PINNED_BYTES, Limit::PinnedBytes),
    (devices::PINFORK_LIMIT_QUEUE_BYTES, Limit::QueueBytes),
    (devices::PINFORK_LIMIT_DMA_BUF_BYTES, Limit::DmaBufBytes),
    (devices::PINFORK_LIMIT_REQUEST_BYTES, Limit::RequestBytes),
    (devices::PINFORK_LIMIT_CONNECTION_IDS, Limit::ConnectionIds),
    (devices::PINFORK_LIMIT_BACKLOG, Limit::Backlog),
];

pub(super) fn sandbox_of<K: Kernel>(kernel: K, source: Source) -> Result<Sandbox<K>> {
    let made = match source {
        Source::Fixed(inventory) => Sandbox::new(kernel, Devices::fixed(inventory)),
        Source::Host(asked) => {
            let options = Options::default()
                .proxy(proxy(&asked))
                .addresses(addresses(&asked)?)
                .sysfs(sysfs(&asked));
            let mut devices = Devices::host().map_err(unreadable)?;
            if let Some(names) = asked.only {
                devices.only(names);
            }
            Sandbox::with_options(kernel, devices, options)
        }
    };
    made.map_err(unreadable)
}

fn unreadable(error: DevicesError) -> Failure {
    match error.source() {
        Some(cause) => Failure::new(Errno::EIO, format_args!("{error}: {cause}")),
        None => Failure::new(Errno::EIO, &error),
    }
}

fn proxy(asked: &HostOptions) -> Proxy {
    let mut proxy = Proxy::new();
    for (index, limit) in LIMITS {
        if asked.limits[index] != 0 {
            proxy = proxy.with_limit(limit, asked.limits[index]);
        }
    }
    proxy
}

fn addresses(asked: &HostOptions) -> Result<Addresses> {
    let mut addresses = Addresses::none();
    for (prefix, ports) in &asked.local {
        addresses = addresses.with_local(network(prefix)?, ports.clone());
    }
    for (prefix, ports) in &asked.peers {
        addresses = addresses.with_peers(network(prefix)?, ports.clone());
    }
    Ok(addresses)
}

fn network(prefix: &str) -> Result<IpNet> {
    prefix.parse().map_err(|_| {
        let message = format!("{prefix:?} is no network; write one as in \"10.1.0.0/16\"");
        Failure::invalid(message)
    })
}

fn sysfs(asked: &HostOptions) -> SysfsOptions {
    let mut sysfs = SysfsOptions::default();
    for address in &asked.pci_devices {
        sysfs = sysfs.with_pci_device(address);
    }
    if asked.shows_interfaces {
        sysfs = sysfs.with_interfaces();
    }
    sysfs
}
