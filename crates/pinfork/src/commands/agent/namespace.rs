//! Where a runtime's PID namespace lies. Its handshakes give process ids as that namespace sees them.

use std::fs;

/// Seen from the agent's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(super) enum RuntimeNamespace {
    Same,
    /// As for an engine inside a container. Its guests can be served, but their ids are not ours.
    Nested,
    /// Its processes have no id in ours, so their memory cannot be reached.
    Outside,
}

impl RuntimeNamespace {
    /// For the runtime that has `pid` in SO_PEERCRED. One that is gone counts as the usual case.
    pub(super) fn of(pid: i32) -> Self {
        let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/pid"));
        match (pid, namespace(&pid.to_string()), namespace("self")) {
            (0, ..) => Self::Outside,
            (_, Ok(theirs), Ok(ours)) if theirs != ours => Self::Nested,
            _ => Self::Same,
        }
    }

    /// As the command line of a serving process has it.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Same => "same",
            Self::Nested => "nested",
            Self::Outside => "outside",
        }
    }
}
