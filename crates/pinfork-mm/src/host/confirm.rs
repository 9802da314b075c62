//! The experiment on the host kernel, and the rules for the steps that a host cannot try.

use std::sync::Arc;

use super::subject::{Error, Host, Patience};
use super::sys::mapping::Mapping;
use super::{HostPin, PinErrorKind, PinSources, Property, Provenance, Span, sys};
use crate::experiment::family::{run_alone, run_together};
use crate::experiment::stop::{Operation, Stop};
use crate::{Access, Backing, Obstacle, Outcome, Report, Step, Verdict};

/// The first Linux that copies every kind of pinned page at fork. 5.9 left out hugetlb.
const COMPLETE_SINCE: (u32, u32) = (5, 12);

/// What the experiment found on the host, and with which pins.
#[derive(Clone, Debug)]
#[must_use]
pub struct HostReport {
    report: Report,
    provenance: Provenance,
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

    /// The pin source that was used, and those that were passed over.
    pub fn provenance(&self) -> &Provenance {
        &self.provenance
    }
}

/// Runs the experiment on the kernel that runs this process, with real pins across real forks.
///
/// The pins come from the first source that works, and its verdict is final. A step that the host
/// cannot try, for want of a huge page or of read-only pins, is left out on Linux 5.12 and later
/// and blocks the confirmation before that. Memory that a GPU driver pins is not covered.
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
    let sources = sources.clone().require(Property::HoldsFrames);
    let mut patience = Patience::new();
    let mut provenance = Provenance::default();
    let report = match control_pin(&sources, &mut patience, &mut provenance) {
        // It lives to the end, which keeps the source open from one step to the next.
        Ok(_control) => run_steps(sources.narrowed_to(&provenance), &provenance, patience),
        Err(error) => {
            let obstacle = Obstacle::new(error.to_string(), advice(&error));
            Report::judge(crate::Identity::HOST, |_| {
                Outcome::Blocked(obstacle.clone())
            })
        }
    };
    HostReport { report, provenance }
}

/// A fork is most of the cost, so the steps share theirs. One that then cannot finish, as when the
/// memlock limit has no room for all their pins, is run again alone.
fn run_steps(sources: PinSources, provenance: &Provenance, patience: Patience) -> Report {
    let release = sys::kernel_release();
    let can_pin = |step: Step| {
        step.access() != Access::ReadOnly || !provenance.lost().contains(&Property::ReadOnly)
    };
    // A hugetlb pool with just one free page would fail everyone's fork.
    let mut together = Step::ALL.to_vec();
    together.retain(|&step| can_pin(step) && step != Step::HugetlbPage);
    let mut host = Host {
        sources,
        patience: Patience::default(),
    };
    let results = run_together(&mut host, &together);
    host.patience = patience;
    Report::judge(crate::Identity::HOST, |step| {
        if !can_pin(step) {
            return untried("this pin source cannot pin read-only", &release);
        }
        let went = together.iter().zip(&results).find(|(s, _)| **s == step);
        match went.map(|(_, went)| outcome(step, went.clone(), &release)) {
            None | Some(Outcome::Blocked(_)) => outcome(step, run_alone(&mut host, step), &release),
            Some(outcome) => outcome,
        }
    })
}

/// Chooses the source, and checks its claim to hold frames.
///
/// A "device" that goes through the page tables follows the parent to its new page, so it would
/// pass every step on any kernel. Here it is caught following the address to other pages.
fn control_pin(
    sources: &PinSources,
    patience: &mut Patience,
    provenance: &mut Provenance,
) -> Result<HostPin, Error> {
    const MARK: &[u8] = b"the frame that was pinned";
    let mapping = Arc::new(Mapping::private(sys::page_size())?);
    let span = Span::new(mapping.clone(), 0..MARK.len())?;
    span.store(0, MARK)?;
    let mut pin =
        patience.retry(|| sources.pin_traced(span.clone(), Access::ReadWrite, provenance))?;
    mapping.replace_pages()?;
    let mut found = [0; MARK.len()];
    pin.read(0, &mut found)?;
    match found == MARK {
        true => Ok(pin),
        false => Err(Error::FollowsAddresses),
    }
}

fn outcome(step: Step, went: Result<(), Stop<Error>>, release: &str) -> Outcome {
    let stop = match went {
        Ok(()) => return Outcome::Passed,
        Err(Stop::Refuted(refutation)) => return Outcome::Refuted(refutation),
        Err(stop) => stop,
    };
    if let Some(why) = want_of_huge_pages(step, &stop) {
        return untried(why, release);
    }
    let advice = match &stop {
        Stop::Failed(_, error) => advice(error),
        _ => TRY_AGAIN.to_owned(),
    };
    Outcome::Blocked(Obstacle::new(
        format!("in step {}, {stop}", step.name()),
        advice,
    ))
}

/// Whether a step stopped only because the host could not spare what it needs.
fn want_of_huge_pages(step: Step, stop: &Stop<Error>) -> Option<&'static str> {
    let Stop::Failed(operation, error) = stop else {
        return None;
    };
    match (step.backing(), operation, error.raw_os_error()) {
        (Backing::Base, ..) => None,
        (_, Operation::Map, _) => Some("no such page could be had"),
        (_, Operation::Pin, Some(libc::ENOMEM)) => Some("the memlock limit has no room for one"),
        // libibverbs' workaround cannot advise on part of a hugetlb page.
        (Backing::Hugetlb, Operation::Pin, _) => Some("this pin source would not take one"),
        (Backing::Hugetlb, Operation::Fork, Some(libc::ENOMEM)) => {
            Some("the pool has no page for the child's copy")
        }
        _ => None,
    }
}

fn untried(why: &str, release: &str) -> Outcome {
    let (major, minor) = COMPLETE_SINCE;
    let mut numbers = (release.split(|c: char| !c.is_ascii_digit())).map(|n| n.parse().ok());
    match numbers.next().flatten().zip(numbers.next().flatten()) {
        Some(version) if version >= COMPLETE_SINCE => Outcome::Skipped(format!(
            "{why}; Linux has handled the case since {major}.{minor}"
        )),
        _ => Outcome::Blocked(Obstacle::new(
            format!(
                "a step could not be tried ({why}), and Linux {} is too old to be trusted without it",
                release.escape_debug()
            ),
            format!(
                "use Linux {major}.{minor} or later, or let every step run: that takes the verbs pin \
                 source, transparent huge pages, 2 free pages in vm.nr_hugepages and `ulimit -l 8192`"
            ),
        )),
    }
}

const TRY_AGAIN: &str = "try again, or with another pin source";

fn advice(error: &Error) -> String {
    let kind = match error {
        Error::Pin(error) => Some(error.kind()),
        Error::FollowsAddresses => return "use a pin source that takes real pins".to_owned(),
        Error::Io(_) => None,
    };
    match (kind, error.raw_os_error(), sys::memlock_limit()) {
        (Some(PinErrorKind::Failed), Some(libc::ENOMEM), Some(limit)) => {
            return format!(
                "raise the memlock limit (`ulimit -l`, or `--ulimit memlock=` for a container): \
                 it is {} KiB, which all of this user's io_uring programs share",
                limit / 1024
            );
        }
        (Some(PinErrorKind::Unavailable | PinErrorKind::Refused), ..) => {
            "allow io_uring (see the seccomp profile and kernel.io_uring_disabled), or provide \
             libibverbs and an RDMA device with an active port"
        }
        (Some(PinErrorKind::Inherited), ..) => "make the pin sources in the process that uses them",
        (_, Some(libc::EMFILE | libc::ENFILE), _) => "raise the limit on open files (`ulimit -n`)",
        (_, Some(libc::EAGAIN), _) => "raise the limit on processes (`ulimit -u`, or pids.max)",
        (_, Some(libc::ENOMEM), _) => "free some memory, or confirm before the process has grown",
        (_, Some(libc::EPERM | libc::EACCES | libc::ENOSYS), _) => {
            "look for a seccomp filter or a security module that forbids the call"
        }
        _ => TRY_AGAIN,
    }
    .to_owned()
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::rc::Rc;

    use super::*;

    fn failed(step: Step, operation: Operation, errno: i32, release: &str) -> Outcome {
        let error = io::Error::from_raw_os_error(errno);
        outcome(
            step,
            Err(Stop::Failed(operation, Rc::new(error.into()))),
            release,
        )
    }

    #[test]
    fn hugetlb_may_go_untried_only_from_linux_5_12() {
        let skipped = |release| {
            let outcome = failed(Step::HugetlbPage, Operation::Map, libc::ENOMEM, release);
            matches!(outcome, Outcome::Skipped(_))
        };
        for new in ["5.12.0", "5.12-rc1", "6.1.0-18-amd64", "10.0"] {
            assert!(skipped(new), "{new}");
        }
        for old in [
            "5.11.22",
            "5.9.0",
            "4.18.0-553.el8",
            "2.6.72",
            "6",
            "",
            "linux-6.1",
        ] {
            assert!(!skipped(old), "{old}");
        }
    }

    #[test]
    fn no_version_excuses_any_other_failure() {
        for (step, operation) in [
            (Step::ParentWrites, Operation::Map),
            (Step::TwoForks, Operation::Pin),
            (Step::TransparentHugePage, Operation::Fork),
            (Step::HugetlbPage, Operation::ChildLoad),
        ] {
            let outcome = failed(step, operation, libc::ENOMEM, "6.12.0");
            assert!(matches!(outcome, Outcome::Blocked(_)), "{outcome:?}");
        }
    }
}
