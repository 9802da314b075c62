//! Which devices one container is told about.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::Context;
use pinfork_provider::{CharDevice, Inventory};
use pinfork_seccomp::oci::Handshake;
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, Stat, fstat, makedev, openat2};
use tracing::{debug, warn};

use super::metadata::Metadata;
use crate::devices::{DeviceOptions, Devices};

/// The part of the host's devices that `container` may see. `None`, with the cause logged, if that
/// cannot be told: the container must still be served.
pub(super) fn of_host(options: &DeviceOptions, container: &Handshake) -> Option<Devices> {
    let metadata: Metadata = metadata(container)?;
    if container.pid() == 0 {
        warn!("it gets no devices, because its runtime named none of its processes");
        return None;
    }
    let process = |entry: &str| File::open(format!("/proc/{}/{entry}", container.pid()));
    let entries = process("ns/net").and_then(|network| Ok((network, process("root")?)));
    if entries
        .as_ref()
        .is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    {
        debug!(
            "it gets no devices, because its process {} is gone",
            container.pid()
        );
        return None;
    }
    let narrowed = entries
        .context("cannot inspect its process")
        .and_then(|(network, root)| {
            let (mut devices, root) = (in_network(options, network)?, OwnedFd::from(root));
            devices.narrow(move |device| {
                metadata.allows(device.name())
                    && device.uverbs().is_some_and(|n| has_node(&root, n))
            });
            Ok(devices)
        });
    narrowed
        .inspect_err(|error| warn!("it gets no devices: {error:#}"))
        .ok()
}

/// The part of the described devices, in `file`, that `container` may see.
pub(super) fn of_description(file: &Path, container: &Handshake) -> Inventory {
    let read = || anyhow::Ok(Inventory::from_json(&std::fs::read(file)?)?);
    match (read(), metadata(container)) {
        (Ok(all), Some(metadata)) => all.filter(|device| metadata.allows(device.name())),
        (Ok(_), None) => Inventory::default(),
        (Err(error), _) => {
            warn!("it gets no devices, because the agent's copy of them is lost: {error:#}");
            Inventory::default()
        }
    }
}

/// `None` if it is mistyped. It was meant to hide something, so then everything is hidden.
fn metadata(container: &Handshake) -> Option<Metadata> {
    let metadata: anyhow::Result<Metadata> = container.metadata().parse();
    metadata
        .inspect_err(|error| warn!("it gets no devices: {error:#}"))
        .ok()
}

fn in_network(options: &DeviceOptions, network: File) -> anyhow::Result<Devices> {
    options.open_in(network.into()).or_else(|error| {
        // A rootless agent may enter no namespace, and need not while they all see the same.
        let own: Devices = options.open_in(File::open("/proc/self/ns/net")?.into())?;
        match own.inventory().has_shared_netns() {
            true => Ok(own),
            false => Err(error),
        }
    })
}

/// Whether libibverbs, below `root`, would find this node where it looks for it.
fn has_node(root: &OwnedFd, node: &CharDevice) -> bool {
    let path: String = format!("dev/infiniband/{}", node.name());
    // O_PATH reaches no driver, and IN_ROOT resolves every link as the container would.
    let resolve: ResolveFlags = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
    let open = || {
        openat2(
            root,
            &path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            resolve,
        )
    };
    open().and_then(fstat).is_ok_and(|status: Stat| {
        FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice
            && status.st_rdev == makedev(node.major(), node.minor())
    })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    fn has(root: &Path, name: &str, minor: u32) -> bool {
        has_node(
            &File::open(root).unwrap().into(),
            &CharDevice::new(name, 1, minor, 1),
        )
    }

    /// `/dev/null`, which is 1:3, stands in for a node.
    #[test]
    fn links_do_not_lead_out_of_a_container() {
        let root = pinfork_testkit::scratch();
        let folder = root.path().join("dev/infiniband");
        fs::create_dir_all(&folder).unwrap();
        symlink("/dev/null", folder.join("absolute")).unwrap();
        symlink("../".repeat(20) + "dev/null", folder.join("relative")).unwrap();
        fs::write(folder.join("file"), "").unwrap();
        for name in ["absolute", "relative"] {
            assert_eq!(
                fs::canonicalize(folder.join(name)).unwrap(),
                Path::new("/dev/null")
            );
            assert!(!has(root.path(), name, 3), "{name}");
        }
        assert!(!has(root.path(), "file", 3) && !has(root.path(), "missing", 3));
    }
}
