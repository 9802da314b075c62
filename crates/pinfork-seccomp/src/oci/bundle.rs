//! Finds the profile that a container was started with. A handshake does not carry it.

use std::fs::File;
use std::io::Read;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::OpenOptionsExt;

use nix::sys::socket::{getsockopt, sockopt};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::profile::Profile;
use super::upgrade::ProfileFormat;

/// Room for the longest profile, and as much again for the rest.
const MAX_CONFIG_BYTES: u64 = 2 * Profile::MAX_BYTES as u64;

#[derive(Deserialize)]
struct Config {
    linux: Linux,
}

#[derive(Deserialize)]
struct Linux {
    seccomp: Map<String, Value>,
}

/// The format of the profile of container `id`, whose runtime is at the other end of `connection`.
pub(super) fn profile_format(
    connection: BorrowedFd<'_>,
    id: &str,
    bundle: &str,
) -> Option<ProfileFormat> {
    // crun keeps a copy in its state folder, and for `exec` names no bundle.
    let folders = [bundle, &format!("/run/crun/{id}")];
    // The runtime may be in another mount namespace than ours, or may have exited.
    let runtime = getsockopt(&connection, sockopt::PeerCredentials);
    let its_root = runtime
        .ok()
        .map(|peer| format!("/proc/{}/root", peer.pid()));
    let roots = [its_root.as_deref(), Some("")].into_iter().flatten();
    let mut folders = folders.into_iter().filter(|folder| folder.starts_with('/'));
    folders.find_map(|folder| {
        (roots.clone()).find_map(|root| read(&format!("{root}{folder}/config.json")))
    })
}

fn read(path: &str) -> Option<ProfileFormat> {
    // Without the flag, a FIFO would hold up the reader.
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path);
    let mut text = Vec::new();
    file.ok()?
        .take(MAX_CONFIG_BYTES)
        .read_to_end(&mut text)
        .ok()?;
    let config: Config = serde_json::from_slice(&text).ok()?;
    Profile::format_of(config.linux.seccomp)
}
