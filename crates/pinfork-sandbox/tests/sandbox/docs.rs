//! Every piece of Rust in the manual is compiled, and the tutorial does what it says.

use std::fs;
use std::path::{Path, PathBuf};

use pinfork_testkit::{Need, fixture, require, run, vm};

use crate::example;

/// The files with this extension under `folder`, apart from what a build has left there.
fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() && !path.ends_with("target") {
            found.extend(files(&path, extension));
        } else if path.extension().is_some_and(|found| found == extension) {
            found.push(path);
        }
    }
    found
}

/// Without its indentation and its empty lines.
fn flattened(text: &str) -> String {
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    lines.collect::<Vec<_>>().join("\n")
}

/// The READMEs of the crates are not here, since each is a doctest of its crate.
#[test]
fn every_piece_of_rust_in_the_manual_is_quoted_from_a_file_that_is_compiled() {
    let root = fixture("..");
    let read = |path: &PathBuf| fs::read_to_string(path).unwrap();
    let sources = ["crates", "tests/embedders"].map(|folder| files(&root.join(folder), "rs"));
    let sources: Vec<_> = (sources.iter().flatten().map(read))
        .map(|source| flattened(&source))
        .collect();

    let mut pages = files(&root.join("docs"), "md");
    pages.extend(["README.md", "CHANGELOG.md", "CONTRIBUTING.md"].map(|name| root.join(name)));
    let (mut count, mut unquoted) = (0, Vec::new());
    for page in &pages {
        for block in read(page).split("```rust").skip(1) {
            let (_, rest) = block.split_once('\n').unwrap();
            let code = flattened(rest.split_once("```").unwrap().0);
            count += 1;
            if !sources.iter().any(|source| source.contains(&code)) {
                unquoted.push(format!("{}:\n{code}", page.display()));
            }
        }
    }
    assert!(count >= 8, "only {count} were found");
    assert!(unquoted.is_empty(), "{}", unquoted.join("\n\n"));
}

#[test]
fn the_tutorial_hears_1_and_opens_the_cards() {
    require!(Need::Vm);
    let Some(tutorial) = example("tutorial") else {
        return;
    };
    let printed = run(vm().args(["-n", "1"]).arg(tutorial)).success();
    assert_eq!(
        printed,
        "COPY_ON_FORK=1\n/dev/infiniband/uverbs0 is open\n/dev/infiniband/rdma_cm is open\n"
    );
}
