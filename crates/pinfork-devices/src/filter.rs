//! Which devices the guests may see.

use std::collections::BTreeSet;

use pinfork_provider::{Device, Event, EventKind};

type Test = Box<dyn Fn(&Device) -> bool + Send + Sync>;

#[derive(Default)]
pub(crate) struct Filter {
    names: Option<BTreeSet<String>>,
    /// The index and the GUID of each device that passed by name, which it may since have lost.
    /// An index alone will not do, since they start again when `ib_core` is reloaded.
    followed: BTreeSet<(u32, u64)>,
    /// The indices of those that were registered under an allowed name, and have not been read yet.
    /// udev may rename one first.
    arrived: BTreeSet<u32>,
    tests: Vec<Test>,
}

impl Filter {
    pub(crate) fn only(&mut self, mut names: BTreeSet<String>) {
        names.retain(|name| self.allows_name(name));
        self.names = Some(names);
        self.followed.clear();
        self.arrived.clear();
    }

    pub(crate) fn narrow(&mut self, test: Test) {
        self.tests.push(test);
    }

    pub(crate) fn follow(&mut self, devices: &[Device]) {
        self.followed = devices.iter().map(identity).collect();
        for device in devices {
            self.arrived.remove(&device.index());
        }
    }

    pub(crate) fn note(&mut self, event: &Event) {
        match (event.device(), event.kind()) {
            (Some((index, name)), Some(EventKind::REGISTER)) if self.allows_name(&name) => {
                self.arrived.insert(index);
            }
            (Some((index, _)), Some(EventKind::REGISTER | EventKind::UNREGISTER)) => {
                _ = self.arrived.remove(&index)
            }
            _ => {}
        }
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
        self.allows_name(device.name())
            || self.followed.contains(&identity(device))
            || self.arrived.contains(&device.index())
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

#[cfg(test)]
mod tests {
    use pinfork_nldev::Messages;

    use super::*;
    use pinfork_testkit_netlink::events::steps;

    #[test]
    fn a_device_that_is_renamed_before_it_is_first_read_stays_in_view() {
        let steps = steps("6.12");
        let datagrams = steps.iter().flat_map(|step| &step.datagrams);
        let mut events = datagrams
            .flat_map(|each| Messages::new(each))
            .filter_map(|message| Event::from_message(&message));
        let arrival = events
            .find(|event| event.kind() == Some(EventKind::REGISTER))
            .unwrap();
        let (index, name) = arrival.device().unwrap();
        for (only, is_seen) in [(name.into_owned(), true), ("another".into(), false)] {
            let mut filter = Filter::default();
            filter.only([only].into());
            filter.note(&arrival);
            assert_eq!(filter.allows(&Device::new(index, "renamed")), is_seen);
        }
    }
}
