//! A copy of some devices that is read again only when a request would see it stale.

use std::time::{Duration, Instant};

use anyhow::Result;
use pinfork_nldev::{Command, Messages};
use pinfork_provider::{Detail, Inventory};

/// An answer is at most a second stale, with a margin for delivering it.
const MAX_AGE: Duration = Duration::from_millis(750);
/// How long resources stay mirrored after a request for them, so that its dump is not cut short.
const RESOURCES_KEPT: Duration = Duration::from_secs(10);

/// Something that has devices.
pub(super) trait Original {
    fn read(&mut self, detail: Detail) -> Result<Inventory>;
}

pub(super) struct Mirror<O> {
    original: O,
    inventory: Inventory,
    detail: Detail,
    expires: Option<Instant>,
    /// As last read by themselves, which is all that `SYS_GET` needs to know if it is stale.
    settings: Option<Inventory>,
    settings_expire: Option<Instant>,
    resources_kept_until: Option<Instant>,
    is_failing: bool,
}

impl<O: Original> Mirror<O> {
    /// A mirror that is empty until the first request.
    pub(super) fn unread(original: O) -> Self {
        Self {
            original,
            inventory: Inventory::default(),
            detail: Detail::Settings,
            expires: None,
            settings: None,
            settings_expire: None,
            resources_kept_until: None,
            is_failing: false,
        }
    }

    pub(super) fn read(original: O, now: Instant) -> Result<Self> {
        let mut mirror = Self::unread(original);
        mirror.update(Detail::Devices, now)?;
        Ok(mirror)
    }

    pub(super) fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    /// Reads again what `request` can see, if that is stale. Returns whether it read the devices.
    ///
    /// If the read fails, the devices stay as they were: an empty list would hide the cards.
    pub(super) fn refresh(&mut self, request: &[u8], now: Instant) -> bool {
        let is_before = |time: Option<Instant>| time.is_some_and(|time| now < time);
        let mut detail = detail_for(request);
        if detail == Detail::Resources {
            self.resources_kept_until = Some(now + RESOURCES_KEPT);
        }
        if detail == Detail::Settings {
            if is_before(self.settings_expire) {
                return false;
            }
            self.settings_expire = Some(now + MAX_AGE);
            if self.settings.is_some() && self.original.read(detail).ok() == self.settings {
                return false;
            }
        } else if detail <= self.detail && is_before(self.expires) {
            return false;
        }
        detail = if is_before(self.resources_kept_until) {
            Detail::Resources
        } else {
            Detail::Devices
        };

        let result = self.update(detail, now);
        if let (Err(error), false) = (&result, self.is_failing) {
            tracing::warn!("cannot read the host's RDMA devices, so keeping the last: {error:#}");
        }
        self.is_failing = result.is_err();
        !self.is_failing
    }

    fn update(&mut self, detail: Detail, now: Instant) -> Result<()> {
        let started = Instant::now();
        let read = (self.original.read(Detail::Settings))
            .and_then(|settings| Ok((settings, self.original.read(detail)?)));
        // Where reading is very slow, guests are left at least as much time as it takes.
        self.expires = Some(now + MAX_AGE.max(2 * started.elapsed()));
        self.settings_expire = self.expires;
        self.detail = detail;
        let (settings, inventory) = read?;
        self.settings = Some(settings);
        self.inventory = inventory;
        Ok(())
    }
}

/// The most that any message in `request` can see.
fn detail_for(request: &[u8]) -> Detail {
    let details = Messages::new(request).map(|message| match message.header().command() {
        Some(Command::GET | Command::PORT_GET | Command::GET_CHARDEV) => Detail::Devices,
        Some(Command::SYS_GET) | None => Detail::Settings,
        Some(command) if command.needs_admin() || command.name().is_none() => Detail::Settings,
        Some(_) => Detail::Resources,
    });
    details.max().unwrap_or(Detail::Devices)
}

#[cfg(test)]
mod tests {
    use anyhow::bail;
    use pinfork_nldev::{Header, Writer};
    use pinfork_provider::Device;

    use super::*;

    #[derive(Default)]
    struct Fake {
        name: &'static str,
        exclusive: bool,
        reads: Vec<Detail>,
    }

    impl Original for Fake {
        fn read(&mut self, detail: Detail) -> Result<Inventory> {
            self.reads.push(detail);
            if self.name.is_empty() {
                bail!("no answer");
            }
            let device = (detail > Detail::Settings).then(|| Device::new(0, self.name));
            Ok(Inventory::new(device)?.with_shared_netns(!self.exclusive))
        }
    }

    fn request(command: Command) -> Vec<u8> {
        let mut bytes = Vec::new();
        Writer::message(&mut bytes, Header::request(command, 0, 1), |_| {}).unwrap();
        bytes
    }

    fn mirror() -> (Mirror<Fake>, Instant) {
        let now = Instant::now();
        let mut mirror = Mirror::read(
            Fake {
                name: "old",
                ..Fake::default()
            },
            now,
        )
        .unwrap();
        mirror.original.reads.clear();
        (mirror, now)
    }

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn a_change_shows_within_a_second_and_a_fresh_mirror_is_not_read() {
        let (mut mirror, now) = mirror();
        mirror.original.name = "new";
        assert!(!mirror.refresh(&request(Command::GET), now + SECOND / 2));
        assert_eq!(mirror.original.reads, []);
        assert!(mirror.refresh(&request(Command::GET), now + SECOND));
        assert_eq!(mirror.inventory().devices()[0].name(), "new");
    }

    #[test]
    fn the_fork_query_reads_devices_only_if_the_settings_changed() {
        let (mut mirror, now) = mirror();
        assert!(!mirror.refresh(&request(Command::SYS_GET), now + SECOND));
        assert_eq!(mirror.original.reads, [Detail::Settings]);
        mirror.original.exclusive = true;
        assert!(mirror.refresh(&request(Command::SYS_GET), now + 2 * SECOND));
        assert!(!mirror.inventory().has_shared_netns());
        assert_eq!(mirror.inventory().devices().len(), 1);
    }

    #[test]
    fn resources_are_read_when_asked_for_and_for_a_while_after() {
        let (mut mirror, now) = mirror();
        for (command, seconds, expected) in [
            (Command::RES_QP_GET, 0, Detail::Resources),
            (Command::GET, 5, Detail::Resources),
            (Command::GET, 20, Detail::Devices),
        ] {
            mirror.refresh(&request(command), now + seconds * SECOND);
            assert_eq!(mirror.original.reads.pop(), Some(expected));
        }
    }

    #[test]
    fn a_failed_read_keeps_the_cards() {
        let (mut mirror, now) = mirror();
        mirror.original.name = "";
        assert!(!mirror.refresh(&request(Command::GET), now + SECOND));
        assert_eq!(mirror.inventory().devices()[0].name(), "old");
    }

    #[test]
    fn an_unread_mirror_is_read_by_any_request() {
        for command in [Command::SYS_GET, Command::GET, Command::STAT_GET] {
            let mut mirror = Mirror::unread(Fake {
                name: "card",
                ..Fake::default()
            });
            assert!(mirror.refresh(&request(command), Instant::now()));
            assert_eq!(mirror.inventory().devices().len(), 1);
        }
    }
}
