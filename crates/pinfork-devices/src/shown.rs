//! Which of the host's events the guests may hear.

use std::collections::{BTreeMap, BTreeSet};

use pinfork_provider::{Device, Event, Inventory};

use crate::filter::Filter;
use crate::monitor::HostEvent;

/// Of Linux's `rdma_nl_notify_event_type`.
const REGISTER: u8 = 0;
const UNREGISTER: u8 = 1;
const RENAME: u8 = 4;

/// The devices that guests have been told of, until they are told that one is gone.
///
/// The inventory will not do: a device leaves the kernel's list before its event is sent.
#[derive(Default)]
pub(crate) struct Shown {
    devices: BTreeSet<u32>,
    /// The device of each network interface, by their indices.
    netdevs: BTreeMap<u32, u32>,
}

impl Shown {
    pub(crate) fn add(&mut self, inventory: &Inventory) {
        for device in inventory.devices() {
            self.devices.insert(device.index());
            let netdevs = device.ports().iter().filter_map(|port| port.netdev_index());
            self.netdevs.extend(netdevs.map(|n| (n, device.index())));
        }
    }

    /// False if `event` is surely about a hidden device.
    pub(crate) fn may_concern(&self, event: &HostEvent, filter: &Filter) -> bool {
        match &event.device {
            Some((index, name)) => self.devices.contains(index) || filter.allows_name(name),
            None => event.netdev.is_some_and(|n| self.netdevs.contains_key(&n)),
        }
    }

    /// What guests hear of `events`, after which their devices were read as `now`.
    pub(crate) fn select(
        &mut self,
        events: Vec<HostEvent>,
        now: &Inventory,
        filter: &Filter,
    ) -> Vec<Event> {
        let mut heard = Vec::new();
        for event in events {
            let Some((index, name)) = &event.device else {
                heard.extend(self.may_concern(&event, filter).then_some(event.event));
                continue;
            };
            let is_listed = now
                .devices()
                .binary_search_by_key(index, Device::index)
                .is_ok();
            let was_shown = event.kind != Some(REGISTER) && self.devices.contains(index);
            // Of a device that is already gone, only the name can be judged.
            let passes = is_listed || !filter.has_tests() && filter.allows_name(name);
            if was_shown || passes && event.kind != Some(RENAME) {
                heard.push(event.event);
            } else if is_listed {
                // It was renamed into view, so to the guests it is new.
                let only_it = now.filter(|device| device.index() == *index);
                heard.extend(Event::between(&Inventory::default(), &only_it));
            } else {
                self.remove(*index);
                continue;
            }
            if event.kind == Some(UNREGISTER) {
                self.remove(*index);
            } else {
                self.devices.insert(*index);
                self.netdevs.extend(event.netdev.map(|n| (n, *index)));
            }
        }
        heard
    }

    fn remove(&mut self, index: u32) {
        if self.devices.remove(&index) {
            self.netdevs.retain(|_, device| *device != index);
        }
    }
}

#[cfg(test)]
mod tests {
    use pinfork_nldev::Messages;

    use super::*;
    use crate::recording::{Step, steps};

    /// The events that guests hear of `steps`, if the host is read after each.
    fn heard(steps: &[Step], mut filter: Filter) -> Vec<Event> {
        let (mut shown, mut heard) = (Shown::default(), Vec::new());
        for step in steps {
            let now = step.inventory.filter(|device| filter.allows(device));
            let messages = step.datagrams.iter().flat_map(|each| Messages::new(each));
            heard.extend(shown.select(
                messages.filter_map(HostEvent::new).collect(),
                &now,
                &filter,
            ));
            filter.follow(now.devices());
            shown.add(&now);
        }
        heard
    }

    fn only(names: &[&str]) -> Filter {
        let mut filter = Filter::default();
        filter.only(names.iter().map(|&name| name.into()).collect());
        filter
    }

    /// The recorded events that have any of `names` in them.
    fn naming(steps: &[Step], names: &[&str]) -> Vec<Event> {
        let datagrams = steps.iter().flat_map(|step| &step.datagrams);
        let named = datagrams.filter(|datagram| {
            let text = String::from_utf8_lossy(datagram);
            names.iter().any(|name| text.contains(name))
        });
        named
            .flat_map(|each| Messages::new(each))
            .filter_map(|m| Event::from_message(&m))
            .collect()
    }

    #[test]
    fn guests_hear_all_that_linux_sent_of_their_devices_and_nothing_of_others() {
        for (version, count) in [("6.12", 7), ("7.2", 10)] {
            let steps = steps(version);
            assert_eq!(heard(&steps, Filter::default()), naming(&steps, &[""]));
            let expected = naming(&steps, &["rxe1", "a/b", "cable", "late"]);
            assert_eq!(expected.len(), count);
            assert_eq!(heard(&steps, only(&["rxe1", "late"])), expected);
        }
    }

    #[test]
    fn a_device_that_left_before_a_test_could_see_it_stays_hidden() {
        let (steps, mut filter) = (steps("7.2"), Filter::default());
        filter.narrow(Box::new(|device| device.name() == "late"));
        // It is made twice, and the second time it is gone within the step.
        assert_eq!(heard(&steps, filter), naming(&steps, &["late"])[..3]);
    }

    #[test]
    fn a_device_that_is_renamed_into_view_is_new_to_the_guests() {
        let steps = steps("7.2");
        let is_it = |device: &Device| device.name() == "a/b";
        let renamed = steps.iter().map(|step| step.inventory.filter(is_it));
        let renamed = renamed.max_by_key(|now| now.devices().len()).unwrap();
        let mut expected = Event::between(&Inventory::default(), &renamed);
        expected.extend(naming(&steps, &["rxe1"]));
        assert_eq!(expected.len(), 4);
        assert_eq!(heard(&steps, only(&["a/b"])), expected);
    }
}
