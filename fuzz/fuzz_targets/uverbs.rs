//! Any guest on a mock driver: no pointer or descriptor of its own gets through the proxy, each
//! pin outlives its registration, the limits hold, and nothing is left at the end.

#![no_main]

#[path = "../../crates/pinfork-uverbs/tests/mock/mod.rs"]
mod mock;

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    mock::script::play(script);
});
