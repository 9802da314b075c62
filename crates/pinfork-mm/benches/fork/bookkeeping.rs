//! The manager's own work, which should grow with extents and not with pages.

use std::time::{Duration, Instant};

use pinfork_mm::Access;
use pinfork_mm::manager::{
    Address, AddressSpace, Advice, Error, Manager, Mapping, Options, PAGE_SIZE, Placement,
    Protection,
};

use crate::report::{Bench, Row, timed};
use crate::sys::Mapped;
use crate::{GIB, Result};

/// Maps `len` bytes, writes 1,000 pages spread over them, forks, and ends both processes.
fn sparse(len: u64) -> Result<Duration> {
    let manager = Manager::new(Options::default())?;
    let start = Instant::now();
    let space = manager.address_space(())?;
    let base = space.map(
        Placement::Anywhere,
        len,
        Protection::READ_WRITE,
        Mapping::Private,
    )?;
    for index in 0..1000 {
        space.write(base + index * (len / 1024), &[1])?;
    }
    drop((space.fork(())?, space));
    Ok(start.elapsed())
}

/// Pins every other one of `2 * count` resident pages, forks, ends the child, and unpins.
///
/// The fork copies into a reserve, to leave out how long the host takes to find memory.
fn pins(count: u64) -> Result<Duration> {
    let manager = Manager::new(Options::default())?;
    manager.reserve(count * PAGE_SIZE)?;
    let space = manager.address_space(())?;
    let len = 2 * count * PAGE_SIZE;
    let base = space.map(
        Placement::Anywhere,
        len,
        Protection::READ_WRITE,
        Mapping::Private,
    )?;
    for page in 0..2 * count {
        space.write(base + page * PAGE_SIZE, &[1])?;
    }
    let start = Instant::now();
    let pin = |index| space.pin(base + 2 * index * PAGE_SIZE, PAGE_SIZE, Access::ReadWrite);
    let pins: Vec<_> = (0..count).map(pin).collect::<Result<_, _>>()?;
    drop((space.fork(())?, pins));
    Ok(start.elapsed())
}

/// 60,000 mappings that cannot be joined, as `map` places them.
fn many_mappings<T, E>(map: impl FnMut(Protection) -> Result<T, E>) -> Result<Vec<T>, E> {
    let protections = [Protection::READ, Protection::READ_WRITE];
    protections
        .into_iter()
        .cycle()
        .take(60_000)
        .map(map)
        .collect()
}

fn fill(space: &AddressSpace) -> Result<Vec<Address>, Error> {
    many_mappings(|protection| {
        space.map(Placement::Anywhere, PAGE_SIZE, protection, Mapping::Private)
    })
}

pub(crate) fn placement(bench: &Bench) -> Result<Vec<Row>> {
    let times = bench.medians(|| {
        let space = Manager::new(Options::default())?.address_space(())?;
        let (linux, _) = timed(|| many_mappings(|protection| Mapped::new(PAGE_SIZE, protection)))?;
        Ok((linux, timed(|| fill(&space))?.0))
    })?;
    let title = "60,000 mappings placed anywhere";
    Ok(vec![Row::new(title, "Linux's mmap", times, Some(3.0))])
}

/// Writes and removes one shared page 1,000 times.
pub(crate) fn removal(bench: &Bench) -> Result<Vec<Row>> {
    let family = |crowded| -> Result<_> {
        let space = Manager::new(Options::default())?.address_space(())?;
        let page = space.map(
            Placement::Anywhere,
            1,
            Protection::READ_WRITE,
            Mapping::Shared,
        )?;
        if crowded {
            fill(&space)?;
        }
        let children = (1..16)
            .map(|_| space.fork(()))
            .collect::<Result<Vec<_>, _>>()?;
        Ok((space, page, children))
    };
    let remove = |(space, page, _): &(AddressSpace, Address, _)| {
        let once = |_| {
            space
                .write(*page, &[1])
                .and(space.advise(*page, 1, Advice::Remove))
        };
        timed(|| (0..1000).try_for_each(once)).map(|(time, ())| time)
    };
    let (bare, crowded) = (family(false)?, family(true)?);
    let times = bench.medians(|| Ok((remove(&bare)?, remove(&crowded)?)))?;
    let title = "1,000 MADV_REMOVE, 16 spaces of 60,000 regions";
    Ok(vec![Row::new(title, "with 1 region", times, Some(3.0))])
}

pub(crate) fn growth(bench: &Bench) -> Result<Vec<Row>> {
    let by_size = bench.medians(|| Ok((sparse(GIB)?, sparse(1024 * GIB)?)))?;
    let by_pins = bench.medians(|| Ok((pins(10_000)?, pins(100_000)?)))?;
    Ok(vec![
        Row::new("Sparse 1 TiB", "sparse 1 GiB", by_size, Some(1.5)),
        Row::new("100,000 pins", "10,000 pins", by_pins, Some(12.0)),
    ])
}
