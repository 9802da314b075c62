//! What a platform currently shows, so that it is only asked for changes.

use std::{fmt, io, mem};

use super::devices::DevicePages;
use super::runs::Runs;
use crate::manager::address::{Pages, addresses};
use crate::manager::{PAGE_SIZE, Platform, Protection};

/// The most runs of differing protection that are remembered. Past it the cache starts over.
const MAX_RUNS: usize = 1 << 15;

/// A platform, with the protection of each page that it maps. Taking access away never fails.
pub(super) struct Cache {
    platform: Box<dyn Platform>,
    shown: Runs<Protection>,
    /// The guest's addresses.
    usable: Pages,
    /// No part of the cache, and dropped after the platform.
    pub(super) devices: DevicePages,
}

impl Cache {
    pub(super) fn new(platform: Box<dyn Platform>, usable: Pages) -> Self {
        Self {
            platform,
            shown: Runs::default(),
            usable,
            devices: DevicePages::default(),
        }
    }

    pub(super) fn platform(&mut self) -> &mut dyn Platform {
        &mut *self.platform
    }

    /// Shows the frames from `frame` at `pages`, where the guest has just `faulted` or may soon.
    /// After an error, no frame at all is shown.
    pub(super) fn show(
        &mut self,
        pages: Pages,
        frame: u64,
        protection: Protection,
        faulted: bool,
    ) -> io::Result<()> {
        let all = |test: &dyn Fn(Protection) -> bool| {
            (self.shown.walk(pages.clone())).all(|(_, shown)| shown.is_some_and(test))
        };
        let done = if all(&|shown| shown == protection) {
            // If the guest faulted all the same, mapping again is the one thing that can help.
            !faulted
        } else {
            // The frames are the same, so the host can keep its page table entries.
            all(&|_| true) && self.protect(pages.clone(), protection)
        };
        match done {
            true => Ok(()),
            false => self.map(pages, frame, protection),
        }
    }

    fn map(&mut self, pages: Pages, frame: u64, protection: Protection) -> io::Result<()> {
        self.make_room();
        let mapped = self
            .platform
            .map(addresses(&pages), frame * PAGE_SIZE, protection);
        match mapped {
            Ok(()) => self.shown.set(pages, Some(protection)),
            Err(_) => self.clear(),
        }
        mapped
    }

    /// Changes the protection of `pages`, which are shown. Returns whether the platform could.
    fn protect(&mut self, pages: Pages, protection: Protection) -> bool {
        let changed = self.platform.protect(addresses(&pages), protection).is_ok();
        if changed {
            self.shown.set(pages, Some(protection));
            self.make_room();
        }
        changed
    }

    #[cfg(test)]
    pub(super) fn shows(&self, page: u64) -> bool {
        self.shown.at(page).is_some()
    }

    /// Notes that `pages` have new frames, for a caller that is about to [`show`](Self::show) them.
    pub(super) fn forget(&mut self, pages: Pages) {
        self.shown.set(pages, None);
    }

    pub(super) fn unmap(&mut self, pages: Pages) {
        self.restrict(pages, Protection::NONE);
    }

    /// Takes from `pages` whatever access `ceiling` does not allow.
    pub(super) fn restrict(&mut self, mut pages: Pages, ceiling: Protection) {
        loop {
            let excess = |(run, shown): (Pages, Option<Protection>)| {
                let shown = shown.filter(|&shown| !ceiling.contains(shown))?;
                Some((run, shown.within(ceiling)))
            };
            let Some((run, allowed)) = self.shown.walk(pages.clone()).find_map(excess) else {
                return self.make_room();
            };
            pages.start = run.end;
            if allowed != Protection::NONE && self.protect(run.clone(), allowed) {
                continue;
            }
            match self.platform.unmap(addresses(&run)) {
                Ok(()) => self.shown.set(run, None),
                Err(_) => self.clear(),
            }
        }
    }

    /// Removes all frames, and keeps device memory.
    pub(super) fn clear(&mut self) {
        match self.platform.devices().filter(|_| !self.devices.is_empty()) {
            Some(platform) => (self.devices.gaps(&self.usable))
                .for_each(|gap| platform.clear_range(addresses(&gap))),
            None => self.platform.clear(),
        }
        self.shown = Runs::default();
    }

    /// Removes everything, at exit. The platform and the device files are in what it returns.
    pub(super) fn close(&mut self) -> Self {
        self.platform.clear();
        mem::replace(self, Self::new(Box::new(()), self.usable.clone()))
    }

    fn make_room(&mut self) {
        if self.shown.len() > MAX_RUNS {
            self.clear();
        }
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.shown.fmt(f)
    }
}
