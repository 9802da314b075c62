//! An embedder that forks while its other threads use the provider.

mod sys;

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use nix::sys::wait::{WaitStatus, waitpid};
use pinfork_mm::Identity;
use pinfork_nldev::AttributeId as Id;
use pinfork_provider::{Errno, Inventory, Provider};

use crate::{open, system};

#[test]
fn no_child_hangs_and_each_can_start_afresh() {
    let provider = Provider::new(&Identity::HOST, Inventory::no_devices());
    let mut warm = provider.socket(libc::SOCK_RAW).unwrap();
    system(&mut warm, Id::SYS_NETNS_MODE);
    let mut child = || {
        let inherited = provider.socket(libc::SOCK_RAW).map(drop);
        let mut fresh = open(Inventory::no_devices());
        let answers = [&mut warm, &mut fresh].map(|socket| system(socket, Id::SYS_NETNS_MODE));
        i32::from(!matches!(inherited, Ok(()) | Err(Errno::EDEADLK)) || answers != [1, 1])
    };

    let stop = AtomicBool::new(false);
    let statuses: Vec<WaitStatus> = thread::scope(|scope| {
        scope.spawn(|| {
            while !stop.load(Ordering::Relaxed) {
                provider.evidence().unwrap();
            }
        });
        let children: Vec<_> = (0..100).map(|_| sys::spawn(&mut child)).collect();
        stop.store(true, Ordering::Relaxed);
        children
            .into_iter()
            .map(|child| waitpid(child, None).unwrap())
            .collect()
    });
    assert!(
        statuses
            .iter()
            .all(|status| matches!(status, WaitStatus::Exited(_, 0))),
        "{statuses:?}"
    );
}
