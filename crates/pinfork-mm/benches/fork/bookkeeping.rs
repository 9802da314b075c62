//! The manager's own work, which should grow with extents and not with pages.

use std::time::{Duration, Instant};

use pinfork_mm::Access;
use pinfork_mm::manager::{Manager, Mapping, Options, PAGE_SIZE, Placement, Protection};

use crate::{GIB, Result, median_ms, verdict};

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
    let pins: Vec<_> = (0..count).map(pin).collect::<std::result::Result<_, _>>()?;
    drop((space.fork(())?, pins));
    Ok(start.elapsed())
}

fn compare(
    title: &str,
    work: fn(u64) -> Result<Duration>,
    small: u64,
    large: u64,
    target: f64,
) -> Result<()> {
    let rounds = (0..5).map(|_| Ok((work(small)?, work(large)?)));
    let (small, large) = rounds.collect::<Result<_>>()?;
    let (small, large) = (median_ms(small), median_ms(large));
    let (ratio, verdict) = (large / small, verdict(large / small, target));
    println!("{title:<40}{small:>9.1}{large:>9.1}{ratio:>7.2}{target:>8.2} {verdict}");
    Ok(())
}

pub(crate) fn run() -> Result<()> {
    println!(
        "\n{:<40}{:>9}{:>9}{:>7}{:>8}",
        "Bookkeeping, in ms", "baseline", "large", "ratio", "target"
    );
    compare(
        "sparse 1 TiB, beside sparse 1 GiB",
        sparse,
        GIB,
        1024 * GIB,
        1.5,
    )?;
    compare("100,000 pins, beside 10,000", pins, 10_000, 100_000, 12.0)
}
