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
            r#"typo.json": devices[0].prots: unknown field"#,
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
fn cards_that_only_sysfs_shows_are_left_to_sysfs_and_get_no_invented_index() {
    require!(Need::UserNamespaces, Need::Program("rdma"));
    if fs::exists("/sys/class/infiniband").unwrap() {
        return cannot_run("netlink would list this machine's own cards");
    }
    let host = r#"mount -t tmpfs none /sys/class && mkdir /sys/class/infiniband &&
        cd /sys/class/infiniband && mkdir mlx5_0 mlx5_1 && exec "$0" run "$@""#;
    let on_host = |args: &[&str]| {
        run(Command::new("unshare")
            .args(["-rm", "sh", "-c", host, PINFORK])
            .args(args))
    };

    let listed = on_host(&["--", "rdma", "dev"]);
    assert!(listed.stderr.contains("not supported"), "{listed:?}");
    let table = on_host(&[]).success();
    assert!(
        table.contains("from sysfs\n") && table.contains("\nmlx5_1 "),
        "{table}"
    );

    let only = on_host(&["--only", "mlx5_1", "--", "rdma", "dev"]);
    assert!(only.stderr.contains("guessed indices"), "{only:?}");
    let only = only.success();
    assert!(
        only.starts_with("1: mlx5_1:") && only.lines().count() == 1,
        "{only}"
    );
    let unknown = on_host(&["--only", "mlx5_2"]).stderr;
    assert!(
        unknown.contains("the devices are mlx5_0, mlx5_1"),
        "{unknown}"
    );

    // One second is what pinfork promises.
    let after = on_host(&[
        "--",
        "sh",
        "-ec",
        "! rdma dev; rmdir mlx5_*; sleep 1; rdma dev",
    ]);
    assert_eq!(after.success(), "");
}
