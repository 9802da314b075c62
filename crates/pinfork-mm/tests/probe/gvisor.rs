//! gVisor of 2024, whose fork is plain copy-on-write, with real pins on its frames.
//!
//! It has no call that pins. So the guest stores a marker in each page, which unshares the page as
//! a pin would. The marker is looked up in gVisor's memory file, and the host pins that frame.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use pinfork_mm::host::{HostPin, PinSources, Span};
use pinfork_mm::probe::{Probe, ProbeSpace, Runner};
use pinfork_mm::{
    Access, Backing, Experiment, Feature, Identity, Outcome, Processes, Request, Step, Subject,
    Verdict,
};
use pinfork_testkit::{Need, require, scratch, unpack};
use rustix::fs::{SeekFrom, seek};

use crate::launched::Launched;
use crate::sys::{Frame, PAGE};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

impl Runner for Launched {
    type Error = io::Error;

    fn exchange(&mut self, request: &[u8], reply: &mut [u8]) -> io::Result<()> {
        Launched::exchange(self, request, reply)
    }

    fn lacks(&self, feature: Feature) -> bool {
        feature != Feature::Fork
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        (backing == Backing::Base).then_some(PAGE)
    }

    fn request(&mut self, _: u32, _: Request<'_>) -> io::Result<u64> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

struct Gvisor {
    probe: Probe<Launched>,
    memory: File,
    sources: PinSources,
    markers: u64,
}

/// A host pin for each page, and where the pin starts in the first.
type Pin = (Vec<HostPin>, usize);

/// The memory file of the sandbox that descends from process `pid`.
fn memory_file(pid: &str) -> Option<File> {
    let entries = |folder| {
        fs::read_dir(format!("/proc/{pid}/{folder}"))
            .into_iter()
            .flatten()
    };
    let is_memory = |link: &Path| link.to_string_lossy().starts_with("/memfd:runsc-memory");
    let mut descriptors = entries("fd").flatten().map(|entry| entry.path());
    if let Some(path) = descriptors.find(|path| fs::read_link(path).is_ok_and(|l| is_memory(&l))) {
        return File::options().read(true).write(true).open(path).ok();
    }
    entries("task").flatten().find_map(|task| {
        let children = fs::read_to_string(task.path().join("children")).ok()?;
        children.split_whitespace().find_map(memory_file)
    })
}

impl Gvisor {
    fn launch(runsc: &Path, state: &Path) -> Self {
        let guest = Launched::new(|program| {
            let mut command = Command::new(runsc);
            command.arg("--root").arg(state);
            command.args(["--network=none", "--ignore-cgroups", "do"]);
            command.arg(program);
            command
        });
        let pid = guest.process.id().to_string();
        Self {
            probe: Probe::new(guest).unwrap(),
            memory: memory_file(&pid).expect("gVisor's memory file"),
            sources: PinSources::default(),
            markers: 0,
        }
    }

    fn pin_page(
        &mut self,
        process: &mut ProbeSpace,
        address: u64,
        access: Access,
    ) -> Result<HostPin> {
        self.markers += 1;
        let marker = format!("marker {:9}", self.markers).into_bytes();
        let mut bytes = vec![0; marker.len()];
        self.probe.read(process, address, &mut bytes)?;
        self.probe.write(process, address, &marker)?;
        let frame = Frame::at(&self.memory, self.find(&marker)?)?;
        self.probe.write(process, address, &bytes)?;
        Ok((self.sources).pin(Span::new(Arc::new(frame), 0..PAGE)?, access)?)
    }

    fn find(&self, marker: &[u8]) -> io::Result<u64> {
        let (mut end, mut found) = (0, vec![0; marker.len()]);
        loop {
            let start = seek(&self.memory, SeekFrom::Data(end))?;
            end = seek(&self.memory, SeekFrom::Hole(start))?;
            for offset in (start..end).step_by(PAGE) {
                self.memory.read_exact_at(&mut found, offset)?;
                if found == marker {
                    return Ok(offset);
                }
            }
        }
    }
}

/// Calls `transfer` with each page's pin, the offset in it, and its part of `len` bytes.
fn each_page(
    (pins, skipped): &mut Pin,
    offset: usize,
    len: usize,
    mut transfer: impl FnMut(&mut HostPin, usize, std::ops::Range<usize>) -> io::Result<()>,
) -> Result {
    let mut done = 0;
    while done < len {
        let at = *skipped + offset + done;
        let end = len.min(done + PAGE - at % PAGE);
        transfer(&mut pins[at / PAGE], at % PAGE, done..end)?;
        done = end;
    }
    Ok(())
}

impl Processes for Gvisor {
    type Space = ProbeSpace;
    type Error = Box<dyn std::error::Error>;

    fn page_size(&self, backing: Backing) -> Option<usize> {
        (backing == Backing::Base).then_some(PAGE)
    }

    fn new_space(&mut self) -> Result<ProbeSpace> {
        Ok(self.probe.new_space()?)
    }

    fn map(&mut self, process: &mut ProbeSpace, len: usize, backing: Backing) -> Result<u64> {
        Ok(self.probe.map(process, len, backing)?)
    }

    fn read(&mut self, process: &mut ProbeSpace, address: u64, bytes: &mut [u8]) -> Result {
        Ok(self.probe.read(process, address, bytes)?)
    }

    fn write(&mut self, process: &mut ProbeSpace, address: u64, bytes: &[u8]) -> Result {
        Ok(self.probe.write(process, address, bytes)?)
    }

    fn fork(&mut self, parent: &mut ProbeSpace) -> Result<ProbeSpace> {
        Ok(self.probe.fork(parent)?)
    }

    fn exit(&mut self, process: ProbeSpace) -> Result {
        Ok(self.probe.exit(process)?)
    }

    fn lacks(&self, feature: Feature) -> bool {
        feature != Feature::Fork
    }

    fn replace(&mut self, process: &mut ProbeSpace, address: u64, len: usize) -> Result {
        Ok(self.probe.replace(process, address, len)?)
    }

    fn request(&mut self, process: &mut ProbeSpace, request: Request<'_>) -> Result<u64> {
        Ok(self.probe.request(process, request)?)
    }
}

impl Subject for Gvisor {
    type Pin = Pin;

    fn identity(&self) -> Identity {
        Identity::unique()
    }

    fn unpin(&mut self, _: Pin) -> Result {
        Ok(())
    }

    fn pin(
        &mut self,
        process: &mut ProbeSpace,
        at: u64,
        len: usize,
        access: Access,
    ) -> Result<Pin> {
        let skipped = at % PAGE as u64;
        let pages = (at - skipped..at + len as u64).step_by(PAGE);
        let pins = pages.map(|page| self.pin_page(process, page, access));
        Ok((pins.collect::<Result<_>>()?, skipped.try_into()?))
    }

    fn device_read(&mut self, pin: &mut Pin, offset: usize, bytes: &mut [u8]) -> Result {
        each_page(pin, offset, bytes.len(), |pin, at, part| {
            pin.read(at, &mut bytes[part])
        })
    }

    fn device_write(&mut self, pin: &mut Pin, offset: usize, bytes: &[u8]) -> Result {
        each_page(pin, offset, bytes.len(), |pin, at, part| {
            pin.write(at, &bytes[part])
        })
    }
}

#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn gvisor_of_2024_is_refuted_20_times_in_20() {
    require!(Need::Root);
    let (runsc, state) = (
        unpack("trixie", &["runsc"]).join("usr/bin/runsc"),
        scratch(),
    );
    for run in 0..20 {
        let mut gvisor = Gvisor::launch(&runsc, state.path());
        let report = Experiment::default().brief().run(&mut gvisor);
        let Verdict::Refuted(refutation) = report.verdict() else {
            panic!("run {run}: {}", report.verdict());
        };
        // The step before it passed, so the pins are on the right frames.
        assert_eq!(
            report.steps().next(),
            Some((Step::NoFork, &Outcome::Passed))
        );
        assert_eq!(refutation.step(), Step::ParentWrites, "run {run}");
        let mut outcomes = report.steps().map(|(_, outcome)| outcome);
        assert!(
            !outcomes.any(|o| matches!(o, Outcome::Blocked(_))),
            "run {run}: {report:#?}"
        );
    }
}
