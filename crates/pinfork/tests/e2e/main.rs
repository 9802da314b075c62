//! The built `pinfork` against real clients, kernels and container runtimes.

mod containers;
mod devices;
mod doctor;
mod embedded_supervisor;
mod fork_failures;
mod forking_embedder;
mod hard_guests;
mod help;
mod like_env;
mod ordinary_sockets;
mod own_descriptors;
mod pin_sources;
mod real_clients;
mod recorded;
mod scripts;
mod stage;
mod step_aside;
mod vm_devices;

use std::process::Command;

const PINFORK: &str = env!("CARGO_BIN_EXE_pinfork");

fn pinfork(args: &[&str]) -> Command {
    let mut command = Command::new(PINFORK);
    command.args(args);
    command
}
