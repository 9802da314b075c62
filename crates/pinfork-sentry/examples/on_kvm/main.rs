//! A sentry on KVM: the manager's frames are the guest's physical memory, and its platform is
//! x86-64 page tables.
//!
//! The experiment's loads and stores run on the vCPU. Then a small guest faults, forks, asks
//! `SYS_GET` and prints what it heard.

mod kernel;
mod memory;
mod sys;
mod tables;
mod vcpu;

use std::cell::RefCell;
use std::io;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;
use pinfork_sandbox::manager::{Address, Limit, Manager, Options};
use pinfork_sandbox::{Devices, Experiment, Machine, Managed, Sandbox, Trial, TrialResult};

use self::memory::{FIXED, PhysicalMemory};
use self::tables::{Bugs, PageTables};
use self::vcpu::{Copier, Vcpu};

/// Run a small guest on KVM, and print what it hears of copy-on-fork
#[derive(Parser)]
struct Args {
    /// Share pinned pages at fork, as Linux did before 5.9
    #[arg(long)]
    plain_cow: bool,
    /// Run the whole experiment, as a kernel's own tests should, in place of the brief one
    #[arg(long)]
    whole: bool,
    #[command(flatten)]
    bugs: Bugs,
}

/// One vCPU, and the physical memory that page tables are made in.
struct OnKvm {
    memory: Arc<PhysicalMemory>,
    vcpu: RefCell<Vcpu>,
    bugs: Bugs,
}

impl OnKvm {
    fn new_tables(&self) -> io::Result<PageTables> {
        PageTables::new(&self.memory, self.bugs)
    }
}

impl Machine for OnKvm {
    type Platform = PageTables;

    fn experiment(&self, trial: Trial<'_, Managed<Self>>) -> io::Result<TrialResult> {
        Ok(trial.on_cpus(|| Ok(Copier::new(&self.vcpu, self.new_tables()?))))
    }
}

fn main() -> ExitCode {
    run(&Args::parse()).unwrap_or_else(|error| {
        eprintln!("on_kvm: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(args: &Args) -> Result<ExitCode> {
    let kvm = kvm_ioctls::Kvm::new()
        .context("cannot open /dev/kvm; load kvm_intel or kvm_amd, and join the group kvm")?;
    let mut options = (Options::default().limit(Limit::Memory, 1 << 30))
        .addresses(Address::new(1 << 16)..Address::new(FIXED));
    if args.plain_cow {
        options = options.plain_copy_on_write();
    }
    let manager = Manager::new(options)?;
    let memory = Arc::new(PhysicalMemory::new(&kvm, &manager)?);
    let vcpu = RefCell::new(Vcpu::new(&kvm, &memory)?);
    let machine = OnKvm {
        memory,
        vcpu,
        bugs: args.bugs,
    };

    // Being lazy, it leaves the experiment to us, so that we can show the verdict.
    let lazy = pinfork_sandbox::Options::default().lazy();
    let sandbox = Sandbox::with_options(Managed::new(manager, machine), Devices::host()?, lazy)?;
    let mut experiment = Experiment::default();
    if !args.whole {
        experiment = experiment.brief();
    }
    let report = sandbox.confirm(&experiment)?;
    eprintln!("{}", report.verdict());

    let status = kernel::run(&sandbox)?;
    Ok(ExitCode::from(status))
}
