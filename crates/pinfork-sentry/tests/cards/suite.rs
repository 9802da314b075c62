//! rdma-core's own tests on each card, natively and then in the sentry.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use pinfork_testkit::{Need, Ran, require, run, scratch};

use crate::boot;

const RDMA_CORE_TESTS: &str = "/usr/share/doc/rdma-core/tests";

/// These modules need what no model has, and take long to load.
const LEFT_OUT: [&str; 10] = [
    "cuda_dmabuf",
    "odp",
    "rdmacm",
    "mlx5_crypto",
    "mlx5_cuda_umem",
    "mlx5_dr",
    "mlx5_flow",
    "mlx5_rdmacm",
    "mlx5_sched",
    "mlx5_vfio",
];

/// The tests that pass natively, and need what the proxy refuses on purpose. The comparison has not
/// yet been run to its end, so expect it to name some: those of DEVX, XRC and moving a region.
const REFUSED_ON_MLX5: &[&str] = &[];
const REFUSED_ON_EFA: &[&str] = &[];

/// The names of those that passed, without the `tests.test_` before each.
fn passed(ran: &Ran) -> BTreeSet<&str> {
    let lines = ran.stdout.lines();
    let names = lines.filter_map(|line| line.strip_prefix("tests.test_")?.split_once(" passed "));
    names.map(|(name, _)| name).collect()
}

fn compare_on(card: &str, least: usize, refused: &[&str]) {
    require!(Need::Vm, Need::Package("python3-pyverbs"));
    let folder = scratch();
    let tests = folder.path().join("tests");
    run(Command::new("cp").args(["-r", RDMA_CORE_TESTS]).arg(&tests)).success();
    run(Command::new("gunzip").arg("-r").arg(&tests)).success();
    for module in LEFT_OUT {
        fs::remove_file(tests.join(format!("test_{module}.py"))).unwrap();
    }
    run(Command::new("/usr/bin/python3")
        .args(["-m", "compileall"])
        .arg(&tests))
    .success();

    let cases = boot(folder.path(), &format!("-t 7200 -c {card}"), "suite");
    let (native, sentry) = (&cases["suite-native"], &cases["suite"]);
    let (on_linux, in_sentry) = (passed(native), passed(sentry));
    println!(
        "{card}: {} pass natively, and {} in the sentry",
        on_linux.len(),
        in_sentry.len()
    );
    assert!(on_linux.len() >= least, "{native:?}");
    let lost: BTreeSet<_> = on_linux.difference(&in_sentry).copied().collect();
    assert_eq!(lost, refused.iter().copied().collect(), "{}", sentry.stderr);
}

#[test]
#[ignore = "takes several minutes"]
fn each_test_of_rdma_core_that_passes_on_mlx5_passes_in_the_sentry_or_is_refused_on_purpose() {
    compare_on("mlx5", 1, REFUSED_ON_MLX5);
}

#[test]
#[ignore = "takes several minutes"]
fn each_test_of_rdma_core_that_passes_on_efa_passes_in_the_sentry_or_is_refused_on_purpose() {
    compare_on("efa", 1, REFUSED_ON_EFA);
}
