//! The flags, exit statuses, JSON and inventory file, as a script of the first release uses them.

use std::process::{Command, Output};

use serde_json::{Value, json};

const PINFORK: &str = env!("CARGO_BIN_EXE_pinfork");

/// Runs a line in this folder, with `pinfork` in it standing for the binary.
fn pinfork(line: &str) -> Output {
    let words = line
        .split(' ')
        .map(|word| if word == "pinfork" { PINFORK } else { word });
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/compat");
    Command::new(PINFORK)
        .args(words)
        .current_dir(folder)
        .output()
        .unwrap()
}

fn json(line: &str) -> Value {
    let output = pinfork(line);
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
}

/// Objects may have gained members.
fn contains(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            (then.iter()).all(|(key, then)| now.get(key).is_some_and(|now| contains(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() == then.len() && now.iter().zip(then).all(|(now, then)| contains(now, then))
        }
        _ => now == then,
    }
}

#[test]
fn run_keeps_its_flags_and_statuses() {
    for (line, status) in [
        ("run", 0),
        (
            "run --require-copy-on-fork --pin-sources io_uring,verbs --devices host -- true",
            0,
        ),
        (
            "run --pin-sources io_uring_buffers2,io_uring_buffers --devices none false",
            1,
        ),
        (
            "-vv --log-format json run --verbose --log-format text -- true",
            0,
        ),
        (
            "run --require-copy-on-fork --pin-sources vmsplice -- true",
            125,
        ),
        ("run --devices typed.json --only absent -- true", 125),
        ("run -- /", 126),
        ("run -- /absent", 127),
        ("completions bash", 0),
        ("manual", 0),
        ("--version", 0),
    ] {
        assert_eq!(pinfork(line).status.code(), Some(status), "{line}");
    }
}

#[test]
fn inventory_files_open_whole() {
    let snapshot: Value = serde_json::from_str(include_str!("snapshot.json")).unwrap();
    for file in ["typed.json", "snapshot.json"] {
        let now = json(&format!("run --devices {file} -- pinfork query --json"));
        assert!(contains(&now, &snapshot), "{file}: {now:#}");
    }
    let one = json("run --devices typed.json --only mlx5_1 -- pinfork query --json");
    assert!(contains(&one, &json!({"devices": [{"name": "mlx5_1"}]})));
}

#[test]
fn doctor_keeps_its_json() {
    let report = json("doctor --json");
    assert!(contains(
        &report,
        &json!({"copy_on_fork": "confirmed", "reason": null, "run": {"works": true}})
    ));
    assert!(report["pin_source"].is_string() && report["kernel"]["release"].is_string());
    for list in ["lost", "passed_over", "steps", "not_covered", "next_steps"] {
        assert!(report[list].is_array(), "{list}");
    }
    assert!(report["environment"].is_object() && report.get("rdma_core").is_some());
    assert!(contains(
        &report["steps"][0],
        &json!({"name": "no-fork", "outcome": "passed"})
    ));

    let control = "doctor --json --pin-sources vmsplice";
    assert_eq!(json(control)["copy_on_fork"], "refuted");
    assert_eq!(pinfork(control).status.code(), Some(1));
}

#[test]
fn profile_and_agent_keep_their_flags() {
    let profile = json("profile --socket /run/agent.sock --only mlx5_0,mlx5_1");
    let expected =
        json!({"listenerPath": "/run/agent.sock", "listenerMetadata": "only=mlx5_0,mlx5_1"});
    assert!(contains(&profile, &expected));

    // It refuses for want of evidence, with 1, which it could not do if a flag were unknown.
    let agent = "agent --socket /absent/agent.sock --devices typed.json --only mlx5_0 \
                 --pin-sources vmsplice --require-copy-on-fork";
    assert_eq!(pinfork(agent).status.code(), Some(1));
}
