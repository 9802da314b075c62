//! The front door, as an embedder uses it.

mod described;
mod false_ones;
mod host;
mod own_kernel;
mod process;
mod sockets;

use std::fs;
use std::path::Path;
use std::process::Command;

use pinfork_testkit::{cannot_run, run};

#[test]
fn the_example_hears_1_in_60_lines_that_name_one_crate() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/embed.rs");
    let source = fs::read_to_string(source).unwrap();
    assert!(source.lines().count() <= 60);
    assert_eq!(
        source.matches("pinfork_").count(),
        source.matches("pinfork_sandbox::").count()
    );

    let this_test = std::env::current_exe().unwrap();
    let example = this_test.parent().map(Path::parent).unwrap().unwrap();
    let example = example.join("examples/embed");
    if !example.exists() {
        return cannot_run("it needs `cargo build -p pinfork-sandbox --example embed`");
    }
    let printed = run(&mut Command::new(example)).success();
    assert_eq!(printed, "COPY_ON_FORK=1\n");
}
