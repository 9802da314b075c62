//! The command line's grammar, and how a failure becomes a message and an exit status.

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::logging::{LogOptions, report};
use crate::{commands, launch};

const EXAMPLES: &str = "\
Examples:
  pinfork doctor                     Find out why a job aborts when it forks
  pinfork run -- python train.py     Run it with NETLINK_RDMA answered
  pinfork query --json > node.json   Record this machine's RDMA devices
  pinfork run --devices node.json -- rdma link
                                     Replay them on another machine";

/// Answers NETLINK_RDMA for programs and containers, and says copy-on-fork only on evidence.
#[derive(Debug, Parser)]
#[command(name = "pinfork", version, after_help = EXAMPLES)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    log: LogOptions,
}

#[derive(Debug, Subcommand)]
enum Command {
    Run(commands::run::Args),
    Doctor(commands::doctor::Args),
    Query(commands::query::Args),
    Agent(commands::agent::Args),
    Profile(commands::profile::Args),
    Completions(commands::completions::Args),
    Manual(commands::manual::Args),
}

pub(crate) fn main() -> ExitCode {
    let Cli { command, log } = match Cli::try_parse() {
        Ok(cli) => cli,
        // Under `run`, the usual 2 could be taken for the command's own status.
        Err(error) if error.use_stderr() && asks_for_run() => {
            let _ = error.print();
            return ExitCode::from(launch::FAILED);
        }
        Err(error) => error.exit(),
    };
    log.init();
    let result = match command {
        Command::Run(args) => Ok(args.execute()),
        Command::Doctor(args) => args.execute(log.verbose > 0),
        Command::Query(args) => args.execute(),
        Command::Agent(args) => args.execute(),
        Command::Profile(args) => args.execute(),
        Command::Completions(args) => args.execute(),
        Command::Manual(args) => args.execute(),
    };
    result.unwrap_or_else(|error| {
        report(&error);
        ExitCode::FAILURE
    })
}

fn asks_for_run() -> bool {
    let matches = Cli::command().ignore_errors(true).try_get_matches();
    matches.is_ok_and(|matches| matches.subcommand_name() == Some("run"))
}
