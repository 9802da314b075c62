//! The proxy on a mock driver, which panics if a guest's pointer or descriptor reaches it, or if
//! a pin goes before its registration. The sentry's tests run it on soft-RoCE.

#[path = "../mock/mod.rs"]
mod mock;

mod allowlist;
mod drivers;
mod events;
mod limits;
mod manager;
mod pins;
mod random;
mod sys;

use pinfork_uverbs::{Limit, Proxy};

use mock::RXE;
use mock::card::Card;
use mock::client::{By, Client};
use mock::guest::{BASE, Memory};

/// Guest memory that no request uses.
const BUFFER: u64 = BASE + 8 * 4096;
const LOCAL_WRITE: u32 = 1;

struct Sandbox {
    proxy: Proxy,
    card: Card,
    memory: Memory,
}

impl Sandbox {
    fn new(proxy: Proxy) -> Self {
        let card = Card::default();
        let memory = Memory::new(&card);
        Self {
            proxy,
            card,
            memory,
        }
    }

    fn open(&self, driver: u32) -> Client<'_, Memory> {
        Client::open(&self.proxy, &self.card, driver, &self.memory, BASE)
    }

    /// How many objects the driver has, and how many pins the guest has.
    fn held(&self) -> (usize, usize) {
        let state = self.card.state();
        (state.objects.len(), state.pins.as_ref().unwrap().len())
    }

    fn requests(&self) -> usize {
        self.card.state().requests
    }

    fn used(&self) -> [u64; 3] {
        [Limit::Files, Limit::Objects, Limit::PinnedBytes].map(|limit| self.proxy.used(limit))
    }
}

/// Runs `test` on soft-RoCE with commands that go by `ioctl`, and then by `write`.
fn both_ways(test: impl Fn(&Sandbox, Client<'_, Memory>)) {
    for by in [By::Ioctl, By::Write] {
        let sandbox = Sandbox::new(Proxy::new());
        let mut client = sandbox.open(RXE);
        client.by = by;
        test(&sandbox, client);
    }
}
