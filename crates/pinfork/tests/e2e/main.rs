//! The built `pinfork` against real clients, kernels and container runtimes.

mod help;

use std::process::Command;

const PINFORK: &str = env!("CARGO_BIN_EXE_pinfork");

fn pinfork(args: &[&str]) -> Command {
    let mut command = Command::new(PINFORK);
    command.args(args);
    command
}
