//! Running a command to its end and looking at what it left.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

/// A finished command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ran {
    /// As a shell reports it: 128 plus the signal for a killed process.
    pub status: i32,
    /// Standard output.
    pub stdout: String,
    /// Standard error.
    pub stderr: String,
}

impl Ran {
    /// Asserts a status of 0 and returns standard output.
    #[track_caller]
    pub fn success(self) -> String {
        let Self {
            status,
            stdout,
            stderr,
        } = self;
        assert_eq!(status, 0, "\nstdout:\n{stdout}\nstderr:\n{stderr}");
        stdout
    }
}

/// Runs `command` until it has exited and its output has ended.
#[track_caller]
pub fn run(command: &mut Command) -> Ran {
    let output = match command.output() {
        Ok(output) => output,
        Err(error) => panic!("cannot start {command:?}: {error}"),
    };
    let signal = output.status.signal().unwrap_or(0);
    Ran {
        status: output.status.code().unwrap_or(128 + signal),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}
