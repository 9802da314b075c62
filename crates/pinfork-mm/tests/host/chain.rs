//! Falling back, narrowing, and sources that an embedder adds.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use pinfork_mm::host::{
    self, DevicePin, HostPin, HostReport, PinError, PinErrorKind, PinSource, PinSources, Property,
    Span,
};
use pinfork_mm::{Access, Outcome, Step, Verdict};

use crate::has_io_uring;

/// A source that claims everything.
struct Custom(
    &'static str,
    fn(Span) -> Result<Box<dyn DevicePin>, PinError>,
);

impl PinSource for Custom {
    fn name(&self) -> &str {
        self.0
    }
    fn has(&self, _: Property) -> bool {
        true
    }
    fn pin(&self, span: Span, _: Access) -> Result<Box<dyn DevicePin>, PinError> {
        self.1(span)
    }
}

/// Goes through the page tables.
struct Follower(Span);

impl Follower {
    fn locate(&self, offset: usize) -> io::Result<(File, u64)> {
        let memory = File::options()
            .read(true)
            .write(true)
            .open("/proc/self/mem")?;
        Ok((memory, (self.0.as_ptr().addr() + offset) as u64))
    }
}

impl DevicePin for Follower {
    fn read(&mut self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        let (memory, address) = self.locate(offset)?;
        memory.read_exact_at(bytes, address)
    }
    fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let (memory, address) = self.locate(offset)?;
        memory.write_all_at(bytes, address)
    }
}

/// Keeps a copy.
struct Snapshot(Vec<u8>);

impl DevicePin for Snapshot {
    fn read(&mut self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        bytes.copy_from_slice(&self.0[offset..][..bytes.len()]);
        Ok(())
    }
    fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

/// A real pin, which another source has taken from a chain of its own.
struct Borrowed(HostPin);

impl DevicePin for Borrowed {
    fn read(&mut self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.0.read(offset, bytes)
    }
    fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.0.write(offset, bytes)
    }
}

#[test]
fn a_step_that_the_first_source_cannot_try_goes_to_the_next_that_can() {
    if !has_io_uring() {
        return;
    }
    let read_only = |sources: &PinSources| {
        let found = host::confirm(sources);
        assert!(found.verdict().evidence().is_some(), "{found:#?}");
        assert_eq!(found.source_of(Step::NoFork), Some("io_uring_buffers2"));
        let mut steps = found.report().steps();
        let passed = steps.any(|step| step == (Step::ReadOnlyPin, &Outcome::Passed));
        passed.then(|| found.source_of(Step::ReadOnlyPin).unwrap().to_owned())
    };
    let useless = (PinSources::default().only(["io_uring"]).unwrap())
        .with(Custom("absent", |_| Err(PinError::unavailable("gone"))))
        .with(Custom("follower", |span| Ok(Box::new(Follower(span)))));
    assert_eq!(read_only(&useless), None);
    let real = Custom("real", |span| {
        let pin = PinSources::default().pin(span, Access::ReadWrite)?;
        Ok(Box::new(Borrowed(pin)))
    });
    assert_eq!(read_only(&useless.with(real)).as_deref(), Some("real"));
}

fn confirm_with(source: Custom) -> HostReport {
    let name = source.0;
    host::confirm(&PinSources::default().with(source).only([name]).unwrap())
}

#[test]
fn a_source_that_follows_addresses_gives_no_evidence() {
    let found = confirm_with(Custom("mine", |span| Ok(Box::new(Follower(span)))));
    let verdict = found.verdict().to_string();
    assert!(
        verdict.starts_with("unconfirmed: the pin source follows addresses"),
        "{verdict}"
    );
}

#[test]
fn a_source_that_copies_is_refuted() {
    let found = confirm_with(Custom("mine", |span| {
        let mut copy = vec![0; span.len()];
        Follower(span).read(0, &mut copy).unwrap();
        Ok(Box::new(Snapshot(copy)))
    }));
    assert!(matches!(found.verdict(), Verdict::Refuted(r) if r.step() == Step::NoFork));
    assert_eq!(found.provenance().source(), Some("mine"));
}

#[test]
fn locked_memory_is_never_evidence() {
    let sources = PinSources::default()
        .or_locked_memory()
        .only(["locked_memory"]);
    let found = host::confirm(&sources.unwrap());
    assert_eq!(
        (found.verdict().name(), found.provenance().source()),
        ("unconfirmed", None)
    );
    assert_eq!(
        found.provenance().passed_over()[0].reason().kind(),
        PinErrorKind::Refused
    );
}

#[test]
fn a_requirement_passes_over_sources_that_lack_it() {
    let sources = PinSources::default().only(["io_uring"]).unwrap();
    let last = Custom("last", |_| Err(PinError::unavailable("unplugged")));
    let found = host::confirm(&sources.with(last).require(Property::ReadOnly));
    let passed_over = found.provenance().passed_over().iter();
    assert_eq!(
        passed_over.map(ToString::to_string).collect::<Vec<_>>(),
        [
            "io_uring_buffers2: it lacks read-only pins, which the caller requires",
            "io_uring_buffers: it lacks read-only pins, which the caller requires",
            "last: unplugged",
        ]
    );
}

#[test]
fn a_failed_request_is_the_answer_and_never_falls_back() {
    if !has_io_uring() {
        return;
    }
    let first = Custom("io_uring_buffers2", |_| {
        Err(PinError::failed(
            "ioctl",
            &io::Error::from_raw_os_error(libc::EFAULT),
        ))
    });
    let found = host::confirm(&PinSources::default().with(first));
    assert_eq!(found.provenance().source(), Some("io_uring_buffers2"));
    assert!(
        found
            .verdict()
            .to_string()
            .starts_with("unconfirmed: io_uring_buffers2: ioctl: Bad")
    );
}

#[test]
fn added_sources_go_last_but_ahead_of_locked_memory() {
    let mine = Custom("mine", |_| unreachable!());
    let sources = PinSources::default().or_locked_memory().with(mine);
    assert_eq!(
        sources.names().collect::<Vec<_>>(),
        [
            "io_uring_buffers2",
            "io_uring_buffers",
            "verbs",
            "mine",
            "locked_memory"
        ]
    );
}

#[test]
fn names_are_taken_as_people_type_them() {
    let only = |names: &str| match PinSources::default().only(names.split(',')) {
        Ok(sources) => sources.names().collect::<Vec<_>>().join(" "),
        Err(error) => error.to_string(),
    };
    assert_eq!(
        only(" Verbs, IO-URING,,verbs"),
        "io_uring_buffers2 io_uring_buffers verbs"
    );
    assert_eq!(only("io_uring_buffers"), "io_uring_buffers");
    assert_eq!(only(""), "");
    assert_eq!(
        only("verb\x1b"),
        "\"verb\\u{1b}\" is not a pin source here; choose among io_uring_buffers2, \
         io_uring_buffers, verbs, or vmsplice alone"
    );
    assert!(only("verbs,vmsplice").contains("vmsplice alone"));
}

/// A source whose device fails.
struct OnFire;

impl PinSource for OnFire {
    fn name(&self) -> &str {
        "on_fire"
    }
    fn has(&self, property: Property) -> bool {
        property == Property::HoldsFrames
    }
    fn pin(&self, _: Span, _: Access) -> Result<Box<dyn DevicePin>, PinError> {
        Ok(Box::new(Self))
    }
}

impl DevicePin for OnFire {
    fn read(&mut self, _: usize, _: &mut [u8]) -> io::Result<()> {
        Err(io::Error::other("the card is on fire"))
    }
    fn write(&mut self, _: usize, _: &[u8]) -> io::Result<()> {
        Err(io::Error::other("the card is on fire"))
    }
}

#[test]
fn a_device_that_fails_blocks_every_step_and_is_quoted() {
    let found = host::confirm(
        &PinSources::default()
            .with(OnFire)
            .only(["on_fire"])
            .unwrap(),
    );
    let Verdict::Unconfirmed(obstacle) = found.verdict() else {
        panic!("{found:#?}");
    };
    assert!(obstacle.cause().contains("on fire") && !obstacle.advice().is_empty());
    let mut outcomes = found.report().steps().map(|(_, outcome)| outcome);
    assert!(outcomes.all(|outcome| matches!(outcome, pinfork_mm::Outcome::Blocked(_))));
    let lost = found
        .provenance()
        .lost()
        .iter()
        .map(|property| property.name());
    assert!(lost.eq(["read-only", "shared-descriptors"]));
}

#[test]
fn chains_and_their_results_cross_threads() {
    fn is_shared<T: Clone + Send + Sync + 'static>() {}
    is_shared::<(HostReport, PinSources, PinError, Span)>();
}
