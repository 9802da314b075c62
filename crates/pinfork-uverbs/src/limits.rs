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
    /// Protection domains, regions, windows, address handles, queues, memberships of multicast
    /// groups, pages of doorbells and mappings: 65,536 unless set. Past it, `ENOMEM`.
    Objects,
    /// The guest's memory in regions and in mlx5's queues, in whole pages of 4 KiB for each pin:
    /// 64 GiB unless set. Past it, `ENOMEM`.
    PinnedBytes,
    /// The host kernel's memory in the queues that rxe and efa allocate, until each is both
    /// destroyed and unmapped: 512 MiB unless set. Past it, `ENOMEM`.
    QueueBytes,
    /// Registered bytes of dma-bufs, whose page lists take the host's memory: 2 TiB unless set.
    /// Past it, `ENOMEM`.
    DmaBufBytes,
    /// The inputs and outputs of one call: 128 KiB unless set. Past it, `E2BIG`.
    RequestBytes,
    /// Ids of `rdma_cm` and their multicast groups: 16,384 unless set. Past it, `ENOMEM`, and a
    /// peer's request is rejected.
    ConnectionIds,
    /// The backlogs of all listeners of `rdma_cm`, each of which is at most 1,024: 262,144 unless
    /// set. Past it, `ENOMEM`.
    Backlog,
}

/// Each limit's default.
const DEFAULTS: [(Limit, u64); 8] = [
    (Limit::Files, 512),
    (Limit::Objects, 1 << 16),
    (Limit::PinnedBytes, 64 << 30),
    (Limit::QueueBytes, 512 << 20),
    (Limit::DmaBufBytes, 2 << 40),
    (Limit::RequestBytes, 128 << 10),
    (Limit::ConnectionIds, 1 << 14),
    (Limit::Backlog, 1 << 18),
];

type Usage = [AtomicU64; DEFAULTS.len()];

/// One guest's limits and its use of them, both indexed by [`Limit`]. Clones share the use.
#[derive(Clone, Debug)]
pub(crate) struct Budget {
    limits: [u64; DEFAULTS.len()],
    used: Arc<Usage>,
}

impl Default for Budget {
    fn default() -> Self {
        let mut limits = [0; DEFAULTS.len()];
        for (limit, default) in DEFAULTS {
            limits[limit as usize] = default;
        }
        Self {
            limits,
            used: Arc::default(),
        }
    }
}

impl Budget {
    pub(crate) fn set(&mut self, limit: Limit, value: u64) {
        self.limits[limit as usize] = value;
    }

    pub(crate) fn limit(&self, limit: Limit) -> u64 {
        self.limits[limit as usize]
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
        Limit::Objects | Limit::PinnedBytes | Limit::QueueBytes | Limit::DmaBufBytes => {
            Errno::ENOMEM
        }
        Limit::ConnectionIds | Limit::Backlog => Errno::ENOMEM,
        Limit::RequestBytes => Errno::E2BIG,
    }
}

/// A share of a limit, until it is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    used: Arc<Usage>,
    limit: Limit,
    amount: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used[self.limit as usize].fetch_sub(self.amount, Ordering::Relaxed);
    }
}
