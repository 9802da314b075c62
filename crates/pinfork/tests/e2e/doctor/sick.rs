//! Jobs that really fail, in front of the doctor. Each must get well on the first step.

use std::fs;
use std::sync::LazyLock;

use pinfork_testkit::{Need, TempDir, compile, conda, fixture, require, run, scratch, vm};
use serde_json::{Value, json};

use crate::PINFORK;

/// What one boot of the VM leaves for all the cases.
static RESULTS: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = scratch();
    let job = compile(
        "clients/sick_job.c",
        folder.path().join("job"),
        &["-libverbs"],
    );
    let mut vm = vm();
    vm.args(["-c", "efa", "-w"]).arg(folder.path());
    vm.arg(fixture("clients/doctor-in-vm"))
        .arg(PINFORK)
        .arg(job);
    run(vm.arg(conda().join("lib")).current_dir(folder.path())).success();
    folder
});

/// What the job said of itself, and the doctor's findings.
fn case(name: &str) -> (String, Value) {
    let read =
        |ending| fs::read_to_string(RESULTS.path().join(format!("{name}.{ending}"))).unwrap();
    (
        read("said").trim_end().to_owned(),
        serde_json::from_str(&read("json")).unwrap(),
    )
}

/// Returns the findings about the sick job.
#[track_caller]
fn assert_diagnosed_and_cured(name: &str, symptom: &str, conclusion: &str, step: &str) -> Value {
    let (said, found) = case(name);
    assert_eq!(said, symptom);
    assert!(
        found["conclusion"].to_string().contains(conclusion),
        "{found:#}"
    );
    assert!(
        found["next_steps"][0].as_str().unwrap().starts_with(step),
        "{found:#}"
    );
    let (said, cured) = case(&format!("{name}-cured"));
    assert_eq!(said, "child: fine");
    assert_eq!(
        json!([cured["conclusion"], cured["next_steps"]]),
        json!(["This job hears 1, and nothing needs doing.", []])
    );
    found
}

#[test]
fn a_job_that_calls_fork_init_itself_is_seen_to_hide_memory() {
    require!(Need::Vm, Need::Conda);
    let found = assert_diagnosed_and_cured(
        "fork-init",
        "child: Segmentation fault",
        "12 MiB of its memory is hidden from its children",
        "Upgrade rdma-core to 51",
    );
    assert_eq!(found["job"]["hidden_from_children"], 12 << 20);
    assert_eq!(found["environment"], json!({}));
}

#[test]
fn a_failed_registration_of_part_of_a_huge_page_is_explained() {
    require!(Need::Vm, Need::Conda);
    assert_diagnosed_and_cured(
        "huge-part",
        "ibv_reg_mr: Invalid argument",
        "registering part of one fails with `Invalid argument`",
        "Upgrade rdma-core to 51",
    );
}

#[test]
fn a_huge_page_pool_with_no_room_for_a_child_is_counted() {
    require!(Need::Vm, Need::Conda);
    let found = assert_diagnosed_and_cured(
        "huge-pool",
        "fork: Cannot allocate memory",
        "6 private huge pages are pinned, and 2 are free",
        "Add 4 to /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages",
    );
    let pools = json!([{"size": 2 << 20, "pinned": 6, "free": 2}]);
    assert_eq!(found["job"]["huge_pages"], pools);
}

#[test]
fn a_small_memlock_limit_gets_advice_though_nothing_is_pinned() {
    require!(Need::Vm, Need::Conda);
    let found = assert_diagnosed_and_cured(
        "memlock",
        "ibv_reg_mr: Cannot allocate memory",
        "a memlock limit of 8 MiB",
        "Raise the memlock limit",
    );
    assert_eq!(
        found["job"]["memlock"],
        json!({"used": 0, "limit": 8 << 20})
    );
}

#[test]
fn an_efa_card_confirms_through_datagrams_where_io_uring_is_off() {
    require!(Need::Vm, Need::Conda);
    let (datagrams_sent, found) = case("no-io-uring");
    assert_eq!(
        json!([found["copy_on_fork"], found["pin_source"], found["lost"]]),
        json!(["confirmed", "verbs", []]),
        "{found:#}"
    );
    let steps = found["steps"].as_array().unwrap();
    assert!(
        steps.iter().all(|step| step["outcome"] == "passed"),
        "{found:#}"
    );
    assert!(datagrams_sent.parse::<usize>().unwrap() > steps.len());
}
