//! `ibv_reg_mr` on a real device: the very pin that the promise is about.

use std::io;
use std::sync::{Arc, Mutex};

use super::{WhilePinned, lock};
use crate::Access;
use crate::host::sys::verbs::{DeviceList, Loopback, Registration};
use crate::host::{DevicePin, PinError, PinErrorKind, PinSource, Property, Span};

/// How many devices' reasons an error gives.
const REASONS_SHOWN: usize = 4;

#[derive(Default)]
pub(in crate::host) struct Verbs {
    loopback: WhilePinned<Mutex<Loopback>>,
}

impl PinSource for Verbs {
    fn name(&self) -> &str {
        "verbs"
    }

    fn has(&self, property: Property) -> bool {
        Property::ALL.contains(&property)
    }

    fn pin(&self, span: Span, access: Access) -> Result<Box<dyn DevicePin>, PinError> {
        let loopback = self.loopback.get_or_open(|| open().map(Mutex::new))?;
        let device = lock(&loopback).device().clone();
        let registration = Registration::new(&device, span, access);
        let registration = registration.map_err(|error| PinError::failed("ibv_reg_mr", &error))?;
        Ok(Box::new(Registered {
            registration,
            loopback,
        }))
    }
}

/// Connects the first device that can talk to itself.
fn open() -> Result<Loopback, PinError> {
    let mut reasons = Vec::new();
    for (name, device) in DeviceList::list()?.open_each() {
        let name = name.escape_debug();
        match device.and_then(|device| Loopback::new(&Arc::new(device))) {
            Ok(loopback) => return Ok(loopback),
            Err(error) if error.kind() == PinErrorKind::Failed => {
                return Err(error.map(|why| format!("{name}: {why}")));
            }
            Err(error) if reasons.len() < REASONS_SHOWN => reasons.push(format!("{name}: {error}")),
            Err(_) => {}
        }
    }
    Err(PinError::unavailable(match reasons.is_empty() {
        true => "no RDMA device".to_owned(),
        false => reasons.join(", "),
    }))
}

struct Registered {
    registration: Registration,
    loopback: Arc<Mutex<Loopback>>,
}

impl Registered {
    fn transfer(
        &self,
        transfer: impl FnOnce(&mut Loopback, &Registration) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut loopback = lock(&self.loopback);
        // One failed request, as when a link flaps, ends a queue pair but not the pins.
        if loopback.is_broken() {
            *loopback = Loopback::new(loopback.device()).map_err(io::Error::other)?;
        }
        transfer(&mut loopback, &self.registration)
    }
}

impl DevicePin for Registered {
    fn read(&mut self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.transfer(|loopback, registration| loopback.read(registration, offset, bytes))
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.transfer(|loopback, registration| loopback.write(registration, offset, bytes))
    }
}
