//! Talking to the guest's processes over the one input and output that they share.
//!
//! Only one process is awake and reads orders. Each of the others sleeps on a pipe of its own,
//! and replies when it is woken.

use alloc::vec;
use alloc::vec::Vec;

use super::Runner;
use super::linux::{CLONE_A_THREAD, CLONE_AS_VFORK};
use super::sys::{BUFFER, DATA, DATA_LEN, MEMORY_LEN, Order, SIGCHLD, number};
use crate::Storer;

/// Not counting the first, which only forks the experiment's. Each takes two descriptors.
const MAX_PROCESSES: usize = 20;
/// What every pipe has room for.
const PIPE_BUF: usize = 4096;
/// The seat of the first process.
pub(super) const LAUNCHER: usize = 0;

/// Why the probe guest did not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProbeError<E> {
    /// One of the [`Runner`]'s methods failed.
    #[error("{0}")]
    Runner(E),
    /// One of the guest's system calls failed.
    #[error("the guest's {call} gave errno {errno}")]
    #[non_exhaustive]
    Call {
        /// Its name.
        call: &'static str,
        /// Linux's number for the error.
        errno: i32,
    },
    /// The guest has no room for another process.
    #[error("the probe guest has at most {MAX_PROCESSES} processes")]
    TooManyProcesses,
    /// An earlier [`exchange`](Runner::exchange) failed.
    #[error("the probe guest has stopped answering")]
    Lost,
}

pub(super) type Result<S, T = ()> = core::result::Result<T, ProbeError<<S as Runner>::Error>>;

/// The descriptors of a pipe's two ends.
#[derive(Clone, Copy, Debug, Default)]
struct Pipe {
    read: u64,
    write: u64,
}

/// A place for a process.
#[derive(Clone, Copy, Debug)]
struct Seat {
    /// It sleeps by reading this, and is woken by a write.
    pipe: Pipe,
    /// `None` while it is free.
    pid: Option<u32>,
    parent: usize,
}

#[derive(Debug)]
pub(super) struct Guest<S: Runner> {
    pub(super) runner: S,
    seats: Vec<Seat>,
    /// For helpers to report on, and for bytes that the kernel is to store.
    spare: Pipe,
    /// The seat for the child of a fork that a helper has begun.
    forking: Option<usize>,
    awake: usize,
    is_lost: bool,
}

pub(super) fn system_call<const N: usize>(number: i64, given: [u64; N]) -> Order {
    let mut order = Order {
        number,
        ..Order::default()
    };
    order.arguments[..N].copy_from_slice(&given);
    order
}

impl<S: Runner> Guest<S> {
    pub(super) fn new(runner: S) -> Result<S, Self> {
        let mut guest = Self {
            runner,
            seats: Vec::new(),
            spare: Pipe::default(),
            forking: None,
            awake: LAUNCHER,
            is_lost: false,
        };
        for _ in 0..=MAX_PROCESSES {
            let pipe = guest.new_pipe()?;
            guest.seats.push(Seat {
                pipe,
                pid: None,
                parent: LAUNCHER,
            });
        }
        guest.spare = guest.new_pipe()?;
        let pid = guest.call(LAUNCHER, "getpid", system_call(number::GETPID, []), &[])?;
        guest.seats[LAUNCHER].pid = pid.try_into().ok();
        Ok(guest)
    }

    fn new_pipe(&mut self) -> Result<S, Pipe> {
        let mut ends = [[0; 4]; 2];
        let order = system_call(number::PIPE2, [DATA, 0]);
        checked("pipe2", self.exchange(order, &[], ends.as_flattened_mut())?)?;
        let [read, write] = ends.map(|end| u32::from_le_bytes(end).into());
        Ok(Pipe { read, write })
    }

    pub(super) fn pid(&self, seat: usize) -> u32 {
        self.seats[seat].pid.unwrap_or(0)
    }

    /// Has a process make a system call, with `data` at [`DATA`].
    pub(super) fn call(
        &mut self,
        seat: usize,
        name: &'static str,
        order: Order,
        data: &[u8],
    ) -> Result<S, u64> {
        self.wake(seat)?;
        checked(name, self.exchange(order, data, &mut [])?)
    }

    pub(super) fn load(&mut self, seat: usize, address: u64, bytes: &mut [u8]) -> Result<S> {
        self.wake(seat)?;
        for (part, from) in bytes
            .chunks_mut(DATA_LEN)
            .zip((address..).step_by(DATA_LEN))
        {
            self.exchange(copy(DATA, from, part.len()), &[], part)?;
        }
        Ok(())
    }

    pub(super) fn store(&mut self, seat: usize, address: u64, bytes: &[u8]) -> Result<S> {
        self.wake(seat)?;
        for (part, to) in bytes.chunks(DATA_LEN).zip((address..).step_by(DATA_LEN)) {
            self.exchange(copy(to, DATA, part.len()), part, &mut [])?;
        }
        Ok(())
    }

    pub(super) fn store_by(
        &mut self,
        storer: Storer,
        seat: usize,
        address: u64,
        bytes: &[u8],
    ) -> Result<S> {
        let most = if storer == Storer::Kernel {
            PIPE_BUF
        } else {
            DATA_LEN
        };
        for (part, to) in bytes.chunks(most).zip((address..).step_by(most)) {
            let job = copy(to, DATA, part.len());
            match storer {
                Storer::Kernel => self.store_through_a_pipe(seat, to, part)?,
                Storer::Thread => {
                    self.start_helper(seat, CLONE_A_THREAD, job, part)?;
                    self.wait_for_helper()?;
                }
                Storer::VforkChild => {
                    let pid = self.start_helper(seat, CLONE_AS_VFORK | SIGCHLD, job, part)?;
                    self.wait_for_helper()?;
                    self.call(seat, "wait4", system_call(number::WAIT4, [pid]), &[])?;
                }
            }
        }
        Ok(())
    }

    /// A count that falls short shows in the bytes.
    fn store_through_a_pipe(&mut self, seat: usize, address: u64, bytes: &[u8]) -> Result<S> {
        let len = bytes.len() as u64;
        let write = system_call(number::WRITE, [self.spare.write, DATA, len]);
        self.call(seat, "write", write, bytes)?;
        let read = system_call(number::READ, [self.spare.read, address, len]);
        self.call(seat, "read", read, &[]).map(drop)
    }

    /// Has a `clone` with `flags` make a helper for `job`, and returns the helper's id.
    fn start_helper(&mut self, seat: usize, flags: u64, job: Order, data: &[u8]) -> Result<S, u64> {
        // It uses no stack, but a kernel may insist on one.
        let stack = BUFFER + MEMORY_LEN;
        let order = Order {
            helper: self.spare.write,
            number: number::CLONE,
            arguments: [flags, stack, 0, 0, 0, 0],
            ..job
        };
        self.call(seat, "clone", order, data)
    }

    /// Returns the result of its fork, if it made one.
    fn wait_for_helper(&mut self) -> Result<S, i64> {
        let mut result = [0; 8];
        let read = system_call(number::READ, [self.spare.read, DATA, result.len() as u64]);
        checked("read", self.exchange(read, &[], &mut result)?)?;
        Ok(i64::from_le_bytes(result))
    }

    /// Has a new thread of `parent` begin the fork that [`fork`](Self::fork) will wait for.
    pub(super) fn start_fork(&mut self, parent: usize) -> Result<S> {
        let child = self.free_seat()?;
        let job = Order {
            sleep: self.seats[child].pipe.read,
            ..Order::idle()
        };
        self.start_helper(parent, CLONE_A_THREAD, job, &[])?;
        self.forking = Some(child);
        Ok(())
    }

    /// Returns the child's seat.
    pub(super) fn fork(&mut self, parent: usize) -> Result<S, usize> {
        let (child, pid) = match self.forking.take() {
            Some(child) => (child, checked("clone", self.wait_for_helper()?)?),
            None => {
                let child = self.free_seat()?;
                // Only the child gets 0 from the call, and so only the child sleeps.
                let order = Order {
                    sleep: self.seats[child].pipe.read,
                    ..system_call(number::CLONE, [SIGCHLD])
                };
                (child, self.call(parent, "clone", order, &[])?)
            }
        };
        (self.seats[child].pid, self.seats[child].parent) = (pid.try_into().ok(), parent);
        Ok(child)
    }

    fn free_seat(&self) -> Result<S, usize> {
        let free = self.seats.iter().position(|seat| seat.pid.is_none());
        free.ok_or(ProbeError::TooManyProcesses)
    }

    pub(super) fn exit(&mut self, seat: usize) -> Result<S> {
        self.wake(seat)?;
        let (pid, parent) = (self.pid(seat), self.seats[seat].parent);
        let order = Order {
            wake: self.seats[parent].pipe.write,
            ..system_call(number::EXIT_GROUP, [0])
        };
        self.exchange(order, &[], &mut [])?;
        (self.awake, self.seats[seat].pid) = (parent, None);
        for orphan in self.seats.iter_mut().filter(|other| other.parent == seat) {
            orphan.parent = LAUNCHER;
        }
        // This waits until its memory is gone. It fails for an orphan that went to another reaper.
        let wait = system_call(number::WAIT4, [pid.into()]);
        self.exchange(wait, &[], &mut []).map(drop)
    }

    fn wake(&mut self, seat: usize) -> Result<S> {
        if self.awake != seat {
            let order = Order {
                wake: self.seats[seat].pipe.write,
                sleep: self.seats[self.awake].pipe.read,
                ..Order::idle()
            };
            self.exchange(order, &[], &mut [])?;
            self.awake = seat;
        }
        Ok(())
    }

    /// Sends an order and `data`. Returns the result, and fills `back` from what follows that.
    fn exchange(&mut self, order: Order, data: &[u8], back: &mut [u8]) -> Result<S, i64> {
        let mut result = [0; 8];
        let mut reply = vec![0; result.len() + back.len()];
        self.send(order, data, &mut reply)?;
        let (head, rest) = reply.split_at(result.len());
        result.copy_from_slice(head);
        back.copy_from_slice(rest);
        Ok(i64::from_le_bytes(result))
    }

    fn send(&mut self, mut order: Order, data: &[u8], reply: &mut [u8]) -> Result<S> {
        if self.is_lost {
            return Err(ProbeError::Lost);
        }
        order.len = (size_of::<Order>() + data.len()) as u64;
        order.reply_len = reply.len() as u64;
        let sent = (self.runner).exchange(&[order.as_bytes(), data].concat(), reply);
        self.is_lost = sent.is_err();
        sent.map_err(ProbeError::Runner)
    }
}

impl<S: Runner> Drop for Guest<S> {
    fn drop(&mut self) {
        // A guest that does not go is the embedder's to kill.
        for seat in (LAUNCHER + 1..self.seats.len()).rev() {
            if self.seats[seat].pid.is_some() {
                let _ = self.exit(seat);
            }
        }
        let _ = self.send(system_call(number::EXIT_GROUP, [0]), &[], &mut []);
    }
}

fn copy(to: u64, from: u64, count: usize) -> Order {
    Order {
        to,
        from,
        count: count as u64,
        ..Order::idle()
    }
}

fn checked<E>(call: &'static str, result: i64) -> core::result::Result<u64, ProbeError<E>> {
    match i32::try_from(result.wrapping_neg()) {
        Ok(errno @ 1..4096) => Err(ProbeError::Call { call, errno }),
        _ => Ok(result.cast_unsigned()),
    }
}
