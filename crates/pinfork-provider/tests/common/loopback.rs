//! A provider as the kernel that [`Inventory::mirror`] asks.

use pinfork_mm::Identity;
use pinfork_provider::Sender;
use pinfork_provider::{Detail, Errno, Inventory, Provider, Socket, Transport};

pub(crate) struct Loopback(pub(crate) Socket);

impl Transport for Loopback {
    type Error = Errno;

    fn send(&mut self, datagram: &[u8]) -> Result<(), Errno> {
        self.0
            .send(Sender::new(1, &Identity::HOST), datagram, None, 0)
            .map(drop)
    }

    fn receive(&mut self, buffer: &mut [u8]) -> Result<usize, Errno> {
        Ok(self.0.receive(buffer, 0)?.copied())
    }
}

/// All that a client learns from a provider of `inventory`.
pub(crate) fn as_served(inventory: &Inventory) -> Inventory {
    let socket = Provider::new(&Identity::HOST, inventory.clone())
        .socket(3)
        .unwrap();
    Inventory::mirror(&mut Loopback(socket), Detail::Owners).unwrap()
}
