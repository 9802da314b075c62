//! A sandbox on unmodified `reverie-ptrace`, whose guests' `NETLINK_RDMA` is pinfork's.
//!
//! `netlink.rs` is the glue. `descriptors.rs` is the descriptor table, which a sandbox kernel has
//! already and reverie leaves to the host.

mod descriptors;
mod netlink;

use std::sync::OnceLock;
use std::{env, process, thread};

use anyhow::{Context, Result};
use pinfork_sandbox::{Devices, Host, Sandbox};
use reverie::process::Command;
use reverie_ptrace::TracerBuilder;

use crate::descriptors::Descriptors;

/// Reverie makes its tools with `Default`, so what they share is a static.
static SHARED: OnceLock<(Sandbox<Host>, Descriptors)> = OnceLock::new();

#[tokio::main(flavor = "current_thread")]
async fn run() -> Result<reverie::ExitStatus> {
    let mut arguments = env::args_os().skip(1);
    let program = arguments.next().context("name a program to run")?;
    let mut command = Command::new(&program);
    command.args(arguments);

    // The host kernel forks reverie's guests.
    let sandbox = Sandbox::new(Host::new(), Devices::host()?)?;
    let answer = sandbox.copy_on_fork();
    if !answer.is_on() {
        eprintln!("reverie: {answer}");
    }
    let descriptors = Descriptors::new()?;
    let (_, descriptors) = SHARED.get_or_init(|| (sandbox, descriptors));

    let tracer = TracerBuilder::<netlink::Netlink>::new(command).spawn();
    let tracer = (tracer.await).with_context(|| format!("cannot run {program:?}"))?;
    thread::spawn(|| descriptors.watch());
    Ok(tracer.wait().await?.0)
}

fn main() {
    match run() {
        Ok(status) => status.raise_or_exit(),
        Err(error) => eprintln!("reverie: {error:#}"),
    }
    process::exit(125);
}
