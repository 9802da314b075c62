//! A registration through the proxy, beside Linux's pin of the same memory.
//!
//! The proxy's time is one REG_MR ioctl: reading the request from the guest, the manager's pin,
//! the mock driver, and storing the response. A real driver then pins the memory as Linux does here.

#[path = "../../tests/mock/mod.rs"]
mod mock;
mod sys;

use std::error::Error;
use std::time::{Duration, Instant};

use pinfork_mm::Access;
use pinfork_mm::manager::{Manager, Mapping, Options, Placement, Protection};
use pinfork_uverbs::Proxy;

use mock::card::Card;
use mock::client::{Client, command, reg_mr};
use mock::{RXE, u32_at};

fn median(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e6
}

fn main() -> Result<(), Box<dyn Error>> {
    let (manager, card) = (Manager::new(Options::default())?, Card::default());
    let space = manager.address_space(())?;
    let map = |len| {
        space.map(
            Placement::Anywhere,
            len,
            Protection::READ_WRITE,
            Mapping::Private,
        )
    };
    let mut client = Client::open(&Proxy::new(), &card, RXE, &space, map(3 * 4096)?.get());
    let ring = sys::Ring::new()?;

    println!(
        "{:>10} {:>12} {:>12} {:>6}",
        "KiB", "proxy, µs", "Linux, µs", "ratio"
    );
    for len in (12..=30).step_by(2).map(|bits| 1u64 << bits) {
        let buffer = map(len)?;
        // This touches the memory, so that neither side is timed allocating it.
        drop(space.pin(buffer, len, Access::ReadWrite)?);
        let request = reg_mr(buffer.get(), len, 1);
        let attributes = client.invocation(&command(9, &request, 12));

        let (mut proxy, mut linux) = (Vec::new(), Vec::new());
        for _ in 0..((1 << 30) / len).clamp(15, 5000) {
            client.lay_out((0, 0), &attributes);
            let started = Instant::now();
            client.ioctl()?;
            proxy.push(started.elapsed());
            client.deregister(u32_at(&client.load(client.output, 4)?, 0))?;

            linux.push(ring.time_pin(&space.pin(buffer, len, Access::ReadWrite)?)?);
        }
        let (proxy, linux) = (median(proxy), median(linux));
        println!(
            "{:>10} {proxy:>12.2} {linux:>12.2} {:>6.2}",
            len >> 10,
            proxy / linux
        );
        space.unmap(buffer, len)?;
    }
    Ok(())
}
