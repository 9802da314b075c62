//! `--always-serve`, and the doctor's `--pid`, `--gpu`, `-v` and JSON, as a script uses them.

use std::process::{self, Command, Output};

use serde_json::Value;

fn pinfork(line: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pinfork"));
    command.args(line.split(' ')).output().unwrap()
}

fn json(line: &str) -> Value {
    let output = pinfork(line);
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"))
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
fn run_and_agent_can_always_serve() {
    assert_eq!(pinfork("run --always-serve -- true").status.code(), Some(0));
    // It refuses for want of evidence, with 1, which it could not do if a flag were unknown.
    let agent = "agent --always-serve --socket /absent/agent.sock --pin-sources vmsplice \
                 --require-copy-on-fork";
    assert_eq!(pinfork(agent).status.code(), Some(1));
}

#[test]
fn doctor_gives_its_grounds_when_asked() {
    let (short, long) = (pinfork("doctor"), pinfork("doctor -v"));
    assert!(short.status.success() && long.status.success());
    assert!(long.stdout.len() > short.stdout.len());
}

#[test]
fn doctor_keeps_its_members() {
    let report = json("doctor --json");
    has(&report, "conclusion", "string");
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
fn doctor_examines_a_job_and_the_gpu() {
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
