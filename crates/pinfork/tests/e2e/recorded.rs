//! Under `run`, real sockets and real clients get what was recorded from Linux.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use pinfork_testkit::{Need, fixture, require, run, scratch};
use serde_json::{Map, Value};

use crate::{PINFORK, pinfork};

fn replaying() -> Command {
    let mut command = pinfork(&["run", "--devices", "devices.json", "--"]);
    command.current_dir(fixture("recordings/linux-nldev"));
    command
}

/// The names in those rows of the manual's table of differences that do, or do not, say "Sometimes".
fn documented_cases(sometimes: bool) -> BTreeSet<String> {
    let page = fs::read_to_string(fixture("../docs/run.md")).unwrap();
    let table = page
        .lines()
        .skip_while(|line| !line.ends_with("| Recorded cases |"));
    let rows = table.skip(2).take_while(|line| line.starts_with('|'));
    rows.filter(|row| row.contains("Sometimes") == sometimes)
        .flat_map(|row| row.rsplit('|').nth(1).unwrap().split(';'))
        .map(|name| name.trim().to_owned())
        .collect()
}

#[test]
fn only_the_documented_cases_differ() {
    require!(Need::Program("python3"));
    let check = ["python3", "record.py", "--check", "cases.jsonl", "--quiet"];
    let ran = run(replaying().args(check));
    let missed: BTreeSet<String> = (ran.stdout.lines())
        .filter_map(|line| Some(line.strip_prefix("FAIL [")?.split_once("] ")?.1.to_owned()))
        .collect();
    let total = format!("{} passed, {} failed\n", 300 - missed.len(), missed.len());
    assert!(ran.stdout.ends_with(&total), "{ran:?}");
    assert_eq!(&missed - &documented_cases(true), documented_cases(false));
}

#[test]
fn every_rdma_command_prints_what_it_does_on_linux() {
    require!(Need::Program("rdma"));
    let recording = fs::read(fixture("recordings/linux-nldev/clients.json")).unwrap();
    let mut clients: Map<String, Value> = serde_json::from_slice(&recording).unwrap();
    clients.retain(|line, _| line.starts_with("rdma "));
    assert_eq!(clients.len(), 37);
    for (line, linux) in clients {
        let ran = run(replaying().args(line.split(' ')));
        let ours =
            serde_json::json!({"status": ran.status, "stdout": ran.stdout, "stderr": ran.stderr});
        assert_eq!(ours, linux, "{line}");
    }
}

#[test]
fn ibv_devices_lists_a_card_that_is_only_described() {
    require!(
        Need::Program("ibv_devices"),
        Need::Package("ibverbs-providers"),
        Need::UserNamespaces
    );
    let folder = scratch();
    fs::write(
        folder.path().join("card.json"),
        r#"{"devices":[{"name":"mlx5_0"}]}"#,
    )
    .unwrap();
    // libibverbs wants the device node to exist, but does not open it to list the card.
    let script = r#"
        mount -t tmpfs dev /dev && mkdir /dev/infiniband && touch /dev/infiniband/uverbs0 &&
        "$0" run --devices "$1" -- ibv_devices"#;
    let list = |devices| {
        let mut command = Command::new("unshare");
        run(command
            .args(["-rm", "sh", "-c", script, PINFORK, devices])
            .current_dir(&folder))
        .success()
    };
    assert!(!list("none").contains("mlx5_0"));
    assert!(list("card.json").contains("mlx5_0"));
}
