//! A reference sandbox kernel: the worked example of embedding pinfork.
//!
//! It runs an x86-64 Linux program, whose memory and fork are the manager's, whose `NETLINK_RDMA`
//! sockets are the provider's, and whose RDMA devices are the proxy's. **It is not a general
//! sandbox.** It has no threads, `exec` or signal handlers, and has not been hardened.
//!
//! Read [`start`] first. The embedding is in `evidence`, `stub` (the platform), `memory`, `netlink`
//! and `uverbs`. The rest is what any kernel has, and `share` lends stock programs the host.

mod calls;
mod dma;
mod evidence;
mod file;
mod kernel;
mod loader;
mod memfd;
mod memory;
mod netlink;
mod paths;
mod processes;
mod share;
mod streams;
mod stub;
mod sys;
mod task;
mod tracee;
mod transfer;
mod waiting;

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::Parser;
use pinfork_mm::manager::{Limit, Manager, Options};
use pinfork_sandbox::{Devices, Inventory, Managed, Sandbox};
use rustix::process::{Resource, getrlimit, setrlimit};

use kernel::Kernel;
use loader::{MAX_PROGRAM_LEN, read_file};
use share::Share;
use streams::Standard;

/// For all guest processes together.
const MAX_MEMORY: u64 = 4 << 30;
const MAX_PINS: u64 = 16_384;

const SENTRY_FAILED: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Runs an x86-64 Linux program on pinfork's memory manager, NETLINK_RDMA provider and device proxy.
///
/// This is an example of embedding, not a general sandbox: most system calls get ENOSYS.
#[derive(Debug, Parser)]
#[command(
    version,
    after_help = "Example: pinfork-sentry --devices host --share-host -- ibv_devinfo"
)]
struct Arguments {
    /// Share pinned pages at fork, to show the bug: the guest hears 0, and its DMA goes stale
    #[arg(long)]
    plain_cow: bool,
    /// The guest's RDMA devices: the host's, which it can use, or an inventory file's, which it can
    /// only list
    #[arg(long, value_name = "host|none|FILE", default_value = "none")]
    devices: PathBuf,
    /// Hide every device but these
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    only: Vec<String>,
    /// Give the guest what stock programs need: dynamic linking, the host's files to read, the
    /// environment, clocks and TCP
    #[arg(long)]
    share_host: bool,
    /// Report the verdict, each call that is not served, and the memory in use after each exit
    #[arg(short, long)]
    verbose: bool,
    /// The program's path, and its arguments. With --share-host, PATH is searched
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Makes the manager, and a provider that says 1 only on complete evidence about that manager.
fn start(arguments: &Arguments) -> Result<Kernel> {
    let mut devices = match arguments.devices.to_str() {
        Some("host") => Devices::host().context("cannot list the host's RDMA devices")?,
        Some("none") => Devices::fixed(Inventory::no_devices()),
        _ => Devices::fixed(load_inventory(&arguments.devices)?),
    };
    read_only_these(&mut devices, &arguments.only)?;

    let mut options = Options::default()
        .addresses(stub::GUEST_ADDRESSES)
        .limit(Limit::Memory, MAX_MEMORY)
        .limit(Limit::Pins, MAX_PINS);
    if arguments.plain_cow {
        options = options.plain_copy_on_write();
    }
    let kernel = Managed::new(Manager::new(options)?, evidence::Stubs);
    let lazy = pinfork_sandbox::Options::default().lazy();
    let mut kernel = Kernel::new(Sandbox::with_options(kernel, devices, lazy)?);
    kernel.verbose = arguments.verbose;
    if arguments.devices == Path::new("host") {
        let mut memlock = getrlimit(Resource::Memlock);
        memlock.current = memlock.maximum;
        let _ = setrlimit(Resource::Memlock, memlock);
        kernel.memlock_limit = Some(memlock.current.unwrap_or(libc::RLIM_INFINITY));
    }
    if arguments.verbose || arguments.plain_cow {
        eprintln!(
            "pinfork-sentry: answering {}",
            kernel.sandbox.copy_on_fork()
        );
    }
    Ok(kernel)
}

fn load_inventory(path: &Path) -> Result<Inventory> {
    read_file(path, Inventory::MAX_JSON_LEN)
        .and_then(|json| Ok(Inventory::from_json(&json)?))
        .with_context(|| format!("cannot load the devices in {path:?}"))
}

/// Reads the devices that `names` has, all of which must exist. With no names, it reads them all.
fn read_only_these(devices: &mut Devices, names: &[String]) -> Result<Inventory> {
    let names: Vec<_> = names.iter().map(|name| name.trim()).collect();
    if !names.is_empty() {
        devices.only(names.iter().copied());
    }
    let inventory = devices.read().context("cannot list the RDMA devices")?;
    let exists = |name| {
        inventory
            .devices()
            .iter()
            .map(|device| device.name())
            .any(|found| found == name)
    };
    if let Some(name) = names.into_iter().find(|&name| !exists(name)) {
        bail!("--only: --devices has no device {name:?}; `rdma dev` lists those of --devices host");
    }
    Ok(inventory)
}

/// Returns the guest's status, or ours with its cause.
fn run(arguments: &Arguments) -> Result<u8, (u8, anyhow::Error)> {
    let ours = |error| (SENTRY_FAILED, error);
    let mut kernel = start(arguments).map_err(ours)?;
    let mut path = PathBuf::from(&arguments.command[0]);
    if arguments.share_host {
        path = share::find_program(path.as_os_str());
        kernel.share = Some(Share::new(path.clone()));
    }
    let streams = Standard::descriptors().map_err(anyhow::Error::from);
    let mut first = streams
        .and_then(|streams| kernel.first_task(streams))
        .map_err(ours)?;
    let loaded = read_file(&path, MAX_PROGRAM_LEN)
        .and_then(|program| kernel.load(&mut first, &program, &arguments.command));
    loaded.map_err(|error| {
        let missing = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::NotFound);
        (
            if missing { NOT_FOUND } else { CANNOT_RUN },
            error.context(format!("cannot run {path:?}")),
        )
    })?;
    kernel.tasks.push_back(first);
    kernel.run().map_err(ours)
}

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { SENTRY_FAILED } else { 0 });
        }
    };
    ExitCode::from(run(&arguments).unwrap_or_else(|(status, error)| {
        eprintln!("pinfork-sentry: {error:#}");
        status
    }))
}
