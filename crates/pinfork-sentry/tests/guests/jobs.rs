//! The real jobs of `tests/jobs/`, and each kind of memory that they register, on soft-RoCE.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use pinfork_testkit::{Need, Ran, compile, fixture, recorded_cases, require, run, scratch, vm};

use crate::{SENTRY, copy_stripped, is_refuted};

const JOBS: [&str; 14] = [
    "checkpoint-bare",
    "checkpoint-megatron",
    "checkpoint-process",
    "fi-info",
    "fi-msg",
    "fi-rdm",
    "launcher",
    "mpi-ucx",
    "perftest",
    "perftest-cm",
    "perftest-timed",
    "rping",
    "ucmatose",
    "ucx-ucp",
];
const ON_PLAIN_COPY_ON_WRITE: [&str; 3] = [
    "plain-cow-checkpoint-bare",
    "plain-cow-checkpoint-megatron",
    "plain-cow-checkpoint-process",
];

macro_rules! require_jobs {
    () => {
        require!(
            Need::Vm,
            Need::Conda,
            Need::Package("ibverbs-utils"),
            Need::Package("libfabric-bin"),
            Need::Package("libibverbs-dev"),
            Need::Package("perftest"),
            Need::Package("python3-pyverbs"),
            Need::Package("rdmacm-utils"),
        )
    };
}

fn prefix_of(package: &str) -> String {
    let prefix = run(Command::new(fixture("jobs/install")).arg(package)).success();
    prefix.trim_end().into()
}

fn compile_mpi_fork(mpi: &str, folder: &Path) {
    let paths = [
        format!("-I{mpi}/include"),
        format!("-L{mpi}/lib"),
        format!("-Wl,-rpath,{mpi}/lib"),
    ];
    let libraries = ["-lmpi", "-Wl,--allow-shlib-undefined"];
    let flags = [&paths.each_ref().map(String::as_str)[..], &libraries].concat();
    compile("jobs/mpi_fork.c", folder.join("mpi_fork"), &flags);
}

/// Runs cases of `tests/jobs/in-vm` in one boot. `torch` is the prefix that has PyTorch.
fn boot(cases: &[&str], torch: &str) -> BTreeMap<String, Ran> {
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    copy_stripped(Path::new(SENTRY), folder.path());
    for name in ["memory_kinds", "live_file", "racing_threads"] {
        compile(
            &format!("clients/sentry/{name}.c"),
            at(name),
            &["-DVERBS", "-libverbs"],
        );
    }
    let mpi = prefix_of("mpi");
    compile_mpi_fork(&mpi, folder.path());

    let mut vm = vm();
    vm.current_dir(&folder)
        .args(["-n", "1", "-m", "2000", "-t", "3600", "-w", "results"]);
    vm.args(["env", &format!("CONDA={mpi}"), &format!("TORCH={torch}")]);
    print!(
        "{}",
        run(vm.arg(fixture("jobs/in-vm")).args(cases)).success()
    );
    recorded_cases(&at("results"))
}

static MEMORY: LazyLock<BTreeMap<String, Ran>> =
    LazyLock::new(|| boot(&["memory-kinds", "memory-kinds-native", "live-file"], ""));

#[test]
fn open_mpi_forks_and_exchanges_through_the_sandboxs_shared_memory() {
    require!(Need::Conda);
    let (folder, mpi) = (scratch(), prefix_of("mpi"));
    compile_mpi_fork(&mpi, folder.path());
    let options = "--allow-run-as-root -np 2 --map-by :OVERSUBSCRIBE --bind-to none --mca pml ucx \
                   --mca pml_ucx_tls any --mca pml_ucx_devices any --mca mpi_yield_when_idle 1";
    let mut sentry = Command::new(SENTRY);
    sentry.current_dir(&folder).env("UCX_TLS", "sm,self");
    sentry.args(["--share-host", &format!("{mpi}/bin/mpirun")]);
    let output = run(sentry.args(options.split_whitespace()).arg("./mpi_fork")).success();
    assert_eq!(
        output
            .matches("transfers correct, checkpoint correct")
            .count(),
        2,
        "{output}"
    );
}

#[test]
#[ignore = "it takes several minutes in the VM"]
fn every_job_passes_in_the_sentry() {
    require_jobs!();
    let results = boot(&JOBS, "");
    assert_eq!(results.len(), JOBS.len());
    let failed: Vec<_> = results.iter().filter(|(_, ran)| ran.status != 0).collect();
    assert!(failed.is_empty(), "{failed:#?}");
}

#[test]
#[ignore = "it takes minutes in the VM"]
fn a_checkpoint_job_that_ignores_the_0_goes_stale_on_plain_copy_on_write() {
    require_jobs!();
    let results = boot(&ON_PLAIN_COPY_ON_WRITE, "");
    for job in ON_PLAIN_COPY_ON_WRITE {
        let ran = &results[job];
        assert!(
            ran.status == 1 && is_refuted(ran) && ran.stderr.contains("is STALE"),
            "{job}: {ran:?}"
        );
    }
}

#[test]
fn every_kind_of_memory_can_be_registered_and_forks_as_on_linux() {
    require_jobs!();
    let native = MEMORY["memory-kinds-native"].clone().success();
    assert_eq!(native.matches("device b, parent c").count(), 21, "{native}");
    assert_eq!(MEMORY["memory-kinds"].clone().success(), native);
}

#[test]
fn a_shared_mapping_of_a_hosts_file_is_live_and_cannot_be_registered() {
    require_jobs!();
    assert_eq!(
        MEMORY["live-file"].clone().success(),
        "the process reads new\nthe registration is refused\n"
    );
}

#[test]
#[ignore = "it downloads PyTorch, and takes minutes"]
fn pytorch_passes_in_the_sentry() {
    require_jobs!();
    let output = boot(&["torch-ibv"], &prefix_of("torch"))["torch-ibv"]
        .clone()
        .success();
    assert_eq!(output.matches(": correct").count(), 2, "{output}");
}

#[test]
#[ignore = "it takes a quarter of an hour in the VM; the same runs on /dev/dma every time"]
fn eight_threads_transfer_through_verbs_while_another_forks() {
    require_jobs!();
    crate::share::assert_no_wrong_byte_and_no_leak(
        boot(&["racing-threads"], "")["racing-threads"].clone(),
    );
}
