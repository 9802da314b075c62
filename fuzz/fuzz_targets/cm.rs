//! Any guest on a mock `rdma_cm`: it never reaches or hears of a hidden device or a denied address,
//! `poll` and the counts of events are right, the limits hold, and nothing is left at the end.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    pinfork_testkit_cm::play(script);
});
