//! `pinfork doctor`.

mod advice;
mod findings;
mod gpu;
mod job;
mod json;
mod libraries;
mod memory;
mod page;
mod search;
mod text;
mod troubles;
mod variables;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use self::findings::Findings;
use self::gpu::GpuFindings;
use self::job::Job;
use crate::evidence::PinSourceOptions;
use crate::text::escape_in_json;

/// Find out whether RDMA programs can fork here, and what to do if they abort
///
/// Asks the kernel, runs the experiment, and looks at libibverbs, libfabric and the environment.
/// Run it where the job would run, or name a running job with --pid. -v adds the grounds. The exit
/// status is 0 only if copy-on-fork is confirmed.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  pinfork doctor
  pinfork doctor --pid 4242               Examine a job, in a container too
  pinfork doctor --gpu                    See what fork does to CUDA's pinned memory
  pinfork doctor --json | jq -r .copy_on_fork
  pinfork doctor --pin-sources verbs      Pin with a real RDMA device
  pinfork doctor --pin-sources vmsplice   See a refutation: this is no real pin")]
pub(crate) struct Args {
    /// Examine this running process, which is neither stopped nor changed
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Also find out what fork does to memory that the first GPU's driver pins
    #[arg(long)]
    gpu: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sources: PinSourceOptions,
}

impl Args {
    pub(crate) fn execute(self, is_verbose: bool) -> Result<ExitCode> {
        let job = self.pid.map(Job::examine).transpose()?;
        let findings = Findings::gather(&self.sources.chain()?, job);
        // Last, so that no thread or mapping of CUDA's can bear on the verdict.
        let gpu = self.gpu.then(GpuFindings::gather);
        let report = match self.json {
            true => escape_in_json(&format!("{:#}\n", json::render(&findings, gpu.as_ref()))),
            false => text::render(&findings, gpu.as_ref(), is_verbose),
        };
        io::stdout().write_all(report.as_bytes())?;
        Ok(match findings.host.verdict().evidence() {
            Some(_) => ExitCode::SUCCESS,
            None => ExitCode::FAILURE,
        })
    }
}
