//! The manager as a subject of the experiment.

use super::cpu::Process;
use super::error::Result;
use super::{Address, Error, Manager, Mapping, PAGE_SIZE, Pin, Placement, Protection};
use crate::{Access, Backing, Subject};

pub(super) struct Trial<'a>(pub(super) &'a Manager);

impl Subject for Trial<'_> {
    type Space = Process;
    type Pin = Pin;
    type Error = Error;

    fn page_size(&self, backing: Backing) -> Option<usize> {
        usize::try_from(PAGE_SIZE)
            .ok()
            .filter(|_| backing == Backing::Base)
    }

    fn new_space(&mut self) -> Result<Process> {
        Process::new(self.0)
    }

    fn map(&mut self, process: &mut Process, len: usize, _: Backing) -> Result<u64> {
        let mapped = process.space.map(
            Placement::Anywhere,
            len as u64,
            Protection::READ_WRITE,
            Mapping::Private,
        );
        mapped.map(Address::get)
    }

    fn read(&mut self, process: &mut Process, address: u64, bytes: &mut [u8]) -> Result<()> {
        process.load(Address::new(address), bytes)
    }

    fn write(&mut self, process: &mut Process, address: u64, bytes: &[u8]) -> Result<()> {
        process.store(Address::new(address), bytes)
    }

    fn fork(&mut self, parent: &mut Process) -> Result<Process> {
        parent.fork()
    }

    fn pin(
        &mut self,
        process: &mut Process,
        address: u64,
        len: usize,
        access: Access,
    ) -> Result<Pin> {
        process.space.pin(Address::new(address), len as u64, access)
    }

    fn device_read(&mut self, pin: &mut Pin, offset: usize, bytes: &mut [u8]) -> Result<()> {
        pin.read(offset as u64, bytes)
    }

    fn device_write(&mut self, pin: &mut Pin, offset: usize, bytes: &[u8]) -> Result<()> {
        pin.write(offset as u64, bytes)
    }
}
