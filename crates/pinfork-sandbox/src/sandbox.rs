//! The one owner of a sandbox's evidence, provider, devices and proxy.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::{fmt, io};

use pinfork_devices::{Devices, Error, SysfsTree};
use pinfork_mm::{Evidence, Experiment, Identity, Report};
use pinfork_nldev::{Command, Messages};
use pinfork_provider::{CharDevice, Device, Errno, Inventory};
use pinfork_uverbs::{Proxy, RdmaCm};

use crate::kernel::Sealed;
use crate::responder::Responder;
use crate::sysfs::Sysfs;
use crate::{Answer, Guest, Kernel, Options, Trial};

const FORKS_ALL_THE_SAME: &str =
    "the kernel told the experiment that it lacks Feature::Fork, and has forked a guest";

/// RDMA for the guests of one [`Kernel`], in one network namespace. Clones are the same sandbox.
///
/// It runs the experiment on that kernel, and its guests hear `COPY_ON_FORK=1` only while the
/// result stands. Guests come only from [`spawn`](Self::spawn) and [`Guest::fork`], so none can
/// hear about a memory manager that is not its own.
///
/// It starts no thread, and any thread may use it if the kernel allows that.
pub struct Sandbox<K>(Arc<Shared<K>>);

struct Shared<K> {
    kernel: K,
    identity: Identity,
    responder: Arc<Responder>,
    proxy: Proxy,
    rdma_cm: RdmaCm,
    sysfs: Sysfs,
    experiment: Experiment,
    first_experiment: Once,
    /// Whether the kernel has told an experiment that it has no fork, and whether it has made one.
    lacks_fork: AtomicBool,
    has_forked: AtomicBool,
    /// Why the last experiment gave no evidence. Once one has refuted the kernel, it is that one.
    why_not: Mutex<Option<String>>,
}

impl<K: Kernel> Sandbox<K> {
    /// Runs the brief experiment on `kernel`, and makes a sandbox whose guests see `devices`.
    ///
    /// It fails only if the devices cannot be read. If the experiment does not confirm, guests hear
    /// 0, and both [`copy_on_fork`](Self::copy_on_fork) and a `tracing` warning say why.
    pub fn new(kernel: K, devices: Devices) -> Result<Self, Error> {
        Self::with_options(kernel, devices, Options::default())
    }

    /// As [`new`](Self::new), with other limits or another experiment.
    pub fn with_options(kernel: K, devices: Devices, options: Options) -> Result<Self, Error> {
        let identity = kernel.identity(Sealed);
        let responder = Arc::new(Responder::new(&identity, devices)?);
        responder.provider.set_socket_limit(options.socket_limit);
        let visible = Arc::clone(&responder);
        let rdma_cm = RdmaCm::new(&options.proxy, options.addresses, move || {
            visible.inventory()
        });
        let sandbox = Self(Arc::new(Shared {
            kernel,
            identity,
            responder,
            proxy: options.proxy,
            rdma_cm,
            sysfs: Sysfs::new(options.sysfs),
            experiment: options.experiment,
            first_experiment: Once::new(),
            lacks_fork: AtomicBool::new(false),
            has_forked: AtomicBool::new(false),
            why_not: Mutex::default(),
        }));
        if !options.is_lazy {
            sandbox.run_first_experiment();
        }
        Ok(sandbox)
    }

    /// The kernel that it was made with.
    pub fn kernel(&self) -> &K {
        &self.0.kernel
    }

    /// Makes a guest with an empty address space, for a first process or an `execve`.
    pub fn spawn(&self, platform: K::Platform) -> Result<Guest<K>, Errno> {
        let space = self.kernel().new_space(platform)?;
        Ok(Guest::new(self.clone(), space))
    }

    /// What a guest that asks now hears, and why if that is 0.
    pub fn copy_on_fork(&self) -> Answer {
        self.run_first_experiment();
        let why_not = match self.responder().provider.copy_on_fork() {
            Ok(answer) if answer.is_on() => None,
            Ok(_) => Some(self.why_not().clone().unwrap_or_else(|| {
                "a pinned page has moved, or nearly has, since the experiment; the log says how"
                    .into()
            })),
            Err(error) => Some(error.to_string()),
        };
        Answer { why_not }
    }

    /// Runs `experiment` on the kernel now, as its own tests should run the whole one.
    ///
    /// A refutation withdraws the 1 for good. An experiment that cannot finish changes nothing.
    /// A [lazy](Options::lazy) sandbox runs no other afterwards.
    pub fn confirm(&self, experiment: &Experiment) -> io::Result<Report> {
        let report = self.run_experiment(experiment);
        self.0.first_experiment.call_once_force(|_| {});
        report
    }

    fn run_experiment(&self, experiment: &Experiment) -> io::Result<Report> {
        let was_refuted = self.0.identity.is_refuted();
        let result = self.kernel().experiment(Trial::new(self, experiment));
        let report = result.and_then(|result| result.report_about(self));
        let why_not = match &report {
            Err(error) => Some(format!("the experiment could not start: {error}")),
            Ok(report) => match report.verdict().evidence() {
                None => Some(format!("it is {}", report.verdict())),
                Some(evidence) if !self.may_hold(evidence) => {
                    self.0.identity.refute();
                    Some(FORKS_ALL_THE_SAME.into())
                }
                Some(evidence) => {
                    let given = self.responder().provider.set_evidence(evidence.clone());
                    given.err().map(|error| error.to_string())
                }
            },
        };
        let mut kept = self.why_not();
        if !was_refuted || kept.is_none() {
            *kept = why_not;
        }
        report
    }

    /// Evidence that assumes no fork rules out forks from now on, and is void after an earlier one.
    fn may_hold(&self, evidence: &Evidence) -> bool {
        if !evidence.assumes_no_fork() {
            return true;
        }
        self.0.lacks_fork.store(true, SeqCst);
        !self.0.has_forked.load(SeqCst)
    }

    /// Has the kernel fork `parent`, unless the evidence assumes that it cannot.
    pub(crate) fn fork(&self, parent: &K::Space, platform: K::Platform) -> Result<K::Space, Errno> {
        // Once it has forked, such evidence is void, so nothing rests on it.
        if self.0.lacks_fork.load(SeqCst) && !self.0.has_forked.load(SeqCst) {
            return Err(Errno::ENOSYS);
        }
        let child = self.kernel().fork(parent, platform)?;
        let is_first = !self.0.has_forked.swap(true, SeqCst);
        // Another thread's experiment may have ended meanwhile.
        if is_first && self.0.lacks_fork.load(SeqCst) {
            self.withdraw(FORKS_ALL_THE_SAME);
        }
        Ok(child)
    }

    /// Makes guests hear 0 for good, as when a check of your own finds that a pinned page has moved.
    ///
    /// libfabric keeps a 1 that it has heard, so this protects only those that ask later.
    pub fn withdraw(&self, reason: impl fmt::Display) {
        let reason = reason.to_string();
        tracing::warn!(?reason, "answering COPY_ON_FORK=0 from now on");
        *self.why_not() = Some(reason);
        self.0.identity.refute();
    }

    /// The devices that guests see now.
    pub fn inventory(&self) -> Inventory {
        self.responder().inventory()
    }

    /// What guests' `/dev/infiniband` holds, for [`Guest::open_device`]. Only the host's devices
    /// have nodes: those of a fixed inventory can be listed, but not opened.
    pub fn nodes(&self) -> Vec<CharDevice> {
        if !self.responder().has_host_devices() {
            return Vec::new();
        }
        let inventory = self.inventory();
        let nodes = inventory.devices().iter().filter_map(Device::uverbs);
        nodes.chain(inventory.rdma_cm()).cloned().collect()
    }

    /// What guests' `/sys` holds: the devices that they see now, and no others. Ask for it at each
    /// lookup. `docs/sysfs.md` says how to serve it.
    pub fn sysfs(&self) -> Arc<SysfsTree> {
        self.0.sysfs.tree_of(self.inventory())
    }

    /// The proxy, which knows what it [supports](Proxy::supports) and what guests have
    /// [used](Proxy::used).
    pub fn proxy(&self) -> &Proxy {
        &self.0.proxy
    }

    /// Makes sure that the answer to `request`, a guest's datagram, will be up to date.
    pub(crate) fn prepare_for(&self, request: &[u8]) {
        if !self.0.first_experiment.is_completed() {
            let mut commands = Messages::new(request).map(|message| message.header().command());
            if commands.any(|command| command == Some(Command::SYS_GET)) {
                self.run_first_experiment();
            }
        }
        self.responder().refresh_for(request);
    }

    /// If an embedder's code panics in it, the next question tries again.
    fn run_first_experiment(&self) {
        self.0.first_experiment.call_once_force(|_| {
            // It keeps the reason for any failure.
            let _ = self.run_experiment(&self.0.experiment);
            if let Some(reason) = &*self.why_not() {
                tracing::warn!(?reason, "answering COPY_ON_FORK=0");
            }
        });
    }
}

impl<K> Sandbox<K> {
    pub(crate) fn identity(&self) -> &Identity {
        &self.0.identity
    }

    pub(crate) fn responder(&self) -> &Arc<Responder> {
        &self.0.responder
    }

    pub(crate) fn rdma_cm(&self) -> &RdmaCm {
        &self.0.rdma_cm
    }

    /// Whether this is the sandbox that has `responder`.
    pub(crate) fn owns(&self, responder: &Arc<Responder>) -> bool {
        Arc::ptr_eq(self.responder(), responder)
    }

    fn why_not(&self) -> MutexGuard<'_, Option<String>> {
        let why_not = self.0.why_not.lock();
        why_not.unwrap_or_else(PoisonError::into_inner)
    }
}

impl<K> Clone for Sandbox<K> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<K> fmt::Debug for Sandbox<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sandbox").field(self.identity()).finish()
    }
}
