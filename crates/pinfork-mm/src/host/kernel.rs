//! What a step's failure means on the host, and what the kernel's version vouches for.

use std::cell::Cell;
use std::ops::Range;

use super::PinErrorKind;
use super::claims::says_copy_on_fork;
use super::subject::{Error, memlock_limit};
use crate::experiment::action::Action;
use crate::experiment::failure::Failure;
use crate::experiment::report::Finding;
use crate::{Backing, Experiment, Obstacle, Step};

type Version = (u32, u32);

/// The first Linux that copies every kind of pinned page at fork. 5.9 left out hugetlb.
const TRUSTED_SINCE: Version = (5, 12);
/// Until `PG_anon_exclusive`, a store to a pinned page that had been read-only made a copy of it.
const LOSES_PINS_WITHOUT_FORK: Range<Version> = TRUSTED_SINCE..(5, 19);

/// A step could not run, for a reason that need be no fault of the kernel's.
pub(super) struct Untried {
    why: String,
    /// Something ran out or is absent, as it often is on Linux. Otherwise a call was refused that
    /// today's Linux grants.
    is_shortage: bool,
    /// Another pin source might do better.
    pub(super) is_about_the_source: bool,
}

impl Untried {
    pub(super) fn by_the_source(why: impl Into<String>) -> Self {
        Self {
            why: why.into(),
            is_shortage: true,
            is_about_the_source: true,
        }
    }
}

pub(super) struct Kernel {
    /// What `uname -r` prints.
    release: String,
    /// The version that it is judged as.
    version: Version,
    /// It has shown the fault of [`LOSES_PINS_WITHOUT_FORK`].
    loses_protected_pins: Cell<bool>,
}

impl Kernel {
    pub(super) fn running() -> Self {
        let uname = rustix::system::uname();
        Self::of(&uname.release().to_string_lossy(), says_copy_on_fork)
    }

    /// Linux's source forbids a backport of `COPY_ON_FORK` without the fixes to fork
    /// (`nldev_sys_get_doit`). So an old kernel that says 1, as RHEL 8's would, counts as 5.12.
    pub(super) fn of(release: &str, says_copy_on_fork: impl FnOnce() -> bool) -> Self {
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        let mut next = || numbers.next()?.ok();
        let mut version = next().zip(next()).unwrap_or_default();
        if version < TRUSTED_SINCE && says_copy_on_fork() {
            version = TRUSTED_SINCE;
        }
        Self {
            release: release.to_owned(),
            version,
            loses_protected_pins: Cell::new(false),
        }
    }

    pub(super) fn is_trusted(&self) -> bool {
        self.version >= TRUSTED_SINCE
    }

    /// The one for the next step, which leaves out of the walk what is known to fail.
    pub(super) fn experiment(&self) -> Experiment {
        match self.loses_protected_pins.get() {
            true => Experiment::ON_THE_HOST_UNPROTECTED,
            false => Experiment::ON_THE_HOST,
        }
    }

    pub(super) fn interpret(
        &self,
        step: Step,
        result: Result<(), Failure<Error>>,
    ) -> Result<Finding, Untried> {
        if step == Step::Protect && LOSES_PINS_WITHOUT_FORK.contains(&self.version) {
            let is_lost = result.as_ref().is_err_and(Failure::is_refuted_without_fork);
            self.loses_protected_pins.set(is_lost);
        }
        let protects = matches!(step, Step::Protect | Step::SplitMapping);
        let failure = match result {
            Ok(()) => return Ok(Finding::Passed),
            // Such a kernel says 1 itself, and a 0 would not save the page, since no fork loses it.
            Err(failure @ Failure::Refuted(..)) if protects && self.loses_protected_pins.get() => {
                return Ok(Finding::Assumed(format!(
                    "Linux before 5.19 loses a pin on pages that are made read-only, fork or no \
                     fork: {failure}"
                )));
            }
            Err(Failure::Refuted(refutation, ops)) => return Ok(Finding::Refuted(refutation, ops)),
            Err(failure) => failure,
        };
        let advice = match &failure {
            Failure::Error(call, error) => match untried(step, &failure, *call, error) {
                Some(untried) => return Err(untried),
                None => advice(error),
            },
            _ => TRY_AGAIN.to_owned(),
        };
        let cause = format!("in step {}, {failure}", step.name());
        Ok(Finding::Blocked(Obstacle::new(cause, advice)))
    }

    /// What follows when no source could try `step`.
    pub(super) fn excuse(&self, step: Step, untried: &Untried) -> Finding {
        let ((major, minor), why) = (TRUSTED_SINCE, &untried.why);
        // These lack some calls that the steps make, such as io_uring's pins on files.
        let is_early = LOSES_PINS_WITHOUT_FORK.contains(&self.version);
        if is_early || self.is_trusted() && untried.is_shortage {
            return Finding::Assumed(format!(
                "{why}; Linux has handled the case since {major}.{minor}"
            ));
        }
        if !self.is_trusted() {
            return Finding::Blocked(self.too_old(why));
        }
        Finding::Blocked(Obstacle::new(
            format!("in step {}, {why}", step.name()),
            "Linux grants that call, so look for a sandbox, a seccomp filter or a security module \
             that forbids it",
        ))
    }

    /// For a step that could not be tried on a kernel that nothing vouches for.
    pub(super) fn too_old(&self, why: &str) -> Obstacle {
        let (major, minor) = TRUSTED_SINCE;
        Obstacle::new(
            format!(
                "a step could not be tried ({why}), and Linux {} is too old to be trusted without it",
                self.release.escape_debug()
            ),
            format!(
                "use Linux {major}.{minor} or later. An older kernel is trusted only if it says \
                 COPY_ON_FORK=1 itself, as one with those fixes backported does once ib_core is loaded"
            ),
        )
    }
}

/// `None` if the host has failed in the middle of something, and not merely declined it.
fn untried(step: Step, failure: &Failure<Error>, call: Action, error: &Error) -> Option<Untried> {
    use libc::{EAGAIN, EFBIG, EMFILE, ENFILE, ENOMEM};
    let untried = |why: String, is_shortage: bool| Untried {
        why,
        is_shortage,
        is_about_the_source: call == Action::Pin,
    };
    let why = match (step.backing(), call, error.raw_os_error()) {
        // The child has died, or has lost its memory.
        (_, Action::ChildStore, _) => return None,
        (Backing::Base, _, errno) => {
            let is_shortage = matches!(errno, Some(ENOMEM | EAGAIN | EMFILE | ENFILE | EFBIG));
            return (failure.may_be_a_limit(step))
                .then(|| untried(failure.to_string(), is_shortage));
        }
        (_, Action::Map, _) => "no such page could be had",
        (_, Action::Pin, Some(libc::ENOMEM)) => "the memlock limit has no room for one",
        // libibverbs' workaround cannot advise on part of a hugetlb page.
        (Backing::Hugetlb, Action::Pin, _) => "this pin source would not take one",
        (Backing::Hugetlb, Action::Fork, Some(libc::ENOMEM)) => {
            "the pool has no page for the child's copy"
        }
        _ => return None,
    };
    Some(untried(why.to_owned(), true))
}

const TRY_AGAIN: &str = "try again, or with another pin source";

pub(super) fn advice(error: &Error) -> String {
    let kind = match error {
        Error::Pin(error) => Some(error.kind()),
        Error::FollowsAddresses => return "use a pin source that takes real pins".to_owned(),
        Error::NamespaceWithoutInit => {
            return "confirm before unshare(CLONE_NEWPID), or give `unshare` the option --fork"
                .to_owned();
        }
        Error::Io(_) => None,
    };
    match (kind, error.raw_os_error(), memlock_limit()) {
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

    fn failed(step: Step, call: Action, release: &str) -> Finding {
        failed_with(libc::ENOMEM, step, call, release)
    }

    fn failed_with(errno: i32, step: Step, call: Action, release: &str) -> Finding {
        let error = Rc::new(io::Error::from_raw_os_error(errno).into());
        let kernel = Kernel::of(release, || false);
        let tried = kernel.interpret(step, Err(Failure::Error(call, error)));
        tried.unwrap_or_else(|untried| kernel.excuse(step, &untried))
    }

    #[test]
    fn hugetlb_may_go_untried_only_from_linux_5_12() {
        let untried = |release| failed(Step::HugetlbPage, Action::Map, release);
        for new in ["5.12.0", "5.12-rc1", "6.1.0-18-amd64", "10.0"] {
            assert!(matches!(untried(new), Finding::Assumed(_)), "{new}");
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
            assert!(matches!(untried(old), Finding::Blocked(_)), "{old}");
        }
    }

    #[test]
    fn an_old_kernel_that_cannot_try_a_later_step_is_unconfirmed() {
        let found = failed(Step::Remap, Action::Change, "4.18.0-553.el8");
        assert!(matches!(found, Finding::Blocked(_)));
    }

    #[test]
    fn a_version_vouches_for_a_shortage_but_not_for_a_refusal() {
        let found = |errno| failed_with(errno, Step::Remap, Action::Change, "6.12.0");
        assert!(matches!(found(libc::ENOMEM), Finding::Assumed(_)));
        for errno in [libc::EINVAL, libc::ENOSYS, libc::EFAULT, libc::EPERM] {
            assert!(matches!(found(errno), Finding::Blocked(_)), "{errno}");
        }
    }

    #[test]
    fn linux_5_12_to_5_18_is_excused_a_call_that_it_does_not_have() {
        for release in ["5.12.0", "5.18.19"] {
            let found = failed_with(libc::EOPNOTSUPP, Step::SharedFile, Action::Pin, release);
            assert!(matches!(found, Finding::Assumed(_)), "{release}");
        }
    }

    #[test]
    fn an_old_kernel_that_says_1_is_judged_as_linux_5_12_and_a_new_one_is_not_asked() {
        let backport = Kernel::of("4.18.0-553.el8", || true);
        let untried = Untried::by_the_source("no such page could be had");
        let found = backport.excuse(Step::HugetlbPage, &untried);
        assert!(matches!(found, Finding::Assumed(_)));
        let wrong_byte = backport.interpret(Step::Protect, Err(Failure::of_protect(true)));
        assert!(matches!(wrong_byte, Ok(Finding::Refuted(..))));

        let new = Kernel::of("6.1.0", || panic!("it was asked"));
        assert_eq!(new.version, (6, 1));
    }

    #[test]
    fn no_version_excuses_any_other_failure() {
        for (step, call) in [
            (Step::ParentWrites, Action::Map),
            (Step::TwoForks, Action::Pin),
            (Step::TransparentHugePage, Action::Fork),
            (Step::HugetlbPage, Action::ChildLoad),
            (Step::Walk, Action::ChildLoad),
            (Step::ManyForks, Action::ChildStore),
        ] {
            let found = failed(step, call, "6.12.0");
            assert!(matches!(found, Finding::Blocked(_)), "{step:?}");
        }
    }

    #[test]
    fn only_linux_5_12_to_5_18_is_forgiven_a_pin_that_protect_alone_loses() {
        let refuted = |release, needs_a_fork| {
            let kernel = Kernel::of(release, || false);
            [
                (Step::Protect, needs_a_fork),
                (Step::SplitMapping, true),
                (Step::Walk, true),
            ]
            .map(|(step, forks)| {
                let found = kernel.interpret(step, Err(Failure::of_protect(forks)));
                matches!(found, Ok(Finding::Refuted(..)))
            })
        };
        assert_eq!(refuted("5.15.0", false), [false, false, true]);
        for (release, needs_a_fork) in [("5.10.0", false), ("5.15.0", true), ("5.19.0", false)] {
            assert_eq!(refuted(release, needs_a_fork), [true; 3], "{release}");
        }
    }
}
