//! The variables that bear on fork. No other is ever kept, since a job's may hold secrets.

use std::ffi::OsString;

/// Every libibverbs and every libfabric knows these.
pub(super) const FORK_SAFE: [&str; 2] = ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE"];
/// libfabric knows this from 1.13.
pub(super) const EFA_FORK_SAFE: &str = "FI_EFA_FORK_SAFE";
/// It has libibverbs look up the size of the pages that it hides.
pub(super) const HUGE_PAGES_SAFE: &str = "RDMAV_HUGEPAGES_SAFE";
/// libfabric's EFA provider fails or aborts if one of these meets the workaround.
pub(super) const HUGE_PAGES: [&str; 2] = [HUGE_PAGES_SAFE, "FI_EFA_USE_HUGE_PAGE"];

const HIDES: &str = "has libibverbs hide registered memory from children";
const KNOWN: &[(&str, &str)] = &[
    (FORK_SAFE[0], HIDES),
    (FORK_SAFE[1], HIDES),
    (EFA_FORK_SAFE, HIDES),
    (
        HUGE_PAGES[0],
        "lets that workaround handle huge pages, slowly",
    ),
    (
        HUGE_PAGES[1],
        "decides whether EFA uses huge pages, which rule that workaround out",
    ),
    (
        "FI_FORK_UNSAFE",
        "tells libfabric that the program never forks",
    ),
    (
        "UCX_IB_FORK_INIT",
        "decides whether UCX turns that workaround on",
    ),
    (
        "OMPI_MCA_mpi_warn_on_fork",
        "decides whether Open MPI warns at a fork",
    ),
];

/// A variable that is set.
pub(super) struct Variable {
    pub(super) name: &'static str,
    pub(super) meaning: &'static str,
    pub(super) value: String,
}

impl Variable {
    /// Those that `lookup` finds.
    pub(super) fn all(lookup: impl Fn(&str) -> Option<OsString>) -> Vec<Self> {
        let set = |&(name, meaning): &(&'static str, &'static str)| {
            let value = lookup(name)?.to_string_lossy().into_owned();
            Some(Self {
                name,
                meaning,
                value,
            })
        };
        KNOWN.iter().filter_map(set).collect()
    }

    /// libfabric reads its own variables as booleans, and takes libibverbs' whatever their value.
    pub(super) fn is_on(&self) -> bool {
        let is = |word: &&str| self.value.eq_ignore_ascii_case(word);
        !self.name.starts_with("FI_") || ["1", "on", "true", "yes"].iter().any(is)
    }
}
