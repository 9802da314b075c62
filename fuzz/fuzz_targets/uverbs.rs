//! Any guest on mocks of mlx5, efa and rxe, with regions in its memory and in dma-bufs: no pointer or
//! descriptor of its own gets through the proxy, each pin outlives its region or queue, it gains no
//! privilege, the limits hold, and nothing is left at the end.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    pinfork_testkit_uverbs::script::play(script);
});
