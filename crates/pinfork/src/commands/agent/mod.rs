//! `pinfork agent`: an OCI seccomp agent, which starts one serving process for each container.

mod accept;
mod log_limit;
mod metadata;
mod serve;
mod sockets;
mod view;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::{env, fs};

use anyhow::{Context, ensure};
use pinfork_provider::{Inventory, Provider};
use pinfork_seccomp::Supervisor;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::accept::Agent;
use self::log_limit::LogLimit;
pub(super) use self::metadata::Metadata;
pub(super) use self::sockets::check_path;
use self::sockets::{Claim, Folder};
use crate::devices::{DeviceOptions, Devices};
use crate::evidence::EvidenceOptions;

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
}

impl Args {
    pub(crate) fn execute(self) -> anyhow::Result<ExitCode> {
        match &self.serve {
            Some(name) => serve::serve(&self, name),
            None => self.listen().map(|()| ExitCode::SUCCESS),
        }
    }

    fn listen(&self) -> anyhow::Result<()> {
        check_path(&self.socket)?;
        // Serving processes inherit it, and hold a descriptor for each of their guests' sockets.
        let maximum: Option<u64> = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        );

        // A rehearsal of a serving process, so that what would fail for every container fails now.
        let devices: Devices = self.devices.open()?;
        let provider = Provider::new(devices.inventory());
        self.evidence.give_to(&provider)?;
        Supervisor::new(provider)?;

        let folder = Folder::open(&self.socket)?;
        let (_claim, listener) = Claim::new(&self.socket, &folder)?;
        folder.sweep();
        if !self.devices.mirrors_host() {
            let (draft, json): (PathBuf, String) =
                (folder.path("draft"), devices.inventory().to_json());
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
        drop(devices);

        let mut arguments: Vec<OsString> = env::args_os().skip(1).collect();
        arguments.pop_if(|last| last == "--");
        let agent = Arc::new(Agent { folder, arguments });
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        Ok(runtime.block_on(agent.run(listener, &LogLimit::new()))?)
    }
}
