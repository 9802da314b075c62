//! `--devices`, `--only` and `pinfork query`, on a machine that needs no RDMA device.

use std::fs;
use std::process::Command;

use pinfork_testkit::{Need, Ran, cannot_run, fixture, require, run, scratch};
use serde_json::Value;

use crate::{PINFORK, pinfork};

fn recorded() -> String {
    fixture("recordings/linux-nldev/devices.json")
        .display()
        .to_string()
}

fn query(options: &[&str], json: &[&str]) -> Ran {
    run(pinfork(&["run"])
        .args(options)
        .args(["--", PINFORK, "query"])
        .args(json))
}

fn refusal(options: &[&str]) -> String {
    let ran = query(options, &[]);
    assert_eq!(
        (ran.status, ran.stdout.as_str()),
        (125, ""),
        "{}",
        ran.stderr
    );
    ran.stderr
}

#[test]
fn query_writes_the_file_that_it_is_answered_from() {
    let json = |text: &str| serde_json::from_str::<Value>(text).unwrap();
    let written = query(&["--devices", &recorded()], &["--json"]).success();
    assert_eq!(
        json(&written),
        json(&fs::read_to_string(recorded()).unwrap())
    );
}

#[test]
fn only_keeps_the_named_devices() {
    let table = query(&["--devices", &recorded(), "--only", "rxe1"], &[]).success();
    let row =
        "rxe1    1     ACTIVE  LINK_UP   roce      dummy1  -    uverbs1  0000:00ff:fe00:0002\n";
    assert!(
        table.starts_with("copy-on-fork o") && table.ends_with(&format!("GUID\n{row}")),
        "{table}"
    );

    let both = query(&["--devices", &recorded(), "--only", "rxe1, rxe0"], &[]).success();
    assert_eq!(both, query(&["--devices", &recorded()], &[]).success());
    assert!(
        query(&["--devices", "none"], &[])
            .success()
            .ends_with("no RDMA devices\n")
    );
}

#[test]
fn an_unknown_name_is_an_error_that_lists_the_known_ones() {
    let error = refusal(&["--devices", &recorded(), "--only", "rxe0,mlx5_0"]);
    assert!(
        error.contains(r#"no device "mlx5_0"; the devices are rxe0, rxe1"#),
        "{error}"
    );
}

#[test]
fn a_bad_file_stops_the_run_with_its_name_the_place_and_the_cause() {
    let folder = scratch();
    let typo = folder.path().join("typo.json");
    fs::write(
        &typo,
        "{\"devices\": [\n  {\"name\": \"a\", \"prots\": []}]}",
    )
    .unwrap();
    for (path, expected) in [
        (
            typo.to_str().unwrap(),
            r#"typo.json": line 2, column 23, devices[0].prots: unknown field"#,
        ),
        ("/dev/zero", "larger than 16 MiB"),
        (
            "hots",
            r#"takes host, none or an inventory file, and cannot read "hots""#,
        ),
    ] {
        let error = refusal(&["--devices", path]);
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_card_that_only_sysfs_shows_is_listed_and_followed() {
    require!(Need::UserNamespaces);
    if fs::read_dir("/sys/class/infiniband").is_ok_and(|mut cards| cards.next().is_some()) {
        return cannot_run("netlink would list this machine's own cards");
    }
    // One second is what the mirror promises.
    let guest = r#""$0" query; echo '1: DOWN' >$1/state; sleep 1; "$0" query"#;
    let host = r#"port=/sys/class/infiniband/mlx5_0/ports/1
        mount -t tmpfs none /sys/class && mkdir -p $port && echo '4: ACTIVE' >$port/state &&
        exec "$0" run -- sh -ec "$1" "$0" $port"#;
    let tables =
        run(Command::new("unshare").args(["-rm", "sh", "-c", host, PINFORK, guest])).success();
    let rows = tables.lines().filter(|line| line.starts_with("mlx5_0"));
    let states: Vec<_> = rows
        .filter_map(|row| row.split_whitespace().nth(2))
        .collect();
    assert_eq!(states, ["ACTIVE", "DOWN"], "{tables}");
}
