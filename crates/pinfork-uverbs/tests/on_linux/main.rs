//! The proxy on Linux's own drivers, in the VM: mlx5 on its model, and soft-RoCE.
//!
//! The requests are laid out by hand, so they reach each method and command, and sizes that no
//! library asks for. Each test boots a kernel, and runs itself there.

mod mlx5;
mod rxe;
mod sys;
mod trace;

use std::env;
use std::process::Command;

use pinfork_devices::Devices;
use pinfork_provider::Device;
use pinfork_testkit::{Need, require, run, scratch, vm};
use pinfork_testkit_uverbs::client::{By, Client};
use pinfork_testkit_uverbs::guest::Descriptors;
use pinfork_uverbs::Proxy;

use trace::TracedMemory;

const IN_VM: &str = "PINFORK_TEST_IS_IN_VM";

fn on_kernel(test: &str, suite: Option<&str>) {
    if env::var_os(IN_VM).is_some() {
        rxe::each_queue_is_charged_what_the_kernel_allocates();
        rxe::device_that_took_over_a_node_is_not_opened();
        mlx5::each_pin_is_the_kernels_and_outlasts_it(suite == Some("sid"));
        mlx5::unbinding_the_card_leaks_nothing();
        return;
    }
    require!(Need::Vm, Need::Program("strip"));
    let folder = scratch();
    let program = folder.path().join("on_linux");
    let unstripped = env::current_exe().unwrap();
    run(Command::new("strip")
        .arg(unstripped)
        .arg("-o")
        .arg(&program))
    .success();

    let mut vm = vm();
    vm.args(["-n", "1", "-c", "mlx5"]);
    if let Some(suite) = suite {
        vm.args(["-k", suite]);
    }
    vm.args(["env", &format!("{IN_VM}=1")]).arg(program);
    let output = run(vm.args(["--exact", test, "--include-ignored", "--nocapture"])).success();
    assert!(output.contains("1 passed"), "{output}");
    print!("{output}");
}

#[test]
fn proxy_agrees_with_the_drivers_of_linux_6_12() {
    on_kernel("proxy_agrees_with_the_drivers_of_linux_6_12", None);
}

#[test]
#[ignore = "needs another Debian suite"]
fn proxy_agrees_with_the_drivers_of_linux_6_1() {
    on_kernel(
        "proxy_agrees_with_the_drivers_of_linux_6_1",
        Some("bookworm"),
    );
}

#[test]
#[ignore = "needs another Debian suite"]
fn proxy_agrees_with_the_drivers_of_the_newest_linux() {
    on_kernel(
        "proxy_agrees_with_the_drivers_of_the_newest_linux",
        Some("sid"),
    );
}

fn device(name: &str) -> Device {
    let inventory = Devices::host().unwrap().read().unwrap();
    let found = inventory
        .devices()
        .iter()
        .find(|device| device.name() == name);
    found.unwrap().clone()
}

fn open<'a>(
    proxy: &Proxy,
    name: &str,
    memory: &'a TracedMemory,
    by: By,
) -> Client<'a, TracedMemory> {
    let device = device(name);
    let file = proxy.open(&device, &Descriptors::default()).unwrap();
    let driver = device.uverbs().unwrap().driver_id().unwrap();
    let mut client = Client::on(file, driver, memory, memory.allocate(3 * 4096));
    client.by = by;
    client
}
