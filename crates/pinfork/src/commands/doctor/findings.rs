//! Everything that the doctor looks at.

use std::{env, fs};

use pinfork_mm::Outcome;
use pinfork_mm::host::{self, HostReport, PinSources};

use super::rdma_core::RdmaCore;
use crate::devices::netlink::Netlink;

pub(super) const NOT_COVERED: &str = "memory pinned by a GPU driver or runtime, such as CUDA's \
    page-locked buffers or GPUDirect: it is pinned in other ways, and may not survive a fork";

/// A variable that bears on fork.
pub(super) struct Variable {
    pub(super) name: &'static str,
    pub(super) meaning: &'static str,
    /// Whether it asks for libibverbs' `MADV_DONTFORK` workaround.
    pub(super) is_workaround: bool,
}

const fn variable(name: &'static str, is_workaround: bool, meaning: &'static str) -> Variable {
    Variable {
        name,
        meaning,
        is_workaround,
    }
}

const HIDES: &str = "has libibverbs hide registered memory from children";
const VARIABLES: &[Variable] = &[
    variable("RDMAV_FORK_SAFE", true, HIDES),
    variable("IBV_FORK_SAFE", true, HIDES),
    variable("FI_EFA_FORK_SAFE", true, HIDES),
    variable(
        "RDMAV_HUGEPAGES_SAFE",
        false,
        "lets that workaround handle huge pages, slowly",
    ),
    variable(
        "FI_FORK_UNSAFE",
        false,
        "tells libfabric that the program never forks",
    ),
    variable(
        "UCX_IB_FORK_INIT",
        false,
        "decides whether UCX turns that workaround on",
    ),
    variable(
        "OMPI_MCA_mpi_warn_on_fork",
        false,
        "decides whether Open MPI warns at a fork",
    ),
];

/// What `NETLINK_RDMA` says to this process.
pub(super) enum Answer {
    Says(bool),
    /// It says nothing, for this reason. libibverbs then assumes 0.
    Silent(String),
}

pub(super) struct Findings {
    pub(super) kernel_release: Option<String>,
    pub(super) answer: Answer,
    pub(super) host: HostReport,
    /// Whether this process has a seccomp listener, so that the answer may be another pinfork's.
    pub(super) is_supervised: bool,
    /// Why `pinfork run` cannot work here, if it cannot.
    pub(super) run_obstacle: Option<String>,
    pub(super) rdma_core: Option<RdmaCore>,
    /// Those that are set, with their values.
    pub(super) variables: Vec<(&'static Variable, String)>,
}

impl Findings {
    pub(super) fn gather(sources: &PinSources) -> Self {
        let release = fs::read_to_string("/proc/sys/kernel/osrelease");
        let value = |variable: &'static Variable| {
            let value = env::var_os(variable.name)?;
            Some((variable, value.to_string_lossy().into_owned()))
        };
        let run_obstacle = pinfork_seccomp::probe().err();
        Self {
            kernel_release: release.ok().map(|release| release.trim().to_owned()),
            answer: ask_kernel(),
            host: host::confirm(sources),
            is_supervised: matches!(run_obstacle, Some(pinfork_seccomp::Error::ListenerInUse)),
            run_obstacle: run_obstacle.map(|error| format!("{:#}", anyhow::Error::new(error))),
            rdma_core: RdmaCore::find(),
            variables: VARIABLES.iter().filter_map(value).collect(),
        }
    }
}

fn ask_kernel() -> Answer {
    let mut socket = match Netlink::open() {
        Ok(socket) => socket,
        Err(error) => return Answer::Silent(format!("no NETLINK_RDMA socket: {error}")),
    };
    match socket.copy_on_fork() {
        Ok(Some(answer)) => Answer::Says(answer),
        Ok(None) => Answer::Silent("its answer has no COPY_ON_FORK, as before Linux 5.13".into()),
        Err(error) => Answer::Silent(format!("NETLINK_RDMA does not answer: {error}")),
    }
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
