//! `pinfork profile`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{self, Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use pinfork_seccomp::oci::Profile;

use super::agent::{Metadata, check_path};

/// Print the seccomp profile that sends a container's NETLINK_RDMA calls to the agent
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Example:
  pinfork profile --socket /run/pinfork/agent.sock /usr/share/containers/seccomp.json > rdma.json
  podman run --security-opt seccomp=rdma.json IMAGE")]
pub(crate) struct Args {
    /// Where `pinfork agent` listens, as the container runtime sees it
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// Show containers with this profile no devices but these, by setting listenerMetadata
    #[arg(long, value_name = "NAME,...")]
    only: Vec<String>,
    /// The profile to merge into: Docker's, podman's or plain OCI, or - for standard input.
    /// One that an earlier pinfork merged is upgraded. Without one, the result restricts nothing
    #[arg(value_name = "BASE.json")]
    base: Option<PathBuf>,
}

impl Args {
    pub(crate) fn execute(self) -> anyhow::Result<ExitCode> {
        // The runtime connects from a working folder of its own.
        let socket = path::absolute(&self.socket)?;
        check_path(&socket)?;
        let socket = socket.to_str().context("--socket must be valid UTF-8")?;
        let mut profile = match &self.base {
            None => Profile::allow_all().merge(socket)?,
            Some(base) => {
                let text = read(base).with_context(|| format!("cannot read {}", base.display()))?;
                let merged = Profile::from_json(&text).and_then(|base| {
                    // First, since one of them may be why the merge fails.
                    base.typos()
                        .iter()
                        .for_each(|typo| tracing::warn!("{typo}"));
                    base.merge(socket)
                });
                merged.with_context(|| format!("cannot merge into {}", base.display()))?
            }
        };
        if !self.only.is_empty() {
            profile.set_listener_metadata(&format!("only={}", self.only.join(",")));
        }
        profile.listener_metadata().parse::<Metadata>()?;
        for warning in profile.warnings() {
            tracing::warn!("{warning}");
        }
        writeln!(io::stdout(), "{profile}")?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Up to one byte more than a profile may have, so that a longer file is refused and not cut short.
fn read(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> = match path == "-" {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(path)?),
    };
    let mut text = Vec::new();
    source
        .take(Profile::MAX_BYTES as u64 + 1)
        .read_to_end(&mut text)?;
    Ok(text)
}
