//! Talking to the guest's processes over the one input and output that they share.
//!
//! Only one process is awake and reads requests. Each of the others sleeps on a pipe of its own,
//! and replies when it is woken.

use alloc::vec;
use alloc::vec::Vec;

use super::Runner;
use super::sys::{DATA, DATA_LEN, Request, number};

/// Not counting the first, which only forks the experiment's. Each takes two descriptors.
const MAX_PROCESSES: usize = 20;
const SIGCHLD: u64 = 17;
/// The seat of the first process.
pub(super) const LAUNCHER: usize = 0;

/// Why the probe guest did not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProbeError<E> {
    /// One of the [`Runner`]'s methods failed.
    #[error("{0}")]
    Sandbox(E),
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

/// A place for a process.
#[derive(Clone, Copy, Debug)]
struct Seat {
    /// The ends of its pipe.
    sleep: u64,
    wake: u64,
    /// `None` while it is free.
    pid: Option<u32>,
    parent: usize,
}

#[derive(Debug)]
pub(super) struct Guest<S: Runner> {
    pub(super) sandbox: S,
    seats: Vec<Seat>,
    awake: usize,
    is_lost: bool,
}

pub(super) fn system_call<const N: usize>(number: i64, given: [u64; N]) -> Request {
    let mut request = Request {
        number,
        ..Request::default()
    };
    request.arguments[..N].copy_from_slice(&given);
    request
}

impl<S: Runner> Guest<S> {
    pub(super) fn new(sandbox: S) -> Result<S, Self> {
        let mut guest = Self {
            sandbox,
            seats: Vec::new(),
            awake: LAUNCHER,
            is_lost: false,
        };
        for _ in 0..=MAX_PROCESSES {
            let mut ends = [[0; 4]; 2];
            let request = system_call(number::PIPE2, [DATA, 0]);
            checked(
                "pipe2",
                guest.exchange(request, &[], ends.as_flattened_mut())?,
            )?;
            guest.seats.push(Seat {
                sleep: u32::from_le_bytes(ends[0]).into(),
                wake: u32::from_le_bytes(ends[1]).into(),
                pid: None,
                parent: LAUNCHER,
            });
        }
        let pid = guest.call(LAUNCHER, "getpid", system_call(number::GETPID, []), &[])?;
        guest.seats[LAUNCHER].pid = pid.try_into().ok();
        Ok(guest)
    }

    pub(super) fn pid(&self, seat: usize) -> u32 {
        self.seats[seat].pid.unwrap_or(0)
    }

    /// Has a process make a system call, with `data` at [`DATA`].
    pub(super) fn call(
        &mut self,
        seat: usize,
        name: &'static str,
        request: Request,
        data: &[u8],
    ) -> Result<S, u64> {
        self.wake(seat)?;
        checked(name, self.exchange(request, data, &mut [])?)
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

    /// Returns the child's seat.
    pub(super) fn fork(&mut self, parent: usize) -> Result<S, usize> {
        let free = self.seats.iter().position(|seat| seat.pid.is_none());
        let child = free.ok_or(ProbeError::TooManyProcesses)?;
        // Only the child gets 0 from the call, and so only the child sleeps.
        let request = Request {
            sleep: self.seats[child].sleep,
            ..system_call(number::CLONE, [SIGCHLD])
        };
        let pid = self.call(parent, "clone", request, &[])?;
        (self.seats[child].pid, self.seats[child].parent) = (pid.try_into().ok(), parent);
        Ok(child)
    }

    pub(super) fn exit(&mut self, seat: usize) -> Result<S> {
        self.wake(seat)?;
        let (pid, parent) = (self.pid(seat), self.seats[seat].parent);
        let request = Request {
            wake: self.seats[parent].wake,
            ..system_call(number::EXIT_GROUP, [0])
        };
        self.exchange(request, &[], &mut [])?;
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
            let request = Request {
                wake: self.seats[seat].wake,
                sleep: self.seats[self.awake].sleep,
                ..Request::idle()
            };
            self.exchange(request, &[], &mut [])?;
            self.awake = seat;
        }
        Ok(())
    }

    /// Sends a request and `data`. Returns the result, and fills `back` from what follows that.
    fn exchange(&mut self, request: Request, data: &[u8], back: &mut [u8]) -> Result<S, i64> {
        let mut result = [0; 8];
        let mut reply = vec![0; result.len() + back.len()];
        self.send(request, data, &mut reply)?;
        let (head, rest) = reply.split_at(result.len());
        result.copy_from_slice(head);
        back.copy_from_slice(rest);
        Ok(i64::from_le_bytes(result))
    }

    fn send(&mut self, mut request: Request, data: &[u8], reply: &mut [u8]) -> Result<S> {
        if self.is_lost {
            return Err(ProbeError::Lost);
        }
        request.len = (size_of::<Request>() + data.len()) as u64;
        request.reply_len = reply.len() as u64;
        let sent = (self.sandbox).exchange(&[request.as_bytes(), data].concat(), reply);
        self.is_lost = sent.is_err();
        sent.map_err(ProbeError::Sandbox)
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

fn copy(to: u64, from: u64, count: usize) -> Request {
    Request {
        to,
        from,
        count: count as u64,
        ..Request::idle()
    }
}

fn checked<E>(call: &'static str, result: i64) -> core::result::Result<u64, ProbeError<E>> {
    match i32::try_from(result.wrapping_neg()) {
        Ok(errno @ 1..4096) => Err(ProbeError::Call { call, errno }),
        _ => Ok(result.cast_unsigned()),
    }
}
