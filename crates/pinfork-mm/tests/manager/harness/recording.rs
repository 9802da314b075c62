//! Scenarios recorded on Linux, and replaying them.

use std::fs;
use std::path::Path;

use pinfork_mm::manager::Options;
use serde::Deserialize;

use super::machine::{Machine, Route};
use super::op::{Op, Outcome, Player};

#[derive(Deserialize)]
pub(crate) struct Scenario {
    pub(crate) name: String,
    steps: Vec<Step>,
}

#[derive(Deserialize)]
struct Step {
    #[serde(flatten)]
    op: Op,
    expect: Outcome,
}

impl Scenario {
    /// Returns the first step whose outcome is not Linux's.
    pub(crate) fn replay(&self, mut player: impl Player) -> Result<(), String> {
        for (index, Step { op, expect }) in self.steps.iter().enumerate() {
            let found = player.play(*op);
            if found != *expect {
                return Err(format!(
                    "{:?} step {index}: {op:?} gave {found:?}, and on Linux {expect:?}",
                    self.name
                ));
            }
        }
        player
            .finish()
            .map_err(|complaint| format!("{:?}: {complaint}", self.name))
    }

    /// Replays it with loads and stores that fault, and again with copies in and out.
    pub(crate) fn replay_on_manager(&self, options: &Options) -> Result<(), String> {
        [Route::Cpu, Route::Kernel]
            .into_iter()
            .try_for_each(|route| {
                let replayed = self.replay(Machine::new(options.clone(), route, None));
                replayed.map_err(|difference| format!("{difference} (route {route:?})"))
            })
    }
}

/// Each line of a file, or why it is no scenario.
pub(crate) fn load(path: &Path) -> Vec<Result<Scenario, String>> {
    let text =
        fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {path:?}: {error}"));
    let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
    let parse = |(line, number)| {
        serde_json::from_str(line).map_err(|error| format!("line {number} is no scenario: {error}"))
    };
    let scenarios: Vec<_> = lines
        .filter(|(line, _)| !line.trim().is_empty())
        .map(parse)
        .collect();
    assert!(!scenarios.is_empty(), "{path:?} has no scenarios");
    scenarios
}
