//! A guest's system call, and what becomes of it.

use std::time::{Duration, Instant};

use pinfork_provider::Errno;
use pinfork_provider::syscall::{self, Arch};

use crate::File;

/// One system call of a guest. While it waits, it keeps its progress and its time.
#[derive(Clone, Debug)]
pub struct Call {
    /// `None` if pinfork has nothing to do with such calls.
    decoded: Option<syscall::Call>,
    waiting_since: Option<Instant>,
}

/// What became of a [`Call`].
#[derive(Debug)]
#[must_use]
pub enum Outcome {
    /// It is not about RDMA, or is one that all files take alike, such as `close`. Run it yourself.
    NotOurs,
    /// It is over, and the guest gets this.
    Done(Result<u64, Errno>),
    /// It blocks. Sleep on the file's [`readiness`](File::readiness), and then make the same `Call`
    /// again. Waking too early does no harm. If a signal comes, see [`Call::interrupted`].
    Wait {
        /// What it waits on.
        file: File,
        /// How long to sleep at most.
        timeout: Option<Duration>,
    },
}

impl Call {
    /// The call of this number and these six registers.
    #[inline]
    pub fn new(arch: Arch, number: u64, arguments: [u64; 6]) -> Self {
        Self {
            decoded: syscall::Call::decode(arch, number, arguments),
            waiting_since: None,
        }
    }

    /// What a waiting call returns when a signal ends it: how many datagrams a `recvmmsg` has
    /// taken, or else `EINTR`. `SA_RESTART` applies to that error if the wait had no timeout.
    pub fn interrupted(&self) -> Result<u64, Errno> {
        match &self.decoded {
            Some(decoded) => decoded.interrupted(),
            None => Err(Errno::EINTR),
        }
    }

    /// The call, once it has been told how long it has waited.
    pub(crate) fn resume(&mut self) -> Option<&mut syscall::Call> {
        let decoded = self.decoded.as_mut()?;
        if let Some(since) = self.waiting_since.take() {
            decoded.waited(since.elapsed());
        }
        Some(decoded)
    }

    pub(crate) fn suspend(&mut self) {
        self.waiting_since = Some(Instant::now());
    }
}
