//! The options for which RDMA devices a guest is told about: the host's, a file's or none.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Context, Result, bail};
pub(crate) use pinfork_devices::Devices;
use pinfork_provider::Inventory;

const CANNOT_LIST: &str =
    "cannot list the host's RDMA devices (--devices none or a file does without them)";

/// The options that choose a guest's devices.
#[derive(Clone, Debug, clap::Args)]
pub(crate) struct DeviceOptions {
    /// The RDMA devices to tell guests about: the host's, none, or those of an inventory file
    #[arg(long, value_name = "host|none|FILE", default_value = "host")]
    #[arg(value_hint = clap::ValueHint::FilePath)]
    devices: PathBuf,
    /// Hide every device but these. Hiding is not access control
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = device_name)]
    only: Vec<String>,
}

fn device_name(name: &str) -> Result<String, &'static str> {
    match name.trim() {
        "" => Err("a name is empty; for no devices, use --devices none"),
        name => Ok(name.to_owned()),
    }
}

impl DeviceOptions {
    /// The devices as this process sees them, read. A name in `--only` must be among them.
    pub(crate) fn open(&self) -> Result<Devices> {
        let described = self.described()?;
        let all = || {
            described
                .clone()
                .map_or_else(Devices::host, |d| Ok(Devices::fixed(d)))
        };
        let mut devices = self.apply_only(all()?);
        devices.show_owners();
        let seen = devices.read().context(CANNOT_LIST)?;
        let is_seen = |name: &String| seen.devices().iter().any(|device| device.name() == name);
        if let Some(name) = self.only.iter().find(|name| !is_seen(name)) {
            match names(all()?)?.join(", ").as_str() {
                "" => bail!("--only: there is no device {name:?}, nor any other RDMA device"),
                known => bail!("--only: there is no device {name:?}; the devices are {known}"),
            }
        }
        Ok(devices)
    }

    /// The devices as a process in the network namespace `namespace` sees them, not yet read.
    ///
    /// That may be fewer than `--only` names. The owners of resources are left out, since their
    /// process ids are the host's.
    pub(crate) fn in_namespace(&self, namespace: OwnedFd) -> Result<Devices> {
        Ok(self.apply_only(match self.described()? {
            Some(inventory) => Devices::fixed(inventory),
            None => Devices::host_in(namespace)?,
        }))
    }

    /// Whether the devices are the host's, and not a fixed list.
    pub(crate) fn are_the_hosts(&self) -> bool {
        self.devices.as_os_str() == "host"
    }

    /// Whether guests are to see anything other than all of the host's devices.
    pub(crate) fn changes_devices(&self) -> bool {
        !self.are_the_hosts() || !self.only.is_empty()
    }

    /// `None` for the host's.
    fn described(&self) -> Result<Option<Inventory>> {
        match self.devices.to_str() {
            _ if self.are_the_hosts() => Ok(None),
            Some("none") => Ok(Some(Inventory::no_devices())),
            _ => load(&self.devices).map(Some),
        }
    }

    fn apply_only(&self, mut devices: Devices) -> Devices {
        if !self.only.is_empty() {
            devices.only(&self.only);
        }
        devices
    }
}

/// The names of `devices`, without a query of any port.
fn names(mut devices: Devices) -> Result<Vec<String>> {
    let (sender, names) = mpsc::channel();
    devices.narrow(move |device| {
        let _ = sender.send(device.name().to_owned());
        false
    });
    devices.read().context(CANNOT_LIST)?;
    Ok(names.try_iter().collect())
}

fn load(path: &Path) -> Result<Inventory> {
    let mut json = Vec::new();
    // One byte too many is enough to refuse a file, even an endless one.
    let limit = Inventory::MAX_JSON_LEN as u64 + 1;
    File::open(path)
        .and_then(|file| file.take(limit).read_to_end(&mut json))
        .with_context(|| {
            format!("--devices takes host, none or an inventory file, and cannot read {path:?}")
        })?;
    Inventory::from_json(&json).with_context(|| format!("inventory file {path:?}"))
}
