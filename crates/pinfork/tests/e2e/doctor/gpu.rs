//! `pinfork doctor --gpu`, on the stand-ins for CUDA and GDRCopy.

use std::os::unix::fs::symlink;

use pinfork_testkit::{
    Need, cuda_toolkit, require, run, scratch, stand_in_for_cuda, stand_in_for_gdrcopy,
};
use serde_json::{Value, json};

use super::{diagnose, flowed};
use crate::pinfork;

#[test]
fn each_kind_of_memory_gets_its_finding_and_no_verdict_changes() {
    require!(Need::Conda, Need::Root);
    let folder = scratch();
    stand_in_for_cuda(folder.path());
    stand_in_for_gdrcopy(folder.path(), &[]);
    let doctor = || {
        let mut doctor = pinfork(&[]);
        doctor.env("LD_LIBRARY_PATH", folder.path());
        doctor.envs([("GPU_REGISTERED", "stale"), ("GPU_ALLOCATED", "shared")]);
        doctor
    };
    let mut found = diagnose(&mut doctor(), &["--gpu"]);
    let gpu = found["gpu"].take();
    let memory = gpu["memory"].as_array().unwrap().iter();
    let rows =
        memory.map(|kind| json!([kind["kind"], kind["parent_and_gpu_agree"], kind["child"]]));
    let expected = json!([
        ["registered", false, "snapshot"],
        ["allocated", true, "shared"],
        ["gdrcopy", true, "none"]
    ]);
    assert_eq!(rows.collect::<Value>(), expected);
    assert_eq!(found, diagnose(&mut doctor(), &[]));

    let text = flowed(&run(doctor().args(["doctor", "--gpu"])));
    for part in [
        "NO LONGER AGREE",
        "start workers with spawn",
        "a mix of old and new",
        "crashes",
    ] {
        assert!(text.contains(part), "{part:?} is not in\n{text}");
    }
}

#[test]
fn the_real_stub_is_no_gpu() {
    require!(Need::Conda);
    let folder = scratch();
    let stub = cuda_toolkit().join("lib/stubs/libcuda.so");
    symlink(stub, folder.path().join("libcuda.so.1")).unwrap();
    let found = diagnose(
        pinfork(&[]).env("LD_LIBRARY_PATH", folder.path()),
        &["--gpu"],
    );
    let reason = "no GPU: cuInit: this libcuda is the stub for linking, not a driver";
    assert_eq!(
        found["gpu"],
        json!({"name": null, "reason": reason, "memory": []})
    );
}
