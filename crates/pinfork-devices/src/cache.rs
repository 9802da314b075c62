//! A copy of the devices that is read again only when a request would see it stale.

use std::error::Error as _;
use std::time::{Duration, Instant};

use pinfork_nldev::{Command, Messages};
use pinfork_provider::Inventory;

use crate::{Detail, Error};

/// An answer is at most a second stale, with a margin for delivering it.
const MAX_AGE: Duration = Duration::from_millis(750);
/// How long resources stay in the copy after a request for them, so that its dump is not cut short.
const RESOURCES_KEPT: Duration = Duration::from_secs(10);

pub(crate) struct Cache {
    inventory: Inventory,
    detail: Detail,
    expires: Option<Instant>,
    /// As last read by themselves, which is all that `SYS_GET` needs to know if it is stale.
    settings: Option<Inventory>,
    settings_expire: Option<Instant>,
    resources_kept_until: Option<Instant>,
    is_failing: bool,
}

impl Cache {
    /// One that holds `inventory` until the first request.
    pub(crate) fn new(inventory: Inventory) -> Self {
        Self {
            inventory,
            detail: Detail::Settings,
            expires: None,
            settings: None,
            settings_expire: None,
            resources_kept_until: None,
            is_failing: false,
        }
    }

    pub(crate) fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    /// Makes any request read the devices.
    pub(crate) fn expire(&mut self) {
        (self.expires, self.settings, self.settings_expire) = (None, None, None);
    }

    /// Reads again if what `detail` covers is stale. Returns whether it read the devices.
    ///
    /// If the read fails, the devices stay as they were: an empty list would hide the cards.
    pub(crate) fn refresh(
        &mut self,
        detail: Detail,
        now: Instant,
        mut read: impl FnMut(Detail) -> Result<Inventory, Error>,
    ) -> bool {
        if detail == Detail::Resources {
            self.resources_kept_until = Some(now + RESOURCES_KEPT);
        }
        if detail == Detail::Settings {
            if Some(now) < self.settings_expire {
                return false;
            }
            self.settings_expire = Some(now + MAX_AGE);
            if self.settings.is_some() && read(detail).ok() == self.settings {
                return false;
            }
        } else if detail <= self.detail && Some(now) < self.expires {
            return false;
        }

        let result = self.read(now, read);
        if let (Err(error), false) = (&result, self.is_failing) {
            let cause = error.source().map(|cause| format!(": {cause}"));
            let cause = cause.unwrap_or_default();
            tracing::warn!(
                "cannot read the host's RDMA devices, so keeping the last: {error}{cause}"
            );
        }
        self.is_failing = result.is_err();
        !self.is_failing
    }

    pub(crate) fn read(
        &mut self,
        now: Instant,
        mut read: impl FnMut(Detail) -> Result<Inventory, Error>,
    ) -> Result<(), Error> {
        self.detail = match Some(now) < self.resources_kept_until {
            true => Detail::Resources,
            false => Detail::Devices,
        };
        let started = Instant::now();
        let both = read(Detail::Settings).and_then(|settings| Ok((settings, read(self.detail)?)));
        // Where reading is very slow, guests are left at least as much time as it takes.
        self.expires = Some(now + MAX_AGE.max(2 * started.elapsed()));
        self.settings_expire = self.expires;
        let (settings, inventory) = both?;
        (self.settings, self.inventory) = (Some(settings), inventory);
        Ok(())
    }
}

/// The most that any message in `request` can see.
pub(crate) fn detail_for(request: &[u8]) -> Detail {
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
    use pinfork_nldev::{Header, Writer};
    use pinfork_provider::Device;

    use super::*;
    use crate::QueryError;

    /// A cache of one device, and the kernel that has it. With no name, that does not answer.
    struct Fixture {
        cache: Cache,
        start: Instant,
        name: &'static str,
        exclusive: bool,
    }

    impl Fixture {
        fn unread() -> Self {
            Self {
                cache: Cache::new(Inventory::no_devices()),
                start: Instant::now(),
                name: "old",
                exclusive: false,
            }
        }

        fn read() -> Self {
            let mut fixture = Self::unread();
            fixture.ask(Command::GET, 0);
            fixture
        }

        /// The most that the kernel is asked for, when a guest sends `command` at that time.
        fn ask(&mut self, command: Command, milliseconds: u64) -> Option<Detail> {
            let (mut request, mut most) = (Vec::new(), None);
            Writer::message(&mut request, Header::request(command, 0, 1), |_| {}).unwrap();
            let now = self.start + Duration::from_millis(milliseconds);
            self.cache.refresh(detail_for(&request), now, |detail| {
                most = most.max(Some(detail));
                let device = (detail > Detail::Settings).then(|| Device::new(0, self.name));
                let inventory = Inventory::new(device);
                let inventory = inventory.or(Err(Error::Netlink(QueryError::Unfinished)))?;
                Ok(inventory.with_shared_netns(!self.exclusive))
            });
            most
        }

        fn name(&self) -> &str {
            self.cache.inventory().devices()[0].name()
        }
    }

    #[test]
    fn a_change_shows_within_a_second_and_what_is_fresh_is_not_read() {
        let mut host = Fixture::read();
        host.name = "new";
        assert_eq!(host.ask(Command::GET, 500), None);
        assert_eq!(host.ask(Command::GET, 1000), Some(Detail::Devices));
        assert_eq!(host.name(), "new");
    }

    #[test]
    fn the_fork_query_reads_devices_only_if_the_settings_changed() {
        let mut host = Fixture::read();
        assert_eq!(host.ask(Command::SYS_GET, 1000), Some(Detail::Settings));
        host.exclusive = true;
        assert_eq!(host.ask(Command::SYS_GET, 2000), Some(Detail::Devices));
        assert!(!host.cache.inventory().has_shared_netns());
    }

    #[test]
    fn resources_are_read_when_asked_for_and_for_a_while_after() {
        let mut host = Fixture::read();
        assert_eq!(host.ask(Command::RES_QP_GET, 0), Some(Detail::Resources));
        assert_eq!(host.ask(Command::GET, 5_000), Some(Detail::Resources));
        assert_eq!(host.ask(Command::GET, 20_000), Some(Detail::Devices));
    }

    #[test]
    fn a_failed_read_keeps_the_cards() {
        let mut host = Fixture::read();
        host.name = "";
        assert_eq!(host.ask(Command::GET, 1000), Some(Detail::Devices));
        assert_eq!(host.name(), "old");
    }

    #[test]
    fn what_is_unread_or_expired_is_read_by_any_request() {
        for command in [Command::SYS_GET, Command::GET, Command::STAT_GET] {
            let mut host = Fixture::unread();
            host.ask(command, 0);
            assert_eq!(host.name(), "old");
            host.name = "new";
            host.cache.expire();
            host.ask(command, 0);
            assert_eq!(host.name(), "new");
        }
    }
}
