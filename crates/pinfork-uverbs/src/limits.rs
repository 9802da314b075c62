//! The bounds on what one guest takes of the host.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pinfork_provider::Errno;

/// Something that a guest can use up, over all of its open devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Limit {
    /// Open devices and event files, each of which is a descriptor of this process: 512 unless
    /// set. Past it, `ENFILE`.
    Files,
    /// Protection domains, regions, windows, address handles, queues and mappings of queues: 65,536
    /// unless set. Past it, `ENOMEM`.
    Objects,
    /// Registered bytes, in whole pages of 4 KiB for each registration: 64 GiB unless set. Past
    /// it, `ENOMEM`.
    PinnedBytes,
    /// The inputs and outputs of one call: 128 KiB unless set. Past it, `E2BIG`.
    RequestBytes,
    /// Ids of `rdma_cm` and their multicast groups: 16,384 unless set. Past it, `ENOMEM`, and a
    /// peer's request is rejected.
    ConnectionIds,
    /// The backlogs of all listeners of `rdma_cm`, each of which is at most 1,024: 262,144 unless
    /// set. Past it, `ENOMEM`.
    Backlog,
}

/// One guest's limits and its use of them, both indexed by [`Limit`]. Clones share the use.
#[derive(Clone, Debug)]
pub(crate) struct Budget {
    limits: [u64; 6],
    used: Arc<[AtomicU64; 6]>,
}

impl Default for Budget {
    fn default() -> Self {
        Self {
            limits: [512, 1 << 16, 64 << 30, 128 << 10, 1 << 14, 1 << 18],
            used: Arc::default(),
        }
    }
}

impl Budget {
    pub(crate) fn set(&mut self, limit: Limit, value: u64) {
        self.limits[limit as usize] = value;
    }

    pub(crate) fn used(&self, limit: Limit) -> u64 {
        self.used[limit as usize].load(Ordering::Relaxed)
    }

    /// Fails if `total` is past the limit.
    pub(crate) fn allow(&self, limit: Limit, total: u64) -> Result<(), Errno> {
        if total > self.limits[limit as usize] {
            return Err(reached(limit));
        }
        Ok(())
    }

    pub(crate) fn charge(&self, limit: Limit, amount: u64) -> Result<Charge, Errno> {
        let most = self.limits[limit as usize];
        let add = |used: u64| used.checked_add(amount).filter(|&total| total <= most);
        self.used[limit as usize]
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, add)
            .map_err(|_| reached(limit))?;
        Ok(Charge {
            used: Arc::clone(&self.used),
            limit,
            amount,
        })
    }
}

fn reached(limit: Limit) -> Errno {
    tracing::debug!(?limit, "a guest reached a limit of the uverbs proxy");
    match limit {
        Limit::Files => Errno::ENFILE,
        Limit::Objects | Limit::PinnedBytes => Errno::ENOMEM,
        Limit::ConnectionIds | Limit::Backlog => Errno::ENOMEM,
        Limit::RequestBytes => Errno::E2BIG,
    }
}

/// A share of a limit, until it is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    used: Arc<[AtomicU64; 6]>,
    limit: Limit,
    amount: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used[self.limit as usize].fetch_sub(self.amount, Ordering::Relaxed);
    }
}
