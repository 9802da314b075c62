//! A folder from which shell scripts run a C guest under pinfork.

use std::process::Command;

use pinfork_testkit::{Need, Ran, TempDir, compile, copy_program, deny_in, run, scratch};

use crate::PINFORK;

pub(crate) const VERBS: Need = Need::Package("libibverbs-dev");

/// A folder that every user can read, with `deny`, `pinfork`, and the client `name` as `guest`.
pub(crate) fn stage(name: &str) -> TempDir {
    let folder = scratch();
    let source = format!("clients/{name}.c");
    compile(&source, folder.path().join("guest"), &["-libverbs"]);
    deny_in(&folder);
    copy_program(PINFORK, folder.path());
    folder
}

pub(crate) fn shell(folder: &TempDir, script: &str) -> Ran {
    run(Command::new("sh").args(["-c", script]).current_dir(folder))
}
