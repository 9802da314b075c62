//! The probe guest as a process with sockets for its standard input and output.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;

use pinfork_mm::probe;
use pinfork_testkit::{TempDir, run, scratch};
use rustix::process::{Pid, Signal, kill_process_group};

pub(crate) struct Launched {
    pub(crate) process: Child,
    input: UnixStream,
    output: UnixStream,
    _folder: TempDir,
}

impl Launched {
    /// `command` gets the path of the guest's program.
    pub(crate) fn new(command: impl FnOnce(&Path) -> Command) -> Self {
        let folder = scratch();
        let [image, program] = ["image", "probe"].map(|name| folder.path().join(name));
        std::fs::write(&image, probe::program()).unwrap();
        // A fork by another test may have inherited the open file, which cannot be run meanwhile.
        run(Command::new("install").args([&image, &program])).success();
        // gVisor makes one of the two nonblocking if they are the same socket.
        let [(input, stdin), (output, stdout)] = [(); 2].map(|()| UnixStream::pair().unwrap());
        (output.set_read_timeout(Some(Duration::from_secs(120)))).unwrap();
        let mut command = command(&program);
        command
            .stdin(OwnedFd::from(stdin))
            .stdout(OwnedFd::from(stdout));
        Self {
            process: command.process_group(0).spawn().unwrap(),
            input,
            output,
            _folder: folder,
        }
    }

    pub(crate) fn exchange(&mut self, request: &[u8], reply: &mut [u8]) -> io::Result<()> {
        self.input.write_all(request)?;
        self.output.read_exact(reply)
    }
}

impl Drop for Launched {
    fn drop(&mut self) {
        // Its output closes once every process of the guest has gone.
        if io::copy(&mut self.output, &mut io::sink()).is_err() {
            let _ = kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        }
        self.process.wait().unwrap();
    }
}
