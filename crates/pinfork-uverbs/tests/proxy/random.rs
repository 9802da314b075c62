//! The fuzz target's guest, on seeded bytes.

use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::mock::script::play;

#[test]
fn random_guests_get_nothing_through() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut requests = 0;
    for _ in 0..300 {
        let mut script = [0; 4096];
        random.fill_bytes(&mut script);
        requests += play(&script);
    }
    assert!(requests > 10_000, "only {requests} reached the driver");
}

/// The fuzzer found this script. It asks for a queue whose handle could not be read back.
#[test]
fn no_object_is_made_whose_handle_has_no_room() {
    play(&[
        13, 40, 213, 13, 45, 127, 0, 0, 24, 14, 60, 60, 60, 60, 60, 60, 60, 60, 60, 60, 62, 60, 60,
        60, 60, 60, 60, 60, 60, 60, 60, 60, 60, 60, 60, 60, 60, 60, 60, 14, 89, 60, 60, 60, 60, 60,
        255, 60, 60, 60, 60, 60, 60, 60, 14, 14, 44, 44, 10,
    ]);
}
