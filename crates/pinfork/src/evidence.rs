//! Runs the experiment on the host, which is what forks the guests of `run` and `agent`.

use anyhow::{Context, bail};
use pinfork_mm::host::{self, HostReport, PinSources};
use pinfork_provider::Provider;

/// The option that narrows the chain of pin sources.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct PinSourceOptions {
    /// Pin only through these: io_uring (or io_uring_buffers2, io_uring_buffers) and verbs
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    pin_sources: Vec<String>,
}

impl PinSourceOptions {
    pub(crate) fn chain(&self) -> anyhow::Result<PinSources> {
        let all = PinSources::default();
        if self.pin_sources.is_empty() {
            return Ok(all);
        }
        all.only(&self.pin_sources).context("--pin-sources")
    }
}

/// The options that say how evidence is sought, and what happens without it.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct EvidenceOptions {
    #[command(flatten)]
    sources: PinSourceOptions,
    /// Refuse to start, instead of answering 0, unless copy-on-fork is confirmed
    #[arg(long)]
    require_copy_on_fork: bool,
}

impl EvidenceOptions {
    /// Gives `provider` the host's evidence. If there is none, it warns once, or fails if so asked.
    pub(crate) fn give_to(&self, provider: &Provider) -> anyhow::Result<()> {
        let report: HostReport = host::confirm(&self.sources.chain()?);
        let verdict = report.verdict();
        match verdict.evidence() {
            Some(evidence) => {
                let pin_source: Option<&str> = report.provenance().source();
                tracing::info!(pin_source, "copy-on-fork is confirmed");
                provider.set_evidence(evidence.clone())?;
            }
            None if self.require_copy_on_fork => {
                bail!("not starting, since copy-on-fork is required and is {verdict}")
            }
            None => tracing::warn!("answering COPY_ON_FORK=0, since it is {verdict}"),
        }
        Ok(())
    }
}
