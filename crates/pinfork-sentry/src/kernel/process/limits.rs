//! Resource limits. Those on descriptors, tasks, the stack and locked memory have an effect.

use rustix::process::{Resource, getrlimit};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::MAX_TASKS;
use crate::kernel::Task;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::MAX_DESCRIPTORS;

const COUNT: usize = libc::RLIMIT_RTTIME as usize + 1;
const DEFAULT_STACK: u64 = 8 << 20;
/// What `select` can take, which is why systems start a program with this soft limit.
const DEFAULT_DESCRIPTORS: u64 = libc::FD_SETSIZE as u64;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Limit {
    soft: u64,
    hard: u64,
}

/// Indexed by `RLIMIT_*`.
#[derive(Clone, Copy)]
pub(in crate::kernel) struct Limits([Limit; COUNT]);

impl Limits {
    /// The first process's. If the host charges its pins to the sentry, it has that memlock limit.
    pub(super) fn first(pins_on_host: bool) -> Self {
        let of_sentry = |resource| getrlimit(resource).current.unwrap_or(libc::RLIM_INFINITY);
        let descriptors = of_sentry(Resource::Nofile).min(MAX_DESCRIPTORS as u64);
        let memlock = of_sentry(Resource::Memlock);
        Self(std::array::from_fn(|resource| {
            let (soft, hard) = match resource.try_into() {
                Ok(libc::RLIMIT_STACK) => (DEFAULT_STACK, libc::RLIM_INFINITY),
                Ok(libc::RLIMIT_CORE) => (0, libc::RLIM_INFINITY),
                Ok(libc::RLIMIT_NPROC) => (MAX_TASKS as u64, MAX_TASKS as u64),
                Ok(libc::RLIMIT_NOFILE) => (descriptors.min(DEFAULT_DESCRIPTORS), descriptors),
                Ok(libc::RLIMIT_MEMLOCK) if pins_on_host => (memlock, memlock),
                _ => (libc::RLIM_INFINITY, libc::RLIM_INFINITY),
            };
            Limit { soft, hard }
        }))
    }

    pub(in crate::kernel) fn soft(&self, resource: u32) -> u64 {
        self.0[resource as usize].soft
    }

    /// The memlock limit as the manager takes it.
    pub(super) fn memlock(&self) -> Option<u64> {
        Some(self.soft(libc::RLIMIT_MEMLOCK)).filter(|&limit| limit != libc::RLIM_INFINITY)
    }
}

impl Task {
    pub(in crate::kernel) fn limit(&self, resource: u32) -> u64 {
        self.with_process(|process| process.limits.soft(resource))
    }

    pub(in crate::kernel) fn prlimit(
        &self,
        pid: i32,
        resource: u32,
        new_at: u64,
        old_at: u64,
    ) -> Result {
        let new = self.read_if_given::<Limit>(new_at)?;
        let mut table = self.kernel.table.lock();
        let (pid, process) = table.named(pid, self.pid)?;
        let limit = process
            .limits
            .0
            .get_mut(resource as usize)
            .ok_or(Errno::EINVAL)?;
        let old = *limit;
        if let Some(new) = new {
            require(new.soft <= new.hard, Errno::EINVAL)?;
            require(new.hard <= old.hard, Errno::EPERM)?;
            *limit = new;
        }
        let memlock = process.limits.memlock();
        drop(table);
        if new.is_some()
            && resource == libc::RLIMIT_MEMLOCK
            && let Some(resources) = self.kernel.resources_of(pid)
        {
            resources.memory.space().set_memlock_limit(memlock)?;
        }
        self.write_if_asked(old_at, &old)
    }
}
