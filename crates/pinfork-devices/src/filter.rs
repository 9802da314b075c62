//! Which devices the guests may see.

use std::collections::BTreeSet;

use pinfork_provider::Device;

type Test = Box<dyn Fn(&Device) -> bool + Send + Sync>;

#[derive(Default)]
pub(crate) struct Filter {
    names: Option<BTreeSet<String>>,
    /// The index and the GUID of each device that passed by name, which it may since have lost.
    /// An index alone will not do, since they start again when `ib_core` is reloaded.
    followed: BTreeSet<(u32, u64)>,
    tests: Vec<Test>,
}

impl Filter {
    pub(crate) fn only(&mut self, mut names: BTreeSet<String>) {
        names.retain(|name| self.allows_name(name));
        self.names = Some(names);
        self.followed.clear();
    }

    pub(crate) fn narrow(&mut self, test: Test) {
        self.tests.push(test);
    }

    pub(crate) fn follow(&mut self, devices: &[Device]) {
        self.followed = devices.iter().map(identity).collect();
    }

    pub(crate) fn has_names(&self) -> bool {
        self.names.is_some()
    }

    pub(crate) fn has_tests(&self) -> bool {
        !self.tests.is_empty()
    }

    pub(crate) fn allows_name(&self, name: &str) -> bool {
        self.names.as_ref().is_none_or(|names| names.contains(name))
    }

    pub(crate) fn by_name(&self, device: &Device) -> bool {
        self.allows_name(device.name()) || self.followed.contains(&identity(device))
    }

    pub(crate) fn by_tests(&self, device: &Device) -> bool {
        self.tests.iter().all(|test| test(device))
    }

    pub(crate) fn allows(&self, device: &Device) -> bool {
        self.by_name(device) && self.by_tests(device)
    }
}

fn identity(device: &Device) -> (u32, u64) {
    (device.index(), device.node_guid())
}
