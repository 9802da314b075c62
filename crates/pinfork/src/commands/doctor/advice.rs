//! What the findings mean for the person who asked, and what to do next.
//!
//! The first step cures what the conclusion names. No step may break a job that works. So one that
//! takes a workaround away needs a look at the job's own libraries, and one that adds it is only for
//! a job that fails.

use std::path::Path;

use pinfork_mm::{Refutation, Verdict};
use pinfork_seccomp::Emulator;

use super::findings::{Answer, Findings};
use super::job::Server;
use super::libraries::{FABRIC_ASKS_SINCE, TRUSTS_SINCE};
use super::variables::{EFA_FORK_SAFE, FORK_SAFE, HUGE_PAGES, Variable};

pub(super) struct Advice {
    pub(super) conclusion: String,
    /// The most useful comes first.
    pub(super) steps: Vec<String>,
}

/// A library that no answer reaches.
struct Deaf {
    name: &'static str,
    /// What to upgrade, and how far.
    upgrade: String,
    why: String,
}

fn advice(conclusion: &str, steps: impl IntoIterator<Item = String>) -> Advice {
    Advice {
        conclusion: conclusion.to_owned(),
        steps: steps.into_iter().collect(),
    }
}

impl Findings {
    pub(super) fn advice(&self) -> Advice {
        let refutation = match self.host.verdict() {
            Verdict::Refuted(refutation) => Some(refutation),
            _ => None,
        };
        let mut advice = if refutation.is_some()
            && self.host.provenance().source() == Some("vmsplice")
        {
            advice(
                "The control was refuted, as it should be: vmsplice is no real pin. That says \
                 nothing against this machine.",
                ["Run `pinfork doctor` without --pin-sources for this machine's verdict.".into()],
            )
        } else if let Some(refutation) = refutation {
            self.when_refuted(refutation)
        } else if self.server() == Some(Server::Dead) {
            advice(
                "This job's pinfork server has died. libfabric keeps the answer that it has heard, \
                 but libibverbs asks each time, and from now on hears nothing.",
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
            return self.when_hearing_1();
        } else {
            self.when_not_hearing_1()
        };
        let limits = self.limit_troubles().into_iter();
        advice.steps.extend(limits.map(|trouble| trouble.step));
        advice
    }

    fn when_refuted(&self, refutation: &Refutation) -> Advice {
        if !refutation.has_fork() {
            return self.when_refuted_without_fork();
        }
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

    /// No answer and no workaround for fork cures that.
    fn when_refuted_without_fork(&self) -> Advice {
        let upgrade =
            "Move to Linux 5.19 or later, or to a sandbox that leaves pinned pages in place.";
        let meanwhile = "Until then, leave registered memory as it is mapped: do not change its \
                         protection, move it or discard it.";
        let workaround = self.workaround("If the job also aborts or loses data at a fork,");
        advice(
            "A process was moved off its pinned pages here with no fork at all, so an RDMA program \
             can lose data without any error.",
            [upgrade.into(), meanwhile.into()]
                .into_iter()
                .chain((!self.hears.is_1()).then_some(workaround)),
        )
    }

    fn when_hearing_1(&self) -> Advice {
        let troubles = self.troubles();
        let deaf = self.deaf_library();
        let who = if self.job.is_some() {
            "This job hears"
        } else {
            "Programs hear"
        };
        let is_unread = self.job.is_some() && self.libraries.has_unread;
        let conclusion = match (&deaf, troubles.first()) {
            (Some(deaf), _) => {
                format!(
                    "Programs that ask hear 1, but this {} never asks.",
                    deaf.name
                )
            }
            (None, Some(trouble)) => format!("{who} 1, but {}.", trouble.what),
            (None, None) if is_unread => {
                format!("{who} 1, but has mapped code that the doctor could not read.")
            }
            (None, None) => format!("{who} 1, and nothing needs doing."),
        };
        let hint = match &self.job {
            _ if deaf.is_some() => None,
            Some(_) if is_unread => Some(
                "Code that could not be read may be a libfabric that never asks, so keep any fork \
                 variable. If the file has been deleted or replaced, root can still read it: run \
                 this as root.",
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
                "If a job fails all the same, examine it with `pinfork doctor --pid PID`: it may \
                 have its own libraries or sandbox.",
            ),
        };
        let mut steps = Vec::from_iter(deaf.map(|deaf| self.cure_for_deaf(&deaf)));
        steps.extend(troubles.into_iter().map(|trouble| trouble.step));
        steps.extend(hint.map(String::from));
        advice(&conclusion, steps)
    }

    fn cure_for_deaf(&self, deaf: &Deaf) -> String {
        let Deaf { upgrade, why, .. } = deaf;
        match self.working_variable() {
            Some(name) => format!("Keep {name}, or upgrade {upgrade}: {why}."),
            None => format!(
                "Upgrade {upgrade}: {why}. {}",
                self.workaround("Until then, if the job aborts or loses data at a fork,")
            ),
        }
    }

    fn when_not_hearing_1(&self) -> Advice {
        let (way_to_1, is_at_hand) = self.way_to_hear_1();
        let mut conclusion = String::from(match self.host.verdict() {
            Verdict::Confirmed(_) => {
                "Registered memory is safe across fork here, but programs are not told so, and \
                 some abort at their first fork."
            }
            _ => {
                "Programs are not told that fork is safe, so some abort at their first fork. The \
                 experiment could not tell whether it is."
            }
        });
        // A 1 alone cures neither a library that never asks, nor one that hides memory all the same.
        let steps = if let Some(Deaf { upgrade, why, .. }) = self.deaf_library() {
            let workaround = self.workaround("If the job aborts or loses data at a fork,");
            vec![
                format!("{workaround} No answer would help: {why}."),
                format!(
                    "To do without that, upgrade {upgrade}, and then have it hear 1. {way_to_1}"
                ),
            ]
        } else if let Some(hiding) = self.sure_hiding() {
            conclusion += &format!(" Besides, {}.", hiding.what);
            vec![format!("It takes two things. {way_to_1} {}", hiding.step)]
        } else if is_at_hand {
            vec![way_to_1]
        } else {
            let workaround = self.workaround("Until then, if the job aborts at a fork,");
            vec![way_to_1, workaround]
        };
        advice(&conclusion, steps)
    }

    /// What would have programs hear 1, and whether that takes only `pinfork run`.
    fn way_to_hear_1(&self) -> (String, bool) {
        const AGENT: &str = "run `pinfork agent` on the host and start the container with the \
                             profile from `pinfork profile`";
        // The agent's only other reason to step aside is a kernel that says 1.
        if self.server() == Some(Server::StepsAside) {
            let upgrade = "The agent has left this container to the kernel, since its profile is \
                           old. Upgrade that with `pinfork profile --socket PATH OLD.json > \
                           NEW.json`, and create the container again.";
            return (upgrade.into(), true);
        }
        let verdict = self.host.verdict();
        let is_from_pinfork = matches!(self.hears, Answer::Says(false))
            && self.server().map_or(self.is_supervised(), |server| {
                server == Server::Answers(false)
            });
        if verdict.evidence().is_some() && self.run_obstacle.is_none() && !is_from_pinfork {
            let run =
                format!("Start the job as `pinfork run -- COMMAND`. For a container, {AGENT}.");
            return (run, true);
        }
        let way = match Emulator::running() {
            _ if is_from_pinfork => {
                "The 0 seems to come from an outer `pinfork run` or agent, which found no evidence \
                 where it started. Its warning says why."
                    .into()
            }
            Some(Emulator::Gvisor) => {
                "This is gVisor, which answers by itself when runsc has `--rdmaproxy` and the \
                 container has an RDMA device. pinfork cannot answer inside it."
                    .into()
            }
            Some(Emulator::QemuUser) => {
                "Run the job on its own architecture, or in a whole virtual machine. This seems to \
                 be qemu-user, which refuses NETLINK_RDMA whatever its host would say. pinfork \
                 cannot answer inside it."
                    .into()
            }
            _ => {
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
            }
        };
        (way, false)
    }

    fn deaf_library(&self) -> Option<Deaf> {
        let why = |path: &Path| format!("{} never asks the kernel", path.display());
        if let Some(fabric) = self.libraries.deaf_fabric() {
            let is_set = |variable: &Variable| variable.name == EFA_FORK_SAFE;
            let mut why = why(&fabric.path);
            if !fabric.knows_efa_fork_safe && self.variables.iter().any(is_set) {
                why += &format!(", and is too old to know {EFA_FORK_SAFE}");
            }
            return Some(Deaf {
                name: "libfabric",
                upgrade: format!(
                    "libfabric to {FABRIC_ASKS_SINCE} or later, built on a current rdma-core"
                ),
                why,
            });
        }
        self.libraries.deaf_verbs().map(|verbs| Deaf {
            name: "libibverbs",
            upgrade: format!("rdma-core to {TRUSTS_SINCE} or later"),
            why: why(&verbs.path),
        })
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
    pub(super) fn working_variable(&self) -> Option<&'static str> {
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
