//! `rdma_cm` and sysfs in the sentry, on a real kernel. `tests/clients/cm/in-vm` runs the cases.

mod connections;
mod sysfs;

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::LazyLock;

use pinfork_testkit::{Need, Ran, compile, fixture, recorded_cases, run, scratch, vm};

const NEEDS: [Need; 5] = [
    Need::Vm,
    Need::Package("libnl-route-3-dev"),
    Need::Package("librdmacm-dev"),
    Need::Package("perftest"),
    Need::Package("rdmacm-utils"),
];

/// The guests also run without `--share-host`, where there are no libraries to load.
const STATIC: [&str; 9] = [
    "-static",
    "-DRDMA_STATIC_PROVIDERS=rxe",
    "-Wl,--start-group",
    "-lrdmacm",
    "-libverbs",
    "-lrxe-rdmav34",
    "-Wl,--end-group",
    "-lnl-route-3",
    "-lnl-3",
];

/// Each case's result, by name.
static RESULTS: LazyLock<BTreeMap<String, Ran>> =
    LazyLock::new(|| boot(&[], &["tour", "jobs", "sysfs", "hidden"]));

/// Runs these `groups` of cases in one VM, which gets these further `options`.
fn boot(options: &[&str], groups: &[&str]) -> BTreeMap<String, Ran> {
    let folder = scratch();
    for name in ["connections", "sysfs"] {
        let source = format!("clients/cm/{name}.c");
        compile(&source, folder.path().join(name), &STATIC);
    }
    // Without its debugging information, it loads several times faster there.
    let mut strip = Command::new("strip");
    strip.arg(env!("CARGO_BIN_EXE_pinfork-sentry")).arg("-o");
    run(strip.arg(folder.path().join("pinfork-sentry"))).success();

    let mut vm = vm();
    vm.current_dir(&folder).args(options);
    vm.args(["-t", "1800", "-n", "2", "-c", "mlx5"]);
    vm.args(["-w", "results", "bash"]);
    vm.arg(fixture("clients/cm/in-vm")).args(groups);
    print!("{}", run(&mut vm).success());
    recorded_cases(&folder.path().join("results"))
}

/// What the case `name` printed. It must have succeeded.
#[track_caller]
fn output(name: &str) -> String {
    RESULTS[name].clone().success()
}

/// Leaves the test unless the VM and its guests can run.
macro_rules! require_vm {
    () => {
        if !pinfork_testkit::available(&crate::NEEDS) {
            return;
        }
    };
}
use require_vm;
