//! The kernel's one pin, joined to either kind of processes. The "device" uses the pin's address.

use pinfork_mm::probe::Pinner;
use pinfork_mm::{Access, Identity, Subject};
use pinfork_provider::Errno;

use super::Guest;
use crate::processes::{Direct, Launched};
use crate::sys::pin::Pin;

type Result<T> = core::result::Result<T, Errno>;

impl Subject for Direct<'_> {
    type Pin = Pin;

    fn identity(&self) -> Identity {
        self.sandbox.identity().clone()
    }

    fn pin(&mut self, guest: &mut Guest, address: u64, len: usize, access: Access) -> Result<Pin> {
        guest.space().pin(address, len, access)
    }

    fn device_read(&mut self, pin: &mut Pin, offset: usize, bytes: &mut [u8]) -> Result<()> {
        pin.read(offset, bytes)
    }

    fn device_write(&mut self, pin: &mut Pin, offset: usize, bytes: &[u8]) -> Result<()> {
        pin.write(offset, bytes)
    }

    fn unpin(&mut self, pin: Pin) -> Result<()> {
        drop(pin);
        Ok(())
    }
}

impl Pinner for Launched<'_> {
    type Pin = Pin;

    fn identity(&self) -> Identity {
        self.sandbox.identity().clone()
    }

    fn pin(&mut self, pid: u32, address: u64, len: usize, access: Access) -> Result<Pin> {
        self.guest(pid)?.space().pin(address, len, access)
    }

    fn device_read(&mut self, pin: &mut Pin, offset: usize, bytes: &mut [u8]) -> Result<()> {
        pin.read(offset, bytes)
    }

    fn device_write(&mut self, pin: &mut Pin, offset: usize, bytes: &[u8]) -> Result<()> {
        pin.write(offset, bytes)
    }

    fn unpin(&mut self, pin: Pin) -> Result<()> {
        drop(pin);
        Ok(())
    }
}
