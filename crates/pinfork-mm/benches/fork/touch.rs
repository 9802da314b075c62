//! The first store to every page, by one thread and by two.

use std::thread;
use std::time::{Duration, Instant};

use pinfork_mm::manager::{Advice, Fault, Manager, Options, PAGE_SIZE};

use crate::Result;
use crate::contestants::{Guest, PageSize};
use crate::report::{Bench, Row};
use crate::sys::{Arena, GUEST_START, without_huge_pages};

/// Each thread has its own part.
fn time_touch(memory: &Arena, threads: u64) -> Duration {
    let (part, start) = (memory.len() / threads, Instant::now());
    thread::scope(|scope| {
        for first in (0..threads).map(|index| index * part) {
            scope.spawn(move || memory.touch_part(first..first + part, PAGE_SIZE, Fault::Write));
        }
    });
    start.elapsed()
}

fn rows(bench: &Bench, pages: PageSize, setting: &str, target: Option<f64>) -> Result<Vec<Row>> {
    let huge = pages == PageSize::Huge;
    let row = |(threads, who)| {
        let times = bench.medians(|| {
            let linux = time_touch(&Arena::anonymous(bench.size, huge)?, threads);
            let guest = Guest::new(&Manager::new(Options::default())?, bench.size)?;
            if huge {
                guest
                    .space
                    .advise(GUEST_START, bench.size, Advice::HugePage)?;
            }
            Ok((linux, time_touch(&guest.memory, threads)))
        })?;
        let beside = if huge { "Linux on THP" } else { "Linux" };
        Ok(Row::new(
            &format!("First touch by {who}{setting}"),
            beside,
            times,
            target,
        ))
    };
    [(1, "one thread"), (2, "two threads")]
        .into_iter()
        .map(row)
        .collect()
}

pub(crate) fn small_frames(bench: &Bench) -> Result<Vec<Row>> {
    rows(bench, PageSize::Small, "", Some(1.25))
}

pub(crate) fn huge_frames(bench: &Bench) -> Result<Vec<Row>> {
    rows(bench, PageSize::Huge, ", huge frames", Some(1.25))
}

pub(crate) fn with_no_huge_pages(bench: &Bench) -> Result<Vec<Row>> {
    without_huge_pages(|| rows(bench, PageSize::Small, ", host has no huge pages", None))
}
