//! Plays any bytes as a guest: two devices, requests that are nearly right, and a driver that fails.

use std::slice;

use pinfork_provider::{Errno, GuestMemory};
use pinfork_uverbs::{Limit, Proxy};

use super::card::{Card, Mood};
use super::client::{Attribute, By, Client, Command, EXTENDED, attribute, pair, reg_mr, words};
use super::guest::{BASE, FIRST_DESCRIPTOR, Memory, READ_ONLY};
use super::{EFA, RXE};

const LIMITS: [(Limit, u64); 3] = [
    (Limit::Files, 8),
    (Limit::Objects, 12),
    (Limit::PinnedBytes, 24 * 4096),
];

struct Script<'a>(slice::Iter<'a, u8>);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.next().copied().unwrap_or(0)
    }

    fn below(&mut self, limit: u8) -> u8 {
        self.byte() % limit
    }

    /// Anywhere in the guest's memory, or just past it.
    fn address(&mut self) -> u64 {
        BASE + u64::from(self.below(17)) * 4096 + u64::from(self.byte()) * u64::from(self.below(17))
    }

    /// A handle, a descriptor of the guest's or of the host's, or flags.
    fn half(&mut self) -> u32 {
        match self.below(6) {
            0 | 1 => self.below(8).into(),
            2 => FIRST_DESCRIPTOR.cast_unsigned() + u32::from(self.below(3)),
            3 => 1 << self.below(32),
            4 => u32::MAX,
            _ => 0,
        }
    }

    fn word(&mut self) -> u64 {
        match self.below(8) {
            0..3 => self.address(),
            3 | 4 => self.half().into(),
            5 => pair(self.half(), self.half()),
            6 => u64::from_ne_bytes([(); 8].map(|()| self.byte())),
            _ => 0,
        }
    }

    /// Zeros with a few other words among them, since most bytes must be zero to get far.
    fn structure(&mut self, longest: u8) -> Vec<u8> {
        let len = usize::from(self.below(longest / 4 + 1)) * 4;
        let mut fields = [0; 16];
        for _ in 0..self.below(4) {
            fields[usize::from(self.byte()) % len.div_ceil(8).max(1)] = self.word();
        }
        words(&fields)[..len].to_vec()
    }

    fn id(&mut self, limit: u8) -> u16 {
        match self.below(8) {
            0 => 0x1000 + u16::from(self.below(6)),
            _ => self.below(limit).into(),
        }
    }

    fn attribute(&mut self) -> Attribute {
        let len = [0, 0, 4, 8, 20, self.byte().into()][usize::from(self.below(6))];
        Attribute {
            flags: self.below(8).into(),
            ..attribute(self.id(20), len, self.word())
        }
    }

    fn method(&mut self, client: &mut Client<'_, Memory>) {
        let id = (self.id(20), [0, 1, self.id(9)][usize::from(self.below(3))]);
        let mut attributes = vec![attribute(0, 0, self.half().into())];
        attributes.truncate(self.below(4).into());
        attributes.extend((0..self.below(4)).map(|_| self.attribute()));
        let _ = client.method(id, &attributes);
    }

    fn command(&mut self, client: &mut Client<'_, Memory>) {
        let extended = if self.below(4) == 0 { EXTENDED } else { 0 };
        let command = Command {
            number: extended | u32::from(self.below(64)),
            input: &self.structure(128),
            driver_input: &self.structure(32),
            output: [0, 4, 32, 304][usize::from(self.below(4))],
            driver_output: self.below(80).into(),
        };
        let _ = client.command(&command);
    }

    fn step(&mut self, client: &mut Client<'_, Memory>, card: &Card) {
        client.by = [By::Ioctl, By::Write][usize::from(self.below(2))];
        client.output = match self.below(16) {
            0 => READ_ONLY - u64::from(self.below(8)),
            _ => BASE + 8192,
        };
        match self.below(16) {
            0..3 => self.method(client),
            3..7 => self.command(client),
            7 | 8 => {
                let len = u64::from(self.byte()) * u64::from(self.byte());
                let _ = client.create(9, &reg_mr(self.address(), len, self.half()), 12);
            }
            9 => drop(client.deregister(self.half())),
            10 => {
                let (change, access) = (pair(self.half(), self.half()), pair(0, self.half()));
                let [start, len, iova] = [(); 3].map(|()| self.word());
                let _ = client.create(11, &words(&[0, change, start, len, iova, access]), 8);
            }
            11 => drop(client.create(17, &[0; 8], 4)),
            12 => drop(client.process.open.remove(&self.half().cast_signed())),
            // The last request again, with one word changed.
            13 | 14 => {
                let page = [client.request, client.input][usize::from(self.below(2))];
                let address = page + u64::from(self.below(48)) * 2;
                (client.memory.write(address, &self.word().to_ne_bytes())).unwrap();
                let (memory, len) = (client.memory, u64::from(self.below(40)) * 4);
                let _ = client.ioctl();
                let _ = (client.file).write(memory, &mut client.process, client.request, len);
            }
            _ => {
                card.state().mood = match self.below(8) {
                    0 => Mood::Failing(Errno::EIO),
                    1 => Mood::FailingLate(Errno::EIO),
                    _ => Mood::Well,
                };
            }
        }
    }
}

/// Panics if the mock driver gets a guest's pointer or descriptor, if a pin goes before its
/// registration, if a limit is passed, or if anything is left at the end. Returns how many
/// requests reached the driver.
pub(crate) fn play(bytes: &[u8]) -> usize {
    let limited = |proxy: Proxy, (limit, value)| proxy.with_limit(limit, value);
    let proxy = LIMITS.into_iter().fold(Proxy::new().with_efa(), limited);
    let card = Card::default();
    let memory = Memory::new(&card);
    let (mut clients, mut queues) = ([None, None], [None, None]);

    let mut script = Script(bytes.iter());
    while script.0.len() > 0 {
        let which = usize::from(script.below(2));
        match (script.below(32), &mut clients[which]) {
            (0, client) => *client = None,
            (1, _) => queues[which] = None,
            (2, Some(Client { file, .. })) => queues[which] = file.mmap(libc::MAP_SHARED).ok(),
            (_, Some(client)) => script.step(client, &card),
            (_, client) if proxy.used(Limit::Files) < LIMITS[0].1 => {
                let driver = [RXE, EFA][which];
                *client = Some(Client::open(&proxy, &card, driver, &memory, BASE));
            }
            _ => {}
        }
        assert!(
            LIMITS
                .iter()
                .all(|&(limit, most)| proxy.used(limit) <= most)
        );
    }
    drop((clients, queues));

    let mut state = card.state();
    // A pin that stays for ever keeps the card, whose descriptors would add up over many scripts.
    state.event_files.clear();
    if !state.failed_a_destroy {
        assert!(state.objects.is_empty() && state.pins.as_ref().unwrap().is_empty());
        assert_eq!(LIMITS.map(|(limit, _)| proxy.used(limit)), [0; 3]);
    }
    assert_eq!(proxy.used(Limit::Files) + proxy.used(Limit::Objects), 0);
    state.requests
}
