//! Registrations, beside Linux's pin of as much memory for io_uring.

use std::ops::Range;
use std::time::Duration;

use pinfork_mm::Access;
use pinfork_mm::manager::{
    AddressSpace, Error, Fault, Manager, Mapping, Options, PAGE_SIZE, Pin, Placement, Protection,
};

use crate::contestants::{Contestant, Guest, Linux, Ours, PageSize};
use crate::report::{Bench, Row, timed};
use crate::sys::{Arena, GUEST_START, Ring, without_huge_pages};
use crate::{MIB, Result};

const CHUNK: u64 = 16 * PAGE_SIZE;

/// Memory that was first touched backwards and in strides, the order that scatters frames most.
fn touched_backwards(len: u64) -> Result<AddressSpace> {
    let space = Manager::new(Options::default())?.address_space(())?;
    let placement = Placement::Fixed(GUEST_START);
    space.map(placement, len, Protection::READ_WRITE, Mapping::Private)?;
    for chunk in (0..len / CHUNK).rev() {
        space.write(GUEST_START + chunk * CHUNK, &[1; 16 << 12])?;
    }
    Ok(space)
}

/// The manager's part alone: pin, take the host address, release.
pub(crate) fn repeated(bench: &Bench) -> Result<Vec<Row>> {
    let (memory, ring) = (Arena::anonymous(bench.size, false)?, Ring::new()?);
    memory.touch(Fault::Write);
    let space = touched_backwards(bench.size)?;
    let row = |(title, len, times)| {
        let range = bench.spread(1, len);
        let linux = |_| ring.pin(&memory, &range).map(|()| ring.unpin());
        let ours = |_| -> Result<(), Error> {
            let pin = space.pin(GUEST_START, len, Access::ReadWrite)?;
            pin.host_address().map(drop)
        };
        let times = bench.medians(|| {
            let (linux, ()) = timed(|| (0..times).try_for_each(linux))?;
            Ok((linux, timed(|| (0..times).try_for_each(ours))?.0))
        })?;
        Ok(Row::new(title, "io_uring", times, Some(1.0)))
    };
    let sizes = [
        ("Our part of 1,000 registrations of 4 KiB", PAGE_SIZE, 1000),
        ("Our part of 1,000 registrations of 1 MiB", MIB, 1000),
        ("Our part of a registration of it all", bench.size, 1),
    ];
    sizes.into_iter().map(row).collect()
}

/// Pins all of `memory` for a new ring.
fn register_on_linux(memory: &Arena) -> Result<Ring> {
    let ring = Ring::new()?;
    ring.pin(memory, &[memory.all()])?;
    Ok(ring)
}

/// Pins all of a guest's memory, and has a new ring pin its host address as a driver would.
fn register(guest: &Guest) -> Result<(Ring, Pin)> {
    let pin = (guest.space).pin(GUEST_START, guest.memory.len(), Access::ReadWrite)?;
    let ring = Ring::new()?;
    let start = pin.host_address()?.expose_provenance().get() as u64;
    ring.pin_at(start, &[guest.memory.all()])?;
    Ok((ring, pin))
}

fn touch_and_register(bench: &Bench, title: &str, target: Option<f64>) -> Result<Row> {
    let times = bench.medians(|| {
        let linux = time_on_linux(bench)?;
        let guest = Guest::new(&Manager::new(Options::default())?, bench.size)?;
        let (ours, _) = timed(|| {
            guest.memory.touch(Fault::Write);
            register(&guest)
        })?;
        Ok((linux, ours))
    })?;
    Ok(Row::new(title, "Linux", times, target))
}

fn time_on_linux(bench: &Bench) -> Result<Duration> {
    let memory = Arena::anonymous(bench.size, false)?;
    let (time, _) = timed(|| {
        memory.touch(Fault::Write);
        register_on_linux(&memory)
    })?;
    Ok(time)
}

pub(crate) fn after_first_touch(bench: &Bench) -> Result<Vec<Row>> {
    Ok(vec![
        touch_and_register(
            bench,
            "First touch, and the host's pin of it all",
            Some(1.1),
        )?,
        without_huge_pages(|| touch_and_register(bench, "The same, host has no huge pages", None))?,
    ])
}

/// The child lives while `parts` are rewritten. Its exit is timed too.
fn time_rewriting<T>(
    process: &impl Contestant,
    parts: &[Range<u64>],
    register: impl FnOnce() -> Result<T>,
) -> Result<Duration> {
    let (time, _) = timed(|| {
        let child = process.fork()?;
        for part in parts {
            (process.memory()).touch_part(part.clone(), PAGE_SIZE, Fault::Write);
        }
        drop(child);
        register()
    })?;
    Ok(time)
}

pub(crate) fn after_a_fork(bench: &Bench) -> Result<Vec<Row>> {
    let row = |(title, part): (&str, u64)| {
        let parts = bench.spread(bench.size / 2 / part, part);
        let times = bench.medians(|| {
            let linux = Linux::new(bench, &[], PageSize::Small)?;
            let theirs = time_rewriting(&linux, &parts, || register_on_linux(linux.memory()))?;
            drop(linux);
            let ours = Ours::new(bench, Options::default(), &[], PageSize::Small)?;
            Ok((
                theirs,
                time_rewriting(&ours, &parts, || register(&ours.guest))?,
            ))
        })?;
        Ok(Row::new(title, "Linux", times, Some(1.0)))
    };
    let halves = [
        (
            "Fork, one half rewritten, the host's pin of it all",
            bench.size / 2,
        ),
        ("The same, every other 64 KiB rewritten", CHUNK),
    ];
    halves.into_iter().map(row).collect()
}
