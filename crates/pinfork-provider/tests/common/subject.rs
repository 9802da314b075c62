//! The simplest memory manager that earns evidence: its fork copies everything.

extern crate alloc;

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::RefCell;
use core::convert::Infallible;

use pinfork_mm::{Access, Backing, Evidence, Experiment, Subject};

struct CopiesEverything;

type Memory = Rc<RefCell<Vec<u8>>>;
type Done = Result<(), Infallible>;

fn load(memory: &Memory, at: usize, bytes: &mut [u8]) -> Done {
    bytes.copy_from_slice(&memory.borrow()[at..][..bytes.len()]);
    Ok(())
}

fn store(memory: &Memory, at: usize, bytes: &[u8]) -> Done {
    memory.borrow_mut()[at..][..bytes.len()].copy_from_slice(bytes);
    Ok(())
}

fn offset(address: u64) -> usize {
    address.try_into().unwrap()
}

impl Subject for CopiesEverything {
    type Space = Memory;
    type Pin = (Memory, usize);
    type Error = Infallible;

    fn page_size(&self, backing: Backing) -> Option<usize> {
        (backing == Backing::Base).then_some(4096)
    }

    fn new_space(&mut self) -> Result<Memory, Infallible> {
        Ok(Memory::default())
    }

    fn map(&mut self, space: &mut Memory, len: usize, _: Backing) -> Result<u64, Infallible> {
        let start = space.borrow().len();
        space.borrow_mut().resize(start + len, 0);
        Ok(start as u64)
    }

    fn read(&mut self, space: &mut Memory, address: u64, bytes: &mut [u8]) -> Done {
        load(space, offset(address), bytes)
    }

    fn write(&mut self, space: &mut Memory, address: u64, bytes: &[u8]) -> Done {
        store(space, offset(address), bytes)
    }

    fn fork(&mut self, parent: &mut Memory) -> Result<Memory, Infallible> {
        Ok(Rc::new(RefCell::clone(parent)))
    }

    fn pin(
        &mut self,
        space: &mut Memory,
        address: u64,
        _: usize,
        _: Access,
    ) -> Result<Self::Pin, Infallible> {
        Ok((space.clone(), offset(address)))
    }

    fn device_read(&mut self, pin: &mut Self::Pin, offset: usize, bytes: &mut [u8]) -> Done {
        load(&pin.0, pin.1 + offset, bytes)
    }

    fn device_write(&mut self, pin: &mut Self::Pin, offset: usize, bytes: &[u8]) -> Done {
        store(&pin.0, pin.1 + offset, bytes)
    }
}

/// Runs the experiment on that manager.
pub(crate) fn evidence() -> Evidence {
    let report = Experiment::default().brief().run(&mut CopiesEverything);
    report.verdict().evidence().expect("a confirmation").clone()
}
