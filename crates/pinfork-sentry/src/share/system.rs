//! Clocks, random bytes, and what the machine is.

use std::time::Duration;

use rustix::rand::GetRandomFlags;
use rustix::time::{ClockId, Timespec};

use crate::task::{CallResult, INVALID, Task, capped};
use crate::transfer::Vector;

/// The clocks of CPU time are left out: they would be the sentry's.
fn clock(number: i32) -> CallResult<ClockId> {
    Ok(match number {
        libc::CLOCK_REALTIME => ClockId::Realtime,
        libc::CLOCK_REALTIME_COARSE => ClockId::RealtimeCoarse,
        libc::CLOCK_MONOTONIC => ClockId::Monotonic,
        libc::CLOCK_MONOTONIC_COARSE => ClockId::MonotonicCoarse,
        libc::CLOCK_MONOTONIC_RAW => ClockId::MonotonicRaw,
        libc::CLOCK_BOOTTIME => ClockId::Boottime,
        _ => return Err(INVALID),
    })
}

fn words(time: Timespec) -> [u64; 2] {
    [time.tv_sec, time.tv_nsec].map(i64::cast_unsigned)
}

fn now(number: i32) -> CallResult<[u64; 2]> {
    Ok(words(rustix::time::clock_gettime(clock(number)?)))
}

pub(super) fn clock_gettime(task: &Task, number: i32, address: u64) -> CallResult {
    task.write_words(address, now(number)?)
}

pub(super) fn clock_getres(task: &Task, number: i32, address: u64) -> CallResult {
    task.write_words_if_asked(address, words(rustix::time::clock_getres(clock(number)?)))
}

/// `clock_nanosleep` with `TIMER_ABSTIME`.
pub(super) fn sleep_until(task: &mut Task, number: i32, end_at: u64) -> CallResult {
    let now =
        Duration::try_from(rustix::time::clock_gettime(clock(number)?)).map_err(|_| INVALID)?;
    task.sleep(Some(task.read_duration(end_at)?.saturating_sub(now)))
}

pub(super) fn gettimeofday(task: &Task, address: u64) -> CallResult {
    let [seconds, nanoseconds] = now(libc::CLOCK_REALTIME)?;
    task.write_words_if_asked(address, [seconds, nanoseconds / 1000])
}

pub(super) fn time(task: &Task, address: u64) -> CallResult {
    let [seconds, _] = now(libc::CLOCK_REALTIME)?;
    task.write_words_if_asked(address, [seconds])
        .and(Ok(seconds))
}

pub(super) fn getrandom(task: &Task, [address, room]: Vector) -> CallResult {
    let mut buffer = vec![0; capped(room)];
    let len = rustix::rand::getrandom(&mut buffer[..], GetRandomFlags::empty())?;
    task.write(address, &buffer[..len]).and(Ok(len as u64))
}

/// One CPU, since one process runs at a time.
pub(super) fn sched_getaffinity(task: &Task, room: u64, address: u64) -> CallResult {
    if room < 8 {
        return Err(INVALID);
    }
    task.write_words(address, [1]).and(Ok(8))
}

pub(super) fn sysinfo(task: &Task, address: u64) -> CallResult {
    let host = rustix::system::sysinfo();
    let mut info = [0; 14];
    info[0] = host.uptime.cast_unsigned();
    (info[4], info[5], info[13]) = (host.totalram, host.freeram, host.mem_unit.into());
    task.write_words(address, info)
}

pub(super) fn uname(task: &Task, address: u64) -> CallResult {
    let host = rustix::system::uname();
    let names = [
        host.sysname(),
        host.nodename(),
        host.release(),
        host.version(),
        host.machine(),
        host.domainname(),
    ];
    let mut fields = [[0; 65]; 6];
    for (field, name) in fields.iter_mut().zip(names) {
        field[..name.count_bytes()].copy_from_slice(name.to_bytes());
    }
    task.write(address, fields.as_flattened())
}
