//! Profiles that the first release merged.

use std::fs;

use pinfork_seccomp::oci::Profile;
use pinfork_testkit::{Need, fixture, require};
use serde_json::Value;

use crate::libseccomp::Compiler;
use crate::model::Filter;
use crate::property::{CAPS, compare_compiled, merge, samples};
use crate::trap::TRAPS;

fn read(name: &str) -> Value {
    let path = fixture(&format!("recordings/profiles-v1/{name}.json"));
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Each stored profile after its base.
fn stored() -> Vec<(Value, Value)> {
    let no_base = serde_json::from_str(&Profile::allow_all().to_string()).unwrap();
    let pair = |name| (read(&format!("{name}.base")), read(name));
    let others = ["allowlist", "conditions", "denylist"].map(pair);
    [(no_base, read("none"))]
        .into_iter()
        .chain(others)
        .collect()
}

#[test]
fn an_upgrade_means_what_a_new_merge_of_the_base_does_and_loses_no_field() {
    let samples = samples(300);
    for (base, stored) in stored() {
        let (upgraded, fresh) = (merge(&stored).unwrap(), merge(&base).unwrap());
        for caps in CAPS {
            let [upgraded, fresh] = [&upgraded, &fresh].map(|profile| Filter::new(profile, caps));
            for call in TRAPS
                .iter()
                .map(|trap| trap.name)
                .chain(["kexec_load", "write"])
            {
                for &arguments in &samples {
                    let [is, wanted] = [&upgraded, &fresh].map(|f| f.actions(call, arguments));
                    assert_eq!(is, wanted, "{call}{arguments:x?} of {base}");
                }
            }
        }
        for (key, value) in stored.as_object().unwrap() {
            match &**key {
                "syscalls" => {}
                "listenerPath" | "flags" => assert_eq!(upgraded[key], fresh[key]),
                _ => assert_eq!(upgraded[key], *value),
            }
        }
        let tickets = |profile: &Value| profile.to_string().matches("ticket").count();
        assert_eq!(tickets(&upgraded), tickets(&fresh));
    }
}

#[test]
fn an_upgrade_leaves_no_pieces_of_the_first_cut() {
    for name in ["allowlist", "denylist"] {
        let count = |profile: Value| Filter::new(&merge(&profile).unwrap(), &[]).rules.len();
        assert_eq!(
            count(read(name)),
            count(read(&format!("{name}.base"))),
            "{name}"
        );
    }
}

#[test]
fn the_real_libseccomp_compiles_an_upgrade_to_its_base_and_the_traps() {
    require!(Need::Package("libseccomp-dev"));
    let (compiler, samples) = (Compiler::new(), samples(200));
    for (base, stored) in stored() {
        let upgraded = merge(&stored).unwrap();
        for caps in CAPS {
            let [base, upgraded] = [&base, &upgraded].map(|profile| Filter::new(profile, caps));
            compare_compiled(&compiler, &base, &upgraded, &samples).unwrap();
        }
    }
}
