//! The options of level `SOL_SOCKET`, after Linux's `net/core/sock.c`, for a process without
//! capabilities. Most do nothing on a netlink socket but are kept and read back.

use core::time::Duration;

use pinfork_nldev::NETLINK_RDMA;

use super::Socket;
use super::address::AF_NETLINK;
use super::options::{DEFAULT_BUFFER, Options};
use crate::Errno;

const SO_DEBUG: i32 = 1;
const SO_REUSEADDR: i32 = 2;
const SO_TYPE: i32 = 3;
const SO_ERROR: i32 = 4;
const SO_DONTROUTE: i32 = 5;
const SO_BROADCAST: i32 = 6;
const SO_SNDBUF: i32 = 7;
const SO_RCVBUF: i32 = 8;
const SO_KEEPALIVE: i32 = 9;
const SO_OOBINLINE: i32 = 10;
const SO_NO_CHECK: i32 = 11;
const SO_PRIORITY: i32 = 12;
const SO_LINGER: i32 = 13;
const SO_BSDCOMPAT: i32 = 14;
const SO_REUSEPORT: i32 = 15;
const SO_PASSCRED: i32 = 16;
const SO_PEERCRED: i32 = 17;
const SO_RCVLOWAT: i32 = 18;
const SO_SNDLOWAT: i32 = 19;
const SO_RCVTIMEO: i32 = 20;
const SO_SNDTIMEO: i32 = 21;
const SO_BINDTODEVICE: i32 = 25;
const SO_ATTACH_FILTER: i32 = 26;
const SO_DETACH_FILTER: i32 = 27;
const SO_PEERNAME: i32 = 28;
const SO_TIMESTAMP: i32 = 29;
const SO_ACCEPTCONN: i32 = 30;
const SO_SNDBUFFORCE: i32 = 32;
const SO_RCVBUFFORCE: i32 = 33;
const SO_PASSSEC: i32 = 34;
const SO_TIMESTAMPNS: i32 = 35;
const SO_MARK: i32 = 36;
const SO_TIMESTAMPING: i32 = 37;
const SO_PROTOCOL: i32 = 38;
const SO_DOMAIN: i32 = 39;
const SO_RXQ_OVFL: i32 = 40;
const SO_WIFI_STATUS: i32 = 41;
const SO_PEEK_OFF: i32 = 42;
const SO_NOFCS: i32 = 43;
const SO_LOCK_FILTER: i32 = 44;
const SO_SELECT_ERR_QUEUE: i32 = 45;
const SO_BUSY_POLL: i32 = 46;
const SO_MAX_PACING_RATE: i32 = 47;
const SO_BPF_EXTENSIONS: i32 = 48;
const SO_INCOMING_CPU: i32 = 49;
const SO_ATTACH_BPF: i32 = 50;
const SO_ATTACH_REUSEPORT_CBPF: i32 = 51;
const SO_ATTACH_REUSEPORT_EBPF: i32 = 52;
const SO_CNX_ADVICE: i32 = 53;
const SO_MEMINFO: i32 = 55;
const SO_INCOMING_NAPI_ID: i32 = 56;
const SO_PEERGROUPS: i32 = 59;
const SO_ZEROCOPY: i32 = 60;
const SO_TXTIME: i32 = 61;
const SO_BINDTOIFINDEX: i32 = 62;
const SO_TIMESTAMP_NEW: i32 = 63;
const SO_TIMESTAMPNS_NEW: i32 = 64;
const SO_TIMESTAMPING_NEW: i32 = 65;
const SO_RCVTIMEO_NEW: i32 = 66;
const SO_SNDTIMEO_NEW: i32 = 67;
const SO_DETACH_REUSEPORT_BPF: i32 = 68;
const SO_PREFER_BUSY_POLL: i32 = 69;
const SO_BUSY_POLL_BUDGET: i32 = 70;
const SO_BUF_LOCK: i32 = 72;
const SO_RESERVE_MEM: i32 = 73;
const SO_TXREHASH: i32 = 74;
const SO_RCVMARK: i32 = 75;
const SO_PASSPIDFD: i32 = 76;
const SO_PEERPIDFD: i32 = 77;
const SO_DEVMEM_DONTNEED: i32 = 80;

const MAX_INTERFACE_NAME: usize = 15;
const MIN_RECEIVE_BUFFER: u32 = 2304;
const MIN_SEND_BUFFER: u32 = 4608;
const SEND_BUFFER_LOCK: i32 = 1;
const RECEIVE_BUFFER_LOCK: i32 = 2;
/// Linux keeps times in ticks, 250 a second on Debian, and rounds up to one.
const HZ: u64 = 250;
/// What reads back after a negative time: the most ticks there are, in seconds, cut to an `int`.
const ENDLESS_LINGER: i32 = (((u64::MAX / 2 / HZ) & 0xffff_ffff) as u32).cast_signed();
const TICK_MICROSECONDS: u64 = 1_000_000 / HZ;

/// The options that are an `int` and read back as they were stored, with their first values.
const INTEGERS: [(i32, i32); 23] = [
    (SO_PASSCRED, 0),
    (SO_REUSEADDR, 0),
    (SO_DONTROUTE, 0),
    (SO_BROADCAST, 0),
    (SO_KEEPALIVE, 0),
    (SO_OOBINLINE, 0),
    (SO_NO_CHECK, 0),
    (SO_PRIORITY, 0),
    (SO_RCVLOWAT, 1),
    (SO_PASSSEC, 0),
    (SO_RXQ_OVFL, 0),
    (SO_WIFI_STATUS, 0),
    (SO_NOFCS, 0),
    (SO_LOCK_FILTER, 0),
    (SO_SELECT_ERR_QUEUE, 0),
    (SO_BUSY_POLL, 0),
    (SO_BPF_EXTENSIONS, 64),
    (SO_INCOMING_CPU, -1),
    (SO_BINDTOIFINDEX, 0),
    (SO_BUF_LOCK, 0),
    (SO_TXREHASH, 0),
    (SO_RCVMARK, 0),
    (SO_PASSPIDFD, 0),
];

/// The options that change nothing in the socket itself.
#[derive(Debug)]
pub(super) struct Kept {
    /// In the order of [`INTEGERS`].
    integers: [i32; INTEGERS.len()],
    linger: [i32; 2],
    send_timeout: Option<Duration>,
    pacing_rate: u64,
    /// Which of the four `SO_TIMESTAMP` options is on.
    timestamp: Option<i32>,
}

impl Kept {
    pub(super) fn new() -> Self {
        Self {
            integers: INTEGERS.map(|(_, first)| first),
            linger: [0; 2],
            send_timeout: None,
            pacing_rate: u64::MAX,
            timestamp: None,
        }
    }

    #[inline]
    fn get(&self, name: i32) -> Option<i32> {
        Some(self.integers[INTEGERS.iter().position(|entry| entry.0 == name)?])
    }

    fn set(&mut self, name: i32, value: i32) {
        if let Some(at) = INTEGERS.iter().position(|entry| entry.0 == name) {
            self.integers[at] = value;
        }
    }

    fn lock_buffer(&mut self, which: i32) {
        self.set(SO_BUF_LOCK, self.get(SO_BUF_LOCK).unwrap_or(0) | which);
    }
}

impl Options {
    #[inline]
    pub(super) fn passes_credentials(&self) -> bool {
        self.kept.get(SO_PASSCRED) == Some(1)
    }

    pub(super) fn selects_error_queue(&self) -> bool {
        self.kept.get(SO_SELECT_ERR_QUEUE) == Some(1)
    }
}

/// Linux reads an `int` first, and then the whole value if that is longer and all there.
pub(super) fn bytes_read(name: i32, len: usize) -> usize {
    let whole = match name {
        SO_BINDTODEVICE => return len.min(MAX_INTERFACE_NAME),
        SO_RCVTIMEO | SO_RCVTIMEO_NEW | SO_SNDTIMEO | SO_SNDTIMEO_NEW => 16,
        SO_LINGER | SO_MAX_PACING_RATE => 8,
        _ => 4,
    };
    let fitting = [whole, 4].into_iter().find(|&size| size <= len);
    fitting.unwrap_or(0)
}

impl Socket {
    pub(super) fn set_socket_option(&mut self, name: i32, bytes: &[u8]) -> Result<(), Errno> {
        if name == SO_BINDTODEVICE {
            // We know no network interface, and no name unbinds.
            return match bytes.first() {
                Some(1..) => Err(Errno::ENODEV),
                _ => self.set_socket_option(SO_BINDTOIFINDEX, &[0; 4]),
            };
        }
        let value = i32::from_ne_bytes(*bytes.first_chunk().ok_or(Errno::EINVAL)?);
        let on = value != 0;
        let buffer = 2 * value.cast_unsigned().min(DEFAULT_BUFFER);
        let kept = &mut self.options.kept;
        let was_on = kept.get(name).is_some_and(|old| old != 0);
        let is_locked = kept.get(SO_LOCK_FILTER) == Some(1);
        match name {
            SO_SNDBUF => {
                self.options.send_buffer = buffer.max(MIN_SEND_BUFFER);
                kept.lock_buffer(SEND_BUFFER_LOCK);
            }
            SO_RCVBUF => {
                self.queue.limit = buffer.max(MIN_RECEIVE_BUFFER);
                kept.lock_buffer(RECEIVE_BUFFER_LOCK);
            }
            SO_RCVTIMEO | SO_RCVTIMEO_NEW => self.options.receive_timeout = decode_timeout(bytes)?,
            SO_SNDTIMEO | SO_SNDTIMEO_NEW => kept.send_timeout = decode_timeout(bytes)?,
            SO_LINGER => {
                let seconds = bytes.as_chunks().0.get(1).ok_or(Errno::EINVAL)?;
                kept.linger[0] = on.into();
                if on {
                    kept.linger[1] = match i32::from_ne_bytes(*seconds) {
                        seconds @ 0.. => seconds,
                        _ => ENDLESS_LINGER,
                    };
                }
            }
            SO_MAX_PACING_RATE => {
                kept.pacing_rate = match (bytes.first_chunk(), value) {
                    (Some(long), _) => u64::from_ne_bytes(*long),
                    (None, -1) => u64::MAX,
                    (None, _) => value.cast_unsigned().into(),
                };
            }
            SO_TIMESTAMP | SO_TIMESTAMPNS | SO_TIMESTAMP_NEW | SO_TIMESTAMPNS_NEW => {
                kept.timestamp = on.then_some(name);
            }

            SO_SNDBUFFORCE | SO_RCVBUFFORCE | SO_MARK => return Err(Errno::EPERM),
            SO_PRIORITY if !(0..=6).contains(&value) => return Err(Errno::EPERM),
            SO_LOCK_FILTER if was_on && !on => return Err(Errno::EPERM),
            SO_BINDTOIFINDEX if was_on => return Err(Errno::EPERM),
            SO_PREFER_BUSY_POLL if on => return Err(Errno::EPERM),
            SO_BUSY_POLL_BUDGET if value > 0 => return Err(Errno::EPERM),
            SO_DETACH_FILTER | SO_DETACH_REUSEPORT_BPF if is_locked => return Err(Errno::EPERM),
            SO_DETACH_FILTER => return Err(Errno::ENOENT),
            SO_DEBUG if on => return Err(Errno::EACCES),
            SO_BUSY_POLL | SO_BUSY_POLL_BUDGET | SO_BINDTOIFINDEX if value < 0 => {
                return Err(Errno::EINVAL);
            }
            SO_BUF_LOCK if !(0..=3).contains(&value) => return Err(Errno::EINVAL),
            SO_TXREHASH if !(-1..=1).contains(&value) => return Err(Errno::EINVAL),
            SO_RESERVE_MEM if !(0..=1 << 30).contains(&value) => return Err(Errno::EINVAL),
            SO_DETACH_REUSEPORT_BPF => return Err(Errno::EINVAL),
            SO_REUSEPORT if on => return Err(Errno::EOPNOTSUPP),
            SO_PEEK_OFF | SO_ZEROCOPY | SO_RESERVE_MEM => return Err(Errno::EOPNOTSUPP),
            SO_DEVMEM_DONTNEED => return Err(Errno::EBADF),
            // Departure: these take pointers, descriptors or a clock, and we have none of them.
            SO_ATTACH_FILTER
            | SO_ATTACH_BPF
            | SO_ATTACH_REUSEPORT_CBPF
            | SO_ATTACH_REUSEPORT_EBPF
            | SO_TXTIME => return Err(Errno::EINVAL),
            SO_TIMESTAMPING | SO_TIMESTAMPING_NEW if on => return Err(Errno::EINVAL),

            SO_DEBUG | SO_BSDCOMPAT | SO_REUSEPORT | SO_CNX_ADVICE | SO_PREFER_BUSY_POLL
            | SO_BUSY_POLL_BUDGET | SO_TIMESTAMPING | SO_TIMESTAMPING_NEW => {}
            SO_RCVLOWAT if value < 0 => kept.set(name, i32::MAX),
            SO_RCVLOWAT => kept.set(name, value.max(1)),
            SO_PRIORITY | SO_BUSY_POLL | SO_INCOMING_CPU | SO_BINDTOIFINDEX | SO_BUF_LOCK => {
                kept.set(name, value);
            }
            _ if name != SO_BPF_EXTENSIONS && kept.get(name).is_some() => kept.set(name, on.into()),
            _ => return Err(Errno::ENOPROTOOPT),
        }
        Ok(())
    }

    pub(super) fn get_socket_option(&mut self, name: i32, out: &mut [u8]) -> Result<usize, Errno> {
        let kept = &self.options.kept;
        let stamps = |options: &[i32]| kept.timestamp.is_some_and(|on| options.contains(&on));
        let value = match name {
            SO_TYPE => self.options.socket_type,
            SO_PROTOCOL => NETLINK_RDMA,
            SO_DOMAIN => AF_NETLINK.into(),
            SO_ERROR => self.queue.error.take().map_or(0, Errno::raw),
            SO_SNDBUF => self.options.send_buffer.cast_signed(),
            SO_RCVBUF => self.queue.limit.cast_signed(),
            SO_SNDLOWAT => 1,
            SO_TIMESTAMP_NEW => stamps(&[name, SO_TIMESTAMPNS_NEW]).into(),
            SO_TIMESTAMP | SO_TIMESTAMPNS | SO_TIMESTAMPNS_NEW => stamps(&[name]).into(),
            SO_DEBUG | SO_BSDCOMPAT | SO_REUSEPORT | SO_ACCEPTCONN | SO_MARK | SO_ZEROCOPY
            | SO_INCOMING_NAPI_ID | SO_PREFER_BUSY_POLL | SO_RESERVE_MEM => 0,

            SO_LINGER => return Ok(copy(out, kept.linger.map(i32::to_ne_bytes))),
            SO_PEERCRED => return Ok(copy(out, [0, -1, -1].map(i32::to_ne_bytes))),
            SO_TIMESTAMPING | SO_TIMESTAMPING_NEW | SO_TXTIME => return Ok(copy(out, [[0; 8]])),
            SO_RCVTIMEO | SO_RCVTIMEO_NEW => {
                return Ok(copy(out, encode_timeout(self.options.receive_timeout)));
            }
            SO_SNDTIMEO | SO_SNDTIMEO_NEW => {
                return Ok(copy(out, encode_timeout(kept.send_timeout)));
            }
            SO_MAX_PACING_RATE if out.len() >= size_of::<u64>() => {
                return Ok(copy(out, [kept.pacing_rate.to_ne_bytes()]));
            }
            SO_MAX_PACING_RATE => u32::try_from(kept.pacing_rate).map_or(-1, u32::cast_signed),
            SO_MEMINFO => {
                let charged = u32::try_from(self.queue.charged).unwrap_or(u32::MAX);
                let (receive, send) = (self.queue.limit, self.options.send_buffer);
                let words = [charged, receive, 0, send, 0, 0, 0, 0, self.queue.drops];
                return Ok(copy(out, words.map(u32::to_ne_bytes)));
            }
            SO_PEERNAME if out.len() > self.peer_address().len() => return Err(Errno::EINVAL),
            SO_PEERNAME => return Ok(copy(out, [self.peer_address()])),
            SO_BINDTODEVICE if kept.get(SO_BINDTOIFINDEX) != Some(0) => return Err(Errno::ENODEV),
            SO_BINDTODEVICE | SO_ATTACH_FILTER => return Ok(0),
            SO_PEERGROUPS | SO_PEERPIDFD => return Err(Errno::ENODATA),
            SO_PEEK_OFF => return Err(Errno::EOPNOTSUPP),
            _ => kept.get(name).ok_or(Errno::ENOPROTOOPT)?,
        };
        Ok(copy(out, [value.to_ne_bytes()]))
    }
}

/// Copies as much of a structure's fields as fits.
fn copy<const N: usize, const M: usize>(out: &mut [u8], fields: [[u8; N]; M]) -> usize {
    let len = out.len().min(N * M);
    out[..len].copy_from_slice(&fields.as_flattened()[..len]);
    len
}

/// From a 64-bit `struct timeval`, as `sock_set_timeout` reads it.
fn decode_timeout(bytes: &[u8]) -> Result<Option<Duration>, Errno> {
    let [seconds, microseconds, ..] = bytes.as_chunks().0 else {
        return Err(Errno::EINVAL);
    };
    let microseconds = u64::from_ne_bytes(*microseconds);
    if microseconds >= 1_000_000 {
        return Err(Errno::EDOM);
    }
    let Ok(seconds) = u64::try_from(i64::from_ne_bytes(*seconds)) else {
        return Ok(Some(Duration::ZERO));
    };
    if (seconds, microseconds) == (0, 0) || seconds >= i64::MAX.cast_unsigned() / HZ - 1 {
        return Ok(None);
    }
    let fraction = Duration::from_micros(microseconds.next_multiple_of(TICK_MICROSECONDS));
    Ok(Some(Duration::from_secs(seconds) + fraction))
}

fn encode_timeout(timeout: Option<Duration>) -> [[u8; 8]; 2] {
    let timeout = timeout.unwrap_or_default();
    [timeout.as_secs(), timeout.subsec_micros().into()].map(u64::to_ne_bytes)
}
