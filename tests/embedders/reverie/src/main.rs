//! A sandbox on unmodified `reverie-ptrace`, whose guests' `NETLINK_RDMA` is pinfork's.
//!
//! `netlink.rs` is the glue. `descriptors.rs` is the descriptor table, which a sandbox kernel has
//! already and reverie leaves to the host.

mod descriptors;
mod netlink;

use std::sync::{Mutex, OnceLock};
use std::{env, process, thread};

use anyhow::{Context, Result};
use pinfork_devices::Devices;
use pinfork_mm::Identity;
use pinfork_mm::host::{self, PinSources};
use pinfork_provider::{Provider, Socket};
use reverie::process::Command;
use reverie_ptrace::TracerBuilder;
use rustix::event::{PollFd, PollFlags, poll};

use crate::descriptors::Descriptors;

/// Reverie makes its tools with `Default`, so what they share is a static.
static SANDBOX: OnceLock<Sandbox> = OnceLock::new();

type Sandbox = (Provider, Mutex<Devices>, Descriptors<Socket>);

fn new_sandbox() -> Result<Sandbox> {
    let mut devices = Devices::host()?;
    let provider = Provider::new(devices.read()?);
    // The host kernel forks reverie's guests.
    provider.tie_to(&Identity::HOST)?;
    provider.require_complete_evidence()?;
    let report = host::confirm(&PinSources::default());
    if let Some(evidence) = report.verdict().evidence() {
        provider.set_evidence(evidence.clone())?;
    }
    let answer = provider.copy_on_fork()?;
    if !answer.is_on() {
        eprintln!("reverie: {answer}. It was {}", report.verdict());
    }
    Ok((provider, devices.into(), Descriptors::default()))
}

fn forward_monitor_events((provider, devices, _): &Sandbox) -> Option<()> {
    let events = devices.lock().ok()?.events()?.try_clone_to_owned().ok()?;
    loop {
        let _ = poll(&mut [PollFd::new(&events, PollFlags::IN)], None);
        devices.lock().ok()?.update(provider);
    }
}

#[tokio::main(flavor = "current_thread")]
async fn run() -> Result<reverie::ExitStatus> {
    let mut arguments = env::args_os().skip(1);
    let program = arguments.next().context("name a program to run")?;
    let mut command = Command::new(&program);
    command.args(arguments);

    let sandbox = new_sandbox()?;
    let sandbox = SANDBOX.get_or_init(|| sandbox);
    let tracer = TracerBuilder::<netlink::Netlink>::new(command).spawn();
    let tracer = (tracer.await).with_context(|| format!("cannot run {program:?}"))?;
    thread::spawn(|| forward_monitor_events(sandbox));
    Ok(tracer.wait().await?.0)
}

fn main() {
    match run() {
        Ok(status) => status.raise_or_exit(),
        Err(error) => eprintln!("reverie: {error:#}"),
    }
    process::exit(125);
}
