//! Which RDMA devices a guest is told about: the host's, a file's or none.

mod host;
mod mirror;
pub(crate) mod netlink;
mod sysfs;

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, bail};
use pinfork_provider::{Device, Inventory, Provider};

use self::host::Host;
use self::mirror::Mirror;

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
    /// The devices as this process sees them. A name in `--only` must be among them.
    pub(crate) fn open(&self) -> Result<Devices> {
        let mut devices = self.open_source(|| {
            let host = Host::own();
            // Asking a kernel that has no RDMA makes it run modprobe, which takes milliseconds.
            if self.only.is_empty() && !host.may_have_devices() {
                return Ok(Mirror::unread(host));
            }
            Mirror::read(host, Instant::now())
        })?;
        let inventory = devices.inventory();
        let known: Vec<&str> = inventory.devices().iter().map(Device::name).collect();
        if let Some(name) = self
            .only
            .iter()
            .find(|name| !known.contains(&name.as_str()))
        {
            if known.is_empty() {
                bail!("--only: there is no device {name:?}, nor any other RDMA device");
            }
            bail!(
                "--only: there is no device {name:?}; the devices are {}",
                known.join(", ")
            );
        }
        self.apply_only(&mut devices);
        Ok(devices)
    }

    /// The devices as a process in the network namespace `namespace` sees them.
    ///
    /// That may be fewer than `--only` names. The owners of resources are left out, since their
    /// process ids are the host's.
    pub(crate) fn open_in(&self, namespace: OwnedFd) -> Result<Devices> {
        let mut devices =
            self.open_source(|| Mirror::read(Host::of(namespace)?, Instant::now()))?;
        self.apply_only(&mut devices);
        Ok(devices)
    }

    /// Whether the devices are the host's, and not a fixed list.
    pub(crate) fn mirrors_host(&self) -> bool {
        self.devices.as_os_str() == "host"
    }

    fn open_source(&self, mirror: impl FnOnce() -> Result<Mirror<Host>>) -> Result<Devices> {
        let source = match self.devices.to_str() {
            _ if self.mirrors_host() => Source::Host(Box::new(mirror().context(
                "cannot list the host's RDMA devices (--devices none or a file does without them)",
            )?)),
            Some("none") => Source::Fixed(Inventory::default()),
            _ => Source::Fixed(load(&self.devices)?),
        };
        Ok(Devices {
            source,
            filters: Vec::new(),
            is_published: false,
        })
    }

    fn apply_only(&self, devices: &mut Devices) {
        if !self.only.is_empty() {
            let only = self.only.clone();
            devices.narrow(move |device| only.iter().any(|name| name == device.name()));
        }
    }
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

enum Source {
    Fixed(Inventory),
    Host(Box<Mirror<Host>>),
}

type Filter = Box<dyn Fn(&Device) -> bool>;

/// The devices of one guest, or of one container.
pub(crate) struct Devices {
    source: Source,
    filters: Vec<Filter>,
    /// Whether the provider has been given the mirror as it is now.
    is_published: bool,
}

impl Devices {
    /// Also hides the devices that `keep` rejects, among them those that appear later.
    pub(crate) fn narrow(&mut self, keep: impl Fn(&Device) -> bool + 'static) {
        self.filters.push(Box::new(keep));
        self.is_published = false;
    }

    /// What to make the provider with. Call [`refresh`](Self::refresh) before it serves a request.
    pub(crate) fn inventory(&self) -> Inventory {
        let all = match &self.source {
            Source::Fixed(inventory) => inventory,
            Source::Host(mirror) => mirror.inventory(),
        };
        if self.filters.is_empty() {
            return all.clone();
        }
        all.filter(|device| self.filters.iter().all(|keep| keep(device)))
    }

    /// Brings up to date what `request` can see. It is cheap unless that is stale.
    pub(crate) fn refresh(&mut self, provider: &Provider, request: &[u8]) {
        let Source::Host(mirror) = &mut self.source else {
            return;
        };
        // Even unchanged devices are filtered anew, since a container may have been given a node.
        // The first replacement also makes the provider stop advertising monitor events.
        if mirror.refresh(request, Instant::now()) || !self.is_published {
            self.is_published = provider.set_inventory(self.inventory()).is_ok();
        }
    }
}
