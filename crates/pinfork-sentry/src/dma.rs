//! `/dev/dma`, the smallest device proxy: it pins guest memory, and has the host do DMA there.
//!
//! `tests/clients/sentry/dma.h` is the guest's side.

use std::collections::BTreeMap;
use std::rc::Rc;

use pinfork_mm::Access;
use pinfork_mm::host::PinSources;
use pinfork_mm::manager::{Address, Mirror};

use crate::task::{Descriptor, MAX_TRANSFER, Reply, Stop, Task, capped};

const PATH: &[u8] = b"/dev/dma\0";

const PIN: i32 = 0xd001;
const UNPIN: i32 = 0xd002;
const READ: i32 = 0xd003;
const WRITE: i32 = 0xd004;

/// The pins of one open file. Its last close releases them.
#[derive(Debug, Default)]
pub(crate) struct Device {
    mirrors: BTreeMap<u64, Mirror>,
    next_handle: u64,
}

/// `open`, in a file system that has this one file.
pub(crate) fn open(task: &mut Task, path: u64) -> Reply {
    // Byte by byte, since a shorter path may end just before an unmapped page.
    for (&expected, index) in PATH.iter().zip(0..) {
        if task.read(path.wrapping_add(index), 1)? != [expected] {
            return Err(Stop::Errno(libc::ENOENT));
        }
    }
    task.open(Descriptor::Dma(Rc::default()))
}

pub(crate) fn ioctl(
    task: &Task,
    sources: &PinSources,
    fd: u64,
    request: i32,
    argument: u64,
) -> Reply {
    let (Descriptor::Dma(device), PIN..=WRITE) = (task.descriptor(fd)?, request) else {
        return Err(Stop::Errno(libc::ENOTTY));
    };
    let device = &mut *device.borrow_mut();
    let [handle, offset, address, len] = task.read_words(argument)?;
    if request == PIN {
        let pin = task
            .space
            .pin(Address::new(address), len, Access::ReadWrite)?;
        device.next_handle += 1;
        device
            .mirrors
            .insert(device.next_handle, Mirror::new(pin, sources)?);
        return Ok(device.next_handle);
    }
    let mirror = device
        .mirrors
        .get_mut(&handle)
        .filter(|_| len <= MAX_TRANSFER as u64);
    let mirror = mirror.ok_or(Stop::Errno(libc::EINVAL))?;
    match request {
        UNPIN => drop(device.mirrors.remove(&handle)),
        READ => {
            let mut bytes = vec![0; capped(len)];
            mirror.read(offset, &mut bytes)?;
            task.write(address, &bytes)?;
        }
        _ => mirror.write(offset, &task.read(address, len)?)?,
    }
    Ok(0)
}
