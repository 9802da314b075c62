//! The proxy on a mock driver, which panics if a guest's pointer or descriptor reaches it, or if
//! a pin goes before its region or queue. The sentry's tests run it on Linux's drivers.

mod allowlist;
mod dma_buf;
mod drivers;
mod events;
mod limits;
mod manager;
mod mlx5;
mod pins;
mod privileges;
mod random;
mod sys;

use pinfork_testkit_uverbs as mock;
use pinfork_uverbs::{Limit, Proxy};

use mock::RXE;
use mock::card::{Card, Object};
use mock::client::{By, Client};
use mock::guest::{BASE, Memory};

/// Guest memory that no request uses.
const BUFFER: u64 = BASE + 8 * 4096;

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

    /// What the driver has under this handle of the first file.
    fn object(&self, handle: u32) -> Object {
        self.card.state().objects[&(0, handle)].clone()
    }

    /// Of files, objects and pinned bytes.
    fn used(&self) -> [u64; 3] {
        [Limit::Files, Limit::Objects, Limit::PinnedBytes].map(|limit| self.proxy.used(limit))
    }
}

/// Runs `test` on soft-RoCE with commands that go by `ioctl`, and then by `write`.
fn both_ways(test: impl Fn(&Sandbox, Client<'_, Memory>)) {
    both_ways_on(RXE, test);
}

fn both_ways_on(driver: u32, test: impl Fn(&Sandbox, Client<'_, Memory>)) {
    for by in [By::Ioctl, By::Write] {
        let sandbox = Sandbox::new(Proxy::new());
        let mut client = sandbox.open(driver);
        client.by = by;
        test(&sandbox, client);
    }
}
