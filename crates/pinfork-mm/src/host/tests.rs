//! Pins taken through the chain, as the manager's device mirror takes them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io};

use pinfork_testkit::cannot_run;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata};

use super::sys::mapping::Pinnable;
use super::{HostPin, PinErrorKind, PinSources, Property, Span};
use crate::Access;

const IO_URING: [&str; 2] = ["io_uring_buffers2", "io_uring_buffers"];

fn only(name: &str) -> PinSources {
    PinSources::default()
        .or_locked_memory()
        .only([name])
        .unwrap()
}

fn memory(len: usize) -> (Arc<Pinnable>, Span) {
    let mapping = Arc::new(Pinnable::private(len + 3).unwrap());
    (mapping.clone(), Span::new(mapping, 3..len + 3).unwrap())
}

/// `None` where the host has no such source.
fn pin(sources: &PinSources, span: &Span, access: Access) -> Option<HostPin> {
    match sources.pin(span.clone(), access) {
        Err(error) if error.kind() == PinErrorKind::Unavailable => {
            cannot_run(&error.to_string());
            None
        }
        pinned => Some(pinned.unwrap()),
    }
}

#[test]
fn bytes_cross_pipe_loads_and_buffer_limits_both_ways() {
    let bytes: Vec<u8> = (0..=250).cycle().take(300_000).collect();
    for name in IO_URING.into_iter().chain(["locked_memory"]) {
        let (_, span) = memory(bytes.len() + 5);
        let Some(mut pin) = pin(&only(name), &span, Access::ReadWrite) else {
            continue;
        };
        assert_eq!(pin.provenance().source(), Some(name));
        let mut found = vec![0; bytes.len()];
        pin.write(5, &bytes).unwrap();
        span.load(5, &mut found).unwrap();
        assert!(found == bytes, "{name}");
        span.store(1, &bytes).unwrap();
        pin.read(1, &mut found).unwrap();
        assert!(found == bytes, "{name}");
    }
}

#[test]
fn a_device_is_kept_to_its_bytes_and_its_access() {
    let (mapping, span) = memory(10);
    let Some(mut pin) = pin(&only("io_uring"), &span, Access::ReadOnly) else {
        return;
    };
    let errno = |result: io::Result<()>| result.unwrap_err().raw_os_error();
    assert_eq!(errno(pin.write(0, &[1])), Some(libc::EACCES));
    assert_eq!(errno(pin.read(9, &mut [0; 2])), Some(libc::EFAULT));
    assert_eq!(errno(pin.read(usize::MAX, &mut [0; 2])), Some(libc::EFAULT));
    pin.read(10, &mut []).unwrap();
    assert!(Span::new(mapping.clone(), 0..0).is_err() && Span::new(mapping, 0..14).is_err());
}

#[test]
fn many_pins_stay_apart_and_slots_are_reused() {
    for name in IO_URING {
        let sources = only(name);
        let mut pins = Vec::new();
        for number in 0..60_u8 {
            let (_, span) = memory(1);
            span.store(0, &[number]).unwrap();
            let Some(pin) = pin(&sources, &span, Access::ReadWrite) else {
                return;
            };
            pins.push((number, pin));
            if number % 3 == 2 {
                pins.swap_remove(0);
            }
        }
        for (number, pin) in &mut pins {
            let mut found = [0];
            pin.read(0, &mut found).unwrap();
            assert_eq!(found, [*number], "{name}");
        }
    }
}

#[test]
fn pins_start_no_worker_thread() {
    let (_, span) = memory(200_000);
    let Some(mut pin) = pin(&only("io_uring"), &span, Access::ReadWrite) else {
        return;
    };
    pin.write(0, &vec![1; span.len()]).unwrap();
    pin.read(0, &mut vec![0; span.len()]).unwrap();
    for task in fs::read_dir("/proc/self/task").unwrap() {
        let name = fs::read_to_string(task.unwrap().path().join("comm")).unwrap_or_default();
        assert!(!name.starts_with("iou-"), "{name}");
    }
}

#[test]
fn locked_memory_is_not_in_the_chain_unless_asked_for() {
    assert!(PinSources::default().only(["locked_memory"]).is_err());
    assert_eq!(
        PinSources::default().or_locked_memory().names().last(),
        Some("locked_memory")
    );
}

#[test]
fn a_caller_that_requires_what_was_lost_is_refused() {
    let (_, span) = memory(1);
    for (name, property) in [
        ("locked_memory", Property::HoldsFrames),
        ("io_uring_buffers", Property::SharedDescriptors),
        ("io_uring_buffers2", Property::ReadOnly),
    ] {
        let Some(pin) = pin(&only(name), &span, Access::ReadWrite) else {
            continue;
        };
        assert!(pin.provenance().lost().contains(&property));
        let error = only(name)
            .require(property)
            .pin(span.clone(), Access::ReadWrite)
            .unwrap_err();
        assert_eq!(error.kind(), PinErrorKind::Refused);
        assert!(error.to_string().contains(&property.to_string()), "{error}");
    }
}

/// Counts warnings.
#[derive(Default)]
struct Warnings(AtomicUsize);

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN
    }
    fn event(&self, _: &Event<'_>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

#[test]
fn locked_memory_warns_once_and_says_so_when_asked() {
    // tracing would cache "no interest" if another test's thread reached the warning first.
    drop(only("locked_memory").pin(memory(1).1, Access::ReadWrite));
    let warnings = Arc::new(Warnings::default());
    let _scope = tracing::subscriber::set_default(warnings.clone());
    let (sources, (_, span)) = (only("locked_memory"), memory(1));
    for sources in [&sources, &sources, &sources.clone()] {
        let pin = sources.pin(span.clone(), Access::ReadWrite).unwrap();
        assert!(pin.provenance().is_degraded());
    }
    assert_eq!(warnings.0.load(Ordering::Relaxed), 1);
}

/// No kernel from 5.12 to 5.18 is in Debian. 5.10 has their fault, and lacks the same calls.
#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn linux_5_10_passes_the_walk_when_it_is_taken_for_5_15() {
    use pinfork_testkit::{Need, require, run, vm};

    use super::kernel::Kernel;
    use crate::{Outcome, Step};

    if !rustix::system::uname()
        .release()
        .to_bytes()
        .starts_with(b"5.10.")
    {
        require!(Need::Vm);
        let mut boot = vm();
        boot.args(["-n", "0", "-k", "bullseye-security"]);
        boot.arg(std::env::current_exe().unwrap());
        boot.args([
            "--ignored",
            "--exact",
            std::thread::current().name().unwrap(),
        ]);
        return assert!(run(&mut boot).success().contains("1 passed"));
    }
    let found = super::confirm::run(&only("io_uring"), true, &Kernel::of("5.15.0", || false));
    assert!(found.verdict().evidence().is_some(), "{found:#?}");
    let outcome = |wanted| {
        found
            .report()
            .steps()
            .find(|(step, _)| *step == wanted)
            .unwrap()
            .1
    };
    assert!(matches!(outcome(Step::Protect), Outcome::Skipped(_)));
    assert_eq!(outcome(Step::Walk), &Outcome::Passed, "{found:#?}");
}
