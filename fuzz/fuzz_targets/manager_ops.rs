//! Any sequence of mapping calls, faults, pins and forks, on small and huge frames and on device
//! memory, gives what the per-page model gives, keeps to the platform's contract, and leaks no frame.

#![no_main]

#[path = "../../crates/pinfork-mm/tests/manager/harness/mod.rs"]
mod harness;

use libfuzzer_sys::fuzz_target;
use pinfork_mm::manager::Options;

fuzz_target!(|data: &[u8]| {
    let Some((&setup, steps)) = data.split_first() else {
        return;
    };
    let (codes, _) = steps.as_chunks();
    if let Err(difference) = harness::random::compare_with_model(Options::default(), setup, codes) {
        panic!("{difference}");
    }
});
