//! The scripts of the short steps, each aimed at one way in which a memory manager goes wrong.

use alloc::vec::Vec;

use super::op::{FIRST, Layout, Op};
use super::writer::Writer;
use crate::{Access, Backing, Sharing, Step};

/// How many ordinary pages a short step works on.
const PAGES: usize = 3;

pub(super) fn script(step: Step) -> Vec<Op> {
    let mut w = Writer::new();
    let layout = match (step, step.backing()) {
        (Step::SharedFile, _) => Layout::File(Sharing::Shared),
        (Step::PrivateFile, _) => Layout::File(Sharing::Private),
        (_, Backing::Base) => Layout::Plain,
        (_, huge) => Layout::EndOfHugePage(huge),
    };
    let all = &w.map(FIRST, PAGES, layout);
    let [first, middle, last] = &[0, 1, 2].map(|page| all.part(page..page + 1));
    match step {
        // A pin must hold neither a shared page of zeros nor the file's own page.
        Step::ReadOnlyPin | Step::PrivateFile => w.store(&all.part(0..2)),
        _ => w.store(all),
    }
    match step {
        Step::PinAfterFork | Step::ReadOnlyPinAfterFork | Step::PinsInChildren => {}
        Step::ReadOnlyPin => w.pin_as(all, Access::ReadOnly, false),
        Step::PartialPin => w.pin_as(all, Access::ReadWrite, true),
        Step::OverlappingPins => {
            w.pin(&all.part(0..2));
            w.pin(&all.part(1..3));
            w.unpin(0);
        }
        Step::ScatteredPins => [first, last].into_iter().for_each(|page| w.pin(page)),
        Step::TransparentHugePage | Step::HugetlbPage => w.pin(middle),
        _ => w.pin(all),
    }
    match step {
        Step::NoFork => {
            w.cpu_writes(all);
            w.device_writes(all);
            return w.ops;
        }
        Step::ParentWrites | Step::ReadOnlyPin => {
            w.fork(FIRST);
            w.cpu_writes(all);
            return w.ops;
        }
        Step::DeviceWrites => {
            // On one page the child goes first, on the others the device.
            let child = w.fork(FIRST);
            w.cpu_writes(&last.of(child));
            w.device_writes(all);
            w.others_load(all);
            return w.ops;
        }
        Step::PinAfterFork | Step::ReadOnlyPinAfterFork => {
            w.fork(FIRST);
            w.pin_as(all, step.access(), false);
        }
        Step::TwoForks => {
            w.fork(FIRST);
            w.device_writes(all);
            w.fork(FIRST);
        }
        Step::ChildExits => {
            let child = w.fork(FIRST);
            w.exit(child);
            w.fork(FIRST);
        }
        Step::PinsInChildren => {
            let child = w.fork(FIRST);
            w.pin(&all.of(child));
            let grandchild = w.fork(child);
            w.pin(&all.of(grandchild));
            w.fork(grandchild);
            w.both_write(&all.of(child));
            w.both_write(&all.of(grandchild));
        }
        Step::ReplacedPages => {
            w.ops.push(Op::Replace(middle.clone()));
            w.cpu_writes(all);
            w.fork(FIRST);
        }
        Step::Protect => {
            w.protect(all, Access::ReadOnly);
            w.protect(all, Access::ReadWrite);
            w.cpu_writes(all);
            w.protect(all, Access::ReadOnly);
            w.fork(FIRST);
            w.protect(all, Access::ReadWrite);
        }
        Step::SplitMapping => {
            w.protect(middle, Access::ReadOnly);
            w.fork(FIRST);
            w.protect(middle, Access::ReadWrite);
        }
        Step::Remap => {
            w.ops.push(Op::Remap(all.part(1..3)));
            w.fork(FIRST);
        }
        Step::ForkWithoutMemory => {
            for spare in 0..PAGES {
                w.fork_with(FIRST, Some(spare));
                w.both_write(all);
            }
            w.fork(FIRST);
        }
        _ => _ = w.fork(FIRST),
    }
    w.both_write(all);
    w.ops
}
