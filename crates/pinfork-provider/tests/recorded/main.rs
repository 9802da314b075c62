//! Replays what Linux answered on the library. See `tests/recordings/linux-nldev/README.md`.
//!
//! `NLDEV_CASES=path/to/cases.jsonl` replays that file, with the `devices.json` beside it.

mod process;
#[path = "../common/subject.rs"]
mod subject;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use pinfork_provider::{Inventory, Provider};
use pinfork_testkit::fixture;
use serde_json::Value;

use crate::process::Process;

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The first step of `case` whose result is not Linux's.
fn difference(provider: Provider, case: &Value) -> Option<String> {
    let mut process = Process::new(provider);
    let steps = case["steps"].as_array().expect("steps");
    steps.iter().enumerate().find_map(|(index, step)| {
        let got = process.run(step);
        let mut asked = step.clone();
        let want = asked.as_object_mut()?.remove("want").unwrap_or_default();
        (got != want).then(|| format!("  step {index}: {asked}\n  want: {want}\n  got:  {got}"))
    })
}

/// Returns the line that sums up, and whether all passed.
fn replay(cases: &Path) -> (String, bool) {
    let devices = read(&cases.with_file_name("devices.json"));
    let inventory = Inventory::from_json(devices.as_bytes()).unwrap();
    let evidence = subject::evidence();
    let (mut passed, mut failed) = (0, 0);
    for line in read(cases).lines().filter(|line| !line.trim().is_empty()) {
        let case: Value = serde_json::from_str(line).unwrap();
        let provider = Provider::new(inventory.clone());
        provider.set_evidence(evidence.clone()).unwrap();
        if let Some(difference) = difference(provider, &case) {
            println!("FAIL [{}] {}\n{difference}", case["group"], case["name"]);
            failed += 1;
        } else {
            passed += 1;
        }
    }
    (
        format!("{passed} passed, {failed} failed"),
        passed > 0 && failed == 0,
    )
}

#[test]
fn every_case_gets_the_answer_that_linux_gave() {
    // Cargo runs tests in the crate's folder, and the shell's is the one that people mean.
    let cases = env::var_os("NLDEV_CASES").map_or_else(
        || fixture("recordings/linux-nldev/cases.jsonl"),
        |path| {
            let from_shell = PathBuf::from(env::var_os("PWD").unwrap_or_default()).join(&path);
            if from_shell.exists() {
                from_shell
            } else {
                path.into()
            }
        },
    );
    let (summary, all_passed) = replay(&cases);
    // The test harness captures `println!`, but not a direct write.
    writeln!(io::stdout(), "\n{summary}").unwrap();
    assert!(all_passed, "{summary}");
}

#[test]
fn so_does_every_random_case_with_other_devices() {
    for devices in ["0-devices", "5-devices", "40-devices"] {
        let folder = fixture("recordings/linux-nldev-random").join(devices);
        let (summary, all_passed) = replay(&folder.join("cases.jsonl"));
        assert!(all_passed, "{devices}: {summary}");
    }
}
