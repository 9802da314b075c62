//! The manager's part of a registration: pin, take the host address, release. Beside it, Linux pins
//! and releases as much resident memory for io_uring.

use std::time::Duration;

use pinfork_mm::Access;
use pinfork_mm::manager::{
    AddressSpace, Error, Fault, Manager, Mapping, Options, PAGE_SIZE, Placement, Protection,
};

use crate::forks::spread;
use crate::sys::{Arena, GUEST_START, Ring};
use crate::{GIB, Result, medians, print_row, timed};

const CHUNK: u64 = 16 * PAGE_SIZE;

fn register(space: &AddressSpace, len: u64) -> Result<(), Error> {
    space
        .pin(GUEST_START, len, Access::ReadWrite)?
        .host_address()
        .map(drop)
}

/// 1 GiB that was first touched backwards, the order that scatters frames most.
fn guest() -> Result<AddressSpace> {
    let space = Manager::new(Options::default())?.address_space(())?;
    space.map(
        Placement::Fixed(GUEST_START),
        GIB,
        Protection::READ_WRITE,
        Mapping::Private,
    )?;
    for chunk in (0..GIB / CHUNK).rev() {
        space.fault(GUEST_START + chunk * CHUNK, Fault::Write)?;
    }
    Ok(space)
}

pub(crate) fn run() -> Result<()> {
    let (memory, ring) = (Arena::anonymous(GIB, false)?, Ring::new()?);
    memory.touch(Fault::Write);
    let linux = |len, times| -> Result<Duration> {
        let range = spread(1, len);
        let once = |_| ring.pin(&memory, &range).map(|()| ring.unpin());
        Ok(timed(|| (0..times).try_for_each(once))?.0)
    };
    let sizes = [
        ("1,000 registrations of 4 KiB", PAGE_SIZE, 1000),
        ("1,000 registrations of 1 MiB", 1 << 20, 1000),
        ("The first registration of 1 GiB", GIB, 1),
    ];
    for (title, len, times) in sizes {
        let (linux, ours) = medians(|| {
            let space = guest()?;
            let (ours, ()) = timed(|| (0..times).try_for_each(|_| register(&space, len)))?;
            Ok((linux(len, times)?, ours))
        })?;
        print_row(title, "io_uring", linux, ours, Some(1.0));
    }
    let (linux, ours) = medians(|| {
        let space = guest()?;
        space.write(GUEST_START, &vec![1; usize::try_from(GIB)?])?;
        let child = space.fork(())?;
        for chunk in (0..GIB / CHUNK).step_by(2) {
            space.fault(GUEST_START + chunk * CHUNK, Fault::Write)?;
        }
        drop(child);
        Ok((linux(GIB, 1)?, timed(|| register(&space, GIB))?.0))
    })?;
    print_row(
        "The same, half rewritten after a fork",
        "io_uring",
        linux,
        ours,
        None,
    );
    Ok(())
}
