//! Turns any bytes into a scenario, and plays it on the manager and on the model side by side.

use std::ops::Range;

use pinfork_mm::manager::{Limit, Options};

use super::machine::{Machine, Route, TOO_SCATTERED};
use super::model::Model;
use super::op::{Hint, Kind, Op, Outcome, PAGE, Player, Prot};

/// One step: what, who, first page, pages, two arguments, and the quirks below.
pub(crate) type Code = [u8; 7];

/// Three times what a fault shows around its page.
const ARENA_PAGES: u8 = 48;
const PROCESSES: u8 = 5;
const PINS: u8 = 8;

const THROUGH_KERNEL: u8 = 1;
const RAGGED: u8 = 2;
/// With all of these, even an address that must be aligned is ragged.
const MISALIGNED: u8 = 0b11110;
/// With all of these, the reserve is resized first.
const REFILL: u8 = 0b1110_0000;

/// The first byte of a scenario says how it is set up. With this, the platform's calls fail, as
/// often as the lowest bits say.
const PLATFORM_FAILS: u8 = 128;
/// Little enough memory that plots run out.
const TIGHT_MEMORY: u8 = 64;
/// So few host mappings that every pin gathers its whole block.
const FEW_HOST_MAPPINGS: u8 = 32;
const RECYCLE: u8 = 16;
/// With all of these, the arena lies across the border of two huge frames, and some steps cover
/// one or both whole.
const HUGE: u8 = 0b1100;
const BLOCK: u64 = 512 * PAGE;

/// Where the arena is.
fn arena(huge: bool) -> Range<u64> {
    let len = u64::from(ARENA_PAGES) * PAGE;
    let start = if huge { BLOCK - len / 2 } else { 0 };
    start..start + len
}

fn decode([what, who, first, count, a, b, quirks]: Code, huge: bool, model: &Model) -> Option<Op> {
    fn pick<T: Copy>(among: &[T], choice: u8) -> Option<T> {
        among.get(usize::from(choice) % among.len().max(1)).copied()
    }
    let bytes = |pages: u8| u64::from(pages) * PAGE;
    let (processes, pin) = (model.processes(), pick(&model.pins(), who));
    let (proc, _) = pick(&processes, who)?;
    let ragged = |seed: u8| {
        if quirks & RAGGED == 0 {
            0
        } else {
            u64::from(seed) * 16 + 1
        }
    };
    let blocks = huge && count >= 240;
    let place = |page: u8| match blocks {
        true => u64::from(page % 2) * BLOCK,
        false => arena(huge).start + bytes(page % ARENA_PAGES),
    };
    let aligned = place(first) + u64::from(quirks & MISALIGNED == MISALIGNED);
    let addr = place(first) + ragged(a);
    let pages = if count < 224 {
        count % 7 + 1
    } else {
        count - 224
    };
    let whole = match blocks {
        true => (BLOCK << (count % 2)).min(2 * BLOCK - place(first)),
        false => bytes(pages),
    };
    let len = whole.saturating_sub(ragged(b));
    let prot = pick(&[Prot::Rw, Prot::R, Prot::Rw, Prot::None, Prot::Rw], b)?;
    let within_pin = || {
        pin.map(|(pin, size)| {
            let offset = addr % size.max(1);
            (pin, offset, len.min(size - offset + u64::from(b == 255)))
        })
    };
    Some(match what % 32 {
        0..4 => {
            let kind = pick(
                &[
                    Kind::Private,
                    Kind::Shared,
                    Kind::FilePrivate,
                    Kind::FileShared,
                ],
                a,
            )?;
            let kind = if a >= 208 { Kind::Device } else { kind };
            let offset = if a % 4 < 2 { 0 } else { bytes(a / 4 % 18) };
            Op::Map {
                proc,
                addr: aligned,
                len,
                kind,
                prot,
                offset,
            }
        }
        4 => Op::Unmap {
            proc,
            addr: aligned,
            len,
        },
        5 => Op::Protect {
            proc,
            addr: aligned,
            len,
            prot,
        },
        6..9 => {
            use Hint::{DoFork, DontFork, DontNeed, HugePage, KeepOnFork, Remove, WipeOnFork};
            let advice = pick(
                &[
                    DontNeed, Remove, DontFork, DoFork, WipeOnFork, KeepOnFork, HugePage,
                ],
                a,
            )?;
            Op::Advise {
                proc,
                addr: aligned,
                len,
                advice,
            }
        }
        9..11 => {
            let to = if a >= 192 { aligned } else { place(a) };
            let new_len = if b >= 128 { len } else { bytes(b % 16) };
            Op::Remap {
                proc,
                addr: aligned,
                len,
                to,
                new_len,
                keep_old: b >= 208,
            }
        }
        11..16 => Op::Write {
            proc,
            addr,
            len,
            byte: b,
        },
        16..19 => Op::Read { proc, addr, len },
        19..21 => Op::Fork {
            proc,
            child: (a % PROCESSES).into(),
        },
        21 if processes.len() > 1 => Op::Exit { proc },
        21..25 => Op::Pin {
            proc,
            pin: (a % PINS).into(),
            addr,
            len,
            access: prot.max(Prot::R),
        },
        25 => Op::Unpin { pin: pin?.0 },
        26..28 => within_pin().map(|(pin, offset, len)| Op::DmaWrite {
            pin,
            offset,
            len,
            byte: b,
        })?,
        28 => within_pin().map(|(pin, offset, len)| Op::DmaRead { pin, offset, len })?,
        29 => Op::FileWrite {
            offset: addr % bytes(18),
            len,
            byte: b,
        },
        30 if b % 2 == 0 => Op::FileRead {
            offset: addr % bytes(18),
            len,
        },
        31 if b % 4 == 0 => Op::Limit { proc, bytes: addr },
        _ => Op::FileResize {
            len: addr % bytes(24),
        },
    })
}

struct Pair {
    machine: Machine,
    model: Model,
    history: Vec<(Op, Route)>,
}

impl Pair {
    fn play(&mut self, op: Op, route: Route) -> Result<(), String> {
        self.history.push((op, route));
        self.machine.route = route;
        let found = self.machine.play(op);
        let expected = match op {
            // It has unshared its pages all the same.
            Op::Pin {
                proc,
                addr,
                len,
                access,
                ..
            } if found == Outcome::word(TOO_SCATTERED) => {
                let pin = u32::from(PINS);
                let pinned = self.model.play(Op::Pin {
                    proc,
                    pin,
                    addr,
                    len,
                    access,
                });
                self.model.play(Op::Unpin { pin });
                if pinned == Outcome::ok() {
                    found.clone()
                } else {
                    pinned
                }
            }
            _ => self.model.play(op),
        };
        let charged = |(&id, process): (_, &super::machine::Process)| {
            (id, process.space.pinned_bytes().unwrap())
        };
        let charges: Vec<_> = self.machine.processes.iter().map(charged).collect();
        let found = (
            found,
            charges,
            self.machine.manager.counters().unwrap().pinned_bytes(),
            self.machine.live_queues(),
        );
        let expected = (
            expected,
            self.model.processes(),
            self.model.pinned_bytes(),
            self.model.live_queues(),
        );
        if found == expected {
            return Ok(());
        }
        let steps: Vec<_> = self
            .history
            .iter()
            .map(|step| format!("{step:?}"))
            .collect();
        Err(format!(
            "{}\ngave (outcome, charges, pinned, queues) {found:?}\nand not {expected:?}",
            steps.join("\n")
        ))
    }

    /// Reads every byte that anyone can, so that no damage goes unseen. Outside the arena, where
    /// steps treat all pages of a block alike, it reads a sample.
    fn read_everything(&mut self, arena: &Range<u64>) -> Result<(), String> {
        for (proc, _) in self.model.processes() {
            let pages = self.model.mapped_pages(proc).into_iter();
            let near = arena.start.saturating_sub(32 * PAGE)..arena.end + 32 * PAGE;
            for page in pages.filter(|page| near.contains(&(page * PAGE)) || page % 127 == 0) {
                self.play(
                    Op::Read {
                        proc,
                        addr: page * PAGE,
                        len: PAGE,
                    },
                    Route::Cpu,
                )?;
            }
        }
        for (pin, len) in self.model.pins() {
            self.play(
                Op::DmaRead {
                    pin,
                    offset: 0,
                    len,
                },
                Route::Cpu,
            )?;
        }
        self.play(
            Op::FileRead {
                offset: 0,
                len: 64 * PAGE,
            },
            Route::Cpu,
        )
    }
}

/// Returns the first difference from the model, or what leaked.
pub(crate) fn compare_with_model(
    mut options: Options,
    setup: u8,
    codes: &[Code],
) -> Result<(), String> {
    let has = |bits| setup & bits == bits;
    let huge = has(HUGE);
    if huge && setup.is_multiple_of(2) {
        options = options.huge_frames();
    }
    if has(TIGHT_MEMORY) {
        options = options.limit(Limit::Memory, if huge { 64 * BLOCK } else { 4 * BLOCK });
    }
    if has(FEW_HOST_MAPPINGS) {
        options = options.limit(Limit::HostMappings, 3);
    }
    let fails_every = has(PLATFORM_FAILS).then_some(u32::from(setup % 8) + 3);
    if has(RECYCLE) {
        options = options.recycle(if huge { 3 * BLOCK / 2 } else { 20 * PAGE });
    }
    let machine = Machine::new(options, Route::Cpu, fails_every);
    let mut pair = Pair {
        machine,
        model: Model::new(),
        history: Vec::new(),
    };
    let len = if huge { 2 * BLOCK } else { arena(huge).end };
    pair.play(
        Op::Map {
            proc: 0,
            addr: 0,
            len,
            kind: Kind::Private,
            prot: Prot::Rw,
            offset: 0,
        },
        Route::Cpu,
    )?;
    // With neither that option nor this advice, a run through a block earns its own long windows.
    if huge && setup % 4 == 1 {
        let advice = Hint::HugePage;
        pair.play(
            Op::Advise {
                proc: 0,
                addr: 0,
                len,
                advice,
            },
            Route::Cpu,
        )?;
    }
    for &code in codes {
        let [_, _, _, count, _, _, quirks] = code;
        if quirks & REFILL == REFILL {
            pair.machine
                .manager
                .reserve(u64::from(count % 8) * PAGE)
                .unwrap();
        }
        if let Some(op) = decode(code, huge, &pair.model) {
            pair.play(
                op,
                if quirks & THROUGH_KERNEL == 0 {
                    Route::Cpu
                } else {
                    Route::Kernel
                },
            )?;
        }
    }
    pair.read_everything(&arena(huge))?;
    pair.machine.finish()
}
