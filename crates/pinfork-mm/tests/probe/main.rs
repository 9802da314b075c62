//! The probe guest on real kernels.

mod gvisor;
mod launched;
mod sys;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::process::Command;

use pinfork_mm::probe::{Pinner, Probe, ProbeError, Runner};
use pinfork_mm::{
    Access, Backing, Feature, Identity, Outcome, Processes, Request, Step, Storer, Subject,
    Verdict, confirm,
};
use pinfork_testkit::{Need, require};

use launched::Launched;

/// This Linux, with the "device" that is easiest to write: one that goes by address.
struct ByAddress {
    guest: Launched,
    lacks: Option<Feature>,
    has_hugetlb: bool,
}

impl ByAddress {
    fn launch() -> Self {
        Self::of(Launched::new(|program| Command::new(program)))
    }

    fn of(guest: Launched) -> Self {
        Self {
            guest,
            lacks: None,
            has_hugetlb: false,
        }
    }
}

impl Runner for ByAddress {
    type Error = io::Error;

    fn exchange(&mut self, request: &[u8], reply: &mut [u8]) -> io::Result<()> {
        self.guest.exchange(request, reply)
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        match backing {
            Backing::Base => Some(rustix::param::page_size()),
            Backing::TransparentHuge => Some(2 << 20),
            _ => self.has_hugetlb.then_some(2 << 20),
        }
    }

    fn lacks(&self, feature: Feature) -> bool {
        self.lacks == Some(feature)
            || matches!(feature, Feature::MemoryLimit | Feature::DeviceMappings)
    }

    fn request(&mut self, _: u32, _: Request<'_>) -> io::Result<u64> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Pinner for ByAddress {
    type Pin = (File, u64);

    fn identity(&self) -> Identity {
        Identity::unique()
    }

    fn unpin(&mut self, _: Self::Pin) -> io::Result<()> {
        Ok(())
    }

    fn pin(&mut self, pid: u32, address: u64, _: usize, _: Access) -> io::Result<Self::Pin> {
        let path = format!("/proc/{pid}/mem");
        Ok((File::options().read(true).write(true).open(path)?, address))
    }

    fn device_read(&mut self, pin: &mut Self::Pin, at: usize, bytes: &mut [u8]) -> io::Result<()> {
        pin.0.read_exact_at(bytes, pin.1 + at as u64)
    }

    fn device_write(&mut self, pin: &mut Self::Pin, at: usize, bytes: &[u8]) -> io::Result<()> {
        pin.0.write_all_at(bytes, pin.1 + at as u64)
    }
}

#[test]
fn a_device_that_follows_addresses_is_caught_only_when_pages_are_replaced_or_moved() {
    let report = confirm(&mut Probe::new(ByAddress::launch()).unwrap());
    assert!(matches!(report.verdict(), Verdict::Refuted(r) if r.step() == Step::ReplacedPages));
    let failed =
        (report.steps()).filter(|(_, o)| !matches!(o, Outcome::Passed | Outcome::Skipped(_)));
    let failed: Vec<_> = failed.map(|(step, _)| step).collect();
    assert_eq!(failed, [Step::ReplacedPages, Step::Remap], "{report:#?}");
}

#[test]
fn a_parent_can_exit_before_its_children_and_no_process_is_left() {
    let mut probe = Probe::new(ByAddress::launch()).unwrap();
    let mut line = vec![probe.new_space().unwrap()];
    let (len, bytes) = (1 << 17, vec![7; 100_000]);
    let at = probe.map(&mut line[0], len, Backing::Base).unwrap();
    probe.write(&mut line[0], at, &bytes).unwrap();
    let refusal = loop {
        match probe.fork(line.last_mut().unwrap()) {
            Ok(child) => line.push(child),
            Err(error) => break error,
        }
    };
    assert!(matches!(refusal, ProbeError::TooManyProcesses) && line.len() == 20);
    let mut last = line.pop().unwrap();
    let (memory, _) = probe.pin(&mut last, at, 1, Access::ReadWrite).unwrap();
    line.into_iter().for_each(|p| probe.exit(p).unwrap());
    let mut found = vec![0; bytes.len()];
    probe.read(&mut last, at, &mut found).unwrap();
    assert!(found == bytes);
    drop(probe);
    assert_eq!(memory.read_at(&mut found, at).unwrap(), 0);
}

#[test]
fn a_guest_that_dies_is_asked_nothing_more() {
    let mut sandbox = ByAddress::launch();
    sandbox.lacks = Some(Feature::Fork);
    let mut probe = Probe::new(sandbox).unwrap();
    let mut only = probe.new_space().unwrap();
    let died = probe.read(&mut only, 0, &mut [0]);
    assert!(matches!(died, Err(ProbeError::Runner(_))));
    assert!(matches!(probe.fork(&mut only), Err(ProbeError::Lost)));
}

#[test]
fn a_kernel_earns_its_1_by_lacking_fork_only_if_the_guest_cannot_fork() {
    require!(Need::Program("strace"));
    let verdict = |guest| {
        let lacks = Some(Feature::Fork);
        let report = confirm(
            &mut Probe::new(ByAddress {
                lacks,
                ..ByAddress::of(guest)
            })
            .unwrap(),
        );
        report.verdict().clone()
    };
    let forks = verdict(Launched::new(|program| Command::new(program)));
    assert!(
        forks.to_string().contains("though it lacks fork"),
        "{forks}"
    );
    let cannot = verdict(Launched::new(|program| {
        let mut strace = Command::new("strace");
        strace.args(["-o/dev/null", "-eclone", "-einject=clone:error=ENOSYS"]);
        strace.arg(program);
        strace
    }));
    assert!(cannot.evidence().is_some(), "{cannot}");
}

#[test]
fn hugetlb_is_tried_on_any_kernel_that_takes_the_flag() {
    require!(Need::Program("strace"));
    // This one grants the mapping, and would let any part of it be unmapped.
    let guest = Launched::new(|program| {
        let mut strace = Command::new("strace");
        strace.args(["-o/dev/null", "-emmap,munmap", "-einject=munmap:retval=0"]);
        strace
            .arg("-einject=mmap:retval=0x40000000:when=1")
            .arg(program);
        strace
    });
    let probe = Probe::new(ByAddress {
        has_hugetlb: true,
        ..ByAddress::of(guest)
    });
    assert_eq!(probe.unwrap().page_size(Backing::Hugetlb), Some(2 << 20));
}

#[test]
fn every_call_of_the_probe_guest_has_its_effect_on_linux() {
    let mut probe = Probe::new(ByAddress::launch()).unwrap();
    let mut lacking = Feature::ALL.to_vec();
    lacking.retain(|&feature| probe.lacks(feature));
    assert_eq!(lacking, [Feature::MemoryLimit, Feature::DeviceMappings]);

    let mut parent = probe.new_space().unwrap();
    let address = probe
        .request(&mut parent, Request::GrowHeap { len: 1 << 17 })
        .unwrap();
    for (by, byte) in [Storer::Kernel, Storer::Thread, Storer::VforkChild]
        .into_iter()
        .zip(1..)
    {
        let (bytes, mut found) = (&vec![byte; 70_000], vec![0; 70_000]);
        probe
            .request(&mut parent, Request::Store { address, bytes, by })
            .unwrap();
        probe.request(&mut parent, Request::StartFork).unwrap();
        probe.write(&mut parent, address + 80_000, &[byte]).unwrap();
        let mut child = probe.fork(&mut parent).unwrap();
        probe.write(&mut parent, address, &[0]).unwrap();
        probe.read(&mut child, address, &mut found).unwrap();
        assert!(found == *bytes, "{by:?}");
        probe.exit(child).unwrap();
    }
}

#[test]
fn calls_that_a_kernel_refuses_or_ignores_are_found_lacking() {
    require!(Need::Program("strace"));
    let guest = Launched::new(|program| {
        let mut strace = Command::new("strace");
        strace.args([
            "-o/dev/null",
            "-emremap,madvise,brk",
            "-einject=mremap:error=ENOSYS",
        ]);
        strace.args(["-einject=madvise,brk:retval=0"]).arg(program);
        strace
    });
    let probe = Probe::new(ByAddress::of(guest)).unwrap();
    let lacking = Feature::ALL.iter().filter(|&&feature| probe.lacks(feature));
    let lacking: Vec<_> = lacking.map(|feature| feature.name()).collect();
    assert_eq!(
        lacking.join(" "),
        "remap memory-limit discard grow heap device-mappings"
    );
}

#[test]
fn a_guest_that_never_starts_is_an_error_with_the_runners_cause() {
    let started = Probe::new(ByAddress::of(Launched::new(|_| Command::new("true"))));
    assert!(matches!(started, Err(ProbeError::Runner(_))));
}
