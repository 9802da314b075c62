//! The thread that traces the first thread of every stub.

use std::sync::mpsc::{self, Sender};
use std::{io, thread};

use nix::sys::signal::SigSet;

type Job = Box<dyn FnOnce() + Send>;

/// It takes no lock, so anybody may wait for it. When it ends, the host kills every stub.
pub(super) struct Keeper(Sender<Job>);

impl Keeper {
    pub(super) fn start() -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let work = move || {
            // Signals from outside are for the sentry's first thread.
            let _ = SigSet::all().thread_block();
            queue.into_iter().for_each(|job| job());
        };
        thread::Builder::new().name("keeper".into()).spawn(work)?;
        Ok(Self(jobs))
    }

    /// Runs `job` on the keeper's thread, and waits for its result.
    pub(super) fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (answer, result) = mpsc::sync_channel(1);
        let _ = self.0.send(Box::new(move || drop(answer.send(job()))));
        result.recv().map_err(io::Error::other)?
    }
}
