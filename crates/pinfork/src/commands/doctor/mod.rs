//! `pinfork doctor`.

mod advice;
mod findings;
mod json;
mod rdma_core;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use self::findings::Findings;
use crate::evidence::PinSourceOptions;

/// Find out whether RDMA programs can fork here, and what to do if they abort
///
/// Asks the kernel, runs the experiment, and looks at rdma-core and the environment. Run it where
/// the job runs: in the same container, as the same user. The exit status is 0 only if copy-on-fork
/// is confirmed.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  pinfork doctor
  pinfork doctor --json | jq -r .copy_on_fork
  pinfork doctor --pin-sources verbs      Pin with a real RDMA device
  pinfork doctor --pin-sources vmsplice   See a refutation: this is no real pin")]
pub(crate) struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sources: PinSourceOptions,
}

impl Args {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let findings = Findings::gather(&self.sources.chain()?);
        let report = match self.json {
            true => format!("{:#}\n", json::render(&findings)),
            false => text::render(&findings),
        };
        io::stdout().write_all(report.as_bytes())?;
        Ok(match findings.host.verdict().evidence() {
            Some(_) => ExitCode::SUCCESS,
            None => ExitCode::FAILURE,
        })
    }
}
