//! The experiment on a sandbox's kernel. The embedder supplies the processes, and never the pins.

mod pipes;
mod subject;

use std::sync::Arc;
use std::{fmt, io};

use pinfork_mm::manager::{Cpu, CpuSpace, OnCpus};
use pinfork_mm::probe::{self, Probe, ProbeSpace};
use pinfork_mm::{Access, Experiment, Processes, Report, host};
use pinfork_uverbs::Pinned;

use self::pipes::Piped;
pub use self::pipes::Pipes;
use self::subject::{PinError, WithKernelPins};
use crate::responder::Responder;
use crate::{Guest, Host, Kernel, Machine, Managed, Sandbox};

/// An experiment that waits for processes to work on. See [`Kernel::experiment`].
///
/// Whichever method you choose, it pins through [`Kernel::pin`], and its "device" reads and writes
/// at the address that a driver would get.
pub struct Trial<'a, K> {
    sandbox: &'a Sandbox<K>,
    experiment: &'a Experiment,
}

/// What a [`Trial`] found. Only a trial can make one, so no other experiment can stand in for it.
#[derive(Debug)]
#[must_use]
pub struct TrialResult {
    report: Report,
    /// Stands for the sandbox that was tried.
    responder: Arc<Responder>,
}

impl<'a, K: Kernel> Trial<'a, K> {
    pub(crate) fn new(sandbox: &'a Sandbox<K>, experiment: &'a Experiment) -> Self {
        Self {
            sandbox,
            experiment,
        }
    }

    /// The sandbox to [`spawn`](Sandbox::spawn) the experiment's processes in.
    pub fn sandbox(&self) -> &'a Sandbox<K> {
        self.sandbox
    }

    /// Runs it on the probe guest, a static Linux program of about 1 KiB that maps, loads, stores
    /// and forks when told to. This is the best way, since it takes your real faults and calls.
    ///
    /// `launch` gets the program, and starts it like any other, with pipes as its standard input
    /// and output.
    pub fn on_probe_guest<P: Pipes<K>>(
        self,
        launch: impl FnOnce(&[u8]) -> io::Result<P>,
    ) -> io::Result<TrialResult> {
        let probe = Probe::new(Piped::new(launch(&probe::program())?));
        let probe = probe.map_err(|error| io::Error::other(error.to_string()))?;
        let sandbox = self.sandbox;
        let pin = |probe: &Probe<Piped<P, K>>, space: &ProbeSpace, address, len, access| {
            let guest = probe.runner().guest(space.pid());
            let guest = guest.ok_or(PinError::NoSuchProcess)?;
            pin_in(sandbox, &guest, address, len, access)
        };
        Ok(self.run(probe, pin))
    }

    /// Runs it on calls straight into your memory manager, for one that cannot run a program yet.
    ///
    /// Each of `processes`' spaces is a [`Guest`] of this sandbox, or holds one.
    pub fn on<P>(self, processes: P) -> TrialResult
    where
        P: Processes<Space: AsRef<Guest<K>>>,
    {
        let sandbox = self.sandbox;
        let pin = |_: &P, space: &P::Space, address, len, access| {
            pin_in(sandbox, space.as_ref(), address, len, access)
        };
        self.run(processes, pin)
    }

    fn run<P: Processes>(
        self,
        processes: P,
        pin: impl Fn(&P, &P::Space, u64, u64, Access) -> Result<Pinned, PinError>,
    ) -> TrialResult {
        let identity = self.sandbox.identity().clone();
        let mut subject = WithKernelPins::new(processes, identity, pin);
        let report = self.experiment.run(&mut subject);
        self.conclude(report)
    }

    fn conclude(self, report: Report) -> TrialResult {
        let responder = Arc::clone(self.sandbox.responder());
        TrialResult { report, responder }
    }
}

impl<M: Machine> Trial<'_, Managed<M>> {
    /// Runs it on address spaces of the manager, each with a [`Cpu`] from `new_cpu` that loads and
    /// stores through your page tables. This is for a machine that cannot run a program yet.
    pub fn on_cpus<C, F>(self, new_cpu: F) -> TrialResult
    where
        C: Cpu<Platform = M::Platform>,
        F: FnMut() -> io::Result<C>,
    {
        let kernel = self.sandbox.kernel();
        let pin = |_: &OnCpus<'_, F>, space: &CpuSpace<C>, address, len, access| {
            let pinned = kernel.pin(space.address_space(), address, len, access);
            pinned.map_err(PinError::Refused)
        };
        self.run(kernel.manager().subject(new_cpu), pin)
    }
}

impl Trial<'_, Host> {
    pub(crate) fn on_host(self) -> TrialResult {
        let found = host::confirm(&self.sandbox.kernel().pin_sources);
        self.conclude(found.report().clone())
    }
}

impl TrialResult {
    pub(crate) fn report_about<K>(self, sandbox: &Sandbox<K>) -> io::Result<Report> {
        if !sandbox.owns(&self.responder) {
            return Err(io::Error::other("the result is another sandbox's"));
        }
        Ok(self.report)
    }
}

/// A guest of another sandbox has another kernel, about which this experiment must learn nothing.
fn pin_in<K: Kernel>(
    sandbox: &Sandbox<K>,
    guest: &Guest<K>,
    address: u64,
    len: u64,
    access: Access,
) -> Result<Pinned, PinError> {
    if !sandbox.owns(guest.sandbox().responder()) {
        return Err(PinError::OtherSandbox);
    }
    guest.pin(address, len, access).map_err(PinError::Refused)
}

impl<K> fmt::Debug for Trial<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Trial").field(self.sandbox).finish()
    }
}
