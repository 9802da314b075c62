//! The receive queue, bounded as Linux bounds it.
//!
//! Linux charges a datagram the memory that it takes in the kernel, not its length, and a guest
//! can see that in how many replies fit. The sizes here are those of Linux 6.12 on x86-64.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use super::options::DEFAULT_BUFFER;
use super::poll::{POLLERR, READABLE};
use crate::Errno;

/// `struct sk_buff`, rounded up to cache lines.
const SKB: usize = 256;
/// `struct skb_shared_info`, which follows the data.
pub(super) const SHARED_INFO: usize = 320;
/// The one allocation size that is no power of two.
const SMALL_HEAD: usize = 704;
pub(super) const MIN_CHARGE: usize = SKB + SMALL_HEAD;

/// An idle socket keeps no larger buffer than this.
const KEPT_CAPACITY: usize = 64 << 10;

/// The `truesize` of a buffer allocated for `len` bytes.
#[inline]
pub(super) fn charge_for(len: usize) -> usize {
    match len.next_multiple_of(64) + SHARED_INFO {
        ..=SMALL_HEAD => MIN_CHARGE,
        head => SKB + head.next_power_of_two(),
    }
}

#[derive(Debug)]
struct Entry {
    len: usize,
    charge: usize,
    /// The multicast group that it went to, or 0.
    group: u32,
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
    pub(super) error: Option<Errno>,
    /// The `poll` events for which Linux would have woken those who wait.
    pub(super) raised: i16,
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
            raised: 0,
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
        self.offer_from(0, len, charge)
    }

    /// As [`offer`](Self::offer), for a datagram of a multicast group.
    #[inline]
    pub(super) fn offer_from(
        &mut self,
        group: u32,
        len: usize,
        charge: usize,
    ) -> Result<(), Errno> {
        if self.fits(self.charged, charge) && !self.congested {
            self.push_entry(Entry { len, charge, group });
            return Ok(());
        }
        self.bytes.truncate(self.bytes.len() - len);
        self.overrun(1);
        Err(Errno::EAGAIN)
    }

    #[inline]
    fn fits(&self, charged: usize, charge: usize) -> bool {
        charged == 0 || charged + charge <= self.limit as usize
    }

    /// Notes that `count` datagrams were dropped, as `netlink_overrun` does.
    pub(super) fn overrun(&mut self, count: u32) {
        if self.reports_overrun() {
            self.congested = true;
            self.error = Some(Errno::ENOBUFS);
            self.raised |= POLLERR;
        }
        self.drops = self.drops.wrapping_add(count);
    }

    fn reports_overrun(&self) -> bool {
        !self.hides_overruns && !self.congested
    }

    /// Whether offering datagrams of these charges would leave an error.
    pub(super) fn would_raise_error(&self, mut charges: impl Iterator<Item = usize>) -> bool {
        let add = |charged, charge| self.fits(charged, charge).then_some(charged + charge);
        self.reports_overrun() && charges.try_fold(self.charged, add).is_none()
    }

    /// Queues the last `len` bytes of the tail.
    #[inline]
    pub(super) fn push(&mut self, len: usize, charge: usize) {
        let group = 0;
        self.push_entry(Entry { len, charge, group });
    }

    #[inline]
    fn push_entry(&mut self, entry: Entry) {
        self.charged += entry.charge;
        self.raised |= READABLE;
        self.entries.push_back(entry);
    }

    /// The multicast group of the first datagram, or 0.
    #[inline]
    pub(super) fn front_group(&self) -> u32 {
        self.entries.front().map_or(0, |entry| entry.group)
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
}
