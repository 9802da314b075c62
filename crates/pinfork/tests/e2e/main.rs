//! The built `pinfork` against real clients, kernels and container runtimes.

mod containers;
mod hard_guests;
mod help;
mod like_env;
mod real_clients;
mod recorded;

use std::process::Command;

const PINFORK: &str = env!("CARGO_BIN_EXE_pinfork");

fn pinfork(args: &[&str]) -> Command {
    let mut command = Command::new(PINFORK);
    command.args(args);
    command
}
