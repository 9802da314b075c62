//! A provider as the kernel that a [`query`] asks.

use std::io;

use bytes::BytesMut;
use pinfork_devices::{Detail, Transport, query};
use pinfork_provider::{Inventory, Socket};

use crate::client::{open, sender};

pub struct Loopback(pub Socket);

impl Transport for Loopback {
    fn send(&mut self, datagram: &[u8]) -> io::Result<()> {
        self.0.send(sender(), datagram, None, 0)?;
        Ok(())
    }

    fn receive(&mut self, datagram: &mut BytesMut) -> io::Result<()> {
        datagram.resize(datagram.capacity(), 0);
        let len = self.0.receive(datagram, 0)?.copied();
        datagram.truncate(len);
        Ok(())
    }
}

/// All that a client learns from a provider of `inventory`.
pub fn as_served(inventory: &Inventory) -> Inventory {
    query(&mut Loopback(open(inventory.clone())), Detail::Owners).unwrap()
}
