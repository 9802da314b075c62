//! The experiment on other releases of Linux. Each test boots one, and runs itself there.

use std::{env, fs, thread};

use pinfork_mm::host::{self, PinSources};
use pinfork_mm::{Outcome, Step, Verdict};
use pinfork_testkit::{Need, require, run, vm};

use crate::{ALONE, confirm, is_alone};

fn on_the_kernel_of(suite: &str, test: impl FnOnce()) {
    in_the_vm(&["-k", suite], test);
}

/// `start` is the VM's options, and then any command that is to start the test.
fn in_the_vm(start: &[&str], test: impl FnOnce()) {
    if is_alone() {
        return test();
    }
    require!(Need::Vm, Need::Package("ibverbs-providers"));
    let mut boot = vm();
    boot.args(["-n", "1"])
        .args(start)
        .args(["env", &format!("{ALONE}=1")]);
    boot.arg(env::current_exe().unwrap());
    boot.args([
        "--include-ignored",
        "--exact",
        thread::current().name().unwrap(),
    ]);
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
            assert!(!refutation.has_fork(), "{:?}", refutation.sequence());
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

#[test]
fn a_kernel_that_says_1_under_an_old_version_is_confirmed_with_no_hugetlb_pool() {
    in_the_vm(&["setarch", "--uname-2.6"], || {
        assert!(
            rustix::system::uname()
                .release()
                .to_bytes()
                .starts_with(b"2.6.")
        );
        let pool = fs::read_to_string("/proc/sys/vm/nr_hugepages");
        assert_eq!(pool.unwrap(), "0\n");
        let found = confirm("io_uring");
        let evidence = found
            .verdict()
            .evidence()
            .unwrap_or_else(|| panic!("{found:#?}"));
        let mut assumed = evidence.assumed().iter().map(|gap| gap.step());
        assert!(assumed.any(|step| step == Some(Step::HugetlbPage)));
        assert_eq!(confirm("vmsplice").verdict().name(), "refuted");
    });
}
