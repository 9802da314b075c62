//! Reading other processes in `/proc`. A process chooses its name, which need not be UTF-8.

use std::fs;
use std::path::PathBuf;

pub(crate) fn path(process: u32, file: &str) -> PathBuf {
    format!("/proc/{process}/{file}").into()
}

/// The ids of all processes.
pub(crate) fn processes() -> impl Iterator<Item = u32> {
    ids_in("/proc".into())
}

/// The ids of the threads of `process`. Each has a [`path`] of its own.
pub(crate) fn threads(process: u32) -> impl Iterator<Item = u32> {
    ids_in(path(process, "task"))
}

fn ids_in(folder: PathBuf) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// What follows `name` on its line, in a `file` such as `status`.
pub(crate) fn field(process: u32, file: &str, name: &str) -> Option<String> {
    let text = read(process, file)?;
    let value = text.lines().find_map(|line| line.strip_prefix(name))?;
    Some(value.trim().to_owned())
}

/// In clock ticks since the boot. It tells apart processes that have had the same id.
pub(crate) fn start_time(process: u32) -> Option<u64> {
    const FIELDS_BETWEEN_NAME_AND_START: usize = 19;
    let stat = read(process, "stat")?;
    // The name may contain anything, and ends at the last parenthesis.
    let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
    fields.nth(FIELDS_BETWEEN_NAME_AND_START)?.parse().ok()
}

fn read(process: u32, file: &str) -> Option<String> {
    let bytes = fs::read(path(process, file)).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
