//! Futexes. They cannot be the host's, which would lose a wake when the frame under one moves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pinfork_mm::manager::Address;

use crate::kernel::Task;
use crate::kernel::abi::{int, uint};
use crate::kernel::clocks::until;
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::process::Id;
use crate::kernel::wait::{Bell, deadline};

const MATCH_ANY: u32 = u32::MAX;

/// What a word is, wherever it is mapped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    /// The place of a `Memory`, which its waiters keep alive, and an address in it.
    Private(usize, u64),
    /// The manager's id for a file, and an offset in it.
    Shared(u64, u64),
    /// The device and the inode of a host's file, and an offset in it.
    OfHost((u64, u64), u64),
}

struct Waiter {
    key: Key,
    bits: u32,
    tid: Id,
    bell: Arc<Bell>,
}

/// The tasks that wait, oldest first. One has been woken once it is gone from here.
#[derive(Default)]
pub(in crate::kernel) struct Futexes(Mutex<Vec<Waiter>>);

/// Returns how many it woke.
fn wake(waiters: &mut Vec<Waiter>, key: Key, bits: u32, most: u32) -> u64 {
    let woken = waiters.extract_if(.., |waiter| waiter.key == key && waiter.bits & bits != 0);
    woken
        .take(most as usize)
        .map(|waiter| waiter.bell.ring())
        .count() as u64
}

impl Task {
    fn futex_key(&self, address: u64, is_private: bool) -> Result<Key> {
        require(
            address.is_multiple_of(size_of::<u32>() as u64),
            Errno::EINVAL,
        )?;
        let memory = &self.resources.memory;
        let private = Key::Private(Arc::as_ptr(memory).addr(), address);
        if is_private {
            return Ok(private);
        }
        let region = self
            .space()
            .region_at(Address::new(address))?
            .ok_or(Errno::EFAULT)?;
        let Some((file, start)) = region.file().filter(|_| region.is_shared()) else {
            return Ok(private);
        };
        let offset = start + (address - region.range().start.get());
        Ok(
            match memory.mapped_file(&region).filter(|_| region.is_device()) {
                Some(file) => Key::OfHost(file.identity, offset),
                None => Key::Shared(file, offset),
            },
        )
    }

    pub(in crate::kernel) fn futex(&self, arguments: [u64; 6]) -> Result {
        let [address, operation, value, timeout_at, other_address, last] = arguments;
        let (operation, value, last) = (int(operation), uint(value), uint(last));
        let is_private = operation & libc::FUTEX_PRIVATE_FLAG != 0;
        let clock = match operation & libc::FUTEX_CLOCK_REALTIME {
            0 => libc::CLOCK_MONOTONIC,
            _ => libc::CLOCK_REALTIME,
        };
        let key = self.futex_key(address, is_private)?;
        let waiters = &self.kernel.futexes.0;
        match operation & libc::FUTEX_CMD_MASK {
            libc::FUTEX_WAIT_BITSET | libc::FUTEX_WAKE_BITSET if last == 0 => Err(Errno::EINVAL),
            libc::FUTEX_WAIT => {
                let timeout = self.read_timeout(timeout_at)?;
                self.wait_on_futex(key, address, [value, MATCH_ANY], deadline(timeout))
            }
            libc::FUTEX_WAIT_BITSET => {
                let end = self.read_timeout(timeout_at)?;
                let timeout: Option<Duration> = end.map(|end| until(clock, end)).transpose()?;
                self.wait_on_futex(key, address, [value, last], deadline(timeout))
            }
            // Linux wakes one when it is asked to wake none.
            libc::FUTEX_WAKE => Ok(wake(&mut waiters.lock(), key, MATCH_ANY, value.max(1))),
            libc::FUTEX_WAKE_BITSET => Ok(wake(&mut waiters.lock(), key, last, value.max(1))),
            command @ (libc::FUTEX_REQUEUE | libc::FUTEX_CMP_REQUEUE) => {
                let other = self.futex_key(other_address, is_private)?;
                let mut waiters = waiters.lock();
                let is_current =
                    command == libc::FUTEX_REQUEUE || self.read::<u32>(address)? == last;
                require(is_current, Errno::EAGAIN)?;
                let woken = wake(&mut waiters, key, MATCH_ANY, value);
                let staying = waiters.iter_mut().filter(|waiter| waiter.key == key);
                let moved = staying
                    .take(uint(timeout_at) as usize)
                    .map(|waiter| waiter.key = other);
                Ok(woken + moved.count() as u64)
            }
            _ => Err(Errno::ENOSYS),
        }
    }

    fn wait_on_futex(
        &self,
        key: Key,
        address: u64,
        [expected, bits]: [u32; 2],
        deadline: Option<Instant>,
    ) -> Result {
        let waiters = &self.kernel.futexes.0;
        let (tid, bell) = (self.tid, Arc::clone(&self.bell));
        {
            // Whoever changes the word after this look takes the lock to wake us.
            let mut waiters = waiters.lock();
            require(self.read::<u32>(address)? == expected, Errno::EAGAIN)?;
            waiters.push(Waiter {
                key,
                bits,
                tid,
                bell,
            });
        }
        let is_woken = || {
            require(
                waiters.lock().iter().all(|waiter| waiter.tid != tid),
                Errno::EAGAIN,
            )
        };
        let Err(errno) = self.wait_for(&[], deadline, is_woken) else {
            return Ok(0);
        };
        let was_waiting = waiters
            .lock()
            .extract_if(.., |waiter| waiter.tid == tid)
            .count()
            > 0;
        match errno {
            _ if !was_waiting => Ok(0),
            Errno::EAGAIN => Err(Errno::ETIMEDOUT),
            _ if deadline.is_some() => Err(errno.never_restarted()),
            _ => Err(errno),
        }
    }

    /// Wakes one waiter, as the end of a thread does.
    pub(in crate::kernel) fn wake_futex(&self, address: u64) -> Result {
        let key = self.futex_key(address, false)?;
        Ok(wake(&mut self.kernel.futexes.0.lock(), key, MATCH_ANY, 1))
    }
}
