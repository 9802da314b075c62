//! The system calls that send, block and wait for signals.

use super::{Action, Info, LAST_SIGNAL, Mask};
use crate::kernel::Task;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::process::Id;
use crate::kernel::wait::deadline;

fn check_mask_len(len: u64) -> Result<()> {
    require(len == size_of::<Mask>() as u64, Errno::EINVAL)
}

/// Signal 0 only asks whether the target exists.
fn check_signal(signal: i32) -> Result<()> {
    require((0..=LAST_SIGNAL).contains(&signal), Errno::EINVAL)
}

impl Task {
    pub(in crate::kernel) fn sigaction(
        &self,
        signal: i32,
        new_at: u64,
        old_at: u64,
        mask_len: u64,
    ) -> Result {
        check_mask_len(mask_len)?;
        let new = self.read_if_given::<Action>(new_at)?;
        require((1..=LAST_SIGNAL).contains(&signal), Errno::EINVAL)?;
        require(
            new.is_none() || !Mask::UNBLOCKABLE.contains(signal),
            Errno::EINVAL,
        )?;
        let mut table = self.kernel.table.lock();
        let signals = &mut table.process(self.pid).signals;
        let old = signals.action(signal);
        if let Some(new) = new {
            signals.set_action(signal, new);
            if new.ignores(signal) {
                table.discard(self.pid, Mask::of(&[signal]));
            }
        }
        drop(table);
        self.write_if_asked(old_at, &old)
    }

    pub(in crate::kernel) fn sigprocmask(
        &self,
        how: i32,
        new_at: u64,
        old_at: u64,
        mask_len: u64,
    ) -> Result {
        check_mask_len(mask_len)?;
        let old = self.with_thread(|thread| thread.mask);
        if let Some(given) = self.read_if_given(new_at)? {
            self.set_mask(match how {
                libc::SIG_BLOCK => old | given,
                libc::SIG_UNBLOCK => old & !given,
                libc::SIG_SETMASK => given,
                _ => return Err(Errno::EINVAL),
            });
        }
        self.write_if_asked(old_at, &old)
    }

    pub(in crate::kernel) fn sigpending(&self, set_at: u64) -> Result {
        let shared = self.with_process(|process| process.signals.pending.signals());
        let pending = self.with_thread(|thread| (thread.pending.signals() | shared) & thread.mask);
        self.write(set_at, &pending)
    }

    /// Sets the mask that a call such as `ppoll` waits with, if it has one. The old one is back when
    /// the guest runs on, or when the handler that interrupts the call returns.
    pub(in crate::kernel) fn wait_with_mask(&self, mask_at: u64, mask_len: u64) -> Result<()> {
        if let Some(mask) = self.read_if_given(mask_at)? {
            check_mask_len(mask_len)?;
            self.saved_mask.set(Some(self.set_mask(mask)));
        }
        Ok(())
    }

    pub(in crate::kernel) fn pause(&self) -> Result {
        let woken = self.wait_for(&[], None, || Err(Errno::EAGAIN));
        woken.map_err(Errno::never_restarted)
    }

    pub(in crate::kernel) fn sigsuspend(&self, mask_at: u64, mask_len: u64) -> Result {
        require(mask_at != 0, Errno::EFAULT)?;
        self.wait_with_mask(mask_at, mask_len)?;
        self.pause()
    }

    pub(in crate::kernel) fn sigtimedwait(
        &self,
        set_at: u64,
        info_at: u64,
        timeout_at: u64,
        mask_len: u64,
    ) -> Result {
        check_mask_len(mask_len)?;
        let wanted = self.read::<Mask>(set_at)? & !Mask::UNBLOCKABLE;
        let deadline = deadline(self.read_timeout(timeout_at)?);
        self.with_thread(|thread| thread.awaited = wanted);
        let take = || {
            self.kernel
                .table
                .lock()
                .dequeue(self.tid, wanted)
                .ok_or(Errno::EAGAIN)
        };
        let taken = self.wait_for(&[], deadline, take);
        let mask = self.with_thread(|thread| {
            thread.awaited = Mask::EMPTY;
            thread.mask
        });
        // More of them may be pending, for this thread or for another.
        self.set_mask(mask);
        let info = taken.map_err(Errno::never_restarted)?;
        self.write_if_asked(info_at, &info)?;
        Ok(info.signal.unsigned_abs().into())
    }

    pub(in crate::kernel) fn kill(&self, target: i32, signal: i32) -> Result {
        check_signal(signal)?;
        let mut table = self.kernel.table.lock();
        let own_group = table.process(self.pid).group;
        let id = target.unsigned_abs();
        // As on Linux, a thread's id names its process.
        let named = table.threads.get(&id).map_or(id, |thread| thread.pid);
        let targets = table
            .processes
            .iter()
            .filter(|&(&pid, process)| match target {
                1.. => pid == named,
                0 => process.group == own_group,
                -1 => pid != self.pid,
                _ => process.group == id,
            });
        let targets: Vec<Id> = targets.map(|(&pid, _)| pid).collect();
        require(!targets.is_empty(), Errno::ESRCH)?;
        for pid in targets.into_iter().filter(|_| signal != 0) {
            table.signal_process(pid, Info::from_process(signal, libc::SI_USER, self.pid));
        }
        Ok(0)
    }

    /// `tgkill`, and with no `pid` `tkill`.
    pub(in crate::kernel) fn kill_thread(&self, pid: Option<i32>, tid: i32, signal: i32) -> Result {
        self.send_to_thread(
            pid,
            tid,
            Info::from_process(signal, libc::SI_TKILL, self.pid),
        )
    }

    fn send_to_thread(&self, pid: Option<i32>, tid: i32, info: Info) -> Result {
        check_signal(info.signal)?;
        require(tid > 0 && pid.is_none_or(|pid| pid > 0), Errno::EINVAL)?;
        let mut table = self.kernel.table.lock();
        let thread = table.threads.get(&tid.unsigned_abs()).ok_or(Errno::ESRCH)?;
        require(
            pid.is_none_or(|pid| pid.unsigned_abs() == thread.pid),
            Errno::ESRCH,
        )?;
        require(
            info.signal == 0 || table.signal_thread(tid.unsigned_abs(), info),
            Errno::EAGAIN,
        )?;
        Ok(0)
    }

    /// `rt_sigqueueinfo`, and with a `tid` `rt_tgsigqueueinfo`.
    pub(in crate::kernel) fn queue_signal(
        &self,
        pid: i32,
        tid: Option<i32>,
        signal: i32,
        info_at: u64,
    ) -> Result {
        let info = Info {
            signal,
            ..self.read(info_at)?
        };
        let poses_as_kernel = info.code >= 0 || info.code == libc::SI_TKILL;
        require(
            !poses_as_kernel || pid.cast_unsigned() == self.pid,
            Errno::EPERM,
        )?;
        if let Some(tid) = tid {
            return self.send_to_thread(Some(pid), tid, info);
        }
        check_signal(signal)?;
        let mut table = self.kernel.table.lock();
        require(
            table.processes.contains_key(&pid.cast_unsigned()),
            Errno::ESRCH,
        )?;
        require(
            signal == 0 || table.signal_process(pid.cast_unsigned(), info),
            Errno::EAGAIN,
        )?;
        Ok(0)
    }
}
