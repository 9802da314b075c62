//! Plays any bytes as a guest: a device of each driver, requests that are nearly right, and a driver that fails.

use std::slice;

use pinfork_provider::{Errno, GuestMemory};
use pinfork_uverbs::{Limit, Proxy};
use zerocopy::IntoBytes;

use crate::card::{Card, Mood};
use crate::client::{By, Client, Command, attribute, command, handle, region};
use crate::guest::{BASE, DMA_BUF_DESCRIPTOR, FIRST_DESCRIPTOR, Memory, READ_ONLY};
use crate::names::*;
use crate::queues::WAYS;
use crate::structures::*;
use crate::{EFA, MLX5, RXE};

const DRIVERS: [u32; 3] = [RXE, EFA, MLX5];

const LIMITS: [(Limit, u64); 5] = [
    (Limit::Files, 8),
    (Limit::Objects, 12),
    (Limit::PinnedBytes, 24 * 4096),
    (Limit::QueueBytes, 64 * 4096),
    (Limit::DmaBufBytes, 8 * 4096),
];

struct Script<'a>(slice::Iter<'a, u8>);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.next().copied().unwrap_or(0)
    }

    fn below(&mut self, limit: u8) -> u8 {
        self.byte() % limit
    }

    fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    /// Anywhere in the guest's memory, or just past it.
    fn address(&mut self) -> u64 {
        BASE + u64::from(self.below(17)) * 4096 + u64::from(self.byte()) * u64::from(self.below(17))
    }

    /// A handle, a descriptor of the guest's or of the host's, or flags.
    fn half(&mut self) -> u32 {
        match self.below(6) {
            0 | 1 => self.below(8).into(),
            2 => self
                .one_of(&[DMA_BUF_DESCRIPTOR, FIRST_DESCRIPTOR, FIRST_DESCRIPTOR + 1])
                .cast_unsigned(),
            3 => 1 << self.below(32),
            4 => u32::MAX,
            _ => 0,
        }
    }

    fn word(&mut self) -> u64 {
        match self.below(8) {
            0..3 => self.address(),
            3 | 4 => self.half().into(),
            5 => parse([self.half(), self.half()].as_bytes()),
            6 => u64::from_ne_bytes([(); 8].map(|()| self.byte())),
            _ => 0,
        }
    }

    /// Zeros with a few other words among them, since most bytes must be zero to get far.
    fn structure(&mut self, longest: u8) -> Vec<u8> {
        let len = usize::from(self.below(longest / 4 + 1)) * 4;
        let mut fields = [0_u64; 16];
        for _ in 0..self.below(4) {
            fields[usize::from(self.byte()) % len.div_ceil(8).max(1)] = self.word();
        }
        fields.as_bytes()[..len].to_vec()
    }

    fn id(&mut self, limit: u8) -> u16 {
        match self.below(8) {
            0 => DRIVER + u16::from(self.below(10)),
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
        let mut attributes = vec![handle(
            self.one_of(&[destroy_cq::HANDLE, destroy_uar::HANDLE]),
            self.half(),
        )];
        attributes.truncate(self.below(4).into());
        attributes.extend((0..self.below(4)).map(|_| self.attribute()));
        let _ = client.method(id, &attributes);
    }

    fn command(&mut self, client: &mut Client<'_, Memory>) {
        let extended = if self.below(4) == 0 { cmd::EXTENDED } else { 0 };
        let command = Command {
            number: extended | u32::from(self.below(64)),
            input: &self.structure(128),
            driver_input: &self.structure(64),
            output: [0, 4, 32, 304][usize::from(self.below(4))],
            driver_output: self.below(80).into(),
        };
        let _ = client.command(&command);
    }

    /// Mostly a size that fits in the guest's memory.
    fn count(&mut self) -> u32 {
        match self.below(8) {
            0 => self.half(),
            _ => self.below(40).into(),
        }
    }

    /// `data`, now and then cut short or with one byte changed.
    fn nearly(&mut self, data: &[u8]) -> Vec<u8> {
        let mut data = data.to_vec();
        let at = usize::from(self.byte()) % data.len().max(1);
        match self.below(8) {
            0 => data.truncate(at),
            1 if at < data.len() => data[at] = self.byte(),
            _ => {}
        }
        data
    }

    /// Creates or resizes a queue, with the private data of the client's driver.
    fn queue(&mut self, client: &mut Client<'_, Memory>) -> Result<u32, Errno> {
        let (way, count) = (self.one_of(&WAYS), self.count());
        let (buffer, doorbell) = (self.address(), self.address() & !7);
        let cqe_size = self.one_of(&[64_u16, 128]);
        let driver = client.driver;
        let private = |script: &mut Self, efa: &[u8], mlx5: &[u8]| match driver {
            EFA => script.nearly(efa),
            MLX5 => script.nearly(mlx5),
            _ => Vec::new(),
        };
        match self.below(5) {
            0 => {
                let efa = EfaCq {
                    entry_size: 32,
                    sub_cqs: 2,
                    ..zeros()
                };
                let mlx5 = Mlx5Cq {
                    buffer,
                    doorbell,
                    cqe_size: cqe_size.into(),
                    ..zeros()
                };
                client.create_cq(way, count, &private(self, efa.as_bytes(), mlx5.as_bytes()))
            }
            1 => {
                let mlx5 = Mlx5Resize {
                    buffer,
                    cqe_size,
                    ..zeros()
                };
                let private = private(self, &[], mlx5.as_bytes());
                client
                    .resize_cq(self.below(8).into(), count, &private)
                    .map(|()| 0)
            }
            2 => {
                let mlx5 = Mlx5Srq {
                    buffer,
                    doorbell,
                    ..zeros()
                };
                client.create_srq(
                    way,
                    count,
                    self.count(),
                    &private(self, &[], mlx5.as_bytes()),
                )
            }
            3 => {
                let srq = self.below(8).into();
                let change = ModifySrq {
                    srq,
                    attr_mask: self.half(),
                    max_wr: count,
                    ..zeros()
                };
                client.queue_by_command(cmd::MODIFY_SRQ, change.as_bytes(), buffer.as_bytes())
            }
            _ => {
                let (kind, flags) = self.one_of(&[
                    (qp_type::RC, 0),
                    (qp_type::UD, 0),
                    (qp_type::DRIVER, MLX5_DCT),
                    (qp_type::DRIVER, MLX5_DCI),
                    (qp_type::RAW_PACKET, 0),
                ]);
                let efa = EfaQp {
                    rq_ring_size: count << 10,
                    ..zeros()
                };
                let (sq_count, rq_count) = (count, self.count());
                let rq_shift = self.below(13).into();
                let mlx5 = Mlx5Qp {
                    buffer,
                    doorbell,
                    sq_count,
                    rq_count,
                    rq_shift,
                    flags,
                    ..zeros()
                };
                let capacity = parse([(); 5].map(|()| self.count()).as_bytes());
                let qp = ExCreateQp {
                    kind,
                    capacity,
                    is_srq: self.below(2),
                    ..zeros()
                };
                let qp = parse(&self.nearly(qp.as_bytes()));
                client.create_qp(way, qp, &private(self, efa.as_bytes(), mlx5.as_bytes()))
            }
        }
    }

    /// Destroys a queue, or changes a queue pair.
    fn change(&mut self, client: &mut Client<'_, Memory>) -> Result<(), Errno> {
        let queue = self.below(8).into();
        match self.below(4) {
            0 => {
                let number = self.one_of(&[cmd::ATTACH_MCAST, cmd::DETACH_MCAST]);
                client.multicast(number, queue, self.below(3).into())
            }
            1 => {
                let change = ModifyQp {
                    attr_mask: self.half(),
                    qkey: self.half(),
                    ..zeros()
                };
                let number = self.one_of(&[cmd::MODIFY_QP, cmd::EX_MODIFY_QP]);
                client
                    .command(&command(number, change.as_bytes()))
                    .map(drop)
            }
            _ => {
                let number = self.one_of(&[cmd::DESTROY_CQ, cmd::DESTROY_QP, cmd::DESTROY_SRQ]);
                client.destroy_queue(number, queue)
            }
        }
    }

    fn register(&mut self, client: &mut Client<'_, Memory>) -> Result<u32, Errno> {
        let len = u64::from(self.byte()) * u64::from(self.byte());
        let region = region(self.address(), len, self.half());
        match self.below(4) {
            0 => client.register_by_method(region),
            1 => {
                let method = self.one_of(&[reg_mr::METHOD, reg_dmabuf_mr::METHOD]);
                let other = self.half().cast_signed();
                client.register_dma_buf(method, self.one_of(&[DMA_BUF_DESCRIPTOR, other]), len)
            }
            _ => client.create(cmd::REG_MR, region.as_bytes()),
        }
    }

    fn step(&mut self, client: &mut Client<'_, Memory>, card: &Card) {
        client.by = [By::Ioctl, By::Write][usize::from(self.below(2))];
        client.output = match self.below(16) {
            0 => READ_ONLY - u64::from(self.below(8)),
            _ => BASE + 8192,
        };
        match self.below(23) {
            0..3 => self.method(client),
            3..7 => self.command(client),
            7 | 8 => drop(self.register(client)),
            9 => drop(client.deregister(self.half())),
            10 => {
                let [mr, flags, access] = [(); 3].map(|()| self.half());
                let [start, length, iova] = [(); 3].map(|()| self.word());
                let change = ReregMr {
                    mr,
                    flags,
                    start,
                    length,
                    iova,
                    access,
                    ..zeros()
                };
                let _ = client.create(cmd::REREG_MR, change.as_bytes());
            }
            11 => drop(
                client.create_plain(self.one_of(&[cmd::CREATE_COMP_CHANNEL, cmd::GET_CONTEXT])),
            ),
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
            15..20 => drop(self.queue(client)),
            20 | 21 => drop(self.change(client)),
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
/// region or queue, if a privilege or a limit is passed, or if anything is left at the end. Returns how many
/// requests reached the driver.
pub fn play(bytes: &[u8]) -> usize {
    let limited = |proxy: Proxy, (limit, value)| proxy.with_limit(limit, value);
    let proxy = LIMITS.into_iter().fold(Proxy::new(), limited);
    let card = Card::default();
    let memory = Memory::new(&card);
    let (mut clients, mut queues) = ([None, None, None], [None, None, None]);

    let mut script = Script(bytes.iter());
    while script.0.len() > 0 {
        let which = usize::from(script.below(3));
        match (script.below(32), &mut clients[which]) {
            (0, client) => *client = None,
            (1, _) => queues[which] = None,
            (2, Some(Client { file, .. })) => {
                let offset = u64::from(script.byte()) << 12;
                queues[which] = file.mmap(libc::MAP_SHARED, offset).ok();
            }
            (_, Some(client)) => script.step(client, &card),
            (_, client) if proxy.used(Limit::Files) < LIMITS[0].1 => {
                let driver = DRIVERS[which];
                *client = Some(Client::open(&proxy, &card, driver, &memory, BASE));
            }
            _ => {}
        }
        assert!(
            LIMITS
                .iter()
                .all(|&(limit, most)| proxy.used(limit) <= most)
        );
        let state = card.state();
        let allocated: u64 = state
            .objects
            .values()
            .map(|object| object.kernel_bytes)
            .sum();
        assert!(state.failed_a_destroy || allocated <= proxy.used(Limit::QueueBytes));
        assert!(!state.has_controlled_qkey);
    }
    drop((clients, queues));

    let mut state = card.state();
    // A pin that stays for ever keeps the card, whose descriptors would add up over many scripts.
    state.event_files.clear();
    if !state.failed_a_destroy {
        assert!(state.objects.is_empty() && state.pins.as_ref().unwrap().is_empty());
        assert_eq!(
            LIMITS.map(|(limit, _)| proxy.used(limit)),
            [0; LIMITS.len()]
        );
    }
    assert_eq!(proxy.used(Limit::Files) + proxy.used(Limit::Objects), 0);
    state.requests
}
