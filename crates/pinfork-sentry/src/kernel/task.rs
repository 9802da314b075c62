//! A guest thread: the loop that runs it, and its access to guest memory.

use std::cell::Cell;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use nix::sys::signal::Signal;
use pinfork_mm::manager::{Address, AddressSpace, PAGE_SIZE};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Kernel;
use super::abi::{Timespec, size};
use super::errno::{Errno, Result};
use super::memory::StoreGuess;
use super::process::{Id, Resources, Seed};
use super::signal::{AlternateStack, Delivery, Info, Mask};
use super::wait::Bell;
use crate::stub::{Cpu, Event, Registers};

/// The length of the `syscall` instruction.
const CALL_LEN: u64 = 2;

pub(crate) struct Task {
    pub(crate) kernel: Arc<Kernel>,
    pub(crate) pid: Id,
    pub(super) tid: Id,
    pub(super) cpu: Cpu,
    pub(crate) resources: Resources,
    pub(super) registers: Registers,
    pub(super) bell: Arc<Bell>,
    /// A word that is cleared and woken when it ends.
    pub(super) clear_tid_at: u64,
    /// The signal that it has taken and not acted on yet.
    pub(super) delivery: Cell<Option<Delivery>>,
    /// The mask to go back to after a call such as `sigsuspend`.
    pub(super) saved_mask: Cell<Option<Mask>>,
    pub(super) alternate_stack: AlternateStack,
    pub(super) store_guess: StoreGuess,
    /// Once it has ended, the status that its process has if no other thread gives one.
    pub(super) ending: Option<i32>,
}

impl Task {
    /// Runs a new task on the calling thread, to its end.
    pub(super) fn live(seed: Seed) {
        let (kernel, pid, tid) = (Arc::clone(&seed.kernel), seed.pid, seed.tid);
        let lost = |error: io::Error| {
            // The host may kill a stub, or refuse to restore registers that the guest has set.
            eprintln!("pinfork-sentry: process {pid} is lost: {error}");
            kernel.table.lock().end_process(pid, libc::SIGKILL);
        };
        match seed.grow() {
            Ok(mut task) => {
                while task.ending.is_none() {
                    if let Err(error) = task.step() {
                        lost(error);
                        break;
                    }
                }
                task.finish();
            }
            Err(error) => {
                lost(error);
                kernel.remove_thread(tid, libc::SIGKILL, Duration::ZERO);
            }
        }
    }

    /// Acts on a signal, or runs the guest until it needs something and serves that.
    fn step(&mut self) -> io::Result<()> {
        if self.is_interrupted() {
            return self.deliver();
        }
        if let Some(mask) = self.saved_mask.take() {
            self.set_mask(mask);
        }
        let host = self.cpu.host;
        let run = || self.cpu.run(&mut self.registers);
        let Some(event) = self.bell.while_running(host, run).transpose()? else {
            return Ok(());
        };
        // With this, the host has no system call to make or to restart.
        let number = mem::replace(&mut self.registers.orig_rax, u64::MAX);
        match event {
            Event::Call => self.answer(number),
            Event::ForeignCall => self.set_result(Err(Errno::ENOSYS)),
            Event::Interrupted => {}
            Event::Signal(signal) => match self.cpu.fault()? {
                // A process of the host has sent it to the stub.
                (..=libc::SI_USER, _) => {
                    let info = Info::from_kernel(signal as i32);
                    self.kernel.table.lock().signal_process(self.pid, info);
                }
                (code, address) if signal == Signal::SIGSEGV => self.page_fault(code, address),
                (code, address) => self.force(Info::of_fault(signal as i32, code, address)),
            },
        }
        Ok(())
    }

    fn answer(&mut self, number: u64) {
        #[rustfmt::skip]
        let Registers { rdi, rsi, rdx, r10, r8, r9, .. } = self.registers;
        let arguments = [rdi, rsi, rdx, r10, r8, r9];
        let result = self.system_call(number.cast_signed(), arguments);
        if self.kernel.settings.verbose && result == Err(Errno::ENOSYS) {
            let pid = self.pid;
            eprintln!("pinfork-sentry: process {pid}: system call {number} is not served");
        }
        if result == Err(Errno::RESTART) && self.delivery.get().is_some_and(Delivery::restarts) {
            self.registers.rax = number;
            self.registers.rip = self.registers.rip.wrapping_sub(CALL_LEN);
        } else {
            self.set_result(result.map_err(Errno::never_restarted));
        }
    }

    fn set_result(&mut self, result: Result) {
        self.registers.rax = result.unwrap_or_else(|errno| i64::from(-errno.0).cast_unsigned());
    }

    pub(crate) fn space(&self) -> &AddressSpace {
        self.resources.memory.space()
    }

    /// The caller bounds `len`.
    pub(crate) fn read_bytes(&self, address: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.space().read(Address::new(address), &mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn read<T: FromBytes + IntoBytes>(&self, address: u64) -> Result<T> {
        let mut value = T::new_zeroed();
        (self.space()).read(Address::new(address), value.as_mut_bytes())?;
        Ok(value)
    }

    /// For an argument that the guest leaves out with a null pointer.
    pub(super) fn read_if_given<T: FromBytes + IntoBytes>(
        &self,
        address: u64,
    ) -> Result<Option<T>> {
        (address != 0).then(|| self.read(address)).transpose()
    }

    /// The caller bounds `count`.
    pub(super) fn read_array<T: FromBytes + IntoBytes + Clone>(
        &self,
        address: u64,
        count: usize,
    ) -> Result<Vec<T>> {
        let mut values = vec![T::new_zeroed(); count];
        (self.space()).read(Address::new(address), values.as_mut_bytes())?;
        Ok(values)
    }

    /// Reads a `timespec`, where a null pointer means for ever.
    pub(super) fn read_timeout(&self, address: u64) -> Result<Option<Duration>> {
        let time = self.read_if_given::<Timespec>(address)?;
        time.map(Timespec::duration).transpose()
    }

    /// Reads a C string, or `None` if it has `limit` bytes or more.
    pub(super) fn read_string(&self, mut address: u64, limit: usize) -> Result<Option<OsString>> {
        let mut text = Vec::new();
        while text.len() < limit {
            // A page at a time, since the string may end just before an unmapped one.
            let len = size(PAGE_SIZE - address % PAGE_SIZE).min(limit - text.len());
            let part = self.read_bytes(address, len)?;
            if let Some(end) = part.iter().position(|&byte| byte == 0) {
                text.extend(&part[..end]);
                return Ok(Some(OsString::from_vec(text)));
            }
            address += len as u64;
            text.extend(part);
        }
        Ok(None)
    }

    pub(super) fn read_path(&self, address: u64) -> Result<PathBuf> {
        let path = self.read_string(address, libc::PATH_MAX as usize)?;
        Ok(path.ok_or(Errno::ENAMETOOLONG)?.into())
    }

    /// Returns 0, as most calls do once they have filled in their answer.
    pub(crate) fn write<T: IntoBytes + Immutable + ?Sized>(
        &self,
        address: u64,
        value: &T,
    ) -> Result {
        self.space()
            .write(Address::new(address), value.as_bytes())?;
        Ok(0)
    }

    /// For an answer that the guest declines with a null pointer.
    pub(super) fn write_if_asked<T: IntoBytes + Immutable>(
        &self,
        address: u64,
        value: &T,
    ) -> Result {
        match address {
            0 => Ok(0),
            _ => self.write(address, value),
        }
    }
}
