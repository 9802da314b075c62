//! `/dev/dma`, the smallest device proxy: it pins guest memory, and has the host do DMA there.
//!
//! `tests/clients/sentry/dma.h` is the guest's side.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;

use pinfork_mm::Access;
use pinfork_mm::host::PinSources;
use pinfork_mm::manager::{Address, Mirror};

use crate::file::{self, File, Status};
use crate::task::{CallError, CallResult, INVALID, MAX_TRANSFER, Task, capped};

pub(crate) const PATH: &[u8] = b"/dev/dma";
pub(crate) const STATUS: Status = file::status(libc::S_IFCHR, 0, 0);

const PIN: u32 = 0xd001;
const UNPIN: u32 = 0xd002;
const READ: u32 = 0xd003;
const WRITE: u32 = 0xd004;

/// The pins of one open file. Its last close releases them.
pub(crate) struct Dma {
    sources: Rc<PinSources>,
    mirrors: RefCell<BTreeMap<u64, Mirror>>,
    last_handle: Cell<u64>,
}

impl Dma {
    pub(crate) fn new(sources: &Rc<PinSources>) -> Self {
        Self {
            sources: Rc::clone(sources),
            mirrors: RefCell::default(),
            last_handle: Cell::default(),
        }
    }
}

impl File for Dma {
    fn ioctl(&self, task: &Task, request: u32, argument: u64) -> CallResult {
        if !(PIN..=WRITE).contains(&request) {
            return Err(CallError::Errno(libc::ENOTTY));
        }
        let mut mirrors = self.mirrors.borrow_mut();
        let [handle, offset, address, len] = task.read_words(argument)?;
        if request == PIN {
            let pin = task
                .space
                .pin(Address::new(address), len, Access::ReadWrite)?;
            let mirror = Mirror::new(pin, &self.sources)?;
            self.last_handle.update(|handle| handle + 1);
            mirrors.insert(self.last_handle.get(), mirror);
            return Ok(self.last_handle.get());
        }
        let mirror = mirrors
            .get_mut(&handle)
            .filter(|_| len <= MAX_TRANSFER as u64);
        let mirror = mirror.ok_or(INVALID)?;
        match request {
            UNPIN => drop(mirrors.remove(&handle)),
            READ => {
                let mut bytes = vec![0; capped(len)];
                mirror.read(offset, &mut bytes)?;
                task.write(address, &bytes)?;
            }
            _ => mirror.write(offset, &task.read(address, len)?)?,
        }
        Ok(0)
    }

    fn status(&self) -> CallResult<Status> {
        Ok(STATUS)
    }
}
