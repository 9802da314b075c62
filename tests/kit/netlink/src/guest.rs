//! Makes any socket calls in any order, and checks what must hold after each.
//!
//! The property tests and the fuzz targets both drive it.

use std::collections::HashSet;

use netlink_packet_core::{NetlinkMessage, NetlinkPayload};
use pinfork_mm::{Evidence, Identity};
use pinfork_nldev::{AttributeId, Header, Message, Messages, Value};
use pinfork_provider::{Errno, Inventory, Provider, Sender, Socket};

use crate::calls::SetUp;

const SOCKETS: usize = 3;
const PID: u32 = 7;
const MSG_PEEK: i32 = 2;
const POLLIN: i16 = 1;
/// The largest receive buffer, and the one datagram that may overshoot it.
const MAX_QUEUED: usize = 425_984 + 33_024;

#[derive(Clone, Debug)]
pub enum Action {
    Reopen,
    Bind(Vec<u8>),
    Connect(Vec<u8>),
    SetOption(i32, i32, Vec<u8>),
    GetOption(i32, i32, usize),
    Send(Vec<u8>, Option<Vec<u8>>, i32),
    Receive(usize, i32),
    /// The embedder keeps the devices whose bits are set.
    KeepDevices(u8),
    GiveEvidence,
    WithdrawEvidence,
}

pub struct Guest {
    kernel: Identity,
    provider: Provider,
    inventory: Inventory,
    sockets: [Socket; SOCKETS],
    /// For [`Action::GiveEvidence`].
    evidence: fn(&Identity) -> Evidence,
    given: Option<Evidence>,
}

impl Guest {
    pub fn new(inventory: Inventory, evidence: fn(&Identity) -> Evidence) -> Self {
        let kernel = Identity::unique();
        let provider = Provider::new(&kernel, inventory.clone());
        let sockets = [(); SOCKETS].map(|()| provider.socket(3).unwrap());
        Self {
            kernel,
            provider,
            inventory,
            sockets,
            evidence,
            given: None,
        }
    }

    pub fn call(&mut self, which: usize, call: &Action) {
        let copy_on_fork = self.given.is_some();
        let socket = &mut self.sockets[which % SOCKETS];
        match call {
            Action::Reopen => *socket = self.provider.socket(2).unwrap(),
            Action::Bind(address) => {
                assert!(socket.bind(address).is_err() || socket.port().is_some())
            }
            Action::Connect(address) => drop(socket.connect(address)),
            Action::SetOption(level, name, value) => drop(socket.set_option(*level, *name, value)),
            Action::GetOption(level, name, room) => {
                let len = socket
                    .get_option(*level, *name, &mut vec![0; *room])
                    .unwrap_or(0);
                assert!(len <= (*room).max(4));
            }
            Action::Send(data, to, flags) => {
                let before = socket.queued().count();
                let sent = socket.send(Sender::new(PID, &self.kernel), data, to.as_deref(), *flags);
                assert!(sent.is_err() || sent == Ok(data.len()));
                assert!(sent.is_ok() || socket.queued().count() == before);
                for datagram in socket.queued().skip(before) {
                    check_datagram(datagram, socket.port().unwrap(), copy_on_fork);
                }
            }
            Action::Receive(room, flags) => drop(receive(socket, *room, *flags)),
            Action::KeepDevices(mask) => {
                let kept = self
                    .inventory
                    .filter(|device| mask >> (device.index() % 8) & 1 != 0);
                self.provider.set_inventory(kept).unwrap();
                // Monitor events wait in the provider, and `poll` shows them meanwhile.
                for socket in &mut self.sockets {
                    let was_readable = socket.poll() & POLLIN != 0;
                    socket.deliver_events();
                    assert_eq!(socket.queued().next().is_some(), was_readable);
                }
            }
            Action::GiveEvidence => {
                let evidence = self
                    .given
                    .get_or_insert_with(|| (self.evidence)(&self.kernel));
                self.provider.set_evidence(evidence.clone()).unwrap();
            }
            Action::WithdrawEvidence => self.given.take().iter().for_each(Evidence::withdraw),
        }

        let mut ports = HashSet::new();
        for socket in &self.sockets {
            assert!(
                socket
                    .port()
                    .is_none_or(|port| port != 0 && ports.insert(port))
            );
            assert!(socket.queued().map(<[u8]>::len).sum::<usize>() <= MAX_QUEUED);
            assert_eq!(
                socket.poll() & POLLIN != 0,
                socket.queued().next().is_some()
            );
            assert!(
                !socket.is_dumping() || socket.poll() & POLLIN != 0,
                "a stalled dump"
            );
        }
    }

    /// Whatever happened, reading empties every socket and ends every dump.
    pub fn finish(mut self) {
        for socket in &mut self.sockets {
            let is_empty = |_| receive(socket, 32_768, 0) == Err(Errno::EAGAIN);
            assert!((0..10_000).any(is_empty), "an endless dump");
            assert!(!socket.is_dumping());
        }
    }
}

fn receive(socket: &mut Socket, room: usize, flags: i32) -> Result<(), Errno> {
    let front = socket.queued().next().map(<[u8]>::to_vec);
    let before = socket.queued().count();
    let mut buffer = vec![0; room];
    let received = socket.receive(&mut buffer, flags)?;
    let front = front.unwrap();
    assert_eq!(received.full_len(), front.len());
    assert_eq!(buffer[..received.copied()], front[..front.len().min(room)]);
    let left = before - usize::from(flags & MSG_PEEK == 0);
    assert!((left..=left + 1).contains(&socket.queued().count()));
    if let Some(next_of_dump) = socket.queued().nth(left) {
        check_datagram(next_of_dump, socket.port().unwrap(), false);
    }
    Ok(())
}

/// A datagram is whole messages for this port, and says 1 if and only if evidence stands.
fn check_datagram(datagram: &[u8], port: u32, copy_on_fork: bool) {
    let mut messages = Messages::new(datagram);
    assert!(!datagram.is_empty());
    for message in &mut messages {
        assert_eq!(message.header().port(), port);
        if message.header().message_type() == Header::NLMSG_ERROR {
            assert!(matches!(message.status(), Some(0..4096)));
        }
        let decoded = NetlinkMessage::<Message>::deserialize(message.bytes());
        if let NetlinkPayload::InnerMessage(reply) = decoded.unwrap().payload
            && let Some(answer) = reply.get(AttributeId::SYS_COPY_ON_FORK)
        {
            assert_eq!(answer, &Value::U8(copy_on_fork.into()));
        }
    }
    assert!(messages.remainder().is_empty());
}
