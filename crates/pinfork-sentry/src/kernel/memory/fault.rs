//! Page faults. ptrace does not tell whether one was a load, a store or a fetch.

use pinfork_mm::manager::{Address, Error, Fault, PAGE_SIZE};

use crate::kernel::Task;
use crate::kernel::abi::size;
use crate::kernel::signal::Info;

const SEGV_MAPERR: i32 = 1;
const SEGV_ACCERR: i32 = 2;
const MAX_INSTRUCTION_LEN: u64 = 15;
const REMEMBERED_STORES: usize = 256;

/// Instructions that have turned out to be stores.
///
/// A page that the stub lacks is mapped for a load, and a store then faults again. This spares most
/// stores that second stop. A wrong guess costs memory or time, and nothing else.
#[derive(Clone)]
pub(in crate::kernel) struct StoreGuess(Box<[u64; REMEMBERED_STORES]>);

impl Default for StoreGuess {
    fn default() -> Self {
        Self(Box::new([0; _]))
    }
}

impl StoreGuess {
    fn slot(&mut self, site: u64) -> &mut u64 {
        &mut self.0[size(site ^ site >> 8) % REMEMBERED_STORES]
    }
}

impl Task {
    /// Handles the stub's SIGSEGV, which becomes the guest's own if the manager refuses the access.
    pub(in crate::kernel) fn page_fault(&mut self, code: i32, address: u64) {
        let (rip, rdi) = (self.registers.rip, self.registers.rdi);
        // A string instruction both loads and stores, and stores at `rdi`.
        let is_near_rdi = address.abs_diff(rdi) < PAGE_SIZE;
        let site = rip << 1 | u64::from(is_near_rdi);
        let is_fetch = address == rip
            || address.is_multiple_of(PAGE_SIZE) && address.wrapping_sub(rip) < MAX_INSTRUCTION_LEN;

        let space = self.resources.memory.space();
        let fault = |kind| space.fault(Address::new(address), kind);
        let remembered = self.store_guess.slot(site);
        let handled = match code {
            SEGV_MAPERR | SEGV_ACCERR if is_fetch => fault(Fault::Execute),
            SEGV_MAPERR if *remembered == site => {
                fault(Fault::Write).or_else(|_| fault(Fault::Read))
            }
            SEGV_MAPERR => fault(Fault::Read),
            // All that the stub maps can be read.
            SEGV_ACCERR => {
                *remembered = site;
                fault(Fault::Write)
            }
            _ => return self.force(Info::of_fault(libc::SIGSEGV, code, address)),
        };
        match handled {
            Ok(()) => {}
            Err(Error::Unmapped(_)) => {
                self.force(Info::of_fault(libc::SIGSEGV, SEGV_MAPERR, address))
            }
            Err(Error::Protected(_)) => {
                self.force(Info::of_fault(libc::SIGSEGV, SEGV_ACCERR, address))
            }
            Err(Error::PastEnd(_)) => {
                self.force(Info::of_fault(libc::SIGBUS, libc::BUS_ADRERR, address))
            }
            Err(error) => {
                eprintln!("pinfork-sentry: {error}");
                self.die_of(libc::SIGKILL);
            }
        }
    }
}
