//! The manager as pinfork wants it: how to fork, how to pin, and how to run the probe guest.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::sync::Arc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::Pid;
use pinfork_sandbox::{
    Access, Backing, Errno, Feature, Guest, GuestMemory, Kernel, Pinned, Pipes, Request, Sandbox,
    Trial, TrialResult,
};

use crate::machine::Machine;
use crate::manager::{MANAGED, Manager, PAGE_SIZE, Space};
use crate::tracee;

pub(crate) struct OwnKernel {
    pub(crate) manager: Arc<Manager>,
}

/// All of a guest's memory: the manager's part, and the host process that has the rest.
pub(crate) struct Memory {
    pub(crate) managed: RefCell<Space>,
    pid: Pid,
}

impl Kernel for OwnKernel {
    type Space = Memory;
    type Platform = Pid;

    fn new_space(&self, pid: Pid) -> Result<Memory, Errno> {
        let managed = RefCell::new(Space::new(&self.manager));
        Ok(Memory { managed, pid })
    }

    fn fork(&self, parent: &Memory, pid: Pid) -> Result<Memory, Errno> {
        let managed = RefCell::new(parent.managed.borrow_mut().fork()?);
        Ok(Memory { managed, pid })
    }

    /// Both the experiment and a guest's `ibv_reg_mr` come here.
    fn pin(&self, of: &Memory, address: u64, len: u64, access: Access) -> Result<Pinned, Errno> {
        of.managed.borrow_mut().pin(address, len, access)
    }

    fn experiment(&self, trial: Trial<'_, Self>) -> io::Result<TrialResult> {
        let sandbox = trial.sandbox();
        trial.on_probe_guest(|program| ProbeGuest::launch(sandbox, program))
    }
}

impl GuestMemory for Memory {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        if MANAGED.contains(&address) {
            self.managed.borrow().read(address, bytes)
        } else {
            tracee::read(self.pid, address, bytes)
        }
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        if MANAGED.contains(&address) {
            self.managed.borrow_mut().write(address, bytes)
        } else {
            tracee::write(self.pid, address, bytes)
        }
    }
}

/// The experiment's program, running like any other.
struct ProbeGuest {
    machine: Machine,
    input: PipeWriter,
    output: PipeReader,
}

impl ProbeGuest {
    fn launch(sandbox: &Sandbox<OwnKernel>, program: &[u8]) -> io::Result<Self> {
        let mut file = File::from(memfd_create("probe", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(program)?;
        let (stdin, input) = io::pipe()?;
        let (output, stdout) = io::pipe()?;
        fcntl(&output, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;

        let mut command = Command::new(format!("/proc/self/fd/{}", file.as_raw_fd()));
        command.stdin(stdin).stdout(stdout);
        Ok(Self {
            machine: Machine::start(sandbox, command)?,
            input,
            output,
        })
    }
}

impl Pipes<OwnKernel> for ProbeGuest {
    /// This kernel has one thread, so it serves the guest until the reply has come.
    fn exchange(&mut self, request: &[u8], mut reply: &mut [u8]) -> io::Result<()> {
        self.input.write_all(request)?;
        while !reply.is_empty() {
            match self.output.read(reply) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(len) => reply = &mut reply[len..],
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.machine.step()?,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn guest(&self, pid: u32) -> Option<Guest<OwnKernel>> {
        self.machine.guest(Pid::from_raw(pid.cast_signed()))
    }

    /// The host maps a device's queues, so the manager's fork never meets such a mapping.
    fn lacks(&self, feature: Feature) -> bool {
        !matches!(
            feature,
            Feature::Fork | Feature::Unmap | Feature::KernelStores
        )
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        (backing == Backing::Base).then_some(PAGE_SIZE)
    }

    fn request(&mut self, _pid: u32, _request: Request<'_>) -> io::Result<u64> {
        Err(ErrorKind::Unsupported.into())
    }
}
