//! Each outcome of a real fork, for the parent and for the child.

use pinfork_gpu::ChildGets::{Nothing, Shared, Snapshot};
use pinfork_gpu::Gpu;
use pinfork_gpu::MemoryKind::{Allocated, Gdrcopy, Registered};

use crate::on;

#[test]
fn every_outcome_is_told_apart() {
    let mut cases = vec![
        (Gdrcopy, "GDR_INHERITED=0".to_owned(), true, Nothing),
        (Gdrcopy, "GDR_INHERITED=1".to_owned(), true, Shared),
        (Gdrcopy, "GDR_PIN_V2=25".to_owned(), true, Nothing),
    ];
    for (kind, variable) in [(Registered, "GPU_REGISTERED"), (Allocated, "GPU_ALLOCATED")] {
        for (value, agree, child) in [
            ("private", true, Snapshot),
            ("shared", true, Shared),
            ("absent", true, Nothing),
            ("wiped", true, Nothing),
            ("stale", false, Snapshot),
        ] {
            cases.push((kind, format!("{variable}={value}"), agree, child));
        }
    }
    for (kind, settings, agree, child) in cases {
        on("cuda gdrcopy", &settings, || {
            let found = Gpu::open(0).unwrap().examine_fork(kind).unwrap();
            assert_eq!(
                (found.parent_and_gpu_agree(), found.child_gets()),
                (agree, child)
            );
        });
    }
}

#[test]
fn what_cannot_be_tried_has_a_reason_and_no_outcome() {
    for (kind, settings, why) in [
        (Registered, "GPU_REGISTERED=blind", "even before the fork"),
        (
            Registered,
            "GPU_REGISTERED=fails",
            "cuMemHostRegister_v2: CUDA_ERROR_OUT_OF_MEMORY",
        ),
        (
            Allocated,
            "GPU_ALLOCATED=fails",
            "cuMemHostAlloc: CUDA_ERROR_OUT_OF_MEMORY",
        ),
        (Gdrcopy, "", "libgdrapi.so.2: cannot open"),
    ] {
        on("cuda", settings, || {
            // Host memory is no stand-in for the mapping that was asked about.
            let gpu = Gpu::open(0).unwrap().or_host_memory();
            let error = gpu.examine_fork(kind).unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
        });
    }
}
