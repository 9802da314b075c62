//! Makes system calls out of any bytes, many of them with bad pointers, lengths and flags.
//!
//! The fuzz target runs them, and a test compares what they do with Linux. So they stay clear of
//! what `docs/protocol.md` lists as departures.

use libc::c_long;
use pinfork_nldev::{Command, Header, Writer};

use crate::arena::{Arena, START};

/// The arena must have this many writable bytes.
pub const ROOM: u64 = 24 << 10;
const KERNEL_ADDRESS: u64 = 0xffff_8880_0000_0000;

#[derive(Debug)]
pub struct RawCall {
    pub number: c_long,
    /// All but the descriptor.
    pub arguments: [u64; 5],
}

pub struct Wild<'a, I> {
    pub choices: I,
    pub arena: &'a Arena,
    /// The process, user and group that may send credentials.
    pub credentials: [u32; 3],
}

/// An `int` in a register.
fn int(value: i32) -> u64 {
    i64::from(value).cast_unsigned()
}

impl<I: Iterator<Item = u8>> Wild<'_, I> {
    fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[usize::from(self.choices.next().unwrap_or(0)) % among.len()]
    }

    /// `good`, seven times in eight.
    fn mostly<T: Copy>(&mut self, good: T, odd: &[T]) -> T {
        match self.choices.next().unwrap_or(0) % 8 {
            7 => self.pick(odd),
            _ => good,
        }
    }

    fn pointer(&mut self, good: u64) -> u64 {
        let (read_only, end) = (self.arena.read_only(), self.arena.end());
        let odd = [0, START - 8, read_only, end, KERNEL_ADDRESS, u64::MAX - 3];
        self.mostly(good, &odd)
    }

    /// A pointer to data, which may also run off the end of what can be written or read.
    fn data_pointer(&mut self, good: u64) -> u64 {
        let good = self.mostly(
            good,
            &[good, self.arena.read_only() - 8, self.arena.end() - 8],
        );
        self.pointer(good)
    }

    fn size(&mut self, good: u64) -> u64 {
        let odd = [
            0,
            1,
            15,
            1 << 20,
            1 << 31,
            1 << 40,
            1 << 62,
            1 << 63,
            u64::MAX,
        ];
        self.mostly(good, &odd)
    }

    fn socklen(&mut self, good: u64) -> u64 {
        let odd = [
            0,
            1,
            2,
            3,
            4,
            8,
            11,
            13,
            128,
            129,
            1 << 20,
            int(-1),
            1 << 32 | good,
        ];
        self.mostly(good, &odd)
    }

    fn socklen_pointer(&mut self, good: u64) -> u64 {
        let len = self.socklen(good);
        self.pointer(self.arena.put_words(&[len]))
    }

    fn flags(&mut self) -> u64 {
        let usual = self.pick(&[
            0,
            libc::MSG_DONTWAIT,
            libc::MSG_DONTWAIT,
            libc::MSG_WAITFORONE,
        ]);
        let odd = [
            libc::MSG_OOB,
            libc::MSG_ERRQUEUE,
            libc::MSG_CMSG_CLOEXEC,
            libc::MSG_MORE,
            i32::MIN,
        ];
        let more = self.pick(&[0, 0, 0, libc::MSG_PEEK, libc::MSG_TRUNC]);
        int(usual | more | self.mostly(0, &odd))
    }

    /// Requests to send, or room to receive.
    fn data(&mut self, sends: bool) -> [u64; 2] {
        if !sends {
            let len = self.pick(&[256, 256, 48, 20, 0]);
            return [self.arena.reserve(len), len];
        }
        let command = self.pick(&[Command::SYS_GET, Command::SYS_GET, Command::GET]);
        let flags = self.pick(&[0, 0, Header::NLM_F_ACK, Header::NLM_F_DUMP]);
        let mut requests = Vec::new();
        for sequence in 0..self.pick(&[1, 1, 2, 9]) {
            let header = Header::request(command, flags, sequence);
            Writer::message(&mut requests, header, |_| {}).unwrap();
        }
        [self.arena.put(&requests), requests.len() as u64]
    }

    fn buffer(&mut self, [address, len]: [u64; 2]) -> [u64; 2] {
        [self.data_pointer(address), self.size(len)]
    }

    fn vector(&mut self, sends: bool) -> [u64; 2] {
        let [address, len] = self.data(sends);
        let cuts = self.pick(&[
            &[][..],
            &[],
            &[5],
            &[0, 7, 7, 16],
            &[1, 2, 3, 4, 5, 6, 7, 8, 9],
        ]);
        let mut edges: Vec<u64> = cuts.iter().map(|&cut| len.min(cut)).collect();
        edges.push(len);
        let mut start = 0;
        let mut words = Vec::new();
        for end in edges {
            let good = [address + start, end - std::mem::replace(&mut start, end)];
            let odd = self.buffer(good);
            words.extend(self.pick(&[good, odd]));
        }
        let count = words.len() as u64 / 2;
        let count = self.mostly(count, &[0, 1024, 1025, 1 << 32 | count, u64::MAX]);
        // There is room for one such vector.
        if count == 1024 && self.arena.reserve(0) < START + 4096 {
            words.resize(2048, 0);
        }
        [self.pointer(self.arena.put_words(&words)), count]
    }

    fn address(&mut self) -> [u64; 2] {
        let family = self.mostly(16, &[0, 2]);
        let (port, groups) = (self.mostly(0, &[0x7000_0000]), self.mostly(0, &[1, 8]));
        let address = self.arena.put_words(&[family | port << 32, groups]);
        [self.data_pointer(address), self.socklen(12)]
    }

    fn control_to_send(&mut self) -> [u64; 2] {
        let [pid, user, group] = self.credentials.map(u64::from);
        let (pid, user) = (
            self.mostly(pid, &[1]),
            self.mostly(user, &[u32::MAX.into()]),
        );
        let (len, level) = (
            self.mostly(28, &[0, 15, 16, 27, 33, u64::MAX]),
            self.mostly(1, &[270]),
        );
        let kind = self.mostly(2, &[1, 99]);
        let message = [len, level | kind << 32, pid | user << 32, group, 0, 0];
        let room = self.mostly(
            32,
            &[8, 16, 28, 47, 48, 128 << 10, (128 << 10) - 1, 1 << 31],
        );
        [self.pointer(self.arena.put_words(&message)), room]
    }

    /// A `mmsghdr`, which starts with a `msghdr`.
    fn header(&mut self, sends: bool) -> [u64; 8] {
        let (name, control) = if sends {
            (self.address(), self.control_to_send())
        } else {
            let name = [self.data_pointer(self.arena.reserve(16)), self.socklen(12)];
            let room = self.mostly(64, &[0, 15, 16, 18, 20, 24, 41, 52, u64::MAX]);
            (name, [self.pointer(self.arena.reserve(64)), room])
        };
        let [name, name_len] = self.pick(&[[0, name[1]], name]);
        let [control, control_len] = self.pick(&[[0, 0], control]);
        let [vector, count] = self.vector(sends);
        [
            name,
            name_len,
            vector,
            count,
            control,
            control_len,
            u64::MAX,
            u64::MAX,
        ]
    }

    fn option(&mut self) -> [u64; 2] {
        let socket = [1, 3, 4, 7, 8, 13, 16, 17, 20, 21, 28, 47, 999].map(|name| [1, name]);
        let netlink = [1, 2, 3, 3, 5, 9, 10, 11, 999].map(|name| [270, name]);
        let option = self.pick(&[socket.as_slice(), &netlink].concat());
        self.mostly(option, &[[0, 1], [6, 1]])
    }

    /// Makes the next call, and writes what it points to into the arena.
    pub fn call(&mut self) -> RawCall {
        let sends = self.pick(&[true, false, false]);
        let either = |send, receive| if sends { send } else { receive };
        let (number, given) = match self.choices.next().unwrap_or(0) % 16 {
            0 => {
                let data = self.data(sends);
                (
                    either(libc::SYS_write, libc::SYS_read),
                    self.buffer(data).to_vec(),
                )
            }
            1 => (
                either(libc::SYS_writev, libc::SYS_readv),
                self.vector(sends).to_vec(),
            ),
            2 => {
                let position = self.mostly(u64::MAX, &[0, 1, int(-2)]);
                let flags = self.pick(&[0, 1, 8, 8, 0x10, 0x30, 0x40, 0x70, 0x8000]);
                let given = [&self.vector(sends)[..], &[position, 0, flags]].concat();
                (either(libc::SYS_pwritev2, libc::SYS_preadv2), given)
            }
            3 | 4 => {
                let peer = match sends {
                    true => self.address(),
                    false => [
                        self.data_pointer(self.arena.reserve(16)),
                        self.socklen_pointer(12),
                    ],
                };
                let (data, peer) = (self.data(sends), self.pick(&[[0, peer[1]], peer]));
                let given = [&self.buffer(data)[..], &[self.flags()], &peer].concat();
                (either(libc::SYS_sendto, libc::SYS_recvfrom), given)
            }
            5..=7 => {
                let header = self.header(sends);
                let given = vec![self.pointer(self.arena.put_words(&header)), self.flags()];
                (either(libc::SYS_sendmsg, libc::SYS_recvmsg), given)
            }
            8 | 9 => {
                let headers = [(); 3].map(|()| self.header(sends));
                let headers = self.pointer(self.arena.put_words(headers.as_flattened()));
                let count = self.pick(&[3, 3, 2, 1, 0, 4, 1 << 32 | 2]);
                let timeout = self.pick(&[[0, 0], [1000, 0], [0, 1_000_000_000], [u64::MAX, 0]]);
                let timeout = self.pointer(self.arena.put_words(&timeout));
                let given = vec![headers, count, self.flags(), self.pick(&[0, 0, timeout])];
                (either(libc::SYS_sendmmsg, libc::SYS_recvmmsg), given)
            }
            10 | 11 => {
                let value = [
                    self.pick(&[1, 1, 0, 4, 33, 4000]),
                    self.pick(&[0, 0, 5000, 1 << 30]),
                ];
                let (value, len) = (self.arena.put_words(&value), self.pick(&[4, 4, 8, 16]));
                let given = [self.option(), [self.data_pointer(value), self.socklen(len)]];
                (libc::SYS_setsockopt, given.concat())
            }
            12 => {
                let (value, len) = (self.arena.reserve(16), self.pick(&[4, 4, 12, 16]));
                let given = [
                    self.option(),
                    [self.data_pointer(value), self.socklen_pointer(len)],
                ];
                (libc::SYS_getsockopt, given.concat())
            }
            13 if sends => {
                let number = self.pick(&[libc::SYS_bind, libc::SYS_connect]);
                (number, self.address().to_vec())
            }
            13 => {
                let given = vec![
                    self.data_pointer(self.arena.reserve(16)),
                    self.socklen_pointer(12),
                ];
                (
                    self.pick(&[libc::SYS_getsockname, libc::SYS_getpeername]),
                    given,
                )
            }
            14 if sends => {
                let flags = [
                    0,
                    libc::O_NONBLOCK,
                    libc::O_DIRECT,
                    !libc::O_DIRECT,
                    libc::O_APPEND,
                ];
                let command = self.pick(&[libc::F_GETFL, libc::F_SETFL]);
                (libc::SYS_fcntl, vec![int(command), int(self.pick(&flags))])
            }
            14 => {
                let requests = [
                    libc::FIONBIO,
                    libc::FIOASYNC,
                    libc::FIONREAD,
                    libc::TIOCOUTQ,
                    libc::TCGETS,
                ];
                let value = self.arena.put_words(&[self.pick(&[0, 1])]);
                (
                    libc::SYS_ioctl,
                    vec![self.pick(&requests), self.pointer(value)],
                )
            }
            _ => {
                let refused = [
                    libc::SYS_listen,
                    libc::SYS_accept,
                    libc::SYS_accept4,
                    libc::SYS_shutdown,
                    libc::SYS_lseek,
                    libc::SYS_pread64,
                    libc::SYS_pwrite64,
                    libc::SYS_preadv,
                    libc::SYS_pwritev,
                    libc::SYS_fsync,
                    libc::SYS_fdatasync,
                    libc::SYS_ftruncate,
                ];
                let given = [(); 3].map(|()| self.pick(&[0, 1, 4, 5, 0o4000, u64::MAX]));
                (self.pick(&refused), given.to_vec())
            }
        };
        let arguments = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
        RawCall { number, arguments }
    }
}
