//! The simplest memory manager that earns evidence: its fork copies everything.

#![no_std]

extern crate alloc;

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::Cell;

use pinfork_mm::{
    Access, Backing, Evidence, Experiment, Feature, Identity, Processes, Request, Subject,
};

const PAGE: usize = 64;

struct CopiesEverything(Identity);

type Frames = Vec<Rc<[Cell<u8>; PAGE]>>;
type Result<T = ()> = core::result::Result<T, &'static str>;

fn zeros() -> Rc<[Cell<u8>; PAGE]> {
    Rc::new([0; PAGE].map(Cell::new))
}

fn load(frames: &Frames, start: usize, bytes: &mut [u8]) -> Result {
    for (byte, at) in bytes.iter_mut().zip(start..) {
        *byte = frames[at / PAGE][at % PAGE].get();
    }
    Ok(())
}

fn store(frames: &Frames, start: usize, bytes: &[u8]) -> Result {
    for (&byte, at) in bytes.iter().zip(start..) {
        frames[at / PAGE][at % PAGE].set(byte);
    }
    Ok(())
}

fn offset(address: u64) -> usize {
    address.try_into().unwrap()
}

impl Processes for CopiesEverything {
    type Space = Frames;
    type Error = &'static str;

    fn lacks(&self, feature: Feature) -> bool {
        feature != Feature::Fork
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        (backing == Backing::Base).then_some(PAGE)
    }

    fn new_space(&mut self) -> Result<Frames> {
        Ok(Vec::new())
    }

    fn map(&mut self, space: &mut Frames, len: usize, _: Backing) -> Result<u64> {
        let start = space.len() * PAGE;
        space.resize_with((start + len) / PAGE, zeros);
        Ok(start as u64)
    }

    fn read(&mut self, space: &mut Frames, address: u64, bytes: &mut [u8]) -> Result {
        load(space, offset(address), bytes)
    }

    fn write(&mut self, space: &mut Frames, address: u64, bytes: &[u8]) -> Result {
        store(space, offset(address), bytes)
    }

    fn fork(&mut self, parent: &mut Frames) -> Result<Frames> {
        Ok(parent
            .iter()
            .map(|frame| Rc::new((**frame).clone()))
            .collect())
    }

    fn exit(&mut self, _: Frames) -> Result {
        Ok(())
    }

    fn replace(&mut self, space: &mut Frames, address: u64, len: usize) -> Result {
        space[offset(address) / PAGE..][..len / PAGE].fill_with(zeros);
        Ok(())
    }

    fn request(&mut self, _: &mut Frames, _: Request<'_>) -> Result<u64> {
        Err("no such call")
    }
}

impl Subject for CopiesEverything {
    /// The frames, and where the pin starts in the first.
    type Pin = (Frames, usize);

    fn identity(&self) -> Identity {
        self.0.clone()
    }

    fn pin(
        &mut self,
        space: &mut Frames,
        address: u64,
        len: usize,
        _: Access,
    ) -> Result<Self::Pin> {
        let start = offset(address);
        Ok((
            space[start / PAGE..(start + len).div_ceil(PAGE)].to_vec(),
            start % PAGE,
        ))
    }

    fn device_read(&mut self, pin: &mut Self::Pin, offset: usize, bytes: &mut [u8]) -> Result {
        load(&pin.0, pin.1 + offset, bytes)
    }

    fn device_write(&mut self, pin: &mut Self::Pin, offset: usize, bytes: &[u8]) -> Result {
        store(&pin.0, pin.1 + offset, bytes)
    }

    fn unpin(&mut self, _: Self::Pin) -> Result {
        Ok(())
    }
}

/// Runs the experiment on such a manager, which is called `kernel`.
pub fn evidence(kernel: &Identity) -> Evidence {
    let report = Experiment::default()
        .brief()
        .run(&mut CopiesEverything(kernel.clone()));
    report.verdict().evidence().expect("a confirmation").clone()
}
