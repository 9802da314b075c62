//! `pinfork manual`.

use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;

use crate::cli::Cli;

/// Print the manual page, or write one for each command
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  pinfork manual | man -l -
  pinfork manual /usr/local/share/man/man1")]
pub(crate) struct Args {
    /// Write pinfork.1, pinfork-run.1 and the others into this folder
    folder: Option<PathBuf>,
}

impl Args {
    pub(crate) fn execute(self) -> anyhow::Result<ExitCode> {
        match self.folder {
            None => clap_mangen::Man::new(Cli::command()).render(&mut io::stdout())?,
            Some(folder) => std::fs::create_dir_all(&folder)
                .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder))
                .with_context(|| format!("cannot write manual pages into {}", folder.display()))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
