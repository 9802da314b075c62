//! The experiment on the host kernel: which steps run, and with which pin source.

use std::sync::Arc;

use rustix::param::page_size;

use super::kernel::{Kernel, Untried, advice};
use super::sources::is_known_to_pin;
use super::subject::{Error, Host, Patience};
use super::sys::child::next_child_is_init;
use super::sys::mapping::Pinnable;
use super::{HostPin, PinSources, Property, Provenance, Span};
use crate::experiment::failure::StepResult;
use crate::experiment::report::{Finding, Findings};
use crate::{Access, Experiment, Gap, Identity, Obstacle, Report, Step, Verdict};

/// The steps that no host can try, and why.
const BEYOND_REACH: [(Step, &str); 5] = [
    (Step::PinsInChildren, ONLY_THE_CALLER),
    (
        Step::ForkWithoutMemory,
        "the host's memory cannot be used up on purpose",
    ),
    (Step::PinShapes, ONLY_THE_CALLER),
    (Step::CrossedCases, ONLY_THE_CALLER),
    (Step::Races, "no thread is started in the calling process"),
];
const ONLY_THE_CALLER: &str = "only the calling process can pin";

/// What the experiment found on the host, and with which pins.
#[derive(Clone, Debug)]
#[must_use]
pub struct HostReport {
    report: Report,
    provenance: Provenance,
    /// The steps that the first source could not try, and the source that did.
    handed_on: Vec<(Step, String)>,
}

impl HostReport {
    /// The conclusion.
    pub fn verdict(&self) -> &Verdict {
        self.report.verdict()
    }

    /// How each step went.
    pub fn report(&self) -> &Report {
        &self.report
    }

    /// The first pin source that works, and those that were passed over.
    pub fn provenance(&self) -> &Provenance {
        &self.provenance
    }

    /// The source that pinned for `step`: the first, unless that could not and a later one could.
    pub fn source_of(&self, step: Step) -> Option<&str> {
        let later = self.handed_on.iter().find(|(other, _)| *other == step);
        later.map_or(self.provenance.source(), |(_, source)| Some(source))
    }
}

/// Runs the experiment on the kernel that runs this process, with real pins across real forks.
///
/// The pins come from the first source that works, and a step that it cannot try goes to one that
/// can. Linux 5.12 and later is [assumed](Report::assumed) to pass the steps that none can try, and
/// the long ones, which only [`confirm_thoroughly`] runs there. So is an older kernel that says
/// `COPY_ON_FORK=1` itself, which is asked over `NETLINK_RDMA`. Any other is refuted or unconfirmed.
/// Memory that a GPU driver pins is not covered.
///
/// Any thread may call it. It runs no fork handler, raises no `SIGCHLD`, and leaves no child,
/// descriptor or pin behind. Still, call it early:
///
/// - It forks this process three times or more, and each fork takes longer the more memory is resident.
///   On a kernel that it is about to refute, the forks harm this process's own pins too.
/// - It waits up to 3 seconds if this user's other processes have used up the memlock limit.
/// - Once the `verbs` source has registered memory, it is too late for `ibv_fork_init`.
/// - When the kernel frees an io_uring, shortly afterwards, it interrupts the calling thread once.
///   A call that is never restarted, such as `epoll_wait`, may then fail with `EINTR`.
pub fn confirm(sources: &PinSources) -> HostReport {
    run(sources, false, &Kernel::running())
}

/// As [`confirm`], with many pins, large pins, many forks and a walk too: about 80 forks in all.
///
/// Use it where the "host" may be a sandbox, whose `uname` vouches for nothing.
pub fn confirm_thoroughly(sources: &PinSources) -> HostReport {
    run(sources, true, &Kernel::running())
}

pub(super) fn run(sources: &PinSources, thorough: bool, kernel: &Kernel) -> HostReport {
    let sources = sources.clone().require(Property::HoldsFrames);
    let is_short = !thorough && kernel.is_trusted();
    let mut steps = Step::ALL.to_vec();
    steps.retain(|&step| BEYOND_REACH.iter().all(|(other, _)| *other != step));
    steps.retain(|step| !(is_short && step.is_long()));

    let (mut provenance, mut handed_on) = (Provenance::default(), Vec::new());
    let first = match next_child_is_init() {
        true => Err(Error::NamespaceWithoutInit),
        false => Pinner::open(&sources, Patience::new(), &mut provenance),
    };
    let mut findings = match first {
        Ok(first) => {
            let later = sources.after(&provenance);
            run_steps(first, &later, &steps, kernel, &mut handed_on)
        }
        Err(error) => {
            let obstacle = Obstacle::new(error.to_string(), advice(&error));
            Findings::all_blocked(&steps, &obstacle)
        }
    };
    for (step, why) in BEYOND_REACH {
        if kernel.is_trusted() {
            findings.assumed.push(Gap::new(Some(step), why));
        } else {
            findings.add_blocked(step, kernel.too_old(why));
        }
    }
    let long = Step::ALL.iter().filter(|step| is_short && step.is_long());
    findings
        .assumed
        .extend(long.map(|&step| Gap::new(Some(step), "only the thorough experiment runs it")));
    // A wrong byte under any other source, such as the control `vmsplice`, may be that source's
    // fault. It gives no evidence, but does not count against the host.
    let blames_source = findings.is_refuted() && !provenance.source().is_some_and(is_known_to_pin);
    let subject = if blames_source {
        Identity::unique()
    } else {
        Identity::HOST
    };
    HostReport {
        report: findings.judge(subject),
        provenance,
        handed_on,
    }
}

fn run_steps(
    mut first: Pinner,
    later: &[PinSources],
    steps: &[Step],
    kernel: &Kernel,
    handed_on: &mut Vec<(Step, String)>,
) -> Findings {
    let mut shared = first.try_together(steps);
    let mut later: Vec<_> = later.iter().map(LaterSource::new).collect();
    let Pinner { mut host, control } = first;
    Findings::of(&Experiment::ON_THE_HOST, &mut host, steps, |host, step| {
        let tried = match shared.iter().position(|(other, _)| *other == step) {
            Some(index) => kernel.interpret(step, shared.swap_remove(index).1),
            None => attempt(host, &control, step, kernel),
        };
        let untried = match tried {
            Ok(finding) => return finding,
            Err(untried) => untried,
        };
        if untried.is_about_the_source {
            for source in &mut later {
                if let Some(finding) = source.attempt(step, kernel) {
                    handed_on.extend(source.chain.names().map(|name| (step, name.to_owned())));
                    return finding;
                }
            }
        }
        kernel.excuse(step, &untried)
    })
}

/// A source that stands by for the steps that the first cannot try. It is opened when needed.
struct LaterSource<'a> {
    chain: &'a PinSources,
    opened: Option<Result<Pinner, Error>>,
}

impl<'a> LaterSource<'a> {
    fn new(chain: &'a PinSources) -> Self {
        Self {
            chain,
            opened: None,
        }
    }

    /// `None` unless the step ran to its end. A later source that fails leaves the verdict as it
    /// would be without that source.
    fn attempt(&mut self, step: Step, kernel: &Kernel) -> Option<Finding> {
        let open = || Pinner::open(self.chain, Patience::default(), &mut Provenance::default());
        let pinner = self.opened.get_or_insert_with(open).as_mut().ok()?;
        let finding = attempt(&mut pinner.host, &pinner.control, step, kernel).ok()?;
        matches!(finding, Finding::Passed | Finding::Refuted(..)).then_some(finding)
    }
}

/// The host, with one pin source that has been seen to hold frames.
struct Pinner {
    host: Host,
    /// It lives to the end, which keeps the source open from one step to the next.
    control: HostPin,
}

impl Pinner {
    /// Chooses the first of `sources` that works, and checks its claim to hold frames.
    ///
    /// A "device" that goes through the page tables follows the parent to its new page, so it would
    /// pass on any kernel. Here it is caught following the address to other pages.
    fn open(
        sources: &PinSources,
        mut patience: Patience,
        provenance: &mut Provenance,
    ) -> Result<Self, Error> {
        const MARK: &[u8] = b"the frame that was pinned";
        let mapping = Arc::new(Pinnable::private(page_size())?);
        let span = Span::new(mapping.clone(), 0..MARK.len())?;
        span.store(0, MARK)?;
        let mut control =
            patience.retry(|| sources.pin_traced(span.clone(), Access::ReadWrite, provenance))?;
        mapping.replace(0..page_size())?;
        let mut found = [0; MARK.len()];
        control.read(0, &mut found)?;
        if found != MARK {
            return Err(Error::FollowsAddresses);
        }
        let sources = sources.clone().narrowed_to(provenance);
        let host = Host { sources, patience };
        Ok(Self { host, control })
    }

    /// Runs those of `steps` that can share their forks. They wait for no locked memory, since one
    /// that finds none is run again alone.
    fn try_together(&mut self, steps: &[Step]) -> Vec<(Step, StepResult<Host>)> {
        let mut steps = steps.to_vec();
        steps.retain(|&step| can_pin_for(&self.control, step));
        let patience = std::mem::take(&mut self.host.patience);
        let results = Experiment::ON_THE_HOST.try_together(&mut self.host, &steps);
        self.host.patience = patience;
        results
    }
}

/// Whether the source of `control` has the pins that `step` takes.
fn can_pin_for(control: &HostPin, step: Step) -> bool {
    step.access() != Access::ReadOnly || !control.provenance().lost().contains(&Property::ReadOnly)
}

fn attempt(
    host: &mut Host,
    control: &HostPin,
    step: Step,
    kernel: &Kernel,
) -> Result<Finding, Untried> {
    if !can_pin_for(control, step) {
        return Err(Untried::by_the_source(
            "this pin source cannot pin read-only",
        ));
    }
    // The long steps come last, and ask for more than many a limit will ever allow.
    if step.is_long() {
        host.patience = Patience::default();
    }
    kernel.interpret(step, kernel.experiment().try_step(host, step))
}
