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
