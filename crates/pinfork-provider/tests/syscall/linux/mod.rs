//! Makes the same wild calls on Linux's socket and on ours, in the VM.

mod sys;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::{env, iter, process};

use pinfork_mm::Identity;
use pinfork_provider::Sender;
use pinfork_provider::syscall::Outcome;
use pinfork_provider::{Errno, GuestMemory, Inventory, Provider, Socket};
use pinfork_testkit::{Need, require, run, vm};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use std::sync::LazyLock;

use crate::decode;
use pinfork_testkit_netlink::arena::{Arena, START};
use pinfork_testkit_netlink::wild::{ROOM, RawCall, Wild};

static KERNEL: LazyLock<Identity> = LazyLock::new(Identity::unique);

const SOCKETS: usize = 800;
const CALLS_ON_EACH: usize = 30;
const NOBODY: u32 = 65534;
/// Set for the copy of this test that runs in the VM.
const INSIDE: &str = "PINFORK_TEST_INSIDE";

struct Twins<'a> {
    ours: Socket,
    linux: OwnedFd,
    pages: &'a mut sys::Pages,
}

impl Twins<'_> {
    /// Returns the result, or how the two differ.
    fn call(&mut self, raw: &RawCall, arena: &Arena) -> Result<Result<u64, Errno>, String> {
        let before = arena.get(START, ROOM);
        self.pages.bytes().copy_from_slice(&before);
        let linux = self.pages.call(&self.linux, raw);
        let mut call = decode(raw.number, &raw.arguments);
        let ours = loop {
            match self
                .ours
                .call(&mut call, Sender::new(process::id(), &KERNEL), arena)
            {
                Outcome::Done { result, .. } => break result,
                Outcome::Wait { timeout, .. } => call.waited(timeout.unwrap()),
            }
        };
        let states = [(linux, sys::poll(&self.linux)), (ours, self.ours.poll())];
        if states[0] != states[1] {
            return Err(format!("{raw:x?}: Linux and we end with {states:?}"));
        }
        // After a fault, what was stored before it is anybody's guess. So is the time left.
        let [_, count, _, timeout, _] = raw.arguments;
        let is_many = raw.number == libc::SYS_recvmmsg;
        if ours.is_err() || is_many && ours != Ok(count) {
            return Ok(ours);
        }
        if is_many && arena.write(timeout, &[0; 16]).is_ok() {
            self.pages.bytes()[usize::try_from(timeout - START).unwrap()..][..16].fill(0);
        }
        let (stored, wanted) = (arena.get(START, ROOM), self.pages.bytes());
        if stored != wanted {
            let at = iter::zip(&stored, &*wanted)
                .position(|(a, b)| a != b)
                .unwrap();
            let [wanted, stored] =
                [wanted, &stored[..]].map(|all| &all[at..all.len().min(at + 16)]);
            return Err(format!("{raw:x?}: at {at:#x}, {wanted:x?} is {stored:x?}"));
        }
        Ok(ours)
    }

    /// Has a blocking receive give up after one tick.
    fn set_short_timeout(&mut self) {
        let arena = Arena::new(ROOM);
        let raw = RawCall {
            number: libc::SYS_setsockopt,
            arguments: [1, 20, arena.put_words(&[0, 1]), 16, 0],
        };
        assert_eq!(self.call(&raw, &arena), Ok(Ok(0)));
    }
}

fn compare() {
    let provider = Provider::new(&KERNEL, Inventory::no_devices().with_monitor_mode(true));
    provider
        .set_evidence(pinfork_testkit_toy::evidence(&KERNEL))
        .unwrap();
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut pages = sys::Pages::like(&Arena::new(ROOM));
    let (mut differences, mut kinds) = (Vec::new(), BTreeSet::new());
    for _ in 0..SOCKETS {
        let mut twins = Twins {
            ours: provider.socket(libc::SOCK_RAW).unwrap(),
            linux: sys::open(),
            pages: &mut pages,
        };
        twins.set_short_timeout();
        for _ in 0..CALLS_ON_EACH {
            let arena = &Arena::new(ROOM);
            let mut wild = Wild {
                choices: iter::repeat_with(|| random.next_u32().to_le_bytes()).flatten(),
                arena,
                credentials: [process::id(), NOBODY, NOBODY],
            };
            let raw = wild.call();
            match twins.call(&raw, arena) {
                Ok(result) => kinds.insert((raw.number, result.err().map(Errno::raw))),
                Err(difference) => {
                    differences.push(difference);
                    break;
                }
            };
            if raw.number == libc::SYS_setsockopt {
                twins.set_short_timeout();
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
    println!("{} pairs of call and error", kinds.len());
    assert!(kinds.len() > 100);
}

#[test]
fn wild_calls_do_what_they_do_on_linux() {
    if env::var_os(INSIDE).is_some() {
        return compare();
    }
    require!(Need::Vm);
    // The user nobody may be unable to reach the build folder.
    let script = format!(
        "cp \"$0\" /dev/shm/test && {INSIDE}=1 setpriv --reuid {NOBODY} --regid {NOBODY} \
         --clear-groups /dev/shm/test --nocapture wild_calls_do_what_they_do_on_linux"
    );
    let mut vm = vm();
    vm.args(["-n", "0", "sh", "-c", &script]);
    let printed = run(vm.arg(env::current_exe().unwrap())).success();
    assert!(printed.contains("pairs of call and error"), "{printed}");
    println!("{printed}");
}
