//! What the findings mean for the person who asked, and what to do next.
//!
//! No step may break a job that works. So one that takes a workaround away needs a look at the
//! job's own libraries, and one that adds it is only for a job that fails.

use pinfork_mm::Verdict;

use super::findings::{Answer, Findings};
use super::job::{Job, Server};
use super::libraries::{FABRIC_ASKS_SINCE, TRUSTS_SINCE};
use super::variables::{EFA_FORK_SAFE, FORK_SAFE, HUGE_PAGES};

pub(super) struct Advice {
    pub(super) conclusion: String,
    /// The most useful comes first.
    pub(super) steps: Vec<String>,
}

fn advice(conclusion: &str, steps: impl IntoIterator<Item = String>) -> Advice {
    Advice {
        conclusion: conclusion.to_owned(),
        steps: steps.into_iter().collect(),
    }
}

impl Findings {
    pub(super) fn advice(&self) -> Advice {
        let is_refuted = matches!(self.host.verdict(), Verdict::Refuted(_));
        let mut advice = if is_refuted && self.host.provenance().source() == Some("vmsplice") {
            advice(
                "The control was refuted, as it should be: vmsplice is no real pin. That says \
                 nothing against this machine.",
                ["Run `pinfork doctor` without --pin-sources for this machine's verdict.".into()],
            )
        } else if is_refuted {
            self.when_refuted()
        } else if self.server() == Some(Server::Dead) {
            advice(
                "This job's pinfork server has died. A library that has heard its answer keeps it, \
                 but whatever asks from now on hears nothing.",
                ["Restart the job, or its container, at its next checkpoint. Nothing else brings \
                  the server back."
                    .into()],
            )
        } else if self.server() == Some(Server::Unknown) {
            advice(
                "This process was started under `pinfork run` but cannot be matched to a server, \
                 so the doctor cannot tell whether that lives.",
                ["Examine the job's first process if that still runs, as root if root started it.".into()],
            )
        } else if self.is_supervised() && self.job.as_ref().is_some_and(|job| !job.is_filtered) {
            advice(
                "The doctor runs under pinfork and this job does not, so it cannot tell what the \
                 job hears.",
                ["Run the doctor outside `pinfork run`, and on the host.".into()],
            )
        } else if self.hears.is_1() {
            self.when_hearing_1()
        } else {
            self.when_not_hearing_1()
        };
        advice.steps.extend(self.about_limits());
        advice
    }

    fn when_refuted(&self) -> Advice {
        if !self.hears.is_1() {
            let upgrade =
                "Move to Linux 5.19 or later, or to a sandbox that copies pinned pages at fork.";
            return advice(
                "Fork moves a process off its pinned pages here, so an RDMA program that forks can \
                 lose data without any error.",
                [
                    upgrade.into(),
                    self.workaround("Until then, if the job must fork,"),
                ],
            );
        }
        let report = "Do not fork after registering memory, and send `pinfork doctor -v` to whoever \
                      makes the kernel or sandbox.";
        let run = format!(
            "To have libraries protect themselves, start the job under `pinfork run`, which \
             answers 0. {}",
            self.workaround("If the job must fork,")
        );
        advice(
            "The kernel says COPY_ON_FORK=1, and the experiment refutes it. RDMA programs that fork \
             here can lose data without any error.",
            [report.into()]
                .into_iter()
                .chain(self.run_obstacle.is_none().then_some(run)),
        )
    }

    fn when_hearing_1(&self) -> Advice {
        if let Some((library, step)) = self.about_deaf_library() {
            let conclusion = format!("Programs that ask hear 1, but this {library} never asks.");
            return advice(&conclusion, [step]);
        }
        let is_pressed = |job: &Job| job.mappings.is_near_limit() || job.memlock.is_near_limit();
        let conclusion = match &self.job {
            Some(job) if is_pressed(job) => "This job hears 1, but is close to one of its limits.",
            Some(_) if self.libraries.has_unread => {
                "This job hears 1, but has mapped code that the doctor could not read."
            }
            Some(_) => "This job hears 1, and nothing needs doing.",
            None => "Programs hear 1, and nothing needs doing.",
        };
        let hint = match &self.job {
            Some(_) if self.libraries.has_unread => Some(
                "That may be a libfabric that never asks, so keep any fork variable. If the file has \
                 been deleted or replaced, root can still read it: run this as root.",
            ),
            Some(_) if self.libraries.verbs.is_empty() => Some(
                "It has mapped no libibverbs so far. If it is a launcher, examine one of its workers.",
            ),
            Some(_) => None,
            None if self.is_supervised() => Some(
                "Start the job the way that this was started. The 1 may come from an outer \
                 `pinfork run` or agent, and not from the kernel.",
            ),
            None => Some(
                "If a job aborts all the same, examine it with `pinfork doctor --pid PID`: it may \
                 have its own libraries or sandbox.",
            ),
        };
        advice(
            conclusion,
            self.about_old_verbs()
                .into_iter()
                .chain(hint.map(Into::into)),
        )
    }

    fn when_not_hearing_1(&self) -> Advice {
        const AGENT: &str = "run `pinfork agent` on the host and start the container with the \
                             profile from `pinfork profile`";
        let verdict = self.host.verdict();
        let is_from_pinfork = matches!(self.hears, Answer::Says(false))
            && self.server().map_or(self.is_supervised(), |server| {
                server == Server::Answers(false)
            });
        let can_run =
            verdict.evidence().is_some() && self.run_obstacle.is_none() && !is_from_pinfork;
        let cure = if is_from_pinfork {
            "The 0 seems to come from an outer `pinfork run` or agent, which found no evidence where \
             it started. Its warning says why."
                .into()
        } else if self.is_in_gvisor() {
            "This is gVisor, which answers by itself when runsc has `--rdmaproxy` and the container \
             has an RDMA device. pinfork cannot answer inside it."
                .into()
        } else if can_run {
            format!("Start the job as `pinfork run -- COMMAND`. For a container, {AGENT}.")
        } else {
            let of_kernel = match self.hears.is_reply() {
                true => "Move to Linux 5.19 or later, or to a sandbox that answers 1.",
                false => "Load the ib_core module on the host.",
            };
            let of_run = match verdict {
                Verdict::Unconfirmed(obstacle) if self.run_obstacle.is_none() => {
                    format!(" For `pinfork run` to answer 1, {}.", obstacle.advice())
                }
                _ => String::new(),
            };
            format!("{of_kernel} For a container, {AGENT}.{of_run}")
        };
        let second = match self.about_deaf_library() {
            Some((_, step)) => Some(step),
            None if can_run => None,
            None => Some(self.workaround("Until then, if the job aborts at a fork,")),
        };
        let conclusion = match verdict {
            Verdict::Confirmed(_) => {
                "Registered memory is safe across fork here, but programs are not told so, and \
                 some abort at their first fork."
            }
            _ => {
                "Programs are not told that fork is safe, so some abort at their first fork. The \
                 experiment could not tell whether it is."
            }
        };
        advice(conclusion, [cure].into_iter().chain(second))
    }

    /// The name of a library that no answer reaches, and what to do about it.
    fn about_deaf_library(&self) -> Option<(&'static str, String)> {
        let (library, path, upgrade) =
            match (self.libraries.deaf_fabric(), self.libraries.deaf_verbs()) {
                (Some(fabric), _) => (
                    "libfabric",
                    &fabric.path,
                    format!(
                        "libfabric to {FABRIC_ASKS_SINCE} or later, built on a current rdma-core"
                    ),
                ),
                (None, Some(verbs)) => (
                    "libibverbs",
                    &verbs.path,
                    format!("rdma-core to {TRUSTS_SINCE} or later"),
                ),
                (None, None) => return None,
            };
        let why = format!("{} never asks the kernel", path.display());
        let step = match self.working_variable() {
            Some(name) => format!("Keep {name}, or upgrade {upgrade}: {why}."),
            None => format!(
                "Upgrade {upgrade}: {why}. {}",
                self.workaround("Until then, if the job aborts or loses data at a fork,")
            ),
        };
        Some((library, step))
    }

    /// A libibverbs that hears the 1, and hides memory from children all the same.
    fn about_old_verbs(&self) -> Option<String> {
        let verbs = self
            .libraries
            .verbs
            .iter()
            .find(|verbs| verbs.drops_dontfork != Some(true))?;
        let variable = self.working_variable();
        if variable.is_none()
            && !self
                .job
                .as_ref()
                .is_some_and(|job| job.mappings.is_near_limit())
        {
            return None;
        }
        let all_ask = !self.libraries.has_unread
            && (self.libraries.verbs.iter()).all(|verbs| verbs.asks == Some(true));
        let otherwise = match (variable, &self.job) {
            (Some(name), Some(job)) if all_ask && self.is_sure_to_hear(job) => format!(
                " Or unset {name}, which this process's libraries do not need, unless it loads more \
                 later or passes it to a process with older ones."
            ),
            (Some(name), None) => {
                format!(" `pinfork doctor --pid PID` tells whether a job needs {name}.")
            }
            _ => String::new(),
        };
        Some(format!(
            "If mappings run out, or children crash or hang, upgrade rdma-core to {TRUSTS_SINCE} or \
             later: older ones, as {} may be, hide registered memory from children even after a 1.{otherwise}",
            verbs.path.display()
        ))
    }

    /// Whether nothing that we cannot see, such as a profile that denies the socket, can be in the way.
    fn is_sure_to_hear(&self, job: &Job) -> bool {
        (job.server.is_some() || !job.is_filtered) && !self.hears_is_inferred
    }

    fn about_limits(&self) -> impl Iterator<Item = String> {
        let steps = self.job.iter().flat_map(|job| {
            [
                (
                    job.mappings,
                    "Raise vm.max_map_count: at that many mappings, mmap and registration fail.",
                ),
                (
                    job.memlock,
                    "Raise the memlock limit (`ulimit -l`): at that limit, registration fails.",
                ),
            ]
        });
        steps
            .filter(|(usage, _)| usage.is_near_limit())
            .map(|(_, step)| step.to_owned())
    }

    /// How to hide registered memory from children, to follow `condition`.
    fn workaround(&self, condition: &str) -> String {
        if let Some(name) = self.working_variable() {
            return format!("Keep {name}, which hides registered memory from children.");
        }
        let mut set = self.variables.iter().filter(|variable| variable.is_on());
        match set.find(|variable| HUGE_PAGES.contains(&variable.name)) {
            Some(variable) => format!(
                "{condition} start children with spawn. On EFA, {} rules out RDMAV_FORK_SAFE.",
                variable.name
            ),
            None => format!(
                "{condition} set RDMAV_FORK_SAFE=1 so that children get no registered memory, or \
                 start them with spawn."
            ),
        }
    }

    /// A variable that is set, and that has these libraries use their workaround.
    fn working_variable(&self) -> Option<&'static str> {
        let fabric = &self.libraries.fabric;
        // libibverbs alone ignores it.
        let knows_efa = fabric.iter().any(|copy| copy.knows_efa_fork_safe)
            && (fabric.iter()).all(|copy| copy.knows_efa_fork_safe || !copy.aborts_at_fork);
        let set = self.variables.iter().filter(|variable| variable.is_on());
        (set.map(|variable| variable.name))
            .find(|name| FORK_SAFE.contains(name) || *name == EFA_FORK_SAFE && knows_efa)
    }

    fn server(&self) -> Option<Server> {
        self.job.as_ref()?.server
    }
}
