//! The proxy of `rdma_cm`, on a mock kernel that panics at what must not reach it. The sentry's
//! tests hold it to a real one.

mod allowlist;
mod confinement;
mod events;
mod limits;

use pinfork_testkit_cm::{Guest, play};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

const ON_VISIBLE: &str = "192.0.2.1:7000";
const ON_HIDDEN: &str = "198.51.100.1:7000";
const ON_NO_DEVICE: &str = "203.0.113.1:7000";
const WILDCARD: &str = "0.0.0.0:7000";
const PEER: &str = "192.0.2.9:7000";

const UID: u64 = 0xfeed;

fn bound(guest: &Guest, local: &str) -> u32 {
    let id = guest.create(UID).unwrap();
    guest.bind(id, local).unwrap();
    id
}

fn listener(guest: &Guest, backlog: u32) -> u32 {
    let id = bound(guest, WILDCARD);
    guest.listen(id, backlog).unwrap();
    id
}

#[track_caller]
fn request(guest: &Guest, local: &str, peer: &str) {
    let (local, peer) = (local.parse().unwrap(), peer.parse().unwrap());
    assert!(guest.linux.request(local, peer));
}

#[test]
fn random_guests_stay_confined() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut events = 0;
    for _ in 0..200 {
        let mut script = [0; 2048];
        random.fill_bytes(&mut script);
        events += play(&script);
    }
    assert!(events > 500, "only {events} events were read");
}
