//! The `pinfork` command. Each subcommand parses its arguments, calls a library and prints.

mod cli;
mod commands;
mod devices;
mod evidence;
mod launch;
mod logging;
mod procfs;
mod text;

use std::process::ExitCode;

fn main() -> ExitCode {
    cli::main()
}
