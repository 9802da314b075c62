//! `pinfork agent` and `pinfork profile` with real container runtimes.

mod daemon;
mod engines;
mod image;
mod isolation;
mod node;
mod profiles;
mod runtimes;
mod sockets;
mod vm;

use std::thread;
use std::time::{Duration, Instant};

use pinfork_testkit::Need;

/// What building the image and running it under runc takes.
const RUNC: [Need; 4] = [
    Need::Root,
    Need::Program("runc"),
    Need::Package("libibverbs-dev"),
    Need::Package("busybox-static"),
];

#[track_caller]
fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}
