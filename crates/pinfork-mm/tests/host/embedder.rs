//! What a program that calls `host::confirm` may notice of it: nothing.

use std::io::{self, PipeWriter, Write};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

use pinfork_mm::host::{self, DevicePin, PinError, PinSource, PinSources, Property, Span};
use pinfork_mm::{Access, Verdict};
use pinfork_testkit::{Need, require, run};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{again_alone, confirm, has_io_uring, is_alone, sys};

fn alone(test: impl FnOnce()) {
    if is_alone() {
        test();
    } else if has_io_uring() {
        again_alone();
    }
}

fn assert_confirmed() {
    let found = confirm("io_uring");
    assert!(found.verdict().evidence().is_some(), "{found:#?}");
}

#[test]
fn the_experiment_leaves_no_child_signal_descriptor_thread_mapping_or_pin() {
    alone(|| {
        let state = || {
            let status = fs::read_to_string("/proc/thread-self/status").unwrap();
            let fields = ["VmPin", "VmLck", "Threads", "SigBlk", "SigPnd", "ShdPnd"];
            let lines = status
                .lines()
                .filter(|l| fields.iter().any(|f| l.starts_with(f)));
            (
                lines.collect::<Vec<_>>().join("\n"),
                fs::read_dir("/proc/self/fd").unwrap().count(),
                fs::read_to_string("/proc/self/maps")
                    .unwrap()
                    .lines()
                    .count(),
            )
        };
        sys::count_sigchld_and_fork_handlers();
        let before = state();
        for source in ["io_uring_buffers2", "io_uring_buffers", "vmsplice"] {
            assert_ne!(confirm(source).verdict().name(), "unconfirmed");
            assert_eq!(state(), before, "{source}");
            assert!(!sys::has_children());
        }
        let seen = || [&sys::SIGNALS, &sys::FORK_HANDLERS].map(|n| n.load(Ordering::SeqCst));
        assert_eq!(seen(), [0, 0]);

        // An ordinary fork shows that both would have been seen.
        assert!(sys::in_child(|| true));
        while seen() != [1, 1] {
            thread::yield_now();
        }
    });
}

#[test]
fn the_experiment_works_with_sigchld_ignored() {
    alone(|| {
        sys::ignore_sigchld();
        assert_confirmed();
    });
}

#[test]
fn a_limit_on_file_sizes_does_not_kill_the_process_that_confirms() {
    alone(|| {
        let own = getrlimit(Resource::Fsize);
        for current in [Some(0), Some(4096)] {
            setrlimit(Resource::Fsize, Rlimit { current, ..own }).unwrap();
            let found = confirm("io_uring");
            setrlimit(Resource::Fsize, own).unwrap();
            assert!(found.verdict().evidence().is_some(), "{found:#?}");
        }
    });
}

#[test]
fn the_experiment_does_not_end_a_new_pid_namespace() {
    require!(Need::Root);
    alone(|| {
        assert!(sys::in_child(|| {
            sys::unshare_pid_namespace();
            let verdict = confirm("io_uring").verdict().to_string();
            verdict.contains("PID namespace") && sys::in_child(|| std::process::id() == 1)
        }));
    });
}

#[test]
fn threads_confirm_at_once_while_others_allocate_and_spawn() {
    alone(|| {
        let (sources, done) = (PinSources::default(), AtomicBool::new(false));
        let until_done = |work: fn()| {
            while !done.load(Ordering::Relaxed) {
                work();
            }
        };
        let verdicts: Vec<Verdict> = thread::scope(|scope| {
            scope.spawn(|| until_done(|| drop(std::hint::black_box(vec![1_u8; 5000]))));
            scope.spawn(|| until_done(|| drop(run(&mut Command::new("true")).success())));
            let confirm = || [(); 5].map(|()| host::confirm(&sources).verdict().clone());
            let verdicts = [(); 4]
                .map(|()| scope.spawn(confirm))
                .map(|thread| thread.join());
            done.store(true, Ordering::Relaxed);
            verdicts.into_iter().flat_map(Result::unwrap).collect()
        });
        assert!(
            verdicts.iter().all(|v| v.evidence().is_some()),
            "{verdicts:#?}"
        );
    });
}

#[test]
fn a_forked_child_is_told_to_start_afresh_and_can() {
    alone(|| {
        let sources = PinSources::default();
        assert!(sys::in_child(|| {
            let verdict = host::confirm(&sources).verdict().to_string();
            assert_confirmed();
            verdict.starts_with("unconfirmed") && verdict.contains("start afresh")
        }));
        assert!(host::confirm(&sources).verdict().evidence().is_some());
    });
}

/// Resets its device when dropped, through a descriptor that a child shares.
struct Card(PipeWriter);

impl PinSource for Card {
    fn name(&self) -> &str {
        "card"
    }
    fn has(&self, _: Property) -> bool {
        true
    }
    fn pin(&self, _: Span, _: Access) -> Result<Box<dyn DevicePin>, PinError> {
        Err(PinError::unavailable("unplugged"))
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        self.0.write_all(b"reset;").unwrap();
    }
}

#[test]
fn only_the_parent_drops_a_source_that_it_added() {
    if !is_alone() {
        return again_alone();
    }
    let (device, driver) = io::pipe().unwrap();
    let mut sources = Some(PinSources::default().with(Card(driver)));
    assert!(sys::in_child(|| sources.take().is_some()));
    assert!(sys::in_child(|| {
        sources.take().unwrap().only(["verbs"]).is_ok()
    }));
    drop(sources);
    assert_eq!(io::read_to_string(device).unwrap(), "reset;");
}
