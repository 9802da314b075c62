//! Real programs in the sentry.

mod calls;
mod cards;
mod experiment;
mod jobs;
mod rdma;
mod share;

use std::path::{Path, PathBuf};
use std::process::Command;

use pinfork_testkit::{Ran, TempDir, compile, run, scratch};

const SENTRY: &str = env!("CARGO_BIN_EXE_pinfork-sentry");

/// A program of `tests/clients/sentry/`, compiled into a folder of its own.
struct Guest {
    program: PathBuf,
    folder: TempDir,
}

impl Guest {
    fn new(name: &str, flags: &[&str]) -> Self {
        let folder = scratch();
        let program = compile(
            &format!("clients/sentry/{name}.c"),
            folder.path().join(name),
            flags,
        );
        Self { program, folder }
    }

    fn command(&self, options: &[&str], arguments: &[&str]) -> Command {
        let mut sentry = Command::new(SENTRY);
        sentry.current_dir(&self.folder).args(options);
        sentry.arg("--").arg(&self.program).args(arguments);
        sentry
    }

    fn run(&self, options: &[&str], arguments: &[&str]) -> Ran {
        run(&mut self.command(options, arguments))
    }
}

/// What each guest prints that transfers after a fork.
const CORRECT: &str = "device sees \"from the parent\": correct\n\
                       parent sees \"from the device\": correct\n\
                       child sees \"before fork\": correct\n";
const STALE: &str = "device sees \"before fork\": STALE\n\
                     parent sees \"from the parent\": STALE\n\
                     child sees \"from the device\": STALE\n";

/// Whether the sentry has said that its guests hear 0, because the experiment refuted it.
fn is_refuted(ran: &Ran) -> bool {
    let mut lines = ran.stderr.lines();
    lines.any(|line| line.contains("COPY_ON_FORK=0") && line.contains("refuted"))
}

/// Without its debugging information, a program loads several times faster in the VM.
fn copy_stripped(program: &Path, folder: &Path) {
    let copy = folder.join(program.file_name().unwrap());
    run(Command::new("strip").arg(program).arg("-o").arg(copy)).success();
}
