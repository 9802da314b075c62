//! A folder from which shell scripts run a C guest under pinfork.

use std::process::Command;

use pinfork_testkit::{Need, Ran, TempDir, compile, deny_in, run, scratch};

use crate::PINFORK;

pub(crate) const VERBS: Need = Need::Package("libibverbs-dev");

/// A folder that every user can read, with `deny`, `pinfork`, and the client `name` as `guest`.
pub(crate) fn stage(name: &str) -> TempDir {
    let folder = scratch();
    let source = format!("clients/{name}.c");
    compile(&source, folder.path().join("guest"), &["-libverbs"]);
    deny_in(&folder);
    // Not `fs::copy`: another test's fork could inherit its descriptor, and make the file busy.
    run(Command::new("cp").arg(PINFORK).arg(folder.path())).success();
    folder
}

pub(crate) fn shell(folder: &TempDir, script: &str) -> Ran {
    run(Command::new("sh").args(["-c", script]).current_dir(folder))
}
