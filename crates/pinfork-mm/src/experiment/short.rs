//! The scripts of the short steps, each aimed at one way in which a memory manager goes wrong.

use alloc::vec::Vec;

use super::op::{Change, FIRST, Layout, Op, Pages};
use super::writer::Writer;
use crate::{Access, Sharing, Step};

/// How many ordinary pages a short step works on.
const PAGES: usize = 3;

/// The script of `step`, which is empty for a long one.
pub(super) fn script(step: Step) -> Vec<Op> {
    let mut w = Writer::new();
    match step {
        Step::NoFork => no_fork(&mut w),
        Step::ParentWrites => parent_writes(&mut w),
        Step::DeviceWrites => device_writes(&mut w),
        Step::PinAfterFork | Step::ReadOnlyPinAfterFork => pin_after_fork(&mut w, step.access()),
        Step::ReadOnlyPin => read_only_pin(&mut w),
        Step::TwoForks => two_forks(&mut w),
        Step::PartialPin => partial_pin(&mut w),
        Step::OverlappingPins => overlapping_pins(&mut w),
        Step::ScatteredPins => scattered_pins(&mut w),
        Step::ChildExits => child_exits(&mut w),
        Step::TransparentHugePage | Step::HugetlbPage => {
            huge_page(&mut w, Layout::EndOfHugePage(step.backing()));
        }
        Step::PinsInChildren => pins_in_children(&mut w),
        Step::ReplacedPages => replaced_pages(&mut w),
        Step::Protect => protect(&mut w),
        Step::SplitMapping => split_mapping(&mut w),
        Step::Remap => remap(&mut w),
        Step::SharedFile => shared_file(&mut w),
        Step::PrivateFile => private_file(&mut w),
        Step::ForkWithoutMemory => fork_without_memory(&mut w),
        Step::PinShapes
        | Step::CrossedCases
        | Step::Walk
        | Step::ManyPins
        | Step::LargePins
        | Step::ManyForks
        | Step::Races => {}
    }
    w.ops
}

/// A new area, all of which has been stored to.
fn written(w: &mut Writer, layout: Layout) -> Pages {
    let all = w.map(FIRST, PAGES, layout);
    w.store(&all);
    all
}

/// A new area of ordinary pages, all of which has been stored to and is pinned.
fn pinned(w: &mut Writer) -> Pages {
    let all = written(w, Layout::Plain);
    w.pin(&all);
    all
}

/// How most steps end.
fn fork_and_write(w: &mut Writer, all: &Pages) {
    w.fork(FIRST);
    w.both_write(all);
}

fn no_fork(w: &mut Writer) {
    let all = pinned(w);
    w.cpu_writes(&all);
    w.device_writes(&all);
}

fn parent_writes(w: &mut Writer) {
    let all = pinned(w);
    w.fork(FIRST);
    w.cpu_writes(&all);
}

/// On one page the child goes first, and on the others the device.
fn device_writes(w: &mut Writer) {
    let all = pinned(w);
    let child = w.fork(FIRST);
    w.cpu_writes(&all.part(2..3).of(child));
    w.device_writes(&all);
    w.others_load(&all);
}

fn pin_after_fork(w: &mut Writer, access: Access) {
    let all = written(w, Layout::Plain);
    w.fork(FIRST);
    w.pin_as(&all, access, false);
    w.both_write(&all);
}

/// The last page is untouched, since a pin must not hold a shared page of zeros.
fn read_only_pin(w: &mut Writer) {
    let all = w.map(FIRST, PAGES, Layout::Plain);
    w.store(&all.part(0..2));
    w.pin_as(&all, Access::ReadOnly, false);
    w.fork(FIRST);
    w.cpu_writes(&all);
}

fn two_forks(w: &mut Writer) {
    let all = pinned(w);
    w.fork(FIRST);
    w.device_writes(&all);
    fork_and_write(w, &all);
}

fn partial_pin(w: &mut Writer) {
    let all = written(w, Layout::Plain);
    w.pin_as(&all, Access::ReadWrite, true);
    fork_and_write(w, &all);
}

fn overlapping_pins(w: &mut Writer) {
    let all = written(w, Layout::Plain);
    w.pin(&all.part(0..2));
    w.pin(&all.part(1..3));
    w.unpin(0);
    fork_and_write(w, &all);
}

fn scattered_pins(w: &mut Writer) {
    let all = written(w, Layout::Plain);
    w.pin(&all.part(0..1));
    w.pin(&all.part(2..3));
    fork_and_write(w, &all);
}

fn child_exits(w: &mut Writer) {
    let all = pinned(w);
    let child = w.fork(FIRST);
    w.exit(child);
    fork_and_write(w, &all);
}

fn huge_page(w: &mut Writer, layout: Layout) {
    let all = written(w, layout);
    w.pin(&all.part(1..2));
    fork_and_write(w, &all);
}

fn pins_in_children(w: &mut Writer) {
    let all = written(w, Layout::Plain);
    let child = w.fork(FIRST);
    w.pin(&all.of(child));
    let grandchild = w.fork(child);
    w.pin(&all.of(grandchild));
    w.fork(grandchild);
    for process in [child, grandchild, FIRST] {
        w.both_write(&all.of(process));
    }
}

fn replaced_pages(w: &mut Writer) {
    let all = pinned(w);
    w.change(&all.part(1..2), Change::Replace);
    w.cpu_writes(&all);
    fork_and_write(w, &all);
}

fn protect(w: &mut Writer) {
    let all = pinned(w);
    w.change(&all, Change::READ_ONLY);
    w.change(&all, Change::WRITABLE);
    w.cpu_writes(&all);

    w.change(&all, Change::READ_ONLY);
    w.fork(FIRST);
    w.change(&all, Change::WRITABLE);
    w.both_write(&all);
}

fn split_mapping(w: &mut Writer) {
    let all = pinned(w);
    let middle = all.part(1..2);
    w.change(&middle, Change::READ_ONLY);
    w.fork(FIRST);
    w.change(&middle, Change::WRITABLE);
    w.both_write(&all);
}

fn remap(w: &mut Writer) {
    let all = pinned(w);
    w.change(&all.part(1..3), Change::Remap);
    fork_and_write(w, &all);
}

fn shared_file(w: &mut Writer) {
    let all = written(w, Layout::File(Sharing::Shared));
    w.pin(&all);
    fork_and_write(w, &all);
}

/// The last page is untouched, since a pin must not hold the file's own page.
fn private_file(w: &mut Writer) {
    let all = w.map(FIRST, PAGES, Layout::File(Sharing::Private));
    w.store(&all.part(0..2));
    w.pin(&all);
    fork_and_write(w, &all);
}

fn fork_without_memory(w: &mut Writer) {
    let all = pinned(w);
    for spare in 0..PAGES {
        w.fork_with(FIRST, Some(spare));
        w.both_write(&all);
    }
    fork_and_write(w, &all);
}
