//! How much memory the host and this process's cgroups can spare.
//!
//! Linux does not refuse an allocation that goes past either. It kills a process, and most likely
//! picks the embedder. So a manager with no [`Limit::Memory`](super::Limit::Memory) looks first.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::PAGE_SIZE;

/// After a look at the host, at most this many frames are given out without another: 16 MiB.
const MAX_CREDIT: u64 = 4096;
/// Other processes take memory too, so credit lasts only this long.
const CREDIT_LASTS: Duration = Duration::from_millis(100);

/// What one version of the memory controller calls things.
#[derive(Debug)]
struct Controller {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The lines of `memory.stat` that count what Linux would free before it killed.
    reclaimable: &'static [&'static str],
}

const VERSION_1: Controller = Controller {
    mount: "sys/fs/cgroup/memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file", "total_inactive_file"],
};

const VERSION_2: Controller = Controller {
    mount: "sys/fs/cgroup",
    limit: "memory.max",
    usage: "memory.current",
    reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
};

/// A cgroup that has a limit. Its files stay open, since a sandbox soon loses sight of them.
#[derive(Debug)]
struct Cgroup {
    controller: &'static Controller,
    limit: File,
    usage: File,
    stat: File,
}

impl Cgroup {
    /// The cgroup of this process and its ancestors, as far as they are mounted under `root`.
    fn all(root: &Path) -> Vec<Self> {
        let memberships = fs::read(root.join("proc/self/cgroup")).unwrap_or_default();
        let mut cgroups = Vec::new();
        for line in memberships.split(|&byte| byte == b'\n') {
            let fields: Vec<_> = line.splitn(3, |&byte| byte == b':').collect();
            let [_, names, [b'/', path @ ..]] = fields[..] else {
                continue;
            };
            let controller = if names.is_empty() {
                &VERSION_2
            } else if (names.split(|&byte| byte == b',')).any(|name| name == b"memory") {
                &VERSION_1
            } else {
                continue;
            };
            for ancestor in Path::new(OsStr::from_bytes(path)).ancestors() {
                let folder = root.join(controller.mount).join(ancestor);
                cgroups.extend(Self::open(controller, &folder));
            }
        }
        cgroups
    }

    fn open(controller: &'static Controller, folder: &Path) -> Option<Self> {
        let open = |name| File::open(folder.join(name)).ok();
        Some(Self {
            controller,
            limit: open(controller.limit)?,
            usage: open(controller.usage)?,
            stat: open("memory.stat")?,
        })
    }

    fn limit(&self) -> Option<u64> {
        read(&self.limit)?.trim().parse().ok()
    }

    /// The bytes that it can still give, unless it has lost its limit.
    fn room(&self) -> Option<u64> {
        let usage: u64 = read(&self.usage)?.trim().parse().ok()?;
        let reclaimable = sum_of(&read(&self.stat)?, self.controller.reclaimable)?;
        Some(less_margin(self.limit()?).saturating_sub(usage.saturating_sub(reclaimable)))
    }
}

/// The first 8 KiB of a file, which hold every figure that matters here.
fn read(file: &File) -> Option<String> {
    let mut text = vec![0; 8192];
    let len = file.read_at(&mut text, 0).ok()?;
    text.truncate(len);
    String::from_utf8(text).ok()
}

/// Adds up the numbers that follow `names` at the start of a line, if any of them is there.
fn sum_of(text: &str, names: &[&str]) -> Option<u64> {
    let values = text.lines().filter_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|name| names.contains(name))?;
        words.next()?.parse().ok()
    });
    values.reduce(u64::saturating_add)
}

/// Leaves room for the host's records of the frames, and for the embedder to report a failure.
fn less_margin(bytes: u64) -> u64 {
    (bytes - bytes / 64).saturating_sub(2 << 20)
}

/// Frames that may be given out with no new look at the host.
#[derive(Debug)]
struct Credit {
    frames: u64,
    since: Instant,
}

/// The memory of the host, and of the cgroups that limit this process.
#[derive(Debug)]
pub(super) struct Budget {
    capacity: u64,
    meminfo: Option<File>,
    cgroups: Vec<Cgroup>,
    credit: Mutex<Credit>,
    /// The frames of all [`Promise`]s. The host's figures may not show them yet.
    promised: AtomicU64,
}

/// What a refusal would cost the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Urgency {
    /// An errno at most, so it is refused when in doubt.
    CanFail,
    /// Its life, so only a full cgroup refuses it.
    MustNotFail,
}

/// Leave to have the host allocate some frames. Keep it until the host has.
#[derive(Debug)]
pub(super) struct Promise<'a> {
    pub(super) frames: u64,
    budget: &'a Budget,
}

impl Budget {
    pub(super) fn of_host() -> Self {
        let info = rustix::system::sysinfo();
        let units = u64::from(info.mem_unit);
        #[allow(clippy::useless_conversion, reason = "it is a C long")]
        Self::under(Path::new("/"), u64::from(info.totalram) * units)
    }

    fn under(root: &Path, host_bytes: u64) -> Self {
        let mut cgroups = Cgroup::all(root);
        cgroups.retain(|cgroup| cgroup.limit().is_some_and(|limit| limit < host_bytes));
        let limits = cgroups.iter().filter_map(Cgroup::limit);
        Self {
            capacity: less_margin(limits.fold(host_bytes, u64::min)) / PAGE_SIZE,
            meminfo: File::open(root.join("proc/meminfo")).ok(),
            cgroups,
            credit: Mutex::new(Credit {
                frames: 0,
                since: Instant::now(),
            }),
            promised: AtomicU64::new(0),
        }
    }

    /// The frames that would fit if nothing else used memory.
    pub(super) fn capacity(&self) -> u64 {
        self.capacity
    }

    /// Whether a cgroup limits this process, so that even a store is refused when it is full.
    pub(super) fn has_cgroup(&self) -> bool {
        !self.cgroups.is_empty()
    }

    /// Promises as many of `wanted` frames as can be spared just now.
    pub(super) fn promise(&self, wanted: u64, urgency: Urgency) -> Promise<'_> {
        let mut credit = self.credit.lock().unwrap_or_else(PoisonError::into_inner);
        let frames = if urgency == Urgency::MustNotFail && !self.has_cgroup() {
            wanted
        } else if wanted <= credit.frames && credit.since.elapsed() < CREDIT_LASTS {
            credit.frames -= wanted;
            wanted
        } else {
            // Before the host's figures, so that a copy which ends meanwhile is in one or both.
            let promised = self.promised.load(Relaxed);
            let rooms = self.cgroups.iter().filter_map(Cgroup::room);
            let in_cgroups = rooms.min().unwrap_or(u64::MAX) / PAGE_SIZE;
            let on_host = self.room_on_host().unwrap_or(u64::MAX) / PAGE_SIZE;
            let spare = in_cgroups.min(on_host).saturating_sub(promised);
            *credit = Credit {
                frames: (spare.saturating_sub(wanted) / 4).min(MAX_CREDIT),
                since: Instant::now(),
            };
            match urgency {
                Urgency::CanFail => wanted.min(spare),
                Urgency::MustNotFail => wanted.min(in_cgroups),
            }
        };
        self.promised.fetch_add(frames, Relaxed);
        Promise {
            frames,
            budget: self,
        }
    }

    fn room_on_host(&self) -> Option<u64> {
        let meminfo = read(self.meminfo.as_ref()?)?;
        let available = sum_of(&meminfo, &["MemAvailable:"])?;
        let swap = sum_of(&meminfo, &["SwapFree:"]).unwrap_or(0);
        Some(less_margin((available + swap) * 1024))
    }
}

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        self.budget.promised.fetch_sub(self.frames, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use pinfork_testkit::{TempDir, scratch};

    use super::*;

    const MIB: u64 = 1 << 20;
    const HOST: u64 = 1024 * MIB;

    fn tree(files: &[(&str, &str)]) -> TempDir {
        let root = scratch();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    fn mib_spared(budget: &Budget, urgency: Urgency) -> u64 {
        budget.promise(HOST / PAGE_SIZE, urgency).frames * PAGE_SIZE / MIB
    }

    #[test]
    fn an_ancestors_limit_counts_and_its_page_cache_is_room() {
        let root = tree(&[
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/job/memory.current", "0\n"),
            ("sys/fs/cgroup/pod/job/memory.stat", "active_file 0\n"),
            ("sys/fs/cgroup/pod/memory.max", "134217728\n"),
            ("sys/fs/cgroup/pod/memory.current", "134217728\n"),
            (
                "sys/fs/cgroup/pod/memory.stat",
                "file 134217728\ninactive_file 33554432\nactive_file 33554432\n",
            ),
        ]);
        let budget = Budget::under(root.path(), HOST);
        assert_eq!(budget.capacity() * PAGE_SIZE, 124 * MIB);
        assert_eq!(mib_spared(&budget, Urgency::CanFail), 60);

        let _other_fork = budget.promise(50 * MIB / PAGE_SIZE, Urgency::CanFail);
        assert_eq!(mib_spared(&budget, Urgency::CanFail), 10);
        assert_eq!(mib_spared(&budget, Urgency::MustNotFail), 60);
    }

    #[test]
    fn a_container_on_version_1_has_its_cgroup_at_the_mount() {
        let root = tree(&[
            ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/a:b\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "134217728\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "33554432\n"),
            ("sys/fs/cgroup/memory/memory.stat", "total_active_file 0\n"),
        ]);
        let budget = Budget::under(root.path(), HOST);
        assert_eq!(mib_spared(&budget, Urgency::CanFail), 92);
    }

    #[test]
    fn a_host_that_is_short_refuses_only_what_can_fail() {
        let root = tree(&[(
            "proc/meminfo",
            "MemAvailable: 65536 kB\nSwapFree: 65536 kB\n",
        )]);
        let budget = Budget::under(root.path(), HOST);
        assert_eq!(mib_spared(&budget, Urgency::CanFail), 124);
        assert_eq!(mib_spared(&budget, Urgency::MustNotFail), 1024);
    }
}
