//! The front door, as an embedder uses it.

mod described;
mod docs;
mod false_ones;
mod host;
mod own_kernel;
mod process;
mod sockets;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use pinfork_testkit::{cannot_run, run};

/// The example of this name, which `cargo test` builds beside the tests.
fn example(name: &str) -> Option<PathBuf> {
    let this_test = std::env::current_exe().unwrap();
    let example = this_test.parent()?.with_file_name("examples").join(name);
    if !example.exists() {
        cannot_run("it needs `cargo build -p pinfork-sandbox --examples`");
        return None;
    }
    Some(example)
}

#[test]
fn the_example_hears_1_in_60_lines_that_name_one_crate() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/embed.rs");
    let source = fs::read_to_string(source).unwrap();
    assert!(source.lines().count() <= 60);
    assert_eq!(
        source.matches("pinfork_").count(),
        source.matches("pinfork_sandbox::").count()
    );

    let Some(example) = example("embed") else {
        return;
    };
    let printed = run(&mut Command::new(example)).success();
    assert_eq!(printed, "COPY_ON_FORK=1\n");
}
