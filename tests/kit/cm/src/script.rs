//! Any bytes, as a guest's commands and as what happens on the host between them.

use std::collections::BTreeMap;

use pinfork_provider::Errno;
use pinfork_uverbs::{Limit, Proxy};

use crate::network::{self, HIDDEN, VISIBLE};
use crate::wire::{self, route};
use crate::{Event, Guest};

const MAX_IDS: u8 = 6;
const MAX_BACKLOG: u8 = 8;

const ADDRESSES: [&str; 16] = [
    "0.0.0.0:0",
    "0.0.0.0:7000",
    "0.0.0.0:80",
    "[::]:7001",
    "127.0.0.1:7000",
    "192.0.2.1:0",
    "192.0.2.1:7000",
    "192.0.2.1:7001",
    "192.0.2.2:7000",
    "192.0.2.9:4420",
    "192.0.2.200:7000",
    "[::ffff:192.0.2.200]:7000",
    "198.51.100.1:7000",
    "203.0.113.1:7000",
    "239.0.0.1:0",
    "239.1.1.1:0",
];

/// The commands that need only an id.
const PLAIN: [u32; 6] = [
    wire::RESOLVE_ROUTE,
    wire::CONNECT,
    wire::REJECT,
    wire::DISCONNECT,
    wire::INIT_QP_ATTR,
    wire::NOTIFY,
];

/// Plays `script`, and gives how many events the guest read.
///
/// It panics if the guest reaches or hears of the hidden device or a denied address, if a limit
/// does not hold, if `poll` or a count of events is wrong, or if anything is left at the end.
pub fn play(script: &[u8]) -> u32 {
    let proxy = Proxy::new()
        .with_limit(Limit::ConnectionIds, MAX_IDS.into())
        .with_limit(Limit::Backlog, MAX_BACKLOG.into());
    let mut player = Player {
        guest: Guest::new(proxy, network::addresses()),
        script: script.iter(),
        uids: BTreeMap::new(),
        events_read: BTreeMap::new(),
    };
    while player.script.len() > 0 {
        // Most steps fail, and any may.
        let _ = player.step();
        assert!(player.guest.linux.objects() <= (MAX_IDS + MAX_BACKLOG).into());
    }
    let Guest {
        files,
        linux,
        proxy,
        ..
    } = player.guest;
    drop(files);
    assert_eq!((linux.objects(), linux.unread_events()), (0, 0));
    for limit in [Limit::Files, Limit::ConnectionIds, Limit::Backlog] {
        assert_eq!(proxy.used(limit), 0);
    }
    player.events_read.values().sum()
}

struct Player<'a> {
    guest: Guest,
    script: std::slice::Iter<'a, u8>,
    /// The user id of each id whose whole life is known. Its groups have the same.
    uids: BTreeMap<u32, u64>,
    /// The events that were read, by user id, as librdmacm counts them.
    events_read: BTreeMap<u64, u32>,
}

impl Player<'_> {
    fn byte(&mut self) -> u8 {
        self.script.next().copied().unwrap_or(0)
    }

    fn choose<T: Copy>(&mut self, among: &[T]) -> T {
        among[usize::from(self.byte()) % among.len()]
    }

    /// One that no earlier step has used, and that a few changed bytes do not make.
    fn new_uid(&self) -> u64 {
        u64::MAX - self.script.len() as u64
    }

    fn step(&mut self) -> Result<(), Errno> {
        let action = self.byte() % 24;
        let id = u32::from(self.byte() % MAX_IDS);
        let address = self.choose(&ADDRESSES);
        let other = self.choose(&ADDRESSES);
        let number = self.byte();
        let new_uid = self.new_uid();
        let uid = self.uids.get(&id).copied().unwrap_or(new_uid);
        let guest = &self.guest;
        match action {
            0..=2 => _ = self.uids.insert(guest.create(new_uid)?, new_uid),
            3 => {
                let counted = guest.send(wire::DESTROY_ID, id)?;
                if let Some(uid) = self.uids.remove(&id) {
                    assert_eq!(counted, self.events_read.get(&uid).copied().unwrap_or(0));
                }
            }
            4 | 5 => guest.bind(id, address)?,
            6 => guest.listen(id, (number % 5).into())?,
            7 => guest.resolve(id, None, address)?,
            8 => guest.resolve(id, Some(other), address)?,
            9 => _ = guest.send(PLAIN[usize::from(number) % PLAIN.len()], id)?,
            10 => guest.accept(id, uid)?,
            11 => _ = guest.join(id, uid, address)?,
            12 => _ = guest.send(wire::LEAVE_MCAST, id)?,
            13 => _ = guest.migrate(id, (number % 3).into())?,
            14 => guest.set_option(id, (number % 2).into(), (number / 2 % 5).into(), 4)?,
            15 => self.check_route(id)?,
            16..=18 => self.read_event()?,
            19 | 20 => {
                let (local, peer) = (address.parse().unwrap(), other.parse().unwrap());
                guest.linux.request(local, peer);
            }
            21 => {
                let landings = [Some(VISIBLE), Some(HIDDEN), None];
                guest
                    .linux
                    .finish_resolutions(landings[usize::from(number % 3)]);
            }
            22 => self.disturb(number),
            _ => self.write_anything(number, id)?,
        }
        Ok(())
    }

    fn check_route(&self, id: u32) -> Result<(), Errno> {
        let response = self.guest.send_with(wire::QUERY_ROUTE, id, |_| {})?;
        if response[route::PORT] != 0 {
            assert_eq!(wire::get_u32(&response, route::DEVICE_INDEX), VISIBLE);
        }
        Ok(())
    }

    fn read_event(&mut self) -> Result<(), Errno> {
        let would_wake = self.guest.would_wake();
        let is_readable = self.guest.is_readable();
        assert!(
            would_wake || !is_readable,
            "an event would be slept through"
        );
        assert_eq!(self.guest.would_wake(), is_readable);
        let event = self.guest.next_event();
        assert_eq!(event == Err(Errno::EAGAIN), !is_readable);
        let Event { uid, id, kind, .. } = event?;
        *self.events_read.entry(uid).or_default() += 1;
        if kind == wire::CONNECT_REQUEST {
            self.uids.insert(id, self.new_uid());
            let [local, peer] = self.guest.addresses(id)?.map(Option::unwrap);
            assert!(network::is_allowed_local(local));
            assert!(network::is_allowed_peer((peer.ip(), 0).into()));
        }
        Ok(())
    }

    fn disturb(&mut self, number: u8) {
        let guest = &mut self.guest;
        match number % 16 {
            0 => guest.files[guest.current] = guest.open().unwrap(),
            1 => guest.linux.announce_removal(HIDDEN),
            2 => guest.linux.announce_removal(VISIBLE),
            _ => guest.current = 1 - guest.current,
        }
    }

    /// A command of any number, with some of its bytes and its lengths changed.
    fn write_anything(&mut self, number: u8, id: u32) -> Result<(), Errno> {
        self.uids.clear();
        let command = u32::from(number % 28);
        let mut body = match wire::layout(command) {
            Some(_) => self.guest.body(command, id),
            None => vec![0; wire::event::LEN],
        };
        for _ in 0..self.byte() % 8 {
            let at = usize::from(u16::from_le_bytes([self.byte(), self.byte()])) % body.len();
            body[at] = self.byte();
        }
        let any_len = usize::from(self.byte()) * 2;
        let in_len = self.choose(&[body.len(), any_len]);
        let out_len = self.choose(&[wire::event::LEN, any_len]);
        self.guest
            .write(command, (in_len, out_len), &body)
            .map(drop)
    }
}
