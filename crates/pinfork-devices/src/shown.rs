//! Which of the host's events the guests may hear.

use std::collections::{BTreeMap, BTreeSet};

use pinfork_provider::{Device, Event, EventKind, Inventory};

use crate::filter::Filter;

/// The devices that guests have been told of, until they are told that one is gone.
///
/// The inventory will not do: a device leaves the kernel's list before its event is sent.
#[derive(Default)]
pub(crate) struct Shown {
    devices: BTreeSet<u32>,
    /// The index of each port's network interface, by the device's index and the port's number.
    netdevs: BTreeMap<(u32, u32), u32>,
    /// What guests knew when the kernel dropped events, until a read of the devices succeeds.
    before_gap: Option<Inventory>,
}

impl Shown {
    /// Guests hear nothing until the gap is closed.
    pub(crate) fn open_gap(&mut self, known: &Inventory) {
        self.before_gap.get_or_insert_with(|| known.clone());
    }

    /// The net change over a gap, if there is one. The devices were just read as `now`.
    pub(crate) fn close_gap(&mut self, now: &Inventory) -> Vec<Event> {
        let Some(before) = self.before_gap.take() else {
            return Vec::new();
        };
        *self = Self::default();
        Event::between(&before, now)
    }

    pub(crate) fn add(&mut self, inventory: &Inventory) {
        for device in inventory.devices() {
            self.devices.insert(device.index());
            for port in device.ports() {
                self.set_netdev((device.index(), port.number()), port.netdev_index());
            }
        }
    }

    /// An interface that has left its port may go on to serve a hidden device.
    fn set_netdev(&mut self, port: (u32, u32), netdev: Option<u32>) {
        match netdev {
            Some(netdev) => self.netdevs.insert(port, netdev),
            None => self.netdevs.remove(&port),
        };
    }

    /// False if `event` is surely about a hidden device.
    pub(crate) fn may_concern(&self, event: &Event, filter: &Filter) -> bool {
        match event.device() {
            Some((index, name)) => self.devices.contains(&index) || filter.allows_name(&name),
            None => self
                .netdevs
                .values()
                .any(|&n| Some(n) == event.netdev_index()),
        }
    }

    /// What guests hear of `events`, after which their devices were read as `now`.
    pub(crate) fn select(
        &mut self,
        events: Vec<Event>,
        now: &Inventory,
        filter: &Filter,
    ) -> Vec<Event> {
        let mut heard = Vec::new();
        if self.before_gap.is_some() {
            return heard;
        }
        for event in events {
            let Some((index, name)) = event.device() else {
                heard.extend(self.may_concern(&event, filter).then_some(event.clone()));
                continue;
            };
            let is_listed = now
                .devices()
                .binary_search_by_key(&index, Device::index)
                .is_ok();
            let was_shown =
                event.kind() != Some(EventKind::REGISTER) && self.devices.contains(&index);
            // Of a device that is already gone, only the name can be judged.
            let passes = is_listed || !filter.has_tests() && filter.allows_name(&name);
            if was_shown || passes && event.kind() != Some(EventKind::RENAME) {
                heard.push(event.clone());
            } else if is_listed {
                // It was renamed into view, so to the guests it is new.
                let only_it = now.filter(|device| device.index() == index);
                heard.extend(Event::between(&Inventory::no_devices(), &only_it));
            } else {
                self.remove(index);
                continue;
            }
            if event.kind() == Some(EventKind::UNREGISTER) {
                self.remove(index);
            } else {
                self.devices.insert(index);
                if let Some(port) = event.port() {
                    self.set_netdev((index, port), event.netdev_index());
                }
            }
        }
        heard
    }

    fn remove(&mut self, index: u32) {
        if self.devices.remove(&index) {
            self.netdevs.retain(|&(device, _), _| device != index);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::mem;

    use pinfork_nldev::Messages;
    use pinfork_provider::Port;

    use super::*;
    use pinfork_testkit_netlink::events::{Step, heard_when, steps};

    /// The events that guests hear of `steps`, if the host is read after each.
    fn heard(steps: &[Step], mut filter: Filter) -> Vec<Event> {
        let (mut shown, mut heard) = (Shown::default(), Vec::new());
        for step in steps {
            let now = step.inventory.filter(|device| filter.allows(device));
            let messages = step.datagrams.iter().flat_map(|each| Messages::new(each));
            heard.extend(
                shown.select(
                    messages
                        .filter_map(|message| Event::from_message(&message))
                        .collect(),
                    &now,
                    &filter,
                ),
            );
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

    /// The steps from each inventory to the next, with the events that the change implies.
    fn changes(inventories: &[Inventory]) -> Vec<Step> {
        let mut before = inventories[0].clone();
        let step = |inventory: &Inventory| Step {
            datagrams: heard_when(
                mem::replace(&mut before, inventory.clone()),
                inventory.clone(),
            ),
            inventory: inventory.clone(),
        };
        inventories.iter().map(step).collect()
    }

    #[test]
    fn an_interface_that_moved_to_a_hidden_device_is_heard_of_no_more() {
        let on = |index, name| Port::new(1).with_netdev(index, name);
        let host = |seen, hidden| {
            let seen = Device::new(0, "seen").with_ports([seen]);
            Inventory::new([seen, Device::new(1, "hidden").with_ports([hidden])]).unwrap()
        };
        for left_with in [Port::new(1), on(3, "other")] {
            let steps = changes(&[
                host(on(2, "first"), Port::new(1)),
                host(left_with.clone(), on(2, "first")),
                host(left_with, on(2, "second")),
            ]);
            assert_eq!(naming(&steps, &["second"]).len(), 1);
            assert_eq!(heard(&steps, only(&["seen"])), naming(&steps, &["seen"]));
        }
    }

    #[test]
    fn guests_hear_the_net_change_over_a_gap_once_a_read_succeeds() {
        let with = |index, name| Inventory::new([Device::new(index, name)]).unwrap();
        let (old, brief, new) = (with(0, "old"), with(1, "brief"), with(2, "new"));
        let mut shown = Shown::default();
        shown.add(&old);
        shown.open_gap(&old);
        // No read has succeeded yet, so the inventory is still the old one.
        let steps = changes(&[old.clone(), brief]);
        let messages = steps[1].datagrams.iter().flat_map(|d| Messages::new(d));
        let events = messages
            .filter_map(|message| Event::from_message(&message))
            .collect();
        assert_eq!(shown.select(events, &old, &Filter::default()), []);
        let expected = naming(&changes(&[old, new.clone()]), &[""]);
        assert_eq!((expected.len(), shown.close_gap(&new)), (2, expected));
        assert_eq!(shown.close_gap(&new), []);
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
        let mut expected = Event::between(&Inventory::no_devices(), &renamed);
        expected.extend(naming(&steps, &["rxe1"]));
        assert_eq!(expected.len(), 4);
        assert_eq!(heard(&steps, only(&["a/b"])), expected);
    }
}
