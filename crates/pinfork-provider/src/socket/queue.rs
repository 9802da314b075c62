//! The receive queue, bounded as Linux bounds it.
//!
//! Linux charges a datagram the memory that it takes in the kernel, not its length, and a guest
//! can see that in how many replies fit. The sizes here are those of Linux 6.12 on x86-64.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::options::DEFAULT_BUFFER;
use crate::Errno;

/// `struct sk_buff`, rounded up to cache lines.
const SKB: usize = 256;
/// `struct skb_shared_info`, which follows the data.
pub(super) const SHARED_INFO: usize = 320;
/// The one allocation size that is no power of two.
const SMALL_HEAD: usize = 704;

/// An idle socket keeps no larger buffer than this.
const KEPT_CAPACITY: usize = 64 << 10;

/// The `truesize` of a buffer allocated for `len` bytes.
#[inline]
pub(super) fn charge_for(len: usize) -> usize {
    match len.next_multiple_of(64) + SHARED_INFO {
        ..=SMALL_HEAD => SKB + SMALL_HEAD,
        head => SKB + head.next_power_of_two(),
    }
}

#[derive(Debug)]
struct Entry {
    len: usize,
    charge: usize,
}

#[derive(Debug)]
pub(super) struct Queue {
    /// The datagrams end to end, from `head` on. A reply is written straight into it.
    bytes: Vec<u8>,
    head: usize,
    entries: VecDeque<Entry>,
    /// `sk_rmem_alloc`.
    pub(super) charged: usize,
    /// `SO_RCVBUF`.
    pub(super) limit: u32,
    /// `NETLINK_NO_ENOBUFS`.
    pub(super) hides_overruns: bool,
    /// Set by an overrun. Replies are dropped until the guest has emptied the queue.
    pub(super) congested: bool,
    pub(super) drops: u32,
    error: Option<Errno>,
}

impl Queue {
    pub(super) fn new() -> Self {
        Self {
            bytes: Vec::new(),
            head: 0,
            entries: VecDeque::new(),
            charged: 0,
            limit: DEFAULT_BUFFER,
            hides_overruns: false,
            congested: false,
            drops: 0,
            error: None,
        }
    }

    /// Where the next datagram is to be appended, before [`offer`](Self::offer) or
    /// [`push`](Self::push).
    #[inline]
    pub(super) fn tail(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    /// Queues the last `len` bytes of the tail if they fit, as `netlink_attachskb` does.
    #[inline]
    pub(super) fn offer(&mut self, len: usize, charge: usize) -> Result<(), Errno> {
        let fits = self.charged == 0 || self.charged + charge <= self.limit as usize;
        if fits && !self.congested {
            self.push(len, charge);
            return Ok(());
        }
        self.bytes.truncate(self.bytes.len() - len);
        if !self.hides_overruns && !self.congested {
            self.congested = true;
            self.error = Some(Errno::ENOBUFS);
        }
        self.drops = self.drops.wrapping_add(1);
        Err(Errno::EAGAIN)
    }

    /// Queues the last `len` bytes of the tail.
    #[inline]
    pub(super) fn push(&mut self, len: usize, charge: usize) {
        self.charged += charge;
        self.entries.push_back(Entry { len, charge });
    }

    #[inline]
    pub(super) fn front(&self) -> Option<&[u8]> {
        let len = self.entries.front()?.len;
        Some(&self.bytes[self.head..][..len])
    }

    #[inline]
    pub(super) fn pop(&mut self) {
        let Some(entry) = self.entries.pop_front() else {
            return;
        };
        self.charged -= entry.charge;
        self.head += entry.len;
        if self.entries.is_empty() {
            self.head = 0;
            self.bytes.clear();
            self.bytes.shrink_to(KEPT_CAPACITY);
        } else if self.head > self.bytes.len() / 2 {
            self.bytes.drain(..self.head);
            self.head = 0;
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.bytes[self.head..];
        (self.entries.iter()).filter_map(move |entry| rest.split_off(..entry.len))
    }

    /// As `netlink_rcv_wake`, after every receive.
    #[inline]
    pub(super) fn wake(&mut self) {
        self.congested &= !self.entries.is_empty();
    }

    pub(super) fn is_full(&self) -> bool {
        self.charged >= self.limit as usize
    }

    pub(super) fn is_at_most_half_full(&self) -> bool {
        self.charged <= self.limit as usize / 2
    }

    pub(super) fn has_error(&self) -> bool {
        self.error.is_some()
    }

    #[inline]
    pub(super) fn take_error(&mut self) -> Option<Errno> {
        self.error.take()
    }
}
