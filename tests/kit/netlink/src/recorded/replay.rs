//! Runs files of cases, and compares each step with what Linux did.

use std::fs;
use std::path::{Path, PathBuf};

use pinfork_testkit::fixture;
use serde_json::Value;

use super::process::{Embedding, Process};

pub fn main_cases() -> PathBuf {
    fixture("recordings/linux-nldev/cases.jsonl")
}

pub fn random_cases() -> [PathBuf; 3] {
    let folder = fixture("recordings/linux-nldev-random");
    ["0-devices", "5-devices", "40-devices"].map(|devices| folder.join(devices).join("cases.jsonl"))
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The inventory file that goes with `cases`.
pub fn devices(cases: &Path) -> String {
    read(&cases.with_file_name("devices.json"))
}

/// The first step of `case` whose result is not Linux's.
fn difference(embedding: &impl Embedding, case: &Value) -> Option<String> {
    let mut process = Process::new(embedding);
    let steps = case["steps"].as_array().expect("steps");
    steps.iter().enumerate().find_map(|(index, step)| {
        let got = process.run(step);
        let mut asked = step.clone();
        let want = asked.as_object_mut()?.remove("want").unwrap_or_default();
        (got != want).then(|| format!("  step {index}: {asked}\n  want: {want}\n  got:  {got}"))
    })
}

/// Returns the line that sums up, and whether all passed. Each case closes its sockets at its end.
pub fn replay(cases: &Path, embedding: &impl Embedding) -> (String, bool) {
    let (mut passed, mut failed) = (0, 0);
    for line in read(cases).lines().filter(|line| !line.trim().is_empty()) {
        let case: Value = serde_json::from_str(line).unwrap();
        if let Some(difference) = difference(embedding, &case) {
            println!("FAIL [{}] {}\n{difference}", case["group"], case["name"]);
            failed += 1;
        } else {
            passed += 1;
        }
    }
    let summary = format!("{passed} passed, {failed} failed");
    (summary, passed > 0 && failed == 0)
}
