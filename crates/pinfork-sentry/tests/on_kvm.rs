//! The example `on_kvm`, on the KVM of the Linux in the VM.

use std::path::Path;

use pinfork_testkit::{Need, cannot_run, require, run, vm};

/// QEMU empties its TLB at each entry into a nested guest, so a missing flush can show only with
/// `npt=0`, where KVM's shadow page tables are the TLB.
const SCRIPT: &str = r#"
    try() { echo "== $*"; "$0" "$@" 2>&1; echo "status $?"; }
    try; try --plain-cow; try --no-write-protection
    busybox rmmod kvm_amd
    try; busybox insmod /dev/modules/kvm_amd.ko npt=0
    try; try --no-tlb-flush
"#;

/// Runs `script` in the VM, with the example as `$0`. `None` if the example has not been built.
fn on_kvm(script: &str, seconds: &str) -> Option<String> {
    let example = Path::new(env!("CARGO_BIN_EXE_pinfork-sentry")).with_file_name("examples/on_kvm");
    if !example.exists() {
        cannot_run("it needs `cargo build -p pinfork-sentry --example on_kvm`");
        return None;
    }
    let mut vm = vm();
    vm.args([
        "-n", "0", "-t", seconds, "-l", "kvm_amd", "sh", "-c", script,
    ]);
    Some(run(vm.arg(example)).success())
}

#[test]
#[ignore = "takes minutes: tests/run outside"]
fn the_whole_experiment_confirms_the_manager_on_kvm() {
    require!(Need::Vm);
    if let Some(output) = on_kvm(r#""$0" --whole 2>&1"#, "3000") {
        assert!(
            output.contains("confirmed: pinned") && output.contains("COPY_ON_FORK=1"),
            "{output}"
        );
    }
}

#[test]
fn the_guest_hears_1_only_on_sound_page_tables() {
    require!(Need::Vm);
    let Some(output) = on_kvm(SCRIPT, "600") else {
        return;
    };
    let runs = output.split("== ").skip(1).collect::<Vec<_>>();
    let (one, zero) = ("COPY_ON_FORK=1\nstatus 0\n", "COPY_ON_FORK=0\nstatus 0\n");
    let expected = [
        ("\nconfirmed: ", one),
        ("--plain-cow\nrefuted: ", zero),
        ("--no-write-protection\nrefuted: ", zero),
        (
            "\non_kvm: cannot open /dev/kvm; load kvm_intel or kvm_amd",
            "status 1\n",
        ),
        ("\nconfirmed: ", one),
        ("--no-tlb-flush\nrefuted: ", zero),
    ];
    assert_eq!(runs.len(), expected.len(), "{output}");
    for (run, (start, end)) in runs.iter().zip(expected) {
        assert!(run.starts_with(start) && run.ends_with(end), "{output}");
    }
}
