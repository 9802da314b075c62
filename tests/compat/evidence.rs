//! The experiment and the host's pin sources, as a user of the first release calls them.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use pinfork_mm::host::{
    self, DevicePin, HostReport, PassedOver, PinError, PinErrorKind, PinSource, PinSources,
    Property, Provenance, Span, UnknownSource,
};
use pinfork_mm::{
    Access, Backing, Evidence, Obstacle, Outcome, Refutation, Report, Step, Subject, Verdict,
    confirm,
};

type Memory = Rc<RefCell<Vec<u8>>>;

/// A memory manager whose fork copies everything, or nothing.
struct Simple {
    copies: bool,
}

impl Subject for Simple {
    type Space = Memory;
    type Pin = (Memory, u64);
    type Error = &'static str;

    fn page_size(&self, backing: Backing) -> Option<usize> {
        match backing {
            Backing::Base => Some(4096),
            Backing::TransparentHuge => Some(65536),
            Backing::Hugetlb => None,
            _ => None,
        }
    }

    fn new_space(&mut self) -> Result<Memory, Self::Error> {
        Ok(Memory::default())
    }

    fn map(&mut self, space: &mut Memory, len: usize, _: Backing) -> Result<u64, Self::Error> {
        let start = space.borrow().len().next_multiple_of(65536);
        space.borrow_mut().resize(start + len, 0);
        Ok(start as u64)
    }

    fn read(&mut self, space: &mut Memory, at: u64, bytes: &mut [u8]) -> Result<(), Self::Error> {
        let at = usize::try_from(at).or(Err("too high"))?;
        bytes.copy_from_slice(&space.borrow()[at..][..bytes.len()]);
        Ok(())
    }

    fn write(&mut self, space: &mut Memory, at: u64, bytes: &[u8]) -> Result<(), Self::Error> {
        let at = usize::try_from(at).or(Err("too high"))?;
        space.borrow_mut()[at..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn fork(&mut self, parent: &mut Memory) -> Result<Memory, Self::Error> {
        Ok(match self.copies {
            true => Rc::new(RefCell::new(parent.borrow().clone())),
            false => parent.clone(),
        })
    }

    fn pin(
        &mut self,
        space: &mut Memory,
        at: u64,
        _: usize,
        access: Access,
    ) -> Result<Self::Pin, Self::Error> {
        match access {
            Access::ReadOnly | Access::ReadWrite => Ok((space.clone(), at)),
            _ => Err("unknown access"),
        }
    }

    fn device_read(
        &mut self,
        pin: &mut Self::Pin,
        offset: usize,
        bytes: &mut [u8],
    ) -> Result<(), Self::Error> {
        self.read(&mut pin.0, pin.1 + offset as u64, bytes)
    }

    fn device_write(
        &mut self,
        pin: &mut Self::Pin,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Self::Error> {
        self.write(&mut pin.0, pin.1 + offset as u64, bytes)
    }

    fn unpin(&mut self, _: Self::Pin) -> Result<(), Self::Error> {
        Ok(())
    }

    fn exit(&mut self, _: Memory) -> Result<(), Self::Error> {
        Ok(())
    }
}

#[test]
fn a_subject_of_ones_own_earns_evidence_that_can_be_withdrawn() {
    let report: Report = confirm(&mut Simple { copies: true });
    for (step, name) in [
        (Step::NoFork, "no-fork"),
        (Step::ParentWrites, "parent-writes"),
        (Step::DeviceWrites, "device-writes"),
        (Step::PinAfterFork, "pin-after-fork"),
        (Step::ReadOnlyPin, "read-only-pin"),
        (Step::ReadOnlyPinAfterFork, "read-only-pin-after-fork"),
        (Step::TwoForks, "two-forks"),
        (Step::PartialPin, "partial-pin"),
        (Step::OverlappingPins, "overlapping-pins"),
        (Step::ScatteredPins, "scattered-pins"),
        (Step::ChildExits, "child-exits"),
        (Step::TransparentHugePage, "transparent-huge-page"),
    ] {
        assert_eq!(step.name(), name);
        assert!(
            report.steps().any(|s| s == (step, &Outcome::Passed)),
            "{step}"
        );
    }
    assert_eq!(Step::HugetlbPage.name(), "hugetlb-page");
    assert!(
        report
            .steps()
            .any(|s| matches!(s, (Step::HugetlbPage, Outcome::Skipped(_))))
    );
    assert!(matches!(report.verdict(), Verdict::Confirmed(_)));
    assert_eq!(report.verdict().name(), "confirmed");
    let evidence: Evidence = report.verdict().evidence().unwrap().clone();
    assert!(evidence.stands() && !evidence.is_about_host());
    evidence.withdraw();
    assert!(!report.verdict().evidence().unwrap().stands());
}

#[test]
fn a_refutation_has_its_step_and_bytes() {
    let report = confirm(&mut Simple { copies: false });
    let refutation: &Refutation = match report.verdict() {
        Verdict::Refuted(refutation) => refutation,
        other => panic!("{other}"),
    };
    assert_ne!(refutation.expected(), refutation.found(), "{refutation}");
    assert!(refutation.offset() < 1 << 20);
    let outcome = Outcome::Refuted(refutation.clone());
    assert!(report.steps().any(|s| s == (refutation.step(), &outcome)));
    assert_eq!(report.verdict().name(), "refuted");
}

/// A pin source that is absent, or whose device fails.
struct Driver(&'static str);

impl PinSource for Driver {
    fn name(&self) -> &str {
        self.0
    }

    fn has(&self, property: Property) -> bool {
        matches!(property, Property::HoldsFrames | Property::ReadOnly)
    }

    fn pin(&self, span: Span, _: Access) -> Result<Box<dyn DevicePin>, PinError> {
        assert!(span.len() > 0 && !span.clone().as_ptr().is_null());
        match self.0 {
            "absent" => Err(PinError::unavailable("no such card")),
            _ => Ok(Box::new(Driver(self.0))),
        }
    }
}

impl DevicePin for Driver {
    fn read(&mut self, _: usize, _: &mut [u8]) -> io::Result<()> {
        Err(io::Error::other("the card is on fire"))
    }

    fn write(&mut self, _: usize, _: &[u8]) -> io::Result<()> {
        Err(io::Error::other("the card is on fire"))
    }
}

#[test]
fn the_chain_can_be_extended_narrowed_and_asked_what_happened() -> Result<(), UnknownSource> {
    let sources = PinSources::default()
        .or_locked_memory()
        .with(Driver("absent"))
        .with(Driver("faulty"));
    let sources = sources
        .only(["absent", "faulty", "locked_memory"])?
        .require(Property::ReadOnly);
    assert!(sources.names().eq(["absent", "faulty", "locked_memory"]));

    let found: HostReport = host::confirm(&sources);
    let obstacle: &Obstacle = match found.verdict() {
        Verdict::Unconfirmed(obstacle) => obstacle,
        other => panic!("{other}"),
    };
    assert!(
        obstacle.cause().contains("on fire") && !obstacle.advice().is_empty(),
        "{obstacle}"
    );
    assert!(
        found
            .report()
            .steps()
            .all(|(_, o)| matches!(o, Outcome::Blocked(_)))
    );
    let provenance: &Provenance = found.provenance();
    assert_eq!(
        (provenance.source(), provenance.is_degraded()),
        (Some("faulty"), false)
    );
    assert!(provenance.lost().contains(&Property::SharedDescriptors));
    let absent: &PassedOver = &provenance.passed_over()[0];
    assert_eq!(
        (absent.source(), absent.reason().kind()),
        ("absent", PinErrorKind::Unavailable)
    );
    Ok(())
}

#[test]
fn names_and_error_kinds_stay() {
    for name in [
        "io_uring",
        "io_uring_buffers2",
        "io_uring_buffers",
        "verbs",
        "vmsplice",
    ] {
        assert!(PinSources::default().only([name]).is_ok());
    }
    let properties = [
        Property::HoldsFrames,
        Property::ReadOnly,
        Property::SharedDescriptors,
    ];
    assert_eq!(
        properties.map(Property::name),
        ["holds-frames", "read-only", "shared-descriptors"]
    );
    let error = PinError::failed("ioctl", &io::Error::from_raw_os_error(12));
    assert_eq!(
        (error.kind(), error.raw_os_error()),
        (PinErrorKind::Failed, Some(12))
    );
    assert_ne!(PinErrorKind::Refused, PinErrorKind::Inherited);
}

#[test]
fn values_cross_threads() {
    fn shared<T: Clone + Send + Sync + 'static>() {}
    shared::<(
        Evidence,
        Report,
        Verdict,
        HostReport,
        PinSources,
        PinError,
        Span,
    )>();
}
