//! Forks 1 GiB of resident memory with the manager and with Linux, turn about, under several
//! patterns of pins. Needs 5 GiB of memory, and `CAP_IPC_LOCK` or no memlock limit.
//!
//! `cargo bench -p pinfork-mm --bench fork [-- ROW...]` runs the rows with those keys.

mod bookkeeping;
mod sys;

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, error};

use pinfork_mm::Access;
use pinfork_mm::manager::{
    AddressSpace, Manager, Mapping, Options, PAGE_SIZE, Pin, Placement, Protection,
};
use sys::{Arena, Child, Pins, Window};

type Result<T> = std::result::Result<T, Box<dyn error::Error>>;

const GIB: u64 = 1 << 30;
const ROUNDS: u8 = 9;

struct Case {
    key: &'static str,
    title: &'static str,
    pins: Vec<Range<u64>>,
    reserve: u64,
    target: f64,
}

fn cases() -> [Case; 5] {
    let case = |key, title, count, len, reserve, target| {
        let stride = GIB / PAGE_SIZE / u64::max(count, 1) * PAGE_SIZE;
        let pins = (0..count)
            .map(|index| index * stride..index * stride + len)
            .collect();
        Case {
            key,
            title,
            pins,
            reserve,
            target,
        }
    };
    [
        case("none", "nothing", 0, 0, 0, 1.25),
        case("64m", "64 MiB", 1, 64 << 20, 0, 1.25),
        case(
            "scattered",
            "10,000 scattered pages",
            10_000,
            PAGE_SIZE,
            0,
            1.25,
        ),
        case("1g", "1 GiB", 1, GIB, 0, 1.0),
        case("reserve", "1 GiB, with a reserve", 1, GIB, GIB, 0.25),
    ]
}

trait Contestant {
    fn memory(&self) -> &Arena;

    /// Does what is not timed.
    fn prepare(&self) -> Result<()> {
        Ok(())
    }

    /// Returns the child, which lives until it is dropped.
    fn fork(&self) -> Result<Box<dyn Any>>;

    /// Times a fork of memory that is all mapped and writable, and then, if asked, a store to
    /// every page by the parent while the child lives.
    fn round(&self, touch: bool) -> Result<Duration> {
        self.memory().touch(1);
        self.prepare()?;
        let start = Instant::now();
        let _child = self.fork()?;
        if touch {
            self.memory().touch(2);
        }
        Ok(start.elapsed())
    }
}

struct Linux {
    _pins: Pins,
    memory: Arena,
}

impl Linux {
    fn new(case: &Case, huge: bool) -> Result<Self> {
        let memory = Arena::anonymous(GIB, huge)?;
        memory.touch(1);
        let pins = memory.pin(&case.pins).map_err(|error| {
            format!("cannot pin with io_uring: {error}; run as root, on a host that allows it")
        })?;
        Ok(Self {
            _pins: pins,
            memory,
        })
    }
}

impl Contestant for Linux {
    fn memory(&self) -> &Arena {
        &self.memory
    }

    fn fork(&self) -> Result<Box<dyn Any>> {
        Ok(Box::new(Child::fork()?))
    }
}

struct Ours {
    _pins: Vec<Pin>,
    space: Arc<AddressSpace>,
    manager: Manager,
    memory: Arena,
    reserve: u64,
}

impl Ours {
    fn new(case: &Case) -> Result<Self> {
        let (manager, memory) = (Manager::new(Options::default())?, Arena::reserved(GIB)?);
        let window = Window::new(&memory, manager.frames()?.try_clone_to_owned()?);
        let space = Arc::new(manager.address_space(window)?);
        let start = space.map(
            Placement::Fixed(memory.start()),
            GIB,
            Protection::READ_WRITE,
            Mapping::Private,
        )?;
        sys::send_faults_to(Arc::downgrade(&space))?;
        memory.touch(1);
        let pin = |range: &Range<u64>| {
            space.pin(
                start + range.start,
                range.end - range.start,
                Access::ReadWrite,
            )
        };
        let pins = case
            .pins
            .iter()
            .map(pin)
            .collect::<std::result::Result<_, _>>()?;
        Ok(Self {
            _pins: pins,
            space,
            manager,
            memory,
            reserve: case.reserve,
        })
    }
}

impl Contestant for Ours {
    fn memory(&self) -> &Arena {
        &self.memory
    }

    fn prepare(&self) -> Result<()> {
        Ok(self.manager.reserve(self.reserve)?)
    }

    fn fork(&self) -> Result<Box<dyn Any>> {
        // Like any platform, the child's is not called until the child faults.
        Ok(Box::new(self.space.fork(())?))
    }
}

fn median_ms(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e3
}

fn verdict(ratio: f64, target: f64) -> &'static str {
    if ratio <= target { "met" } else { "MISSED" }
}

fn run(case: &Case) -> Result<()> {
    let (linux, ours) = (Linux::new(case, false)?, Ours::new(case)?);
    let (mut linux_forks, mut our_forks) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        linux_forks.push(linux.round(false)?);
        our_forks.push(ours.round(false)?);
    }
    let (linux_touched, our_touched) = (
        linux.round(true)?.as_millis(),
        ours.round(true)?.as_millis(),
    );
    let pinned: u64 = case.pins.iter().map(|range| range.end - range.start).sum();
    assert_eq!(
        ours.manager.counters()?.copied_at_fork_bytes(),
        pinned * u64::from(ROUNDS + 1)
    );
    drop((linux, ours));

    // One round: a fork splits the huge pages that have pins, so later ones would not be of THP.
    let huge = Linux::new(case, true)?.round(false)?.as_secs_f64() * 1e3;
    let (linux, ours) = (median_ms(linux_forks), median_ms(our_forks));
    let (title, ratio, target) = (case.title, ours / linux, case.target);
    let verdict = verdict(ratio, target);
    println!(
        "{title:<24}{linux:>8.1}{ours:>8.1}{ratio:>7.2}{target:>8.2} {verdict:<7}{huge:>10.1}{linux_touched:>10}{our_touched:>8}"
    );
    Ok(())
}

fn main() -> Result<()> {
    let cases = cases();
    let known: Vec<_> = cases
        .iter()
        .map(|case| case.key)
        .chain(["bookkeeping"])
        .collect();
    let keys: Vec<_> = env::args()
        .skip(1)
        .filter(|arg| !arg.starts_with('-'))
        .collect();
    if let Some(key) = keys.iter().find(|key| !known.contains(&key.as_str())) {
        return Err(format!("there is no row {key:?}; choose among {}", known.join(", ")).into());
    }
    let wanted = |name| keys.is_empty() || keys.iter().any(|key| key == name);
    println!("Fork of 1 GiB resident, in ms: the median of {ROUNDS}, on 4 KiB pages unless THP");
    println!("{:<63}{:>10}{:>18}", "", "Linux", "and first touch");
    println!(
        "{:<24}{:>8}{:>8}{:>7}{:>8}{:>18}{:>10}{:>8}",
        "pinned", "Linux", "ours", "ratio", "target", "on THP", "Linux", "ours"
    );
    cases
        .iter()
        .filter(|case| wanted(case.key))
        .try_for_each(run)?;
    if wanted("bookkeeping") {
        bookkeeping::run()?;
    }
    Ok(())
}
