//! `pinfork agent`: an OCI seccomp agent, which starts one serving process for each container.

mod accept;
mod daemon;
mod log_limit;
mod metadata;
mod namespace;
mod old_profile;
mod process;
mod record;
mod serve;
mod sockets;
mod view;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use pinfork_mm::Identity;
use pinfork_provider::{Inventory, Provider};
use pinfork_seccomp::Supervisor;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub(super) use self::metadata::Metadata;
use self::namespace::RuntimeNamespace;
pub(super) use self::record::{Server, server_of};
pub(super) use self::sockets::check_path;
use self::sockets::{Claim, Folder};
use crate::devices::DeviceOptions;
use crate::evidence::{Decision, EvidenceOptions, StepAside};

/// The agent's copy of `--devices FILE`, in its folder. The original may change, or be a pipe.
const DESCRIPTION: &str = "devices.json";

/// Answer NETLINK_RDMA for the containers of this node
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Example:
  pinfork agent --socket /run/pinfork/agent.sock

Containers reach it through the profile that `pinfork profile` prints. Of the host's devices, each
sees those whose nodes it was given. Stopping the agent leaves running containers served.")]
pub(crate) struct Args {
    /// Listen for container runtimes here. The folder PATH.d is made beside it
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    #[command(flatten)]
    devices: DeviceOptions,
    #[command(flatten)]
    evidence: EvidenceOptions,
    /// Be the serving process whose socket has this name
    #[arg(long, hide = true, value_name = "NAME")]
    serve: Option<String>,
    /// Where the runtime of that process's container is
    #[arg(long, hide = true, default_value = "same")]
    runtime_namespace: RuntimeNamespace,
    /// Be the acceptor
    #[arg(long, hide = true)]
    accept: bool,
}

impl Args {
    pub(crate) fn execute(self) -> anyhow::Result<ExitCode> {
        if let Some(name) = &self.serve {
            return serve::serve(&self, name);
        }
        match self.accept {
            true => block_on(accept::run(&self.socket, self.devices.clone())),
            false => self.listen(),
        }?;
        Ok(ExitCode::SUCCESS)
    }

    fn listen(&self) -> anyhow::Result<()> {
        check_path(&self.socket)?;
        // Serving processes inherit it, and hold a descriptor for each of their guests' sockets.
        let maximum = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        );

        // A rehearsal of a serving process, so that what would fail for every container fails now.
        let inventory = self.devices.open()?.inventory();
        let provider = Provider::new(&Identity::HOST, Inventory::no_devices());
        match self
            .evidence
            .decide(step_aside(self.devices.changes_devices()))?
        {
            Decision::Kernel => tracing::info!(
                "copy-on-fork is unconfirmed and the kernel says 1, so containers are left to it"
            ),
            decision => decision.give_to(&provider)?,
        }
        Supervisor::new(provider)?;

        let folder = Folder::open(&self.socket)?;
        let (_claim, listener) = Claim::new(&self.socket, &folder)?;
        folder.sweep();
        if !self.devices.are_the_hosts() {
            let (draft, json) = (folder.path("draft"), inventory.to_json());
            ensure!(
                json.len() <= Inventory::MAX_JSON_LEN,
                "with their defaults spelled out, these devices take more than {} MiB, which no \
                 serving process would read; describe fewer, or choose some with --only",
                Inventory::MAX_JSON_LEN >> 20
            );
            fs::write(&draft, json)
                .and_then(|()| fs::rename(&draft, folder.path(DESCRIPTION)))
                .with_context(|| format!("cannot write into {}.d", self.socket.display()))?;
        }
        drop(inventory);
        block_on(daemon::run(listener))
    }
}

/// A container's calls are trapped anyway, so it is served whenever the experiment confirms.
fn step_aside(devices_are_chosen: bool) -> StepAside {
    match devices_are_chosen {
        true => StepAside::Never,
        false => StepAside::WhenUnconfirmed,
    }
}

fn block_on(work: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(work)
}
