//! Any text as a base profile. What is merged keeps its meaning, and merges again to itself.
#![no_main]

#[allow(dead_code, reason = "the tests use more of it")]
#[path = "../../crates/pinfork-seccomp/tests/oci/model.rs"]
mod model;

use std::collections::BTreeSet;

use libfuzzer_sys::fuzz_target;
use model::{Filter, NOTIFY, keeps_promise, permits};
use pinfork_seccomp::oci::Profile;
use serde_json::Value;

/// In today's traps, in those of earlier formats, and in none.
const STARTS: [[u64; 6]; 6] = [
    [16, 3, 20, 0, 0, 0],
    [248, 270, 64, 0, 0, 1 << 46],
    [1000, 270, 12, 0, 0, 1],
    [(1 << 20) - 1, 0, 0, 0, 0, 0],
    [1 << 30, 0, 1 << 30, 0, 0, 1],
    [2; 6],
];

/// For each rule, calls on and beside its boundaries, both among the trapped calls and outside them.
fn probes(filter: &Filter) -> BTreeSet<(&str, [u64; 6])> {
    let mut probes = BTreeSet::new();
    for rule in filter.rules.iter().take(40) {
        for mut arguments in STARTS {
            probes.insert((&*rule.call, arguments));
            for condition in &rule.conditions {
                let (value, two) = (condition.value, condition.value_two);
                for edge in [
                    value ^ 1 << 32,
                    value.wrapping_sub(1),
                    value.wrapping_add(1),
                    two,
                    value,
                ] {
                    arguments[condition.argument] = edge;
                    probes.insert((&*rule.call, arguments));
                }
            }
        }
    }
    probes
}

fuzz_target!(|text: &[u8]| {
    let Ok(base) = Profile::from_json(text) else {
        return;
    };
    assert!(base.typos().iter().all(|typo| typo.len() < 1000));
    let Ok(merged) = base.merge("/agent.sock") else {
        return;
    };
    let written = merged.to_string();
    assert!(written.len() < Profile::MAX_BYTES);
    assert!(merged.warnings().iter().all(|warning| warning.len() < 1000));
    assert_eq!(merged.merge("/agent.sock").as_ref(), Ok(&merged));

    let [base, merged]: [Value; 2] =
        [base.to_string(), written].map(|t| serde_json::from_str(&t).unwrap());
    for caps in [&[][..], &["CAP_AUDIT_WRITE"]] {
        let (before, after) = (Filter::new(&base, caps), Filter::new(&merged, caps));
        // An earlier merge's notifications are rewritten, so there only denials must stay.
        let was_merged = before.rules.iter().any(|rule| rule.action == NOTIFY);
        for (call, arguments) in probes(&before) {
            let (was, is) = (
                before.actions(call, arguments),
                after.actions(call, arguments),
            );
            let denied = was
                .iter()
                .all(|&action| !permits(action) && action != NOTIFY);
            assert!(
                keeps_promise(&was, &is) || (was_merged && !denied),
                "{call}{arguments:x?}: {was:x?} became {is:x?}"
            );
        }
    }
});
