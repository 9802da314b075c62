//! A reference sandbox kernel: the worked example of embedding pinfork.
//!
//! It runs a static x86-64 Linux program, whose memory and fork are the manager's and whose
//! `NETLINK_RDMA` sockets are the provider's. **It is not a general sandbox.** It has no files,
//! threads, clocks or signal handlers, and has not been hardened against its guest.
//!
//! Read [`start`] first, then `stub` (the platform), `memory`, `netlink` and `dma`.

mod calls;
mod dma;
mod kernel;
mod loader;
mod memory;
mod netlink;
mod stub;
mod sys;
mod task;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use pinfork_mm::manager::{Limit, Manager, Options};
use pinfork_provider::{Inventory, Provider};

use kernel::Kernel;

/// All guest processes' memory together.
const MAX_MEMORY: u64 = 4 << 30;
const MAX_PINS: u64 = 1024;
const MAX_PROGRAM_LEN: usize = 256 << 20;

const SENTRY_FAILED: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Runs a static x86-64 Linux program on pinfork's memory manager and NETLINK_RDMA provider.
///
/// This is an example of embedding, not a general sandbox: most system calls get ENOSYS.
#[derive(Debug, Parser)]
#[command(
    version,
    after_help = "Example: cc -static job.c && pinfork-sentry -- ./a.out"
)]
struct Arguments {
    /// Share pinned pages at fork, to show the bug: the guest hears 0, and its DMA goes stale
    #[arg(long)]
    plain_cow: bool,
    /// The RDMA devices that the guest sees, as an inventory file [default: none]
    #[arg(long, value_name = "FILE")]
    devices: Option<PathBuf>,
    /// The program's path, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Makes the manager, and a provider that says 1 only if that manager passes the experiment.
fn start(arguments: &Arguments) -> Result<Kernel> {
    let mut inventory = Inventory::default();
    if let Some(path) = &arguments.devices {
        let load =
            || Ok::<_, anyhow::Error>(Inventory::from_json(&read(path, Inventory::MAX_JSON_LEN)?)?);
        inventory = load().with_context(|| format!("cannot load the devices in {path:?}"))?;
    }
    let provider = Provider::new(inventory);

    let mut options = Options::default()
        .addresses(stub::GUEST_ADDRESSES)
        .limit(Limit::Memory, MAX_MEMORY)
        .limit(Limit::Pins, MAX_PINS);
    if arguments.plain_cow {
        options = options.plain_copy_on_write();
    }
    let manager = Manager::new(options)?;
    let report = manager.confirm();
    match report.verdict().evidence() {
        Some(evidence) => provider.set_evidence(evidence.clone())?,
        None => eprintln!(
            "pinfork-sentry: answering COPY_ON_FORK=0; {}",
            report.verdict()
        ),
    }
    Ok(Kernel::new(manager, provider))
}

fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(limit as u64 + 1)
        .read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() <= limit,
        "it is larger than {} MiB",
        limit >> 20
    );
    Ok(bytes)
}

/// Returns the guest's status, or ours with its cause.
fn run(arguments: &Arguments) -> Result<u8, (u8, anyhow::Error)> {
    let ours = |error| (SENTRY_FAILED, error);
    let kernel = start(arguments).map_err(ours)?;
    let mut first = kernel.first_task().map_err(ours)?;
    let path = Path::new(&arguments.command[0]);
    let loaded = read(path, MAX_PROGRAM_LEN).and_then(|program| {
        loader::load(&kernel.manager, &mut first, &program, &arguments.command)
    });
    loaded.map_err(|error| {
        let missing = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::NotFound);
        (
            if missing { NOT_FOUND } else { CANNOT_RUN },
            error.context(format!("cannot run {path:?}")),
        )
    })?;
    kernel.run(first).map_err(ours)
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
