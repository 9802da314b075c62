//! Questions about the machine, the user and the caller, and the few settings of a thread.

use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;
use rustix::process::getgroups;
use rustix::rand::{GetRandomFlags, getrandom};
use zerocopy::{Immutable, IntoBytes};

use super::Task;
use super::abi::{Usage, int, size};
use super::errno::{Errno, Result, require};
use super::file::CHUNK_LEN;
use super::process::NAME_LEN;
use super::signal::LAST_SIGNAL;
use crate::stub::{GUEST_ADDRESSES, HostThread};

/// Linux's `USER_HZ`.
const TICKS_PER_SECOND: u32 = 100;
const ARCH_SET_FS: i32 = 0x1002;
const ARCH_GET_FS: i32 = 0x1003;
const LINUX_CAPABILITY_VERSION_3: u32 = 0x2008_0522;
/// Of each field of a `struct utsname`.
const UTS_LEN: usize = 65;

/// `struct sysinfo`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct SystemInfo {
    uptime: i64,
    loads: [u64; 3],
    /// In all, free, shared and in buffers.
    memory: [u64; 4],
    swap: [u64; 2],
    processes: u64,
    high_memory: [u64; 2],
    unit: u64,
}

pub(super) fn ticks(time: Duration) -> u64 {
    time.saturating_mul(TICKS_PER_SECOND).as_secs()
}

impl Task {
    pub(super) fn uname(&self, answer_at: u64) -> Result {
        let host = rustix::system::uname();
        let fields = if self.kernel.settings.shares_host {
            [
                host.sysname(),
                host.nodename(),
                host.release(),
                host.version(),
                host.machine(),
                host.domainname(),
            ]
        } else {
            // The release is the one whose behaviour the sentry follows.
            [
                c"Linux",
                c"sentry",
                c"6.12.0",
                c"#1 pinfork-sentry",
                c"x86_64",
                c"(none)",
            ]
        };
        let mut answer = [[0u8; UTS_LEN]; 6];
        for (to, field) in answer.iter_mut().zip(fields) {
            to[..field.count_bytes()].copy_from_slice(field.to_bytes());
        }
        self.write(answer_at, &answer)
    }

    pub(super) fn sysinfo(&self, answer_at: u64) -> Result {
        let host = rustix::system::sysinfo();
        let answer = SystemInfo {
            uptime: host.uptime,
            memory: [host.totalram, host.freeram, 0, 0],
            processes: self.kernel.table.lock().threads.len() as u64,
            unit: host.mem_unit.into(),
            ..SystemInfo::default()
        };
        self.write(answer_at, &answer)
    }

    pub(super) fn getrandom(&self, buffer_at: u64, len: u64) -> Result {
        let mut bytes = vec![0u8; size(len).min(CHUNK_LEN)];
        let len = getrandom(&mut bytes[..], GetRandomFlags::empty())?;
        self.write(buffer_at, &bytes[..len])?;
        Ok(len as u64)
    }

    /// `getresuid` and `getresgid`.
    pub(super) fn report_ids(&self, id: u32, answers_at: [u64; 3]) -> Result {
        answers_at
            .into_iter()
            .try_fold(0, |_, address| self.write(address, &id))
    }

    /// `setuid` and its relatives. A guest can only become who it is.
    pub(super) fn keep_ids(&self, id: u32, wanted: &[u64]) -> Result {
        let is_same = |&wanted: &u64| [-1, id.cast_signed()].contains(&int(wanted));
        require(wanted.iter().all(is_same), Errno::EPERM).map(|()| 0)
    }

    pub(super) fn getgroups(&self, room: i32, list_at: u64) -> Result {
        let groups: Vec<u32> = getgroups()?
            .into_iter()
            .map(|group| group.as_raw())
            .collect();
        if room != 0 {
            require(
                usize::try_from(room).is_ok_and(|room| room >= groups.len()),
                Errno::EINVAL,
            )?;
            self.write(list_at, &groups[..])?;
        }
        Ok(groups.len() as u64)
    }

    /// A guest has no capability.
    pub(super) fn capget(&self, header_at: u64, sets_at: u64) -> Result {
        if self.read::<u32>(header_at)? != LINUX_CAPABILITY_VERSION_3 {
            self.write(header_at, &LINUX_CAPABILITY_VERSION_3)?;
            require(sets_at == 0, Errno::EINVAL)?;
        }
        self.write_if_asked(sets_at, &[[0u32; 3]; 2])
    }

    pub(super) fn getrusage(&self, who: i32, answer_at: u64) -> Result {
        let time = match who {
            libc::RUSAGE_SELF => self.read_clock(libc::CLOCK_PROCESS_CPUTIME_ID)?,
            libc::RUSAGE_THREAD => self.read_clock(libc::CLOCK_THREAD_CPUTIME_ID)?,
            libc::RUSAGE_CHILDREN => self.with_process(|process| process.children_cpu_time),
            _ => return Err(Errno::EINVAL),
        };
        self.write(answer_at, &Usage::from(time))
    }

    pub(super) fn times(&self, answer_at: u64) -> Result {
        let own = self.read_clock(libc::CLOCK_PROCESS_CPUTIME_ID)?;
        let children = self.with_process(|process| process.children_cpu_time);
        self.write_if_asked(answer_at, &[ticks(own), 0, ticks(children), 0])?;
        self.read_clock(libc::CLOCK_MONOTONIC).map(ticks)
    }

    /// The host's thread for the one that a call names, where 0 is the caller.
    fn host_thread(&self, tid: i32) -> Result<HostThread> {
        let tid = if tid == 0 {
            self.tid
        } else {
            tid.cast_unsigned()
        };
        Ok(self
            .kernel
            .table
            .lock()
            .threads
            .get(&tid)
            .ok_or(Errno::ESRCH)?
            .host)
    }

    pub(super) fn sched_getaffinity(&self, tid: i32, room: u32, mask_at: u64) -> Result {
        let set = self.cpu.affinity(self.host_thread(tid)?)?;
        let mut mask = vec![0u8; CpuSet::count() / 8];
        for cpu in (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)) {
            mask[cpu / 8] |= 1 << (cpu % 8);
        }
        let used = mask.iter().rposition(|&byte| byte != 0).unwrap_or(0) + 1;
        let room = room as usize;
        require(
            room >= used && room.is_multiple_of(size_of::<u64>()),
            Errno::EINVAL,
        )?;
        mask.truncate(used.next_multiple_of(size_of::<u64>()));
        self.write(mask_at, &mask[..])?;
        Ok(mask.len() as u64)
    }

    /// A guest gets no CPU that the sentry has not.
    pub(super) fn sched_setaffinity(&self, tid: i32, len: u32, mask_at: u64) -> Result {
        let mask = self.read_bytes(mask_at, (len as usize).min(CpuSet::count() / 8))?;
        let (allowed, mut set) = (sched_getaffinity(Pid::this())?, CpuSet::new());
        for cpu in (0..mask.len() * 8).filter(|&cpu| mask[cpu / 8] >> (cpu % 8) & 1 != 0) {
            if allowed.is_set(cpu)? {
                set.set(cpu)?;
            }
        }
        self.cpu.set_affinity(self.host_thread(tid)?, &set)?;
        Ok(0)
    }

    /// The calls about scheduling: every thread has the default policy, whose one priority is 0.
    pub(super) fn default_scheduling(&self, tid: i32, priority_at: u64) -> Result {
        self.host_thread(tid)?;
        self.write_if_asked(priority_at, &0i32)
    }

    pub(super) fn getcpu(&self, cpu_at: u64, node_at: u64) -> Result {
        self.write_if_asked(cpu_at, &int(nix::sched::sched_getcpu()? as u64))?;
        self.write_if_asked(node_at, &0u32)
    }

    pub(super) fn prctl(&self, option: i32, argument: u64) -> Result {
        match option {
            libc::PR_SET_NAME => {
                let mut name = [0; NAME_LEN];
                for (offset, byte) in (0..).zip(&mut name[..NAME_LEN - 1]) {
                    *byte = self.read(argument.wrapping_add(offset))?;
                    if *byte == 0 {
                        break;
                    }
                }
                self.with_thread(|thread| thread.name = name);
                Ok(0)
            }
            libc::PR_GET_NAME => self.write(argument, &self.with_thread(|thread| thread.name)),
            libc::PR_SET_PDEATHSIG if argument <= LAST_SIGNAL as u64 => {
                self.with_process(|process| process.parent_death_signal = int(argument));
                Ok(0)
            }
            libc::PR_GET_PDEATHSIG => self.write(
                argument,
                &self.with_process(|process| process.parent_death_signal),
            ),
            libc::PR_GET_DUMPABLE | libc::PR_GET_NO_NEW_PRIVS => Ok(1),
            // No program gains a privilege here, and any process may read another's memory.
            libc::PR_SET_NO_NEW_PRIVS | libc::PR_SET_PTRACER | libc::PR_SET_DUMPABLE => Ok(0),
            _ => Err(Errno::EINVAL),
        }
    }

    pub(super) fn arch_prctl(&mut self, option: i32, argument: u64) -> Result {
        match option {
            ARCH_SET_FS => {
                require(argument < GUEST_ADDRESSES.end.get(), Errno::EPERM)?;
                self.registers.fs_base = argument;
                Ok(0)
            }
            ARCH_GET_FS => self.write(argument, &self.registers.fs_base),
            _ => Err(Errno::EINVAL),
        }
    }
}
