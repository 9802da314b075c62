//! Profiles that earlier releases merged.

use std::fs;

use pinfork_seccomp::oci::Profile;
use pinfork_testkit::{Need, fixture, require};
use serde_json::Value;

use crate::libseccomp::Compiler;
use crate::model::Filter;
use crate::property::{CAPS, compare_compiled, merge, samples};
use crate::traps::all_calls;

const STORED: [&str; 10] = [
    "v1/none",
    "v1/allowlist",
    "v1/conditions",
    "v1/denylist",
    "v2/none",
    "v2/allowlist",
    "v2/conditions",
    "v2/denylist",
    "v2/allowlist.from-v1",
    "v2/conditions.from-v1",
];

fn read(name: &str) -> Value {
    let path = fixture(&format!("recordings/profiles-{name}.json"));
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn base_of(stored: &str) -> Value {
    match stored.split(['/', '.']).nth(1).unwrap() {
        "none" => serde_json::from_str(&Profile::allow_all().to_string()).unwrap(),
        name => read(&format!("v1/{name}.base")),
    }
}

#[test]
fn an_upgrade_means_what_a_new_merge_of_the_base_does_and_loses_no_field() {
    let samples = samples(200);
    for name in STORED {
        let stored = read(name);
        let (upgraded, fresh) = (merge(&stored).expect(name), merge(&base_of(name)).unwrap());
        for caps in CAPS {
            let [upgraded, fresh] = [&upgraded, &fresh].map(|profile| Filter::new(profile, caps));
            for call in all_calls().map(|call| call.0).chain(["kexec_load"]) {
                for &arguments in &samples {
                    let [is, wanted] = [&upgraded, &fresh].map(|f| f.actions(call, arguments));
                    assert_eq!(is, wanted, "{call}{arguments:x?} of {name}");
                }
            }
        }
        for (key, value) in stored.as_object().unwrap() {
            match &**key {
                "syscalls" | "listenerMetadata" => {}
                "listenerPath" | "flags" => assert_eq!(upgraded[key], fresh[key]),
                _ => assert_eq!(upgraded[key], *value),
            }
        }
        let metadata = match name.contains("conditions") {
            true => "format=3;only=rxe0",
            false => "format=3",
        };
        assert_eq!(upgraded["listenerMetadata"], metadata);
        let tickets = |profile: &Value| profile.to_string().matches("ticket").count();
        assert_eq!(tickets(&upgraded), tickets(&fresh), "{name}");
    }
}

#[test]
fn an_upgrade_leaves_no_pieces_of_an_earlier_cut() {
    let count = |profile: Value| Filter::new(&merge(&profile).unwrap(), &[]).rules.len();
    for name in STORED.iter().filter(|name| !name.contains("conditions")) {
        assert_eq!(count(read(name)), count(base_of(name)), "{name}");
    }
}

#[test]
fn the_real_libseccomp_compiles_an_upgrade_to_its_base_and_the_traps() {
    require!(Need::Package("libseccomp-dev"));
    let (compiler, samples) = (Compiler::new(), samples(100));
    for name in STORED {
        let (base, upgraded) = (base_of(name), merge(&read(name)).unwrap());
        for caps in CAPS {
            let [base, upgraded] = [&base, &upgraded].map(|profile| Filter::new(profile, caps));
            compare_compiled(&compiler, &base, &upgraded, &samples).expect(name);
        }
    }
}

#[test]
fn a_profile_whose_metadata_was_rewritten_only_gets_its_mark_back() {
    let mut profile = merge(&base_of("v1/allowlist")).unwrap();
    profile["listenerMetadata"] = "only=a".into();
    let again = merge(&profile).unwrap();
    profile["listenerMetadata"] = "format=3;only=a".into();
    assert_eq!(again, profile);
}
