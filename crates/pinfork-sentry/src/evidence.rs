//! How the sentry earns its 1: the probe guest runs in it like any other program.

use std::io;

use anyhow::{Result, ensure};
use pinfork_sandbox::manager::PAGE_SIZE;
use pinfork_sandbox::{
    Backing, Feature, Guest, Machine, Managed, Pipes, Request, Sandbox, Trial, TrialResult,
};

use crate::file::{Descriptors, File};
use crate::kernel::Kernel;
use crate::streams::PipeEnd;
use crate::stub::Stub;
use crate::task::NOT_READY;

/// Guests run in empty host processes.
pub(crate) struct Stubs;

impl Machine for Stubs {
    type Platform = Stub;

    fn experiment(&self, trial: Trial<'_, Managed<Self>>) -> io::Result<TrialResult> {
        let sandbox = trial.sandbox();
        trial.on_probe_guest(|program| launch(sandbox, program).map_err(io::Error::other))
    }
}

fn launch(sandbox: &Sandbox<Managed<Stubs>>, program: &[u8]) -> Result<ProbeGuest> {
    let ([input, requests], [replies, output]) = (PipeEnd::pair(), PipeEnd::pair());
    let descriptors = Descriptors::default();
    descriptors.open(input, libc::O_RDONLY)?;
    descriptors.open(output, libc::O_WRONLY)?;
    let mut kernel = Kernel::new(sandbox.clone());
    let mut first = kernel.first_task(descriptors)?;
    kernel.load(&mut first, program, &[])?;
    kernel.tasks.push_back(first);
    Ok(ProbeGuest {
        kernel,
        requests,
        replies,
    })
}

/// A kernel that runs the probe guest, and the other ends of that guest's standard streams.
struct ProbeGuest {
    kernel: Kernel,
    requests: PipeEnd,
    replies: PipeEnd,
}

impl ProbeGuest {
    fn run(&mut self, mut request: &[u8], mut reply: &mut [u8]) -> Result<()> {
        while !request.is_empty() || !reply.is_empty() {
            match self.requests.write(request) {
                Ok(0) | Err(NOT_READY) => {}
                sent => {
                    request = &request[sent?..];
                    self.kernel.wake();
                }
            }
            self.kernel.next_turn()?;
            match self.replies.read(reply) {
                Err(NOT_READY) => {}
                received => {
                    let len = received?;
                    ensure!(len > 0 || reply.is_empty(), "the probe guest has ended");
                    reply = &mut reply[len..];
                    self.kernel.wake();
                }
            }
        }
        Ok(())
    }
}

impl Pipes<Managed<Stubs>> for ProbeGuest {
    fn exchange(&mut self, request: &[u8], reply: &mut [u8]) -> io::Result<()> {
        self.run(request, reply).map_err(io::Error::other)
    }

    fn guest(&self, pid: u32) -> Option<Guest<Managed<Stubs>>> {
        let task = self.kernel.tasks.iter().find(|task| task.pid == pid)?;
        Some(task.space.0.clone())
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
        let Request::LimitMemory { pages } = request else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let guest = self.guest(pid).ok_or(io::ErrorKind::NotFound)?;
        guest
            .space()
            .set_fork_copy_limit(pages.map(|pages| pages as u64 * PAGE_SIZE))?;
        Ok(0)
    }
}
