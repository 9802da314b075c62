//! A reference sandbox kernel: the worked example of embedding pinfork.
//!
//! It runs x86-64 Linux programs, whose memory and fork are the manager's, and whose RDMA is the
//! sandbox's. **It has not been hardened.**
//!
//! Read [`embedding`], which is all that has to do with pinfork. [`kernel`] is what any kernel has,
//! and [`stub`] runs guest code under ptrace.

mod embedding;
mod kernel;
mod stub;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{self, ExitCode};
use std::sync::Arc;
use std::{env, panic};

use anyhow::{Context, Result, bail, ensure};
use clap::{Parser, ValueEnum};
use pinfork_sandbox::{Devices, Experiment, Inventory};
use rustix::fs::{Access, Mode};
use rustix::process::{Resource, getrlimit, setrlimit, umask};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};

use embedding::{Choices, Embedding, PlantedBug};
use kernel::errno::Errno;
use kernel::file::{HostFile, OpenFile};
use kernel::process::{Launch, LoadError};
use kernel::{HostSignals, Kernel, Settings};

const SENTRY_FAILED: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Runs an x86-64 Linux program on pinfork's memory manager, NETLINK_RDMA provider and device proxy.
///
/// This is an example of embedding, and no hardened sandbox.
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
    /// Give the guest what stock programs need: the host's files to read, its network and the
    /// environment
    #[arg(long)]
    share_host: bool,
    /// Let the guest change this folder of the host; may be repeated
    #[arg(long, value_name = "DIR")]
    write: Vec<PathBuf>,
    /// Run this experiment at the start. Otherwise the brief one runs when a guest first asks
    #[arg(long, value_name = "WHICH")]
    experiment: Option<Which>,
    /// Break the platform, to test the experiment
    #[arg(long, hide = true)]
    plant_bug: Option<PlantedBug>,
    /// Report the verdict, each call that is not served, and the memory in use after each exit
    #[arg(short, long)]
    verbose: bool,
    /// The program's path, and its arguments. With --share-host, PATH is searched
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Which {
    Brief,
    Whole,
}

/// The sentry makes each call on a guest's behalf, so a guest would have any capability that it kept.
fn give_up_capabilities() -> Result<()> {
    // The host charges all guests' pins and descriptors to the sentry.
    for resource in [Resource::Memlock, Resource::Nofile] {
        let mut limit = getrlimit(resource);
        limit.current = limit.maximum;
        setrlimit(resource, limit)?;
    }
    // Without this, root's stubs would get them all back from `exec`.
    set_no_new_privs(true)?;
    let none = CapabilitySet::empty();
    Ok(set_capabilities(
        None,
        CapabilitySets {
            effective: none,
            permitted: none,
            inheritable: none,
        },
    )?)
}

fn start(arguments: &Arguments) -> Result<Arc<Kernel>> {
    give_up_capabilities().context("cannot give up the sentry's capabilities")?;
    let settings = Settings {
        shares_host: arguments.share_host,
        writable: arguments
            .write
            .iter()
            .map(|folder| writable_folder(folder))
            .collect::<Result<_>>()?,
        verbose: arguments.verbose,
    };
    let embedding = Embedding::new(Choices {
        devices: choose_devices(&arguments.devices, &arguments.only)?,
        has_host_devices: arguments.devices == Path::new("host"),
        shares_network: arguments.share_host,
        plain_copy_on_write: arguments.plain_cow,
        experiment: match arguments.experiment {
            Some(Which::Whole) => Experiment::default(),
            _ => Experiment::default().brief(),
        },
        planted_bug: arguments.plant_bug,
    })?;
    if arguments.verbose || arguments.plain_cow || arguments.experiment.is_some() {
        // A 0 is logged with its reason, whenever it is found.
        let answer = embedding.copy_on_fork();
        if answer.is_on() {
            eprintln!("pinfork-sentry: answering {answer}");
        }
    }
    Ok(Kernel::new(embedding, settings)?)
}

fn writable_folder(folder: &Path) -> Result<PathBuf> {
    let found = folder
        .canonicalize()
        .with_context(|| format!("--write: cannot find {folder:?}; make it first"))?;
    ensure!(
        found.is_dir(),
        "--write: {folder:?} is no folder; give the one that has it"
    );
    let is_made_up = ["/proc", "/sys", "/dev"]
        .iter()
        .any(|top| found.starts_with(top));
    ensure!(
        !is_made_up || found.starts_with("/dev/shm"),
        "--write: a guest never sees the host's {folder:?}; choose a folder outside /proc, /sys and /dev"
    );
    Ok(found)
}

/// The devices that `names` has, all of which must exist. With no names, it is all of them.
fn choose_devices(source: &Path, names: &[String]) -> Result<Devices> {
    let mut devices = match source.to_str() {
        Some("host") => Devices::host().context("cannot list the host's RDMA devices")?,
        Some("none") => Devices::fixed(Inventory::no_devices()),
        _ => Devices::fixed(
            load_inventory(source)
                .with_context(|| format!("cannot load the devices in {source:?}"))?,
        ),
    };
    let names: Vec<_> = names.iter().map(|name| name.trim()).collect();
    if !names.is_empty() {
        devices.only(names.iter().copied());
        let inventory = devices.read().context("cannot list the RDMA devices")?;
        let exists = |name| {
            inventory
                .devices()
                .iter()
                .any(|device| device.name() == name)
        };
        if let Some(name) = names.into_iter().find(|&name| !exists(name)) {
            bail!(
                "--only: --devices has no device {name:?}; `rdma dev` lists those of --devices host"
            );
        }
    }
    Ok(devices)
}

fn load_inventory(path: &Path) -> Result<Inventory> {
    // One byte too many, so that a longer file is refused and not cut short.
    let (mut json, limit) = (Vec::new(), Inventory::MAX_JSON_LEN as u64 + 1);
    File::open(path)?.take(limit).read_to_end(&mut json)?;
    Ok(Inventory::from_json(&json)?)
}

/// Looks for a name without a slash on `PATH`, and then in the working folder.
fn find_program(name: &OsStr) -> PathBuf {
    let folders = env::var_os("PATH").filter(|_| !name.as_bytes().contains(&b'/'));
    let mut candidates = folders
        .iter()
        .flat_map(env::split_paths)
        .map(|folder| folder.join(name));
    let is_program =
        |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    candidates.find(is_program).unwrap_or_else(|| name.into())
}

/// The sentry's own, but for a `TMPDIR` in which the guest could make nothing.
fn environment(kernel: &Kernel) -> Vec<OsString> {
    let variables = env::vars_os()
        .filter(|(name, value)| name != "TMPDIR" || kernel.is_writable_folder(Path::new(value)));
    variables
        .map(|(name, value)| [name, value].join(OsStr::new("=")))
        .collect()
}

fn launch(kernel: &Arc<Kernel>, path: &Path, arguments: &Arguments) -> Result<()> {
    // Merely opening a device can have an effect.
    ensure!(path.metadata()?.is_file(), "it is no regular file");
    let program = Arc::new(HostFile::named(File::open(path)?.into(), false));
    // The sentry applies each guest's own umask.
    let own_umask = umask(Mode::empty()).bits();
    kernel.launch(Launch {
        program: OpenFile::at(Some(path.canonicalize()?), program, libc::O_RDONLY),
        path: path.into(),
        arguments: arguments.command.clone(),
        environment: if arguments.share_host {
            environment(kernel)
        } else {
            Vec::new()
        },
        files: HostFile::standard_streams()?,
        umask: Some(own_umask),
        pins_on_host: true,
    })
}

/// Returns the guest's status, or ours with its cause.
fn run(arguments: &Arguments) -> Result<u8, (u8, anyhow::Error)> {
    let ours = |error| (SENTRY_FAILED, error);
    let kernel = start(arguments).map_err(ours)?;
    let name = &arguments.command[0];
    let path = if arguments.share_host {
        find_program(name)
    } else {
        name.into()
    };
    let signals = HostSignals::take().map_err(|error| ours(error.into()))?;
    launch(&kernel, &path, arguments).map_err(|error| {
        let is_missing = error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == io::ErrorKind::NotFound)
            || error
                .downcast_ref::<LoadError>()
                .is_some_and(|error| error.errno == Errno::ENOENT);
        let status = if is_missing { NOT_FOUND } else { CANNOT_RUN };
        (status, error.context(format!("cannot run {path:?}")))
    })?;
    kernel.supervise(&signals).map_err(ours)
}

fn main() -> ExitCode {
    let arguments = match Arguments::try_parse() {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return ExitCode::from(if error.use_stderr() { SENTRY_FAILED } else { 0 });
        }
    };
    let log = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(tracing::Level::WARN);
    log.without_time().init();
    // The other guests would wait for ever for one whose thread is gone.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        process::exit(SENTRY_FAILED.into());
    }));
    ExitCode::from(run(&arguments).unwrap_or_else(|(status, error)| {
        eprintln!("pinfork-sentry: {error:#}");
        status
    }))
}
