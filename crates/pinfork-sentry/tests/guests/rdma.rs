//! The proxy on soft-RoCE. `tests/clients/sentry/in-vm` runs the cases, in two boots.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{fs, thread};

use pinfork_testkit::{
    Need, Ran, cannot_run, compile, fixture, recorded_cases, require, run, scratch, vm,
};
use serde_json::Value;

use crate::{CORRECT, SENTRY, STALE, copy_stripped};

const RDMA_CORE_TESTS: &str = "/usr/share/doc/rdma-core/tests";
/// The bytes in the two regions of `lifetimes.c`.
const REGISTERED: u64 = 128 << 10;
const STATIC_LIBIBVERBS: [&str; 8] = [
    "-static",
    "-DRDMA_STATIC_PROVIDERS=rxe",
    "-Wl,--start-group",
    "-libverbs",
    "-lrxe-rdmav34",
    "-Wl,--end-group",
    "-lnl-route-3",
    "-lnl-3",
];

macro_rules! require_soft_roce {
    () => {
        require!(
            Need::Vm,
            Need::Package("ibverbs-utils"),
            Need::Package("libibverbs-dev"),
            Need::Package("libnl-route-3-dev"),
            Need::Package("perftest"),
            Need::Package("python3-pyverbs"),
        )
    };
}

/// Each case's result, by name.
static RESULTS: LazyLock<BTreeMap<String, Ran>> = LazyLock::new(|| {
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    for name in ["transfer", "verbs_tour"] {
        compile(
            &format!("clients/sentry/{name}.c"),
            at(name),
            &STATIC_LIBIBVERBS,
        );
    }
    let wrapped = [&STATIC_LIBIBVERBS[..], &["-Wl,--wrap=mmap"]].concat();
    compile("clients/sentry/lifetimes.c", at("lifetimes"), &wrapped);
    compile("clients/sentry/calls.c", at("calls"), &["-static"]);
    copy_stripped(Path::new(SENTRY), folder.path());
    if pinfork().exists() {
        copy_stripped(&pinfork(), folder.path());
    }
    copy_rdma_core_tests(&at("tests"));

    let boot = |groups: &[&str]| {
        let mut vm = vm();
        vm.current_dir(&folder)
            .args(["-t", "1800", "-w", "results"]);
        vm.arg("bash").arg(fixture("clients/sentry/in-vm"));
        print!("{}", run(vm.args(groups)).success());
    };
    // A VM uses one core, and each of these halves takes minutes.
    thread::scope(|scope| {
        scope.spawn(|| boot(&["suite", "transfer", "devices"]));
        boot(&["doctor", "lifetimes", "pairs"]);
    });

    recorded_cases(&at("results"))
});

fn copy_rdma_core_tests(copy: &Path) {
    run(Command::new("cp").args(["-r", RDMA_CORE_TESTS]).arg(copy)).success();
    run(Command::new("gunzip").arg("-r").arg(copy)).success();

    // `test_resize_cq` takes its sends to be complete as soon as they are posted. Soft-RoCE completes
    // them on a worker, so without a pause the test now and then fails on Linux too.
    let file = copy.join("test_cq.py");
    let source = fs::read_to_string(&file).unwrap();
    let next_step = "        with self.assertRaises(PyverbsRDMAError) as ex:\n            self.client.cq.resize(";
    assert_eq!(source.matches(next_step).count(), 1);
    let paused = format!("        import time; [time.sleep(0.01) for _ in range(30)]\n{next_step}");
    fs::write(file, source.replace(next_step, &paused)).unwrap();

    // Many tests choose their sizes and flags at random.
    let file = copy.join("__init__.py");
    let source = fs::read_to_string(&file).unwrap();
    fs::write(file, source + "\nimport random; random.seed(1)\n").unwrap();

    run(Command::new("/usr/bin/python3")
        .args(["-m", "compileall"])
        .arg(copy))
    .success();
}

fn case(name: &str) -> Ran {
    RESULTS[name].clone()
}

/// Cargo builds it for the tests of the whole workspace.
fn pinfork() -> PathBuf {
    Path::new(SENTRY).with_file_name("pinfork")
}

#[test]
fn an_unprivileged_sentry_with_few_host_mappings_transfers_correctly() {
    require_soft_roce!();
    let ran = case("constrained");
    assert!(ran.stderr.contains("COPY_ON_FORK=1"), "{ran:?}");
    assert_eq!(ran.success(), CORRECT);
    let ran = case("constrained-plain-cow");
    assert_eq!((ran.status, ran.stdout.as_str()), (1, STALE), "{ran:?}");
}

#[test]
fn queues_survive_mprotect_mremap_fork_and_running_out_of_host_mappings() {
    require_soft_roce!();
    case("queues").success();
}

#[test]
fn ibv_devinfo_prints_what_it_prints_natively() {
    require_soft_roce!();
    let native = case("devinfo-native").success();
    assert!(
        native.contains("rxe1") && native.contains("GID["),
        "{native}"
    );
    assert_eq!(case("devinfo"), case("devinfo-native"));
}

#[test]
fn the_verbs_that_no_stock_program_uses_give_what_they_give_natively() {
    require_soft_roce!();
    let native = case("tour-native").success();
    assert!(native.ends_with("done\n"), "{native}");
    assert_eq!(case("tour").success(), native);
    assert_eq!(case("tour-write").success(), native);
}

#[test]
fn a_hidden_device_is_neither_listed_nor_opened() {
    require_soft_roce!();
    assert_eq!(
        case("only").success(),
        "1\nNo such file or directory\nNo such file or directory\nopened\n"
    );
}

#[test]
fn the_hosts_monitor_events_wake_a_guest_in_poll_and_in_recv() {
    require_soft_roce!();
    assert_eq!(case("monitor").success(), "rxe8\nrxe9\n");
}

#[test]
fn pingpongs_and_ib_write_bw_complete_with_a_sentry_or_a_native_peer() {
    require_soft_roce!();
    for program in ["rc", "rc-events", "uc", "ud", "srq", "write-bw"] {
        for server in ["sentry", "native"] {
            let output = case(&format!("{program}-{server}")).success();
            let summary = if program == "write-bw" {
                " 65536      20 "
            } else {
                "20 iters in"
            };
            assert_eq!(
                output.matches(summary).count(),
                2,
                "{program}-{server}: {output}"
            );
            assert!(
                !output.contains("invalid data"),
                "{program}-{server}: {output}"
            );
        }
    }
}

/// The tests that `unittest -v` reports as passed. Each report starts with `test_NAME (ID)`.
fn passed(report: &str) -> BTreeSet<&str> {
    let (mut passed, mut current) = (BTreeSet::new(), None);
    for line in report.lines() {
        if line.starts_with("test_") {
            current = line.split(['(', ')']).nth(1);
        }
        if line == "ok" || line.ends_with(" ... ok") {
            passed.extend(current.take());
        }
    }
    passed
}

#[test]
fn each_test_of_rdma_core_that_linux_passes_passes_in_the_sentry() {
    require_soft_roce!();
    let (native, sentry) = (case("suite-native").stderr, case("suite").stderr);
    let (on_linux, in_sentry) = (passed(&native), passed(&sentry));
    assert!(on_linux.len() >= 87, "{}: {native}", on_linux.len());
    let lost: Vec<_> = on_linux.difference(&in_sentry).collect();
    assert!(lost.is_empty(), "{lost:#?}\n{sentry}");
}

/// What `rdma resource` showed at a checkpoint of `lifetimes.c`.
fn resources<'a>(ran: &'a Ran, checkpoint: &str) -> &'a str {
    let found = ran
        .stdout
        .lines()
        .find_map(|line| line.strip_prefix(checkpoint));
    found.unwrap_or_else(|| panic!("no {checkpoint}: {ran:?}"))
}

/// How many bytes the sentry had last reported as pinned, at that checkpoint.
fn pinned(ran: &Ran, checkpoint: &str) -> u64 {
    let (before, _) = ran
        .stderr
        .split_once(&format!(" pinned\ncheckpoint {checkpoint}"))
        .unwrap();
    before.rsplit(' ').next().unwrap().parse().unwrap()
}

#[test]
fn a_guest_that_exits_or_is_killed_mid_transfer_leaves_nothing() {
    require_soft_roce!();
    let ran = case("lifetimes");
    assert!(resources(&ran, "running").contains("mr 2 ctx 1"), "{ran:?}");
    assert_eq!(pinned(&ran, "running"), REGISTERED);
    for checkpoint in ["killed", "exited"] {
        assert_eq!(
            resources(&ran, checkpoint),
            resources(&ran, "before"),
            "{checkpoint}"
        );
        assert_eq!(pinned(&ran, checkpoint), 0, "{checkpoint}");
    }
    assert_eq!(resources(&ran, "after"), resources(&ran, "before"));
    assert!(
        ran.stderr
            .ends_with("; 0 bytes of frames are in use, 0 pinned\n"),
        "{ran:?}"
    );

    let ran = case("sentry-killed");
    assert!(resources(&ran, "running").contains("mr 2 ctx 1"), "{ran:?}");
    assert_eq!(resources(&ran, "after"), resources(&ran, "before"));
}

#[test]
fn a_queue_still_mapped_after_close_keeps_its_pins() {
    require_soft_roce!();
    let ran = case("lifetimes");
    assert!(resources(&ran, "closed").contains("mr 2 ctx 1"), "{ran:?}");
    assert_eq!(pinned(&ran, "closed"), REGISTERED);
    assert_eq!(resources(&ran, "unmapped"), resources(&ran, "before"));
    assert_eq!(pinned(&ran, "unmapped"), 0);
}

#[test]
fn doctor_confirms_through_verbs_and_refutes_plain_copy_on_write() {
    require_soft_roce!();
    if !pinfork().exists() {
        return cannot_run("it needs `cargo build -p pinfork`");
    }
    for (name, verdict, answer) in [
        ("doctor", "confirmed", 1),
        ("doctor-plain-cow", "refuted", 0),
    ] {
        let ran = case(name);
        let json: Value = serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"));
        assert_eq!(json["copy_on_fork"], verdict, "{json:#}");
        assert_eq!(json["pin_source"], "verbs", "{json:#}");
        assert_eq!(json["kernel"]["answer"], answer, "{json:#}");
    }
}
