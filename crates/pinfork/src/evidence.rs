//! Decides what the guests of `run` and `agent` hear, by the experiment on the host that forks them.

use anyhow::{Context, bail};
use pinfork_devices::Netlink;
use pinfork_mm::host::{self, PinSources};
use pinfork_mm::{Evidence, Verdict};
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
    /// Answer NETLINK_RDMA even where the kernel already says copy-on-fork
    #[arg(long)]
    always_serve: bool,
}

/// When guests are left to a kernel that says 1. They never are if the experiment refutes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StepAside {
    /// They are to see other devices than the kernel's.
    Never,
    /// Their calls are trapped anyway.
    WhenUnconfirmed,
    Always,
}

/// Who answers, and what.
#[derive(Debug)]
pub(crate) enum Decision {
    /// The kernel does, or an outer pinfork, with a 1.
    Kernel,
    One(Evidence),
    Zero {
        verdict: Verdict,
        overrides_kernel: bool,
    },
}

impl EvidenceOptions {
    /// Runs the experiment. Fails if it does not confirm what is required.
    pub(crate) fn decide(&self, step_aside: StepAside) -> anyhow::Result<Decision> {
        let step_aside = match self.always_serve {
            true => StepAside::Never,
            false => step_aside,
        };
        let report = host::confirm(&self.sources.chain()?);
        let verdict = report.verdict();
        if let Some(evidence) = verdict.evidence() {
            let pin_source = report.provenance().source();
            tracing::info!(pin_source, "copy-on-fork is confirmed");
            return Ok(match step_aside == StepAside::Always && kernel_says_one() {
                true => Decision::Kernel,
                false => Decision::One(evidence.clone()),
            });
        }
        if self.require_copy_on_fork {
            bail!("not starting, since copy-on-fork is required and is {verdict}");
        }
        let may_step_aside =
            step_aside != StepAside::Never && !matches!(verdict, Verdict::Refuted(_));
        Ok(match kernel_says_one() {
            true if may_step_aside => Decision::Kernel,
            overrides_kernel => Decision::Zero {
                verdict: verdict.clone(),
                overrides_kernel,
            },
        })
    }
}

impl Decision {
    /// Gives `provider` the evidence, or warns that it answers 0.
    pub(crate) fn give_to(self, provider: &Provider) -> anyhow::Result<()> {
        match self {
            Self::Kernel => {}
            Self::One(evidence) => provider.set_evidence(evidence)?,
            Self::Zero {
                verdict,
                overrides_kernel: false,
            } => tracing::warn!("answering COPY_ON_FORK=0, since it is {verdict}"),
            Self::Zero { verdict, .. } => {
                let cure = match verdict {
                    Verdict::Refuted(_) => "",
                    _ => " (without --devices, --only and --always-serve, the kernel would answer)",
                };
                tracing::warn!(
                    "answering COPY_ON_FORK=0, which overrides the kernel's 1{cure}, since it is \
                     {verdict}"
                );
            }
        }
        Ok(())
    }
}

/// What a guest would hear without us.
fn kernel_says_one() -> bool {
    let answer = Netlink::open().and_then(|mut kernel| kernel.copy_on_fork());
    matches!(answer, Ok(Some(true)))
}
