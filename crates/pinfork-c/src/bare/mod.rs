//! A sandbox without `std`: the provider and the experiment, under `pinfork-sandbox`'s rules.
//!
//! Guests come only from their sandbox, the experiment pins as the kernel does for a device, and a
//! refutation withdraws the 1 for good. There is no host, so there is no device to open, and no sysfs.

mod file;
mod subject;

use alloc::format;
use alloc::string::{String, ToString};
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicBool, Ordering::SeqCst};

use pinfork_mm::probe::{self, Probe};
use pinfork_mm::{Experiment, Feature, Identity, Report};
use pinfork_provider::{CharDevice, Errno, Provider};
use spin::mutex::SpinMutex;

pub(crate) use self::file::{Call, File, mmap, poll, readiness, syscall};
use crate::failure::{Failure, Result};
use crate::handles::AnySandbox;
use crate::processes::{Direct, Launched};
use crate::sys::callbacks::{Callbacks, Space};
use crate::sys::devices::Source;
use crate::sys::paths::{Contents, Node};
use crate::sys::task::Descriptors;

#[derive(Clone, Debug)]
pub(crate) struct Sandbox(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    kernel: Callbacks,
    identity: Identity,
    provider: Provider,
    has_forked: AtomicBool,
    /// Why the last experiment gave no evidence. Once one has refuted the kernel, it is that one.
    why_not: SpinMutex<String>,
}

#[derive(Clone, Debug)]
pub(crate) struct Guest {
    space: Arc<Space>,
    sandbox: Sandbox,
}

pub(crate) fn new_sandbox(kernel: Callbacks, source: Source) -> Result<AnySandbox> {
    let Source::Fixed(inventory) = source else {
        return Err(Failure::no_host());
    };
    let identity = Identity::unique();
    let sandbox = Sandbox(Arc::new(Shared {
        kernel,
        provider: Provider::new(&identity, inventory),
        identity,
        has_forked: AtomicBool::new(false),
        why_not: SpinMutex::default(),
    }));
    // It keeps the reason for any failure.
    let _ = confirm(&sandbox, &Experiment::default().brief());
    Ok(AnySandbox::Own(sandbox))
}

pub(crate) fn new_sandbox_on_host(_: Source) -> Result<AnySandbox> {
    Err(Failure::no_host())
}

pub(crate) fn sysfs_stat(_: &Sandbox, _path: &str, _follows: bool) -> Result<Node> {
    Err(Errno::ENOENT.into())
}

pub(crate) fn sysfs_read(_: &Sandbox, _path: &str, _: Contents) -> Result<Vec<u8>> {
    Err(Errno::ENOENT.into())
}

pub(crate) fn why_not(sandbox: &Sandbox) -> Option<String> {
    match sandbox.0.provider.copy_on_fork() {
        Ok(answer) if answer.is_on() => None,
        Ok(_) => Some(sandbox.0.why_not.lock().clone()),
        Err(error) => Some(error.to_string()),
    }
}

pub(crate) fn confirm(sandbox: &Sandbox, experiment: &Experiment) -> Result<Report> {
    let was_refuted = sandbox.identity().is_refuted();
    let report = run(sandbox, experiment);
    let why_not = match &report {
        Err(failure) => failure.message.clone(),
        Ok(report) => match report.verdict().evidence() {
            None => format!("it is {}", report.verdict()),
            Some(evidence) if evidence.assumes_no_fork() && sandbox.0.has_forked.load(SeqCst) => {
                sandbox.identity().refute();
                "the kernel has forked a guest, though it lacks fork".into()
            }
            Some(evidence) => {
                let given = sandbox.0.provider.set_evidence(evidence.clone());
                given.map_err(Errno::from)?;
                return Ok(report.clone());
            }
        },
    };
    if !was_refuted {
        *sandbox.0.why_not.lock() = why_not;
    }
    report
}

fn run(sandbox: &Sandbox, experiment: &Experiment) -> Result<Report> {
    if !sandbox.kernel().runs_programs() {
        return Ok(experiment.run(&mut Direct::new(sandbox)));
    }
    let launched = Launched::new(sandbox, &probe::program()).map_err(could_not_start)?;
    let mut probe = Probe::new(launched).map_err(could_not_start)?;
    Ok(experiment.run(&mut probe))
}

fn could_not_start(error: impl core::fmt::Display) -> Failure {
    let message = format_args!("the experiment could not start: {error}");
    Failure::new(Errno::EIO, message)
}

impl Sandbox {
    pub(crate) fn kernel(&self) -> &Callbacks {
        &self.0.kernel
    }

    pub(crate) fn spawn(&self, platform: usize) -> core::result::Result<Guest, Errno> {
        Ok(self.guest_in(self.kernel().new_space(platform)?))
    }

    pub(crate) fn withdraw(&self, reason: String) {
        *self.0.why_not.lock() = reason;
        self.identity().refute();
    }

    pub(crate) fn nodes(&self) -> Vec<CharDevice> {
        Vec::new()
    }

    fn identity(&self) -> &Identity {
        &self.0.identity
    }

    fn guest_in(&self, space: Space) -> Guest {
        Guest {
            space: Arc::new(space),
            sandbox: self.clone(),
        }
    }
}

impl Guest {
    pub(crate) fn space(&self) -> &Space {
        &self.space
    }

    pub(crate) fn fork(&self, platform: usize) -> core::result::Result<Self, Errno> {
        // A 1 that was earned by lacking fork says nothing about one.
        if self.sandbox.kernel().lacks(Feature::Fork) && why_not(&self.sandbox).is_none() {
            return Err(Errno::ENOSYS);
        }
        let child = self.space.fork(platform)?;
        self.sandbox.0.has_forked.store(true, SeqCst);
        Ok(self.sandbox.guest_in(child))
    }

    pub(crate) fn open_device(
        &self,
        _name: &str,
        _flags: i32,
        _task: &mut Descriptors,
    ) -> core::result::Result<i32, Errno> {
        Err(Errno::ENOENT)
    }
}
