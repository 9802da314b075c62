//! What a sparse heap costs the host.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use pinfork_mm::manager::{Fault, Manager, Options, PAGE_SIZE};

use crate::Result;
use crate::contestants::Guest;
use crate::report::{Bench, Row};
use crate::sys::{Arena, Child};

/// One page in so many bytes is written.
const STRIDE: u64 = 128 << 10;

/// A figure in kB from a file of `/proc`, in bytes.
fn figure(file: &str, name: &str) -> Result<u64> {
    let text = fs::read_to_string(format!("/proc/{file}"))?;
    let line = text.lines().find_map(|line| line.strip_prefix(name));
    let kib = line.ok_or_else(|| format!("/proc/{file} has no {name}"))?;
    Ok(kib.trim_end_matches("kB").trim().parse::<u64>()? * 1024)
}

/// The most that this process has resident during `work`. A page that it maps twice counts twice.
pub(crate) fn peak_during<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, u64)> {
    const RESET_PEAK: &str = "5";
    fs::write("/proc/self/clear_refs", RESET_PEAK)?;
    Ok((work()?, figure("self/status", "VmHWM:")?))
}

/// A process's private pages, its heap among them, and its page tables.
fn used_by(process: &str) -> Result<u64> {
    let pages = figure(&format!("{process}/smaps_rollup"), "Pss_Anon:")?;
    Ok(pages + figure(&format!("{process}/status"), "VmPTE:")?)
}

/// What this process uses, and the kernel's records of everybody's mappings and files.
fn used_here() -> Result<u64> {
    Ok(used_by("self")? + figure("meminfo", "Slab:")?)
}

/// Returns the child, which is alive.
fn work<T>(bench: &Bench, memory: &Arena, fork: impl FnOnce() -> Result<T>) -> Result<T> {
    let (sparse, unwritten) = (0..bench.size, bench.size..bench.size * 3 / 2);
    memory.touch_part(sparse.clone(), STRIDE, Fault::Write);
    let child = fork()?;
    memory.touch_part(sparse, STRIDE, Fault::Write);
    assert_eq!(memory.touch_part(unwritten, PAGE_SIZE, Fault::Read), 0);
    Ok(child)
}

fn on_linux(bench: &Bench) -> Result<u64> {
    let before = used_here()?;
    let memory = Arena::anonymous(bench.size * 3 / 2, false)?;
    let child = work(bench, &memory, || Ok(Child::fork(None)?))?;
    Ok((used_here()? + used_by(&child.id().to_string())?).saturating_sub(before))
}

fn on_the_manager(bench: &Bench) -> Result<u64> {
    crate::sys::trim_heap();
    let before = used_here()?;
    let manager = Manager::new(Options::default())?;
    let guest = Guest::new(&manager, bench.size * 3 / 2)?;
    let _child = work(bench, &guest.memory, || guest.fork(&manager))?;
    let frames = File::from(manager.frames()?.try_clone_to_owned()?);
    Ok((used_here()? + frames.metadata()?.blocks() * 512).saturating_sub(before))
}

pub(crate) fn sparse(bench: &Bench) -> Result<Vec<Row>> {
    let figures = bench.medians(|| Ok((on_linux(bench)?, on_the_manager(bench)?)))?;
    let title = "MiB for sparse stores, a fork, stores again, and loads";
    Ok(vec![Row::new(title, "Linux", figures, Some(1.5))])
}
