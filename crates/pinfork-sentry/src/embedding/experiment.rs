//! How the sentry earns its 1: the probe guest runs in it like any other program.
//!
//! So the experiment's loads, stores, threads and forks take the same faults and calls as a guest's.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pinfork_sandbox::{Backing, Feature, Machine, Managed, Pipes, Request, Trial, TrialResult};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};

use super::platform::{PageTables, Stubs};
use super::{Embedding, Guest};
use crate::kernel::file::{HostFile, OpenFile};
use crate::kernel::process::Launch;
use crate::kernel::{Kernel, Settings};

/// How often a wait for the probe guest looks whether a reply can still come.
const PATIENCE: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 200_000_000,
};
/// A guest that runs so long without a reply is taken to spin.
const MAX_SILENCE: Duration = Duration::from_secs(300);

impl Machine for Stubs {
    type Platform = PageTables;

    fn experiment(&self, trial: Trial<'_, Managed<Self>>) -> io::Result<TrialResult> {
        let embedding = Embedding {
            sandbox: trial.sandbox().clone(),
            has_host_devices: false,
        };
        trial.on_probe_guest(|program| ProbeGuest::launch(embedding, program))
    }
}

/// A kernel that runs only the probe guest, and the other ends of that guest's standard streams.
struct ProbeGuest {
    kernel: Arc<Kernel>,
    requests: OwnedFd,
    replies: OwnedFd,
}

impl ProbeGuest {
    fn launch(embedding: Embedding, program: &[u8]) -> io::Result<Self> {
        let mut file = File::from(memfd_create("probe", MemfdFlags::CLOEXEC)?);
        file.write_all(program)?;
        let pipe = || pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK);
        let ((input, requests), (replies, output)) = (pipe()?, pipe()?);
        let launch = Launch {
            program: OpenFile::new(HostFile::named(file.into(), false), libc::O_RDONLY),
            path: "probe".into(),
            arguments: Vec::new(),
            environment: Vec::new(),
            files: vec![
                HostFile::pipe_end(input, libc::O_RDONLY),
                HostFile::pipe_end(output, libc::O_WRONLY),
            ],
            umask: None,
            // The experiment pins megabytes, which a small memlock limit must not turn into a 0.
            pins_on_host: false,
        };
        let kernel = Kernel::new(embedding, Settings::default())?;
        kernel.launch(launch).map_err(io::Error::other)?;
        Ok(Self {
            kernel,
            requests,
            replies,
        })
    }

    /// Waits until it can take more of a request, if there is any, or has more of its reply.
    fn wait(&self, has_request: bool) -> io::Result<()> {
        let output = if has_request {
            PollFlags::OUT
        } else {
            PollFlags::empty()
        };
        let mut pipes = [
            PollFd::new(&self.requests, output),
            PollFd::new(&self.replies, PollFlags::IN),
        ];
        let started = Instant::now();
        while started.elapsed() < MAX_SILENCE {
            // Asked first, so that a reply which comes meanwhile is not taken for none.
            let is_stuck =
                started.elapsed() > Duration::from_millis(100) && self.kernel.is_deadlocked();
            if rustix::io::retry_on_intr(|| poll(&mut pipes, Some(&PATIENCE)))? > 0 {
                return Ok(());
            }
            if is_stuck {
                return Err(io::Error::other("a process of the probe guest has died"));
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }
}

impl Pipes<Managed<Stubs>> for ProbeGuest {
    fn exchange(&mut self, mut request: &[u8], mut reply: &mut [u8]) -> io::Result<()> {
        while !request.is_empty() || !reply.is_empty() {
            if !request.is_empty() {
                match rustix::io::write(&self.requests, request) {
                    Err(Errno::AGAIN) => {}
                    written => request = &request[written?..],
                }
            }
            if request.is_empty() && reply.is_empty() {
                break;
            }
            self.wait(!request.is_empty())?;
            match rustix::io::read(&self.replies, &mut *reply) {
                Err(Errno::AGAIN) => {}
                Ok(0) if !reply.is_empty() => {
                    return Err(io::Error::other("the probe guest has ended"));
                }
                len => reply = &mut reply[len?..],
            }
        }
        Ok(())
    }

    fn guest(&self, pid: u32) -> Option<Guest> {
        Some(self.kernel.resources_of(pid)?.memory.guest.clone())
    }

    fn lacks(&self, _: Feature) -> bool {
        false
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        Some(if backing == Backing::Base {
            4 << 10
        } else {
            2 << 20
        })
    }

    fn request(&mut self, pid: u32, request: Request<'_>) -> io::Result<u64> {
        let guest = self.guest(pid).ok_or(io::ErrorKind::NotFound)?;
        guest.space().arrange(request)
    }
}

impl Drop for ProbeGuest {
    fn drop(&mut self) {
        self.kernel.end_all();
    }
}
