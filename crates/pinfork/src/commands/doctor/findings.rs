//! Everything that the doctor looks at.

use std::{env, io, process};

use pinfork_devices::Netlink;
use pinfork_mm::Outcome;
use pinfork_mm::host::{self, HostReport, PinSources};

use super::job::{Job, Server, Usage};
use super::libraries::Libraries;
use super::search;
use super::variables::Variable;

pub(super) const NOT_COVERED: &str = "memory pinned by a GPU driver or runtime, such as CUDA's \
    page-locked buffers or GPUDirect: `pinfork doctor --gpu` shows what fork does to that";

const TOO_OLD: &str = "its answer has no COPY_ON_FORK, as before Linux 5.13";

/// What `NETLINK_RDMA` says.
#[derive(Clone)]
pub(super) enum Answer {
    Says(bool),
    /// It says nothing, for this reason. libibverbs then assumes 0.
    Silent(String),
}

impl Answer {
    fn through(socket: io::Result<Netlink>) -> Self {
        match socket.map(|mut socket| socket.copy_on_fork()) {
            Ok(Ok(Some(answer))) => Self::Says(answer),
            Ok(Ok(None)) => Self::Silent(TOO_OLD.into()),
            Ok(Err(error)) => Self::Silent(format!("NETLINK_RDMA does not answer: {error}")),
            Err(error) => Self::Silent(format!("no NETLINK_RDMA socket: {error}")),
        }
    }

    pub(super) fn is_1(&self) -> bool {
        matches!(self, Self::Says(true))
    }

    /// Whether something replied, so that no module is missing.
    pub(super) fn is_reply(&self) -> bool {
        match self {
            Self::Says(_) => true,
            Self::Silent(why) => why == TOO_OLD,
        }
    }
}

pub(super) struct Findings {
    pub(super) kernel_release: String,
    /// To this process.
    pub(super) answer: Answer,
    pub(super) host: HostReport,
    /// Why `pinfork run` cannot work here, if it cannot.
    pub(super) run_obstacle: Option<pinfork_seccomp::Error>,
    pub(super) job: Option<Job>,
    /// The rest are about the job if there is one, and otherwise about one started from here.
    pub(super) hears: Answer,
    /// Whether `hears` is our own answer, since we cannot ask from where the job is.
    pub(super) hears_is_inferred: bool,
    pub(super) libraries: Libraries,
    pub(super) variables: Vec<Variable>,
    pub(super) memlock: Usage,
}

impl Findings {
    pub(super) fn gather(sources: &PinSources, mut job: Option<Job>) -> Self {
        let answer = Answer::through(Netlink::open());
        let run_obstacle = pinfork_seccomp::probe().err();
        let heard = job.as_ref().map(|job| match job.server {
            Some(Server::Answers(answer)) => Some(Answer::Says(answer)),
            Some(Server::Dead) => Some(Answer::Silent("its pinfork server has died".into())),
            Some(Server::Unknown) => {
                Some(Answer::Silent("its pinfork server cannot be found".into()))
            }
            // Every socket of ours is then answered by our own server, which it may or may not share.
            _ if has_listener(run_obstacle.as_ref()) => (!job.is_filtered).then(|| {
                Answer::Silent("the doctor is under a pinfork that the job is not".into())
            }),
            Some(Server::StepsAside) | None => job.netlink().map(Answer::through),
        });
        let (libraries, variables) = match &mut job {
            Some(job) => (
                std::mem::take(&mut job.libraries),
                std::mem::take(&mut job.variables),
            ),
            None => (search::libraries(), Variable::all(|name| env::var_os(name))),
        };
        let memlock = match &job {
            Some(job) => job.memlock,
            None => Usage::of_memlock(process::id()),
        };
        Self {
            kernel_release: rustix::system::uname()
                .release()
                .to_string_lossy()
                .into_owned(),
            hears_is_inferred: matches!(heard, Some(None)),
            hears: heard.flatten().unwrap_or_else(|| answer.clone()),
            answer,
            run_obstacle,
            host: host::confirm_thoroughly(sources),
            memlock,
            job,
            libraries,
            variables,
        }
    }

    /// Whether this process has a seccomp listener, so that its answer may be another pinfork's.
    pub(super) fn is_supervised(&self) -> bool {
        has_listener(self.run_obstacle.as_ref())
    }

    pub(super) fn why_run_cannot_work(&self) -> Option<String> {
        let causes = anyhow::Chain::new(self.run_obstacle.as_ref()?).map(ToString::to_string);
        Some(causes.collect::<Vec<_>>().join(": "))
    }
}

fn has_listener(run_obstacle: Option<&pinfork_seccomp::Error>) -> bool {
    matches!(run_obstacle, Some(pinfork_seccomp::Error::ListenerInUse))
}

/// One word for an outcome, and what there is to add.
pub(super) fn describe(outcome: &Outcome) -> (&'static str, Option<String>) {
    match outcome {
        Outcome::Passed => ("passed", None),
        Outcome::Refuted(refutation) => ("refuted", Some(refutation.to_string())),
        Outcome::Skipped(why) => ("skipped", Some(why.clone())),
        Outcome::Blocked(obstacle) => ("blocked", Some(obstacle.cause().to_owned())),
        _ => ("blocked", None),
    }
}
