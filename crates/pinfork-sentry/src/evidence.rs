//! How the sentry earns its 1: the probe guest runs in it like any other program.
//!
//! So the experiment's loads, stores and forks take the same faults and system calls as a guest's.

use anyhow::{Context, Error, Result, bail, ensure};
use pinfork_mm::manager::{Address, AddressSpace, Manager, PAGE_SIZE, Pin};
use pinfork_mm::probe::{self, Pinner, Probe, Runner};
use pinfork_mm::{Access, Backing, Experiment, Feature, Identity, Report, Request};
use pinfork_provider::{Answer, Inventory, Provider};

use crate::file::{Descriptors, File};
use crate::kernel::Kernel;
use crate::streams::PipeEnd;
use crate::task::NOT_READY;

impl Kernel {
    /// Runs the experiment, unless that has been done, and gives the provider its evidence.
    pub(crate) fn earn_evidence(&mut self) {
        if std::mem::replace(&mut self.has_run_experiment, true) {
            return;
        }
        let earn = || {
            let report = experiment(&self.manager)?;
            if let Some(evidence) = report.verdict().evidence() {
                self.provider.set_evidence(evidence.clone())?;
            }
            anyhow::Ok((self.provider.copy_on_fork()?, report))
        };
        let (is_on, why) = match earn() {
            Ok((answer @ (Answer::On | Answer::NoEvidence), report)) => {
                (answer.is_on(), report.verdict().to_string())
            }
            Ok((answer, _)) => (false, answer.to_string()),
            Err(error) => (false, format!("{error:#}")),
        };
        if self.verbose || !is_on {
            eprintln!(
                "pinfork-sentry: answering COPY_ON_FORK={}; {why}",
                u8::from(is_on)
            );
        }
    }
}

fn experiment(manager: &Manager) -> Result<Report> {
    let ([input, requests], [replies, output]) = (PipeEnd::pair(), PipeEnd::pair());
    let descriptors = Descriptors::default();
    descriptors.open(input, libc::O_RDONLY)?;
    descriptors.open(output, libc::O_WRONLY)?;

    // The probe guest asks no provider anything.
    let mut kernel = Kernel::new(manager.clone(), Provider::new(Inventory::unlisted()));
    let mut first = kernel.first_task(descriptors)?;
    kernel.load(&mut first, &probe::program(), &[])?;
    kernel.tasks.push_back(first);
    let mut probe = Probe::new(ProbeSandbox {
        kernel,
        requests,
        replies,
    })?;
    Ok(Experiment::default().brief().run(&mut probe))
}

/// A kernel that runs the probe guest, and the other ends of that guest's standard streams.
struct ProbeSandbox {
    kernel: Kernel,
    requests: PipeEnd,
    replies: PipeEnd,
}

impl ProbeSandbox {
    fn space(&self, pid: u32) -> Result<&AddressSpace> {
        let task = self.kernel.tasks.iter().find(|task| task.pid == pid);
        Ok(&task.context("the process has ended")?.space)
    }
}

impl Runner for ProbeSandbox {
    type Error = Error;

    fn exchange(&mut self, mut request: &[u8], mut reply: &mut [u8]) -> Result<()> {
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

    fn request(&mut self, pid: u32, request: Request<'_>) -> Result<u64> {
        let Request::LimitMemory { pages } = request else {
            bail!("the sentry does not know {request:?}");
        };
        let bytes = pages.map(|pages| pages as u64 * PAGE_SIZE);
        self.space(pid)?.set_fork_copy_limit(bytes)?;
        Ok(0)
    }
}

impl Pinner for ProbeSandbox {
    type Pin = Pin;

    fn unpin(&mut self, _: Pin) -> Result<()> {
        Ok(())
    }

    fn identity(&self) -> Identity {
        self.kernel.manager.identity().clone()
    }

    fn pin(&mut self, pid: u32, address: u64, len: usize, access: Access) -> Result<Pin> {
        Ok(self
            .space(pid)?
            .pin(Address::new(address), len as u64, access)?)
    }

    fn device_read(&mut self, pin: &mut Pin, offset: usize, bytes: &mut [u8]) -> Result<()> {
        Ok(pin.read(offset as u64, bytes)?)
    }

    fn device_write(&mut self, pin: &mut Pin, offset: usize, bytes: &[u8]) -> Result<()> {
        Ok(pin.write(offset as u64, bytes)?)
    }
}
