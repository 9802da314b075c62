//! What scripts rely on: flags, exit statuses and the members of the doctor's JSON.

use std::process;

use pinfork_testkit::{Ran, run};
use serde_json::Value;

fn pinfork(line: &str) -> Ran {
    run(&mut crate::pinfork(&Vec::from_iter(line.split(' '))))
}

fn json(line: &str) -> Value {
    let ran = pinfork(line);
    serde_json::from_str(&ran.stdout).unwrap_or_else(|_| panic!("{ran:?}"))
}

/// Checks that each member is there, and is of one of `kinds`.
#[track_caller]
fn has(object: &Value, members: &str, kinds: &str) {
    for member in members.split(' ') {
        let kind = match object.get(member) {
            None => "absent",
            Some(Value::Null) => "null",
            Some(Value::Bool(_)) => "bool",
            Some(Value::Number(_)) => "number",
            Some(Value::String(_)) => "string",
            Some(Value::Array(_)) => "array",
            Some(Value::Object(_)) => "object",
        };
        assert!(kinds.contains(kind), "{member} is {kind} in {object:#}");
    }
}

fn each(list: &Value) -> &[Value] {
    list.as_array().unwrap()
}

#[test]
fn each_flag_is_taken_and_each_failure_has_its_status() {
    for (line, status) in [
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
        ("run --devices none --only absent -- true", 125),
        ("run -- /", 126),
        ("run -- /absent", 127),
        ("--version", 0),
        ("doctor --json --pin-sources vmsplice", 1),
        // It refuses for want of evidence. For an unknown flag the status would be 2.
        (
            "agent --socket /absent/agent.sock --always-serve --devices none --pin-sources vmsplice \
          --require-copy-on-fork",
            1,
        ),
    ] {
        assert_eq!(pinfork(line).status, status, "{line}");
    }
}

#[test]
fn the_doctors_json_has_its_members() {
    let report = json("doctor --json");
    assert_eq!(report["copy_on_fork"], "confirmed");
    assert_eq!(report["run"]["works"], true);
    has(&report, "reason", "null");
    has(&report, "conclusion pin_source", "string");
    has(
        &report,
        "lost passed_over steps not_covered next_steps",
        "array",
    );
    has(&report, "environment", "object");
    has(&report["kernel"], "release", "string");
    has(&report, "sequence assumed", "array");
    has(&report, "job gpu", "null");
    has(&report["kernel"], "answer", "number or null");
    has(&report["kernel"], "reason", "string or null");
    has(&report["run"], "reason", "string or null");
    for step in each(&report["steps"]) {
        has(step, "reason pin_source", "string or null");
        let outcome = step["outcome"].as_str().unwrap();
        assert!(["passed", "refuted", "blocked", "skipped"].contains(&outcome));
    }
    for source in each(&report["passed_over"]) {
        has(source, "name reason", "string");
    }
    let verbs = each(&report["libibverbs"]);
    assert_eq!(&report["rdma_core"], verbs.first().unwrap_or(&Value::Null));
    for copy in verbs {
        has(copy, "path", "string");
        has(copy, "version", "number or null");
        has(copy, "asks_kernel drops_dontfork", "bool or null");
    }
    for copy in each(&report["libfabric"]) {
        has(copy, "path", "string");
        has(copy, "version", "string or null");
        has(copy, "asks_kernel aborts_at_fork", "bool");
    }
}

#[test]
fn the_doctors_json_has_its_members_for_a_job_and_the_gpu() {
    let report = json(&format!("doctor --json --gpu --pid {}", process::id()));
    let (job, gpu) = (&report["job"], &report["gpu"]);
    assert_eq!(job["pid"], process::id());
    has(job, "name", "string");
    has(job, "server", "string or null");
    has(&job["hears"], "answer", "number or null");
    has(&job["hears"], "reason", "string or null");
    has(&job["hears"], "inferred", "bool");
    for resource in ["mappings", "memlock"] {
        has(&job[resource], "used", "number");
        has(&job[resource], "limit", "number or null");
    }

    has(gpu, "name reason", "string or null");
    assert_ne!(gpu["name"].is_null(), gpu["reason"].is_null());
    for memory in each(&gpu["memory"]) {
        has(memory, "kind", "string");
        has(memory, "parent_and_gpu_agree", "bool or null");
        has(memory, "child advice reason", "string or null");
    }
}
