//! Complete evidence, the probe guest and host pins, as an outside program uses them. Leave this
//! file unchanged.

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use pinfork_mm::host::{
    self, Fallback, HostPin, Owner, PinError, PinErrorKind, PinSources, Property, Span,
};
use pinfork_mm::manager::{Address, AddressSpace, Cpu, Manager, Options, Platform};
use pinfork_mm::probe::{self, Probe, ProbeError, Process, Sandbox};
use pinfork_mm::{
    Access, Backing, Experiment, Feature, Gap, Identity, Sharing, Step, Subject, Verdict,
};

const PAGE: usize = 64;

type Frame = Rc<[Cell<u8>; PAGE]>;
type Frames = Vec<Frame>;
type Done<T = ()> = Result<T, &'static str>;

/// A memory manager whose fork copies everything, or nothing.
struct Eager {
    copies: bool,
    identity: Identity,
}

fn zeros() -> Frame {
    Rc::new([0; PAGE].map(Cell::new))
}

fn pages(address: u64, len: usize) -> Range<usize> {
    let start = usize::try_from(address).unwrap();
    start / PAGE..(start + len).div_ceil(PAGE)
}

impl Subject for Eager {
    type Space = Frames;
    type Pin = (Frames, u64);
    type Error = &'static str;

    fn page_size(&self, backing: Backing) -> Option<usize> {
        (backing == Backing::Base).then_some(PAGE)
    }

    fn new_space(&mut self) -> Done<Frames> {
        Ok(Vec::new())
    }

    fn map(&mut self, space: &mut Frames, len: usize, _: Backing) -> Done<u64> {
        let start = space.len();
        space.resize_with(start + len / PAGE, zeros);
        Ok((start * PAGE) as u64)
    }

    fn read(&mut self, space: &mut Frames, address: u64, bytes: &mut [u8]) -> Done {
        for (byte, at) in bytes.iter_mut().zip(usize::try_from(address).unwrap()..) {
            *byte = space[at / PAGE][at % PAGE].get();
        }
        Ok(())
    }

    fn write(&mut self, space: &mut Frames, address: u64, bytes: &[u8]) -> Done {
        for (byte, at) in bytes.iter().zip(usize::try_from(address).unwrap()..) {
            space[at / PAGE][at % PAGE].set(*byte);
        }
        Ok(())
    }

    fn fork(&mut self, parent: &mut Frames) -> Done<Frames> {
        Ok(match self.copies {
            true => parent.iter().map(|f| Rc::new((**f).clone())).collect(),
            false => parent.clone(),
        })
    }

    fn pin(&mut self, space: &mut Frames, at: u64, len: usize, _: Access) -> Done<Self::Pin> {
        Ok((space[pages(at, len)].to_vec(), at % PAGE as u64))
    }

    fn device_read(&mut self, pin: &mut Self::Pin, offset: usize, bytes: &mut [u8]) -> Done {
        self.read(&mut pin.0, pin.1 + offset as u64, bytes)
    }

    fn device_write(&mut self, pin: &mut Self::Pin, offset: usize, bytes: &[u8]) -> Done {
        self.write(&mut pin.0, pin.1 + offset as u64, bytes)
    }

    fn identity(&self) -> Option<Identity> {
        Some(self.identity.clone())
    }

    fn lacks(&self, feature: Feature) -> bool {
        use Feature::{MemoryLimit, PrivateFiles, Protect, Remap, SharedFiles};
        [Protect, Remap, SharedFiles, PrivateFiles, MemoryLimit].contains(&feature)
    }

    fn replace(&mut self, space: &mut Frames, address: u64, len: usize) -> Done<Option<()>> {
        space[pages(address, len)].fill_with(zeros);
        Ok(Some(()))
    }

    fn protect(&mut self, _: &mut Frames, _: u64, _: usize, _: Access) -> Done<Option<()>> {
        Ok(None)
    }

    fn remap(&mut self, _: &mut Frames, _: u64, _: usize) -> Done<Option<u64>> {
        Ok(None)
    }

    fn map_file(&mut self, _: &mut Frames, _: &[u8], sharing: Sharing) -> Done<Option<u64>> {
        assert!([Sharing::Private, Sharing::Shared].contains(&sharing));
        Ok(None)
    }

    fn limit_memory(&mut self, _: &mut Frames, _: Option<usize>) -> Done<Option<()>> {
        Ok(None)
    }
}

#[test]
fn evidence_names_its_subject_and_lists_what_was_assumed() {
    let (identity, experiment) = (Identity::unique(), Experiment::default().seed(7).brief());
    let run = |copies| {
        let identity = identity.clone();
        experiment.run(&mut Eager { copies, identity })
    };
    let report = run(true);
    let evidence = report.verdict().evidence().unwrap();
    assert!(evidence.subject() == &identity && identity != Identity::HOST);
    assert!(evidence.is_complete() && evidence.left_out().is_empty());
    assert_eq!(report.left_out(), evidence.left_out());
    assert_eq!(report.assumed(), evidence.assumed());
    let is_remap = |gap: &&Gap| gap.step() == Some(Step::Remap);
    let remap = evidence.assumed().iter().find(is_remap).unwrap();
    assert!(!remap.to_string().is_empty());

    assert!(matches!(run(false).verdict(), Verdict::Refuted(r) if !r.sequence().is_empty()));
}

#[test]
fn names_stay() {
    for (step, name) in [
        (Step::PinsInChildren, "pins-in-children"),
        (Step::ReplacedPages, "replaced-pages"),
        (Step::Protect, "protect"),
        (Step::SplitMapping, "split-mapping"),
        (Step::Remap, "remap"),
        (Step::SharedFile, "shared-file"),
        (Step::PrivateFile, "private-file"),
        (Step::ForkWithoutMemory, "fork-without-memory"),
        (Step::Walk, "walk"),
        (Step::ManyPins, "many-pins"),
        (Step::LargePins, "large-pins"),
        (Step::ManyForks, "many-forks"),
    ] {
        assert_eq!(step.name(), name);
    }
}

/// For a kernel that reaches guest memory only through the manager.
struct NoTables;

impl Cpu for NoTables {
    fn platform(&self) -> impl Platform {}

    fn load(&mut self, space: &AddressSpace, at: Address, bytes: &mut [u8]) -> io::Result<()> {
        Ok(space.read(at, bytes)?)
    }

    fn store(&mut self, space: &AddressSpace, at: Address, bytes: &[u8]) -> io::Result<()> {
        Ok(space.write(at, bytes)?)
    }
}

#[test]
fn the_manager_earns_complete_evidence_on_a_cpu() {
    let manager = Manager::new(Options::default()).unwrap();
    let mut subject = manager.subject(|| Ok(NoTables));
    let report = Experiment::default().brief().run(&mut subject);
    let evidence = report.verdict().evidence().unwrap();
    assert!(evidence.is_complete() && evidence.subject() == manager.identity());
}

/// A sandbox whose guest never started.
struct Silent;

impl Sandbox for Silent {
    type Pin = ();
    type Error = &'static str;

    fn exchange(&mut self, _: &[u8], _: &mut [u8]) -> Done {
        Err("no guest")
    }

    fn pin(&mut self, _: u32, _: u64, _: usize, _: Access) -> Done {
        Ok(())
    }

    fn device_read(&mut self, _: &mut (), _: usize, _: &mut [u8]) -> Done {
        Ok(())
    }

    fn device_write(&mut self, _: &mut (), _: usize, _: &[u8]) -> Done {
        Ok(())
    }

    fn unpin(&mut self, _: ()) -> Done {
        Ok(())
    }

    fn identity(&self) -> Option<Identity> {
        None
    }

    fn page_size(&self, _: Backing) -> Option<usize> {
        Some(4096)
    }

    fn lacks(&self, feature: Feature) -> bool {
        feature == Feature::Fork
    }

    fn limit_memory(&mut self, _: u32, _: Option<usize>) -> Done<Option<()>> {
        Ok(None)
    }
}

#[test]
fn the_probe_is_a_program_and_a_subject() {
    fn is_subject<S: Subject<Space = Process, Error = ProbeError<&'static str>>>() {}
    is_subject::<Probe<Silent>>();
    assert!(probe::program().starts_with(b"\x7fELF"));
    let cause = match Probe::new(Silent).err().unwrap() {
        ProbeError::Sandbox(cause) => cause,
        ProbeError::Call { call, errno, .. } => panic!("{call}: {errno}"),
        ProbeError::TooManyProcesses | ProbeError::Lost => "something else",
        other => panic!("{other}"),
    };
    assert_eq!(cause, "no guest");
}

mod sys {
    #![allow(unsafe_code)]

    use std::ptr::NonNull;
    use std::sync::atomic::AtomicU8;

    pub(super) struct Memory(pub(super) [AtomicU8; 16]);

    // SAFETY: the bytes live as long as `self`, and being atomic, may be written at any time.
    unsafe impl pinfork_mm::host::Mapped for Memory {
        fn memory(&self) -> NonNull<[u8]> {
            NonNull::slice_from_raw_parts(NonNull::from(&self.0).cast(), self.0.len())
        }
    }
}

#[test]
fn a_manager_of_ones_own_takes_host_pins() -> io::Result<()> {
    let sources = PinSources::default().or_locked_memory();
    let memory = Arc::new(sys::Memory(Default::default()));
    let pinned: Result<HostPin, _> = sources.pin(Span::new(memory, 4..8)?, Access::ReadWrite);
    match pinned {
        Ok(mut pin) => {
            let mut seen = [0; 3];
            pin.write(1, b"dma")?;
            pin.read(1, &mut seen)?;
            assert!(&seen == b"dma" && pin.provenance().source().is_some());
        }
        Err(error) => assert_eq!(error.kind(), PinErrorKind::Failed),
    }
    let found = host::confirm_thoroughly(&sources);
    assert_eq!(found.source_of(Step::NoFork), found.provenance().source());
    Ok(())
}

#[test]
fn a_chain_of_ones_own_falls_back_by_the_same_rules() -> Result<(), PinError> {
    let mut chain = Fallback::new(&[Property::ReadOnly]);
    let absent = || Err::<(), _>(PinError::new(PinErrorKind::Unavailable, "no such call"));
    assert_eq!(chain.attempt("absent", &[], absent)?, None);
    assert_eq!(chain.exhausted().kind(), PinErrorKind::Unavailable);
    assert_eq!(
        chain.attempt("weak", &[Property::ReadOnly], || Ok(()))?,
        None
    );
    assert_eq!(chain.exhausted().kind(), PinErrorKind::Refused);
    let pinned = chain.attempt("sound", &[], || Ok(Owner::new()))?;
    assert!(pinned.is_some_and(|owner| owner.is_here()));
    assert_eq!(chain.provenance().source(), Some("sound"));
    Ok(())
}
