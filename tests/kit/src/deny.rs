//! Imitating a host that lacks something. `tests/clients/deny.c` lists what can be denied.

use std::ffi::OsStr;
use std::process::Command;

use tempfile::TempDir;

use crate::{compile, scratch};

/// Builds the program `deny` in `folder`, and returns its path.
#[track_caller]
pub fn deny_in(folder: &TempDir) -> String {
    let deny = compile("clients/deny.c", folder.path().join("deny"), &[]);
    deny.to_str().expect("a path in UTF-8").to_owned()
}

/// Makes commands that start a program with some of this machine's features denied.
#[derive(Debug)]
pub struct Deny {
    path: String,
    _folder: TempDir,
}

impl Deny {
    /// Builds the program in a folder of its own.
    #[track_caller]
    pub fn build() -> Self {
        let folder = scratch();
        Self {
            path: deny_in(&folder),
            _folder: folder,
        }
    }

    /// A command that starts `program` without `what`.
    pub fn command(&self, what: &[&str], program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(&self.path);
        command.args(what).arg("--").arg(program);
        command
    }
}
