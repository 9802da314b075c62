//! A registration through the proxy, beside Linux's pin of the same memory.
//!
//! Both of the proxy's times are one REG_MR ioctl, less the mock driver's part. Alone, the guest's
//! memory is an array and its pin does nothing. On the manager, they are the manager's.
//!
//! A real driver goes on to pin the memory at its host address. Where the manager had to map frames
//! side by side, that first pin also fills page tables. So the baseline is a second one.

mod sys;

use std::error::Error;
use std::time::{Duration, Instant};

use pinfork_mm::Access;
use pinfork_mm::manager::{Manager, Mapping, Options, Placement, Protection};
use pinfork_provider::Errno;
use pinfork_testkit_uverbs as mock;
use pinfork_uverbs::{PinMemory, Proxy};
use zerocopy::IntoBytes;

use mock::RXE;
use mock::card::Card;
use mock::client::{Client, command, region};
use mock::guest::{BASE, Memory};
use mock::names::{access, cmd, invoke_write};
use mock::structures::parse;

fn time_registration(
    client: &mut Client<'_, impl PinMemory>,
    card: &Card,
    start: u64,
    len: u64,
) -> Result<Duration, Errno> {
    let region = region(start, len, access::LOCAL_WRITE);
    let attributes = client.invocation(&command(cmd::REG_MR, region.as_bytes()));
    client.lay_out(invoke_write::METHOD, &attributes);
    let started = Instant::now();
    client.ioctl()?;
    let elapsed = started.elapsed() - card.state().last.took;
    client.deregister(parse(&client.load(client.output, 4)?))?;
    Ok(elapsed)
}

fn median_microseconds(mut times: Vec<Duration>) -> f64 {
    times.sort();
    times[times.len() / 2].as_secs_f64() * 1e6
}

fn main() -> Result<(), Box<dyn Error>> {
    let (proxy, card, ring) = (Proxy::new(), Card::default(), sys::Ring::new()?);
    let space = Manager::new(Options::default())?.address_space(())?;
    let (anywhere, writable) = (Placement::Anywhere, Protection::READ_WRITE);
    let map = |len| space.map(anywhere, len, writable, Mapping::Private);
    let mut on_manager = Client::open(&proxy, &card, RXE, &space, map(3 * 4096)?.get());
    let array = Memory::unwatched();
    let mut alone = Client::open(&proxy, &card, RXE, &array, BASE);

    println!("| KiB | Proxy alone, µs | On the manager, µs | Linux's pin, µs | Its first, µs |");
    for len in (12..=30).step_by(2).map(|bits| 1u64 << bits) {
        let buffer = map(len)?;
        let pin = || space.pin(buffer, len, Access::ReadWrite);
        // This touches the memory, so that nobody is timed allocating it.
        drop(pin()?);
        let mut times = [const { Vec::new() }; 4];
        for _ in 0..((1 << 30) / len).clamp(15, 5000) {
            times[0].push(time_registration(&mut alone, &card, BASE, len)?);
            times[1].push(time_registration(
                &mut on_manager,
                &card,
                buffer.get(),
                len,
            )?);
            let pin = pin()?;
            times[3].push(ring.time_pin(&pin)?);
            times[2].push(ring.time_pin(&pin)?);
        }
        let [alone, on_manager, linux, first] = times.map(median_microseconds);
        println!(
            "| {} | {alone:.2} | {on_manager:.2} | {linux:.2} | {first:.2} |",
            len >> 10
        );
        space.unmap(buffer, len)?;
    }
    Ok(())
}
