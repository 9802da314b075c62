//! Real programs in the sentry, on Linux's mlx5 and efa drivers over the cards of `tests/cards`.
//!
//! `tests/clients/cards/in-vm` runs the cases, and these tests judge what each has left.

mod suite;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use pinfork_testkit::{
    Need, Ran, compile, compile_with_conda, fixture, recorded_cases, run, scratch, vm,
};

const SENTRY: &str = env!("CARGO_BIN_EXE_pinfork-sentry");

const NEEDS: [Need; 6] = [
    Need::Vm,
    Need::Conda,
    Need::Package("ibverbs-utils"),
    Need::Package("libibverbs-dev"),
    Need::Package("libnl-route-3-dev"),
    Need::Package("perftest"),
];

const STATIC_LIBIBVERBS: [&str; 10] = [
    "-static",
    "-DRDMA_STATIC_PROVIDERS=mlx5,efa,rxe",
    "-Wl,--start-group",
    "-libverbs",
    "-lmlx5",
    "-lefa",
    "-lrxe-rdmav34",
    "-Wl,--end-group",
    "-lnl-route-3",
    "-lnl-3",
];

/// Boots the VM with these options, and has it run `groups` in `folder`.
fn boot(folder: &Path, options: &str, groups: &str) -> BTreeMap<String, Ran> {
    // Without its debugging information, it loads several times faster there.
    let sentry = folder.join("pinfork-sentry");
    run(Command::new("strip").arg(SENTRY).arg("-o").arg(sentry)).success();

    let mut vm = vm();
    vm.current_dir(folder).args(["-m", "2048", "-w", "results"]);
    vm.args(options.split(' '));
    vm.arg("bash").arg(fixture("clients/cards/in-vm"));
    print!("{}", run(vm.args(groups.split(' '))).success());
    recorded_cases(&folder.join("results"))
}

static CASES: LazyLock<BTreeMap<String, Ran>> = LazyLock::new(|| {
    let folder = scratch();
    let at = |name: &str| folder.path().join(name);
    let libraries = ["-libverbs", "-lmlx5", "-lefa"];
    compile("clients/cards/steps.c", at("steps"), &STATIC_LIBIBVERBS);
    compile_with_conda("clients/cards/steps.c", at("newest-steps"), &libraries);
    compile("clients/cards/with_dma_buf.c", at("with_dma_buf"), &[]);
    boot(
        folder.path(),
        "-t 1800 -n 1 -c mlx5 -c mlx5-roce -c efa",
        "transfers devinfo dma_buf polling pairs refusals unbind",
    )
});

/// The output of a case that succeeded.
#[track_caller]
fn output(case: &str) -> String {
    CASES[case].clone().success()
}

macro_rules! require_cards {
    () => {
        if !pinfork_testkit::available(&NEEDS) {
            return;
        }
    };
}

#[test]
fn transfer_after_fork_is_correct_on_each_kind_of_queue_pair_with_both_rdma_cores() {
    require_cards!();
    let mut expected = String::new();
    for device in ["mlx5_0", "mlx5_1"] {
        for kind in ["rc", "srq", "uc", "ud", "dc"] {
            expected += &format!("fork:{device}:{kind}: correct\n");
        }
    }
    expected += "fork:efa_0:ud: correct\nfork:efa_0:srd: correct\nresize:mlx5_0:rc: correct\n";
    assert_eq!(output("debian"), expected);
    assert_eq!(output("newest"), expected);
}

/// On mlx5 the queues are the guest's memory too, so the card never sees the request.
#[test]
fn transfer_after_fork_is_stale_or_late_under_plain_copy_on_write() {
    require_cards!();
    let expected = "fork:mlx5_0:rc: missed its deadline\nfork:efa_0:srd: stale\n";
    assert_eq!(output("debian-plain-cow"), expected);
    assert_eq!(output("newest-plain-cow"), expected);
}

#[test]
fn ibv_devinfo_prints_what_it_prints_natively() {
    require_cards!();
    let native = output("devinfo-native");
    for text in ["mlx5_0", "mlx5_1", "efa_0", "InfiniBand", "RoCE v2"] {
        assert!(native.contains(text), "{native}");
    }
    assert_eq!(output("devinfo"), native);
}

#[test]
fn pingpongs_and_ib_write_bw_complete_with_a_native_peer() {
    require_cards!();
    for (case, summary) in [
        ("mlx5-rc", "20 iters in"),
        ("mlx5-ud", "20 iters in"),
        ("mlx5-srq", "20 iters in"),
        ("mlx5-write-bw", " 65536      20 "),
        ("efa-ud", "20 iters in"),
    ] {
        let output = output(case);
        assert_eq!(output.matches(summary).count(), 2, "{case}: {output}");
        assert!(!output.contains("invalid data"), "{case}: {output}");
    }
}

/// mlx5 takes a dma-buf only on a card with on-demand paging, which its model lacks.
#[test]
fn efa_reads_the_bytes_of_a_udmabuf() {
    require_cards!();
    let expected = "dma-buf:efa_0:srd: the second page of a dma-buf\n";
    assert_eq!(output("dma-buf"), expected);
}

/// Each mark is a system call. The guest stops as often for the one after 1,000 transfers as for the
/// one after none.
#[test]
fn polled_transfers_make_no_call_into_the_sentry() {
    require_cards!();
    let trace = output("polling");
    let between_marks: Vec<_> = trace.split("mark\n").collect();
    assert_eq!(between_marks.len(), 9, "{trace}");
    for (device, pieces) in ["mlx5_0:rc", "efa_0:srd"]
        .iter()
        .zip(between_marks[1..].chunks(4))
    {
        let [_, idle, busy, after] = pieces else {
            unreachable!()
        };
        assert!(idle.starts_with("stop\n"), "{trace}");
        assert_eq!(busy, idle, "{device}");
        assert!(
            after.contains(&format!("marks:{device}: correct")),
            "{trace}"
        );
    }
}

#[test]
fn guest_gets_no_controlled_qkey_no_devx_and_a_bounded_share_of_kernel_memory() {
    require_cards!();
    let native = "qkey:rxe0:ud: ok\nqkey:mlx5_0:ud: ok\ndevx:mlx5_0:rc: opened\n";
    let guest = "qkey:rxe0:ud: EPERM\nqueues:rxe0:ud: ENOMEM\n\
                 qkey:mlx5_0:ud: EPERM\ndevx:mlx5_0:rc: refused\n";
    assert_eq!(output("refusals-native"), native);
    assert_eq!(output("refusals"), guest);
}

#[test]
fn hidden_device_that_takes_over_a_node_is_not_opened() {
    require_cards!();
    assert_eq!(output("replug"), "waiting\nreplug:rxe0: refused\n");
}

#[test]
fn guest_outlives_its_card_and_the_host_keeps_no_pin() {
    require_cards!();
    let expected = "waiting\nthe host has pins\nthe host has no pins\nunbind:mlx5_0:srq: EIO\n";
    assert_eq!(output("unbind"), expected);
}
