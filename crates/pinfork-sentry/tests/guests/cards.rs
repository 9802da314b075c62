//! libfabric and UCX on Linux's drivers for the modelled cards.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use pinfork_testkit::{
    Need, Ran, compile_with_conda, fixture, recorded_cases, require, run, scratch, vm,
};

use crate::{CORRECT, SENTRY, copy_stripped};

/// Each case of `tests/clients/sentry/on-cards`, by name.
static RESULTS: LazyLock<BTreeMap<String, Ran>> = LazyLock::new(|| {
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    copy_stripped(Path::new(SENTRY), folder.path());
    let ucx = ["-lucp", "-lucs"];
    compile_with_conda(
        "clients/sentry/fabric_transfer.c",
        at("fabric_transfer"),
        &["-lfabric"],
    );
    compile_with_conda("clients/sentry/ucx_transfer.c", at("ucx_transfer"), &ucx);
    compile_with_conda("clients/ucx_mappings.c", at("ucx_mappings"), &ucx);

    let mut vm = vm();
    vm.current_dir(&folder)
        .args(["-c", "efa", "-c", "mlx5", "-t", "1800", "-w", "results"]);
    print!(
        "{}",
        run(vm.arg("bash").arg(fixture("clients/sentry/on-cards"))).success()
    );
    recorded_cases(&at("results"))
});

/// The lines in which a guest says what the device, the parent and the child see.
fn reports(output: &str) -> String {
    output
        .split_inclusive('\n')
        .filter(|line| line.contains(" sees \""))
        .collect()
}

/// It has Debian's libfabric, which is 1.17.
#[test]
fn the_demo_shows_libfabric_correct_after_a_fork_and_then_aborting_before_it_loses_data() {
    require!(Need::Vm, Need::Package("libfabric-dev"));
    let shown = run(Command::new(fixture("../demo")).arg(SENTRY)).success();
    let (first, second) = shown.split_once("--plain-cow").unwrap();
    assert!(first.contains("COPY_ON_FORK=1"), "{shown}");
    assert_eq!(reports(first), CORRECT);
    assert!(
        second.contains("COPY_ON_FORK=0") && second.contains("Your job will now abort"),
        "{shown}"
    );
    assert_eq!(reports(second), "");
}

#[test]
#[ignore = "it takes a minute in the VM"]
fn libfabric_2_on_efa_transfers_correct_bytes_after_a_fork() {
    require!(Need::Vm, Need::Conda);
    assert_eq!(RESULTS["libfabric-2"].clone().success(), CORRECT);
}

#[test]
#[ignore = "it takes a minute in the VM"]
fn ucx_on_mlx5_transfers_correct_bytes_after_a_fork() {
    require!(Need::Vm, Need::Conda);
    assert_eq!(reports(&RESULTS["ucx"].clone().success()), CORRECT);
}

#[test]
#[ignore = "it takes a minute in the VM"]
fn ucx_gains_mappings_with_its_registrations_only_if_it_hears_0() {
    require!(Need::Vm, Need::Conda);
    let gained = |case: &str| -> u32 {
        let output = RESULTS[case].clone().success();
        output
            .rsplit(' ')
            .nth(1)
            .and_then(|count| count.parse().ok())
            .unwrap_or_else(|| panic!("{output}"))
    };
    assert!(gained("ucx-mappings") < 10, "{:?}", RESULTS["ucx-mappings"]);
    assert!(
        gained("ucx-mappings-plain-cow") > 190,
        "{:?}",
        RESULTS["ucx-mappings-plain-cow"]
    );
}
