//! Any sequence of mapping calls, faults, pins and forks gives what the per-page model gives, keeps
//! to the platform's contract, and leaks no frame.

#![no_main]

#[path = "../../crates/pinfork-mm/tests/manager/harness/mod.rs"]
mod harness;

use libfuzzer_sys::fuzz_target;
use pinfork_mm::manager::Options;

fuzz_target!(|data: &[u8]| {
    let Some((&platform, steps)) = data.split_first() else {
        return;
    };
    let (codes, _) = steps.as_chunks();
    if let Err(difference) =
        harness::random::compare_with_model(Options::default(), platform, codes)
    {
        panic!("{difference}");
    }
});
