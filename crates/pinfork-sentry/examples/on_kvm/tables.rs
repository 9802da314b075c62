//! The manager's platform: four levels of x86-64 page tables.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pinfork_sandbox::manager::{Address, PAGE_SIZE, Platform, Protection};

use crate::memory::{BUFFER, COPY_ROUTINE, FIXED, FRAMES, PhysicalMemory};

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
/// With these set, the CPU never writes to an entry.
const ACCESSED_AND_DIRTY: u64 = 3 << 5;
const NO_EXECUTE: u64 = 1 << 63;
const FRAME: u64 = 0x000f_ffff_ffff_f000;

/// What to get wrong, in order to see the experiment notice.
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Bugs {
    /// Leave old entries in the TLB
    #[arg(long)]
    no_tlb_flush: bool,
    /// Leave pages writable at fork
    #[arg(long)]
    no_write_protection: bool,
}

/// One address space's tables. Clones are the same tables.
#[derive(Clone)]
pub(crate) struct PageTables {
    memory: Arc<PhysicalMemory>,
    root: u64,
    bugs: Bugs,
}

impl PageTables {
    /// Tables with nothing but the sentry's fixed pages.
    pub(crate) fn new(memory: &Arc<PhysicalMemory>, bugs: Bugs) -> io::Result<Self> {
        let (memory, root) = (memory.clone(), memory.new_table()?);
        let tables = Self { memory, root, bugs };
        tables.change(FIXED..FIXED + BUFFER.end, |page, _| {
            let user = if page >= COPY_ROUTINE { USER } else { 0 };
            page | user | PRESENT | WRITABLE | ACCESSED_AND_DIRTY
        })?;
        Ok(tables)
    }

    /// New tables on the same memory.
    pub(crate) fn sibling(&self) -> io::Result<Self> {
        Self::new(&self.memory, self.bugs)
    }

    /// The value for CR3.
    pub(crate) fn root(&self) -> u64 {
        self.root
    }

    /// The last entry on the way to `address`. Missing tables are added.
    fn entry(&self, address: u64) -> io::Result<&AtomicU64> {
        let slot = |table, shift: u32| self.memory.own().word(table + (address >> shift) % 512 * 8);
        let mut table = self.root;
        for shift in [39, 30, 21] {
            let entry = slot(table, shift);
            if entry.load(Ordering::Relaxed) == 0 {
                let flags = PRESENT | WRITABLE | USER | ACCESSED_AND_DIRTY;
                entry.store(self.memory.new_table()? | flags, Ordering::Release);
            }
            table = entry.load(Ordering::Relaxed) & FRAME;
        }
        Ok(slot(table, 12))
    }

    /// Gives each page the entry that `new` makes of its offset in `range` and its old entry.
    fn change(&self, range: Range<u64>, new: impl Fn(u64, u64) -> u64) -> io::Result<()> {
        let mut stale = Vec::new();
        let changed = (0..(range.end - range.start) / PAGE_SIZE).try_for_each(|page| {
            let entry = self.entry(range.start + page * PAGE_SIZE)?;
            let old = entry.load(Ordering::Relaxed);
            if entry.swap(new(page * PAGE_SIZE, old), Ordering::SeqCst) & PRESENT != 0 {
                stale.push(old & FRAME);
            }
            Ok(())
        });
        self.flush(&stale);
        changed
    }

    /// Empties every last entry below `table`, which is `depth` levels above them.
    fn empty(&self, table: u64, entries: u64, depth: u32, stale: &mut Vec<u64>) {
        for entry in (0..entries).map(|index| self.memory.own().word(table + index * 8)) {
            match entry.load(Ordering::Relaxed) {
                0 => {}
                next if depth > 0 => self.empty(next & FRAME, 512, depth - 1, stale),
                _ => stale.push(entry.swap(0, Ordering::SeqCst) & FRAME),
            }
        }
    }

    fn flush(&self, frames: &[u64]) {
        if !self.bugs.no_tlb_flush {
            for run in frames.chunk_by(|frame, next| frame + PAGE_SIZE == *next) {
                self.memory
                    .flush_tlb(run[0]..run[run.len() - 1] + PAGE_SIZE);
            }
        }
    }
}

/// x86-64 can read whatever it can write or execute.
fn flags(protection: Protection) -> u64 {
    let flag = |is_set, flag| if is_set { flag } else { 0 };
    flag(protection != Protection::NONE, PRESENT)
        | flag(protection.contains(Protection::WRITE), WRITABLE)
        | flag(!protection.contains(Protection::EXECUTE), NO_EXECUTE)
        | USER
        | ACCESSED_AND_DIRTY
}

fn numbers(range: Range<Address>) -> Range<u64> {
    range.start.get()..range.end.get()
}

impl Platform for PageTables {
    fn map(
        &mut self,
        range: Range<Address>,
        offset: u64,
        protection: Protection,
    ) -> io::Result<()> {
        self.change(numbers(range), |page, _| {
            (FRAMES + offset + page) | flags(protection)
        })
    }

    fn unmap(&mut self, range: Range<Address>) -> io::Result<()> {
        self.change(numbers(range), |_, _| 0)
    }

    fn protect(&mut self, range: Range<Address>, protection: Protection) -> io::Result<()> {
        let kept = if self.bugs.no_write_protection {
            FRAME | WRITABLE
        } else {
            FRAME
        };
        self.change(numbers(range), |_, old| old & kept | flags(protection))
    }

    fn clear(&mut self) {
        let mut stale = Vec::new();
        self.empty(self.root, FIXED >> 39, 3, &mut stale);
        self.flush(&stale);
    }
}
