//! Replays Linux's recorded pin scenarios on the manager, or those in `$PIN_SCENARIOS`.

#![cfg(feature = "manager")]

#[path = "manager/harness/mod.rs"]
mod harness;

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use pinfork_mm::manager::Options;
use pinfork_testkit::fixture;

/// Cargo runs tests in the crate's folder, but a person means the one where they typed the path.
fn scenarios() -> PathBuf {
    let Some(path) = env::var_os("PIN_SCENARIOS").filter(|path| !path.is_empty()) else {
        return fixture("recordings/pin-scenarios/scenarios.jsonl");
    };
    let folders = [env::var_os("PWD").map(PathBuf::from), Some(fixture(".."))];
    let mut places = folders.iter().flatten().map(|folder| folder.join(&path));
    places
        .find(|place| place.exists())
        .unwrap_or_else(|| Path::new(&path).to_owned())
}

#[test]
fn every_step_matches_linux() {
    // The test harness captures `println!`, but not a direct write.
    let say = |line: &str| writeln!(io::stdout(), "{line}").unwrap();
    let (mut passed, mut failed) = (0, 0);
    for scenario in harness::recording::load(&scenarios()) {
        match scenario.and_then(|scenario| scenario.replay_on_manager(&Options::default())) {
            Ok(()) => passed += 1,
            Err(difference) => {
                say(&difference);
                failed += 1;
            }
        }
    }
    say(&format!("\n{passed} passed, {failed} failed"));
    assert_eq!(failed, 0);
}
