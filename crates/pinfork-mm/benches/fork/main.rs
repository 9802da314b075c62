//! The manager beside Linux: forks, first touch, registrations, mapping calls and memory.
//! Needs 5 GiB of memory, and `CAP_IPC_LOCK` or no memlock limit.
//!
//! `cargo bench -p pinfork-mm --bench fork -- [OPTION...] [ROW...]` runs the rows with those keys.
//!
//! - `--rounds=N` takes the median of so many rounds, in place of 9.
//! - `--mib=N` gives each process so much memory, in place of 1024. It is a multiple of 64.
//! - `--ten-times` then runs each row that has a size at ten times that size, and compares the two.

mod bookkeeping;
mod contestants;
mod forks;
mod memory;
mod registration;
mod report;
mod sys;
mod touch;

use std::{env, error};

use forks::{Copies, huge_pages, small_pages};
use pinfork_mm::manager::{Limit, Manager, Options};
use report::{Bench, Row};

type Result<T, E = Box<dyn error::Error>> = std::result::Result<T, E>;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// No row has more resident than this many times the size of a process.
const MOST_RESIDENT: u64 = 5;

type Run = fn(&Bench) -> Result<Vec<Row>>;

#[rustfmt::skip]
const SIZED: [(&str, Run); 18] = [
    ("none", |b| small_pages(b, "Nothing pinned", &[], Copies::NewFrames, 1.25)),
    ("64m", |b| small_pages(b, "A sixteenth pinned", &b.spread(1, b.size / 16), Copies::NewFrames, 1.25)),
    ("scattered", |b| small_pages(b, "Scattered pins, 10,000 to the GiB", &b.scattered(), Copies::NewFrames, 1.25)),
    ("1g", |b| small_pages(b, "All pinned", &b.spread(1, b.size), Copies::NewFrames, 1.0)),
    ("reserve", |b| small_pages(b, "All pinned, with a reserve", &b.spread(1, b.size), Copies::Reserve, 0.25)),
    ("repeated", |b| small_pages(b, "All pinned, repeated forks, no reserve", &b.spread(1, b.size), Copies::Recycled, 0.25)),
    ("lent", forks::lent_thread),
    ("stores", forks::stores_after_fork),
    ("huge", |b| huge_pages(b, "Huge frames, nothing pinned", &[], 1.0)),
    ("huge-scattered", |b| huge_pages(b, "Huge frames, scattered pins", &b.scattered(), 0.05)),
    ("checkpoint", forks::checkpoint),
    ("sparse", memory::sparse),
    ("touch", touch::small_frames),
    ("touch-huge", touch::huge_frames),
    ("touch-no-huge", touch::with_no_huge_pages),
    ("registration", registration::repeated),
    ("touch-register", registration::after_first_touch),
    ("rewrite-register", registration::after_a_fork),
];

/// These rows compare sizes themselves, or have none.
const UNSIZED: [(&str, Run); 4] = [
    ("bystander", forks::bystander),
    ("placement", bookkeeping::placement),
    ("removal", bookkeeping::removal),
    ("bookkeeping", bookkeeping::growth),
];

const PREAMBLE: &str = "\
A fork is of a resident process, on 4 KiB pages unless huge. Parent and child run on live host
mappings; the child's fill as it faults, which the checkpoint cycle counts. Not timed in a fork's row:
first touch, pinning, refilling a reserve, and the child's exit outside that cycle. The repeated forks
and the cycle recycle frames, and the cycle has huge ones. Wherever the manager fills a whole 2 MiB it
asks the host for a huge page, except in the rows that say that the host has none.
";

fn main() -> Result<()> {
    let known: Vec<_> = SIZED.iter().chain(&UNSIZED).map(|(key, _)| *key).collect();
    let mut bench = Bench {
        size: GIB,
        rounds: 9,
    };
    let (mut keys, mut ten_times) = (Vec::new(), false);
    for argument in env::args().skip(1) {
        match argument.split_once('=') {
            Some(("--rounds", rounds)) => bench.rounds = rounds.parse()?,
            Some(("--mib", mib)) => bench.size = mib.parse::<u64>()? * MIB,
            None if argument == "--ten-times" => ten_times = true,
            // Cargo passes this.
            None if argument == "--bench" => {}
            None if known.contains(&argument.as_str()) => keys.push(argument),
            _ => {
                return Err(format!(
                    "{argument:?} is no option, and none of the rows {}",
                    known.join(", ")
                )
                .into());
            }
        }
    }
    if bench.rounds == 0 || bench.size == 0 || !bench.size.is_multiple_of(64 * MIB) {
        return Err("give at least one round, and a multiple of 64 MiB".into());
    }
    let larger = Bench {
        size: 10 * bench.size,
        ..bench
    };
    let room = Manager::new(Options::default())?.limit(Limit::Memory)?;
    if ten_times && MOST_RESIDENT * larger.size > room {
        let most = room / MOST_RESIDENT / 10 / (64 * MIB) * 64;
        return Err(format!("ten times that size does not fit here; add --mib={most}").into());
    }

    sys::catch_faults()?;
    println!("{PREAMBLE}");
    bench.print_heading();
    let is_chosen = |key: &str| keys.is_empty() || keys.iter().any(|chosen| chosen == key);
    for (_, run) in SIZED.iter().filter(|(key, _)| is_chosen(key)) {
        let (rows, peak) = memory::peak_during(|| run(&bench))?;
        rows.iter().for_each(Row::print);
        if ten_times {
            let (grown, grown_peak) = memory::peak_during(|| run(&larger))?;
            report::print_growth(&rows, &grown, [peak, grown_peak]);
        }
    }
    for (_, run) in UNSIZED.iter().filter(|(key, _)| is_chosen(key)) {
        run(&bench)?.iter().for_each(Row::print);
    }
    Ok(())
}
