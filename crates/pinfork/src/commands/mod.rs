//! One module for each subcommand, with its `Args` and their `execute`.

pub(crate) mod agent;
pub(crate) mod completions;
pub(crate) mod doctor;
pub(crate) mod manual;
pub(crate) mod profile;
pub(crate) mod query;
pub(crate) mod run;
