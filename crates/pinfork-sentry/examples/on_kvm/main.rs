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
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use clap::Parser;
use pinfork_devices::Devices;
use pinfork_mm::Experiment;
use pinfork_mm::manager::{Address, Limit, Manager, Options};
use pinfork_provider::Provider;

use self::memory::{FIXED, PhysicalMemory};
use self::tables::{Bugs, PageTables};
use self::vcpu::{Copier, Vcpu};

/// Run a small guest on KVM, and print what it hears of copy-on-fork
#[derive(Parser)]
struct Args {
    /// Share pinned pages at fork, as Linux did before 5.9
    #[arg(long)]
    plain_cow: bool,
    #[command(flatten)]
    bugs: Bugs,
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
    let new_tables = || PageTables::new(&memory, args.bugs);

    let provider = Provider::new(Devices::host()?.read()?);
    provider.tie_to(manager.identity())?;
    provider.require_complete_evidence()?;
    let mut subject = manager.subject(|| Ok(Copier::new(&vcpu, new_tables()?)));
    let report = Experiment::default().brief().run(&mut subject);
    eprintln!("{}", report.verdict());
    if let Some(evidence) = report.verdict().evidence() {
        provider.set_evidence(evidence.clone())?;
    }

    let status = kernel::run(&mut vcpu.borrow_mut(), &manager, &provider, new_tables()?)?;
    Ok(ExitCode::from(status))
}
