//! `pinfork completions`.

use std::io::{self, Write};
use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;

use crate::cli::Cli;

/// Print a shell's completion script
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Example:
  pinfork completions bash > ~/.local/share/bash-completion/completions/pinfork")]
pub(crate) struct Args {
    /// The shell that will load the script
    shell: Shell,
}

impl Args {
    pub(crate) fn execute(self) -> anyhow::Result<ExitCode> {
        // Through a buffer, because the generator panics when a write fails.
        let mut script: Vec<u8> = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "pinfork", &mut script);
        io::stdout().write_all(&script)?;
        Ok(ExitCode::SUCCESS)
    }
}
