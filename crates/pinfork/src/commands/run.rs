//! `pinfork run`.

use std::convert::Infallible;
use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::Context;

use crate::devices::DeviceOptions;
use crate::evidence::{Decision, EvidenceOptions, StepAside};
use crate::launch::{self, FAILED, mark};
use crate::logging::report;

/// Run a command with NETLINK_RDMA answered by pinfork
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Where the kernel already says copy-on-fork, the experiment does not refute it and no option changes
the devices, it only becomes the command.

The exit status is the command's, or else 125 if pinfork failed, 126 if the command cannot be
executed and 127 if it was not found.

Examples:
  pinfork run                                   Show what a guest hears
  pinfork run -- python train.py                Let a job fork safely
  mpirun -n 8 pinfork run --require-copy-on-fork -- ./solver
                                                The same for each rank, or not at all
  pinfork run --only mlx5_0 -- ibv_devices      Show one card")]
pub(crate) struct Args {
    #[command(flatten)]
    devices: DeviceOptions,
    #[command(flatten)]
    evidence: EvidenceOptions,
    /// The program and its arguments [default: pinfork query]
    #[arg(trailing_var_arg = true, value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

impl Args {
    /// Returns only if the command could not be started.
    pub(crate) fn execute(self) -> ExitCode {
        let Err(error) = self.start();
        report(&error);
        ExitCode::from(FAILED)
    }

    fn start(mut self) -> anyhow::Result<Infallible> {
        if self.command.is_empty() {
            let own = env::current_exe().context("cannot find pinfork's own program")?;
            self.command = vec![own.into(), "query".into()];
        }
        // A wrong option is reported before the experiment is run.
        let chosen = (self.devices.changes_devices()).then(|| self.devices.open());
        let chosen = chosen.transpose()?;
        let decision = self.evidence.decide(match chosen {
            Some(_) => StepAside::Never,
            None => StepAside::Always,
        })?;
        if let Decision::Kernel = decision {
            tracing::info!("stepping aside, since the kernel already says copy-on-fork");
            return launch::execute(&self.command);
        }
        let devices = chosen.map_or_else(|| self.devices.open(), Ok)?;
        let (provider, supervisor) = launch::supervisor_of(devices)?;
        let _sign = matches!(decision, Decision::One(_)).then(mark::sign_of_one);
        decision.give_to(&provider)?;
        launch::serve(supervisor, &self.command)
    }
}
