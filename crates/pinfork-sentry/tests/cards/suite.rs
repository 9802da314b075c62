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

/// The tests that pass natively and not in the sentry, each for a reason that is meant.
const REFUSED_ON_MLX5: [&str; 5] = [
    // It expects no huge page where the host has no pool. The sentry needs none.
    "mlx5_huge_page.ResourcesOnHugePageTest.test_obj_on_huge",
    // Its key is a DEVX object.
    "mlx5_mkey.Mlx5MkeyTest.test_mkey_list_bad_flow",
    // That method describes the host's switch, for DEVX's steering.
    "mlx5_query_port.Mlx5DVQueryPortTestCase.test_dv_query_port",
    // It moves a region.
    "mr.MRTest.test_mr_rereg_addr",
    // It imports a device.
    "shared_pd.SharedPDTestCase.test_imported_rc_ex_rdma_write",
];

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

    let cases = boot(folder.path(), &format!("-t 1800 -c {card}"), "suite");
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
#[ignore = "takes minutes in the VM: tests/run outside"]
fn each_test_of_rdma_core_that_passes_on_mlx5_passes_in_the_sentry_or_is_refused_on_purpose() {
    compare_on("mlx5", 100, &REFUSED_ON_MLX5);
}

#[test]
#[ignore = "takes minutes in the VM: tests/run outside"]
fn each_test_of_rdma_core_that_passes_on_efa_passes_in_the_sentry() {
    compare_on("efa", 55, &[]);
}
