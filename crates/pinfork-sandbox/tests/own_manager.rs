//! The example with a memory manager of its own. pinfork-c's tests run it on soft-RoCE.

use std::process::Command;
use std::{env, fs};

use pinfork_testkit::{Need, cannot_run, compile, require, run, scratch};

#[test]
fn the_example_names_no_other_crate_of_pinfork() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/own_manager");
    for entry in fs::read_dir(folder).unwrap() {
        let source = fs::read_to_string(entry.unwrap().path()).unwrap();
        assert_eq!(
            source.matches("pinfork_").count(),
            source.matches("pinfork_sandbox::").count()
        );
    }
}

#[test]
fn libibverbs_hears_1_in_the_example_unless_its_pin_is_broken() {
    require!(
        Need::Package("libibverbs-dev"),
        Need::Package("libnl-route-3-dev")
    );
    let this_test = env::current_exe().unwrap();
    let example = this_test
        .parent()
        .unwrap()
        .with_file_name("examples/own_manager");
    if !example.exists() {
        return cannot_run("it needs `cargo build -p pinfork-sandbox --example own_manager`");
    }
    let folder = scratch();
    let flags = ["-static", "-libverbs", "-lnl-route-3", "-lnl-3"];
    let client = compile("clients/fork_state.c", folder.path().join("ask"), &flags);

    let sound = run(Command::new(&example).arg(&client));
    assert_eq!(sound.success(), "IBV_FORK_UNNEEDED\n");
    let broken = run(Command::new(&example).arg("--broken-pin").arg(&client));
    assert!(broken.stderr.contains("it is refuted"), "{broken:?}");
    assert_eq!(broken.success(), "IBV_FORK_DISABLED\n");
}
