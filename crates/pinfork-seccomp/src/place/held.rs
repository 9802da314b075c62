//! A guest's thread, held with ptrace at the end of a trapped call and made to run calls of ours.

use std::os::fd::RawFd;

use nix::errno::Errno;
use nix::unistd::Pid;

use super::sys::{self, Change, Registers};
use crate::notification::{Ending, Notification};
use crate::procfs::Procfs;

/// Dropping it lets the thread go. If we die first, Linux kills its process, which could otherwise
/// go on with our registers.
///
/// An error from any method means that the thread was killed.
pub(super) struct HeldThread<'a> {
    procfs: &'a Procfs,
    id: Pid,
    /// As they are to be when the trapped call has returned, apart from its result.
    registers: Registers,
    /// The signals that it had blocked, while we block them all.
    own_mask: Option<u64>,
    /// One that it was about to take when it stopped, or 0.
    owed_signal: i32,
    is_gone: bool,
}

impl<'a> HeldThread<'a> {
    /// Becomes its tracer. It does not stop yet.
    pub(super) fn seize(procfs: &'a Procfs, id: Pid) -> nix::Result<Self> {
        // Another thread of ours that waits for this child would be told of the stops in our place.
        if !procfs.is_only_thread(Pid::this()) && procfs.leads_our_child(id) {
            return Err(Errno::EBUSY);
        }
        sys::seize(id)?;
        Ok(Self {
            procfs,
            id,
            registers: Registers::zeroed(),
            own_mask: None,
            owed_signal: 0,
            is_gone: false,
        })
    }

    pub(super) fn id(&self) -> Pid {
        self.id
    }

    /// Ends the wait in `notification`, and stops the thread before it runs any of its own code.
    /// Returns false if a signal had taken it out of that call before it was seized.
    pub(super) fn stop_in(
        &mut self,
        notification: &Notification<'_>,
        added: nix::Result<RawFd>,
    ) -> nix::Result<bool> {
        // A signal that comes after the seizing stops the thread, still in the call.
        let is_in_call = added.is_ok() || notification.still_waits();
        sys::interrupt(self.id)?;
        notification.finish(added.map(Ending::descriptor));
        self.wait()?;
        if is_in_call {
            // Linux may have begun to restart the call.
            let registers = Registers::of(self.id)?;
            self.registers = registers.going_on_at(notification.instruction_pointer());
        }
        Ok(is_in_call)
    }

    /// Has the thread make a system call, and returns that call's own result.
    pub(super) fn call(
        &mut self,
        number: libc::c_long,
        arguments: [i32; 3],
    ) -> nix::Result<nix::Result<i32>> {
        // No handler may run meanwhile. Linux queues a blocked signal again when we pass it on.
        if self.own_mask.is_none() {
            self.own_mask = Some(sys::signal_mask(self.id)?);
            sys::set_signal_mask(self.id, u64::MAX)?;
        }
        self.registers.calling(number, arguments).give_to(self.id)?;
        for _entry_and_exit in 0..2 {
            loop {
                sys::run_to_next_stop(self.id, std::mem::take(&mut self.owed_signal))?;
                if self.wait()? == Change::AtSystemCall {
                    break;
                }
            }
        }
        Ok(match Registers::of(self.id)?.result() {
            value @ 0.. => Ok(value),
            negated => Err(Errno::from_raw(-negated)),
        })
    }

    /// Lets the thread go on as if the trapped call had given `result`.
    pub(super) fn return_from_call(self, result: nix::Result<RawFd>) -> nix::Result<()> {
        let value = result.unwrap_or_else(|errno| -(errno as i32));
        self.registers.returning(value).give_to(self.id)?;
        match self.own_mask {
            Some(mask) => sys::set_signal_mask(self.id, mask),
            None => Ok(()),
        }
    }

    /// Waits until it stops.
    fn wait(&mut self) -> nix::Result<Change> {
        match sys::next_change(self.id) {
            Ok(Change::Ended) => {
                // A parent learns of the end only after the tracer. If we are both, our embedder does.
                if !self.procfs.leads_our_child(self.id) {
                    sys::reap(self.id);
                }
            }
            Ok(change) => {
                if let Change::AtSignal(signal) = change {
                    self.owed_signal = signal;
                }
                return Ok(change);
            }
            // Another of its threads has called `exec`.
            Err(_) => {}
        }
        self.is_gone = true;
        Err(Errno::ESRCH)
    }
}

impl Drop for HeldThread<'_> {
    fn drop(&mut self) {
        // It is stopped, unless it has been killed.
        while !self.is_gone && sys::detach(self.id, self.owed_signal).is_err() {
            let _ = sys::interrupt(self.id);
            let _ = self.wait();
        }
    }
}
