//! Which devices one container is told about.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, ensure};
use pinfork_provider::{CharDevice, Inventory};
use pinfork_seccomp::oci::Handshake;
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, Stat, fstat, makedev, openat2};
use tracing::{debug, warn};

use super::metadata::Metadata;
use super::namespace::RuntimeNamespace;
use crate::devices::{DeviceOptions, Devices};

/// What one container is told about.
#[derive(Debug)]
pub(super) struct View {
    pub(super) devices: Devices,
    /// Whether the operator asked for anything but what the kernel would tell it.
    pub(super) is_chosen: bool,
}

impl View {
    /// The devices are read. Whatever fails is logged, since the container must still be served.
    ///
    /// `description` is the agent's copy of `--devices FILE`.
    pub(super) fn of(
        container: &Handshake,
        runtime: RuntimeNamespace,
        options: &DeviceOptions,
        description: &Path,
    ) -> Self {
        let metadata = container.metadata().parse::<Metadata>();
        let is_chosen = is_chosen(container, options);
        let devices = metadata.and_then(|metadata| match options.are_the_hosts() {
            true => of_host(container, runtime, options, &metadata),
            false => of_description(description, &metadata),
        });
        let devices = devices.unwrap_or_else(|error| {
            if is_chosen {
                warn!("it gets no devices: {error:#}");
                return Devices::fixed(Inventory::no_devices());
            }
            warn!("it must find its devices in sysfs, as libibverbs does: {error:#}");
            Devices::fixed(Inventory::unlisted())
        });
        Self { devices, is_chosen }
    }
}

/// Whether the operator asked that `container` be told anything but what the kernel would tell it.
pub(super) fn is_chosen(container: &Handshake, options: &DeviceOptions) -> bool {
    let metadata = container.metadata().parse::<Metadata>();
    // Mistyped metadata was meant to hide something.
    options.changes_devices() || !metadata.is_ok_and(|metadata| metadata.only().is_none())
}

/// Those that the container's network namespace may see, and whose nodes it has.
fn of_host(
    container: &Handshake,
    runtime: RuntimeNamespace,
    options: &DeviceOptions,
    metadata: &Metadata,
) -> anyhow::Result<Devices> {
    ensure!(
        runtime == RuntimeNamespace::Same,
        "its runtime is in another PID namespace, so its process cannot be found; run an agent in \
         that namespace"
    );
    let pid = container.pid();
    ensure!(pid != 0, "its runtime named none of its processes");
    let process = |entry: &str| File::open(format!("/proc/{pid}/{entry}"));
    let (network, root) =
        match process("ns/net").and_then(|network| Ok((network, process("root")?))) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                debug!("it gets no devices, because its process {pid} is gone");
                return Ok(Devices::fixed(Inventory::no_devices()));
            }
            entries => entries.context("cannot inspect its process")?,
        };
    let read_in = |network: File| {
        let mut devices = options.in_namespace(network.into())?;
        let root = OwnedFd::from(root.try_clone()?);
        devices.narrow(move |device| device.uverbs().is_some_and(|node| has_node(&root, node)));
        narrow_and_read(devices, metadata)
    };
    read_in(network).or_else(|error| {
        // A rootless agent may enter no namespace, and need not while they all see the same.
        let own = read_in(File::open("/proc/self/ns/net")?)?;
        match own.inventory().has_shared_netns() {
            true => Ok(own),
            false => Err(error),
        }
    })
}

fn of_description(file: &Path, metadata: &Metadata) -> anyhow::Result<Devices> {
    let read = || anyhow::Ok(Inventory::from_json(&fs::read(file)?)?);
    let all = read().context("the agent's copy of them is lost")?;
    narrow_and_read(Devices::fixed(all), metadata)
}

fn narrow_and_read(mut devices: Devices, metadata: &Metadata) -> anyhow::Result<Devices> {
    if let Some(names) = metadata.only() {
        devices.only(names);
    }
    devices.read()?;
    Ok(devices)
}

/// Whether libibverbs, below `root`, would find this node where it looks for it.
fn has_node(root: &OwnedFd, node: &CharDevice) -> bool {
    let path = format!("dev/infiniband/{}", node.name());
    // O_PATH reaches no driver, and IN_ROOT resolves every link as the container would.
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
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
