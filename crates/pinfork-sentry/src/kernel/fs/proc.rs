//! `/proc`: the sandbox's processes, and if the host is shared, all that is about no process of its.

use std::ffi::OsString;
use std::fmt::Write;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use pinfork_mm::manager::{PAGE_SIZE, Protection, Region};
use zerocopy::IntoBytes;

use super::{Made, Node, View, host};
use crate::kernel::abi::Status;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::memory::Memory;
use crate::kernel::process::{Id, Resources, State};
use crate::kernel::system::ticks;
use crate::stub::HostThread;
use crate::stub::span;

const OWN_ENTRIES: [&str; 14] = [
    "auxv", "cmdline", "comm", "cwd", "environ", "exe", "fd", "maps", "ns", "root", "stat",
    "statm", "status", "task",
];
/// Those that are the same for every process, so the sentry's own will do.
const HOST_ENTRIES: [&str; 5] = ["cgroup", "cpuset", "mountinfo", "mounts", "net"];
const NAMESPACES: [&str; 5] = ["ipc", "mnt", "net", "pid", "uts"];
/// The lines of `status` that the host knows best.
const HOST_STATUS: [&str; 4] = ["VmRSS", "VmHWM", "Cpus_allowed", "Mems_allowed"];
/// Where a name starts in a line of `maps`.
const NAME_COLUMN: usize = 72;

/// What the table has about a thread, at one moment.
struct Snapshot {
    name: String,
    state: &'static str,
    tid: Id,
    pid: Id,
    parent: Id,
    group: Id,
    session: Id,
    started: Duration,
    threads: Vec<Id>,
    host: HostThread,
}

impl View<'_> {
    /// `rest` is what follows `/proc` in `path`.
    pub(super) fn look_up_proc(&self, path: &Path, rest: &Path) -> Result<Node> {
        let names: Vec<&str> = rest
            .iter()
            .map(|name| name.to_str().ok_or(Errno::ENOENT))
            .collect::<Result<_>>()?;
        let made = match names[..] {
            [] => {
                let table = self.kernel.table.lock();
                Made::folder(
                    table
                        .processes
                        .keys()
                        .map(Id::to_string)
                        .chain(["self".into(), "thread-self".into()]),
                )
            }
            ["self"] => Made::Link(self.pid.to_string().into()),
            ["thread-self"] => Made::Link(format!("{}/task/{}", self.pid, self.tid).into()),
            [id, "task", tid, ref rest @ ..] if let Ok(id) = id.parse() => {
                let tid = tid.parse().map_err(|_| Errno::ENOENT)?;
                require(self.snapshot(id)?.threads.contains(&tid), Errno::ENOENT)?;
                return self.look_up_process(path, tid, rest);
            }
            [id, ref rest @ ..] if let Ok(id) = id.parse() => {
                return self.look_up_process(path, id, rest);
            }
            _ if self.kernel.settings.shares_host => return host::look_up(path, false),
            _ => return Err(Errno::ENOENT),
        };
        Ok(self.made(path, made))
    }

    fn snapshot(&self, id: Id) -> Result<Snapshot> {
        let table = self.kernel.table.lock();
        let any_thread = || table.threads_of(id).map(|(_, thread)| thread).next();
        let thread = table
            .threads
            .get(&id)
            .or_else(any_thread)
            .ok_or(Errno::ENOENT)?;
        let process = &table.processes[&thread.pid];
        let name = thread
            .name
            .split(|&byte| byte == 0)
            .next()
            .unwrap_or_default();
        Ok(Snapshot {
            name: String::from_utf8_lossy(name).into(),
            state: if process.state == State::Stopped {
                "T (stopped)"
            } else {
                "R (running)"
            },
            tid: id,
            pid: thread.pid,
            parent: process.parent,
            group: process.group,
            session: process.session,
            started: process.started,
            threads: table.threads_of(thread.pid).map(|(tid, _)| tid).collect(),
            host: thread.host,
        })
    }

    fn look_up_process(&self, path: &Path, id: Id, names: &[&str]) -> Result<Node> {
        let snapshot = self.snapshot(id)?;
        let Resources {
            memory,
            descriptors,
            place,
        } = self.kernel.resources_of(id).ok_or(Errno::ENOENT)?;
        // An open file of these keeps no memory alive.
        let weak = Arc::downgrade(&memory);
        let text = |generate: fn(&Snapshot, &Memory) -> Result<Vec<u8>>, snapshot: Snapshot| {
            Made::text(move || generate(&snapshot, &*Weak::upgrade(&weak).ok_or(Errno::ESRCH)?))
        };
        let made = match *names {
            [] => Made::folder(OWN_ENTRIES.iter().chain(&HOST_ENTRIES)),
            ["auxv"] => text(
                |_, memory| Ok(memory.program()?.auxiliary.as_bytes().into()),
                snapshot,
            ),
            ["cmdline"] => text(
                |_, memory| Ok(joined(&memory.program()?.arguments)),
                snapshot,
            ),
            ["environ"] => text(
                |_, memory| Ok(joined(&memory.program()?.environment)),
                snapshot,
            ),
            ["comm"] => text(
                |snapshot, _| Ok(format!("{}\n", snapshot.name).into()),
                snapshot,
            ),
            ["maps"] => text(maps, snapshot),
            ["stat"] => text(stat, snapshot),
            ["statm"] => text(statm, snapshot),
            ["status"] => text(status, snapshot),
            ["cwd"] => Made::Link(place.lock().working_folder.clone()),
            ["root"] => Made::Link("/".into()),
            ["exe"] => Made::LinkToOpen(Arc::clone(&memory.program()?.file)),
            ["task"] => Made::folder(snapshot.threads),
            ["fd"] => Made::folder(descriptors.numbers()),
            ["fd", fd] => {
                let open = fd.parse().ok().and_then(|fd| descriptors.get(fd).ok());
                Made::LinkToOpen(open.ok_or(Errno::ENOENT)?)
            }
            ["ns"] => Made::folder(NAMESPACES),
            ["ns", "net"] if self.kernel.settings.shares_host => {
                let status = rustix::fs::stat(self.kernel.files.own_proc.join("ns/net"))?;
                return Ok(Node::Made(
                    Status::from(status),
                    Made::text(|| Err(Errno::EINVAL)),
                ));
            }
            // All processes have the same, so its number must not depend on the path.
            ["ns", name] if NAMESPACES.contains(&name) => {
                return Ok(self.made(Path::new(name), Made::text(|| Err(Errno::EINVAL))));
            }
            [first, ..] if self.kernel.settings.shares_host && HOST_ENTRIES.contains(&first) => {
                return host::look_up(&self.kernel.files.own_proc.join(names.join("/")), false);
            }
            _ => return Err(Errno::ENOENT),
        };
        Ok(self.made(path, made))
    }
}

/// Each with its terminator.
fn joined(strings: &[OsString]) -> Vec<u8> {
    strings
        .iter()
        .flat_map(|string| string.as_bytes().iter().copied().chain([0]))
        .collect()
}

fn maps(_: &Snapshot, memory: &Memory) -> Result<Vec<u8>> {
    let (heap, stack) = (memory.heap(), memory.program()?.stack);
    let mut text = String::new();
    for region in memory.space().regions()? {
        let (start, end) = (region.range().start.get(), region.range().end.get());
        let letter = |protection, letter| {
            if region.protection().contains(protection) {
                letter
            } else {
                '-'
            }
        };
        let letters: String = [
            letter(Protection::READ, 'r'),
            letter(Protection::WRITE, 'w'),
            letter(Protection::EXECUTE, 'x'),
            if region.is_shared() { 's' } else { 'p' },
        ]
        .into_iter()
        .collect();
        let (name, (device, inode)) = memory.describe(&region).unwrap_or_else(|| {
            let name = if (start..end).contains(&stack) {
                "[stack]"
            } else if start < heap.end && heap.start < end {
                "[heap]"
            } else {
                ""
            };
            (name.into(), (0, 0))
        });
        let offset = region.file().map_or(0, |(_, offset)| offset);
        let (major, minor) = (libc::major(device), libc::minor(device));
        let fields =
            format!("{start:08x}-{end:08x} {letters} {offset:08x} {major:02x}:{minor:02x} {inode}");
        let name = name.to_string_lossy().replace('\n', "\\012");
        let width = if name.is_empty() { 0 } else { NAME_COLUMN };
        let _ = writeln!(text, "{fields:width$} {name}");
    }
    Ok(text.into())
}

fn mapped_bytes(memory: &Memory) -> Result {
    Ok(memory
        .space()
        .regions()?
        .iter()
        .map(Region::range)
        .map(|range| span(&range)[1])
        .sum())
}

/// The pages that its stub has mapped and touched.
fn resident_pages(snapshot: &Snapshot) -> Result<String> {
    let of_stub = fs::read_to_string(format!("/proc/{}/statm", snapshot.host.id()))?;
    Ok(of_stub.split(' ').nth(1).unwrap_or("0").into())
}

fn statm(snapshot: &Snapshot, memory: &Memory) -> Result<Vec<u8>> {
    Ok(format!(
        "{} {} 0 0 0 0 0\n",
        mapped_bytes(memory)? / PAGE_SIZE,
        resident_pages(snapshot)?
    )
    .into())
}

fn stat(snapshot: &Snapshot, memory: &Memory) -> Result<Vec<u8>> {
    /// The fields that follow `startstack`.
    const LAST_FIELDS: usize = 24;
    let Snapshot {
        name,
        tid,
        parent,
        group,
        session,
        ..
    } = snapshot;
    let (state, threads) = (&snapshot.state[..1], snapshot.threads.len());
    let (used, started) = (ticks(memory.stub.cpu_time()?), ticks(snapshot.started));
    let (mapped, resident, stack) = (
        mapped_bytes(memory)?,
        resident_pages(snapshot)?,
        memory.program()?.stack,
    );
    let text = format!(
        "{tid} ({name}) {state} {parent} {group} {session} 0 -1 0 0 0 0 0 {used} 0 0 0 20 0 {threads} 0 {started} \
         {mapped} {resident} {} 0 0 {stack}{}\n",
        libc::RLIM_INFINITY,
        " 0".repeat(LAST_FIELDS),
    );
    Ok(text.into())
}

fn status(snapshot: &Snapshot, memory: &Memory) -> Result<Vec<u8>> {
    let Snapshot {
        name,
        state,
        tid,
        pid,
        parent,
        ..
    } = snapshot;
    let Status { user, group, .. } = Status::new(0);
    let (mapped, pinned) = (
        mapped_bytes(memory)? >> 10,
        memory.space().pinned_bytes()? >> 10,
    );
    let mut text = format!(
        "Name:\t{name}\nState:\t{state}\nTgid:\t{pid}\nPid:\t{tid}\nPPid:\t{parent}\nTracerPid:\t0\n\
         Uid:\t{user}\t{user}\t{user}\t{user}\nGid:\t{group}\t{group}\t{group}\t{group}\n\
         VmSize:\t{mapped:8} kB\nVmLck:\t       0 kB\nVmPin:\t{pinned:8} kB\nThreads:\t{}\n\
         CapPrm:\t{none:016}\nCapEff:\t{none:016}\nNoNewPrivs:\t1\nSeccomp:\t0\n",
        snapshot.threads.len(),
        none = 0,
    );
    let of_stub = memory.stub.status_of(snapshot.host)?;
    let is_passed = |line: &&str| HOST_STATUS.iter().any(|name| line.starts_with(name));
    text.extend(of_stub.split_inclusive('\n').filter(is_passed));
    Ok(text.into())
}
