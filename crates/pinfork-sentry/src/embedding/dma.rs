//! `/dev/dma`, the smallest device proxy: it pins guest memory, and has the host do DMA there.
//!
//! `tests/clients/sentry/dma.h` is the guest's side.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pinfork_mm::Access;
use pinfork_mm::host::PinSources;
use pinfork_mm::manager::{Address, Mirror};

use crate::kernel::Task;
use crate::kernel::abi::{Status, size};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::file::File;

const PIN: u32 = 0xd001;
const UNPIN: u32 = 0xd002;
const READ: u32 = 0xd003;
const WRITE: u32 = 0xd004;
const MAX_TRANSFER: u64 = 16 << 20;

/// An open one. Its last close releases its pins.
#[derive(Default)]
pub(crate) struct Dma(Mutex<Pins>);

#[derive(Default)]
struct Pins {
    mirrors: BTreeMap<u64, Mirror>,
    last_handle: u64,
}

impl Dma {
    pub(crate) fn node() -> Status {
        Status::of_device(0, 0)
    }
}

impl File for Dma {
    fn status(&self) -> Result<Status> {
        Ok(Self::node())
    }

    fn ioctl(&self, task: &Task, request: u32, argument: u64) -> Result {
        require((PIN..=WRITE).contains(&request), Errno::ENOTTY)?;
        let [handle, offset, address, len] = task.read::<[u64; 4]>(argument)?;
        let Pins {
            mirrors,
            last_handle,
        } = &mut *self.0.lock();
        if request == PIN {
            let pin = task
                .space()
                .pin(Address::new(address), len, Access::ReadWrite)?;
            // The other sources would open a card of the host, even one that guests may not see.
            let sources = PinSources::default().only(["io_uring"]);
            let mirror = Mirror::new(pin, &sources.or(Err(Errno::ENODEV))?)?;
            *last_handle += 1;
            mirrors.insert(*last_handle, mirror);
            return Ok(*last_handle);
        }
        let mirror = mirrors
            .get_mut(&handle)
            .filter(|_| len <= MAX_TRANSFER)
            .ok_or(Errno::EINVAL)?;
        match request {
            UNPIN => drop(mirrors.remove(&handle)),
            READ => {
                let mut bytes = vec![0; size(len)];
                mirror.read(offset, &mut bytes)?;
                task.write(address, &bytes[..])?;
            }
            _ => mirror.write(offset, &task.read_bytes(address, size(len))?)?,
        }
        Ok(0)
    }
}
