//! The experiment on other releases of Linux. Each test boots one, and runs itself there.

use std::{env, fs, thread};

use pinfork_mm::host::{self, PinSources};
use pinfork_mm::{Outcome, Step, Verdict};
use pinfork_testkit::{Need, require, run, vm};

use crate::{ALONE, confirm, is_alone};

fn on_the_kernel_of(suite: &str, test: impl FnOnce()) {
    if is_alone() {
        return test();
    }
    require!(Need::Vm, Need::Package("ibverbs-providers"));
    let mut boot = vm();
    boot.args(["-n", "1", "-k", suite, "env", &format!("{ALONE}=1")]);
    boot.arg(env::current_exe().unwrap());
    boot.args(["--ignored", "--exact", thread::current().name().unwrap()]);
    assert!(run(&mut boot).success().contains("1 passed"));
}

#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn linux_5_10_is_refuted_with_no_hugetlb_pool() {
    on_the_kernel_of("bullseye-security", || {
        let pool = fs::read_to_string("/proc/sys/vm/nr_hugepages");
        assert_eq!(pool.unwrap(), "0\n");
        for source in ["io_uring", "verbs"] {
            let found = confirm(source);
            let Verdict::Refuted(refutation) = found.verdict() else {
                panic!("{found:#?}");
            };
            assert_eq!(refutation.step(), Step::Protect);
            let sequence = refutation.sequence().join("; ");
            assert!(!sequence.contains("forks"), "{sequence}");
        }
    });
}

#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn linux_6_1_is_confirmed() {
    on_the_kernel_of("bookworm", || {
        for source in ["io_uring", "verbs"] {
            let sources = PinSources::default().only([source]).unwrap();
            for found in [host::confirm(&sources), host::confirm_thoroughly(&sources)] {
                let evidence = found.verdict().evidence();
                assert!(evidence.is_some(), "{found:#?}");
            }
        }
    });
}

#[test]
#[ignore = "needs another Debian suite: tests/run outside"]
fn the_newest_linux_with_a_pool_and_a_device_skips_no_step() {
    on_the_kernel_of("sid", || {
        fs::write("/proc/sys/vm/nr_hugepages", "2").unwrap();
        let sources = PinSources::default();
        for found in [host::confirm(&sources), host::confirm_thoroughly(&sources)] {
            let mut outcomes = found.report().steps().map(|(_, outcome)| outcome);
            assert!(outcomes.all(|o| *o == Outcome::Passed), "{found:#?}");
            assert_eq!(
                found.source_of(Step::HugetlbPage),
                Some("io_uring_buffers2")
            );
            assert_eq!(found.source_of(Step::ReadOnlyPin), Some("verbs"));
        }
    });
}
