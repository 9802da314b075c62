//! Replays what Linux answered through the C functions, also under valgrind.

mod sys;

use std::env;
use std::path::Path;
use std::process::Command;

use pinfork_testkit::{Need, compile, require, run, scratch};
use pinfork_testkit_netlink::recorded::replay;

fn assert_passes(cases: &Path) {
    require!(Need::Program("cc"));
    let (source, folder) = (
        concat!(env!("CARGO_MANIFEST_DIR"), "/tests/c/toy.c"),
        scratch(),
    );
    let include = concat!("-I", env!("CARGO_MANIFEST_DIR"), "/include");
    let toy = compile(
        source,
        folder.path().join("toy.so"),
        &["-shared", "-fPIC", include],
    );
    let library = sys::Library::confirmed(&replay::devices(cases), &toy);
    let (summary, all_passed) = replay::replay(cases, &library);
    assert!(all_passed, "{}: {summary}", cases.display());
}

#[test]
fn every_case_gets_the_answer_that_linux_gave() {
    assert_passes(&replay::main_cases());
}

#[test]
fn random_cases_with_other_devices_get_the_answers_that_linux_gave() {
    replay::random_cases()
        .iter()
        .for_each(|cases| assert_passes(cases));
}

#[test]
fn valgrind_finds_no_leak_in_the_recorded_cases() {
    require!(Need::Program("valgrind"));
    let mut valgrind = Command::new("valgrind");
    valgrind.args([
        "-q",
        "--leak-check=full",
        "--errors-for-leak-kinds=definite,indirect",
    ]);
    valgrind.args(["--error-exitcode=9"]);
    let printed = run(valgrind.arg(env::current_exe().unwrap()).arg("every_case")).success();
    assert!(printed.contains("1 passed"), "{printed}");
}
