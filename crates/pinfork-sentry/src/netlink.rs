//! The calls and the files that are pinfork's.

use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use pinfork_sandbox::manager::{Address, AddressSpace, Manager};
use pinfork_sandbox::{Arch, Call, CharDevice, Errno, Guest, Managed, Outcome};
use rustix::event::PollFlags;

use crate::evidence::Stubs;
use crate::file::{self, Descriptors, File, Status};
use crate::memory::MapRequest;
use crate::task::{CallError, CallResult, Task, int};

pub(crate) const FOLDER: &[u8] = b"/dev/infiniband/";

pub(crate) struct Space(pub(crate) Guest<Managed<Stubs>>);

impl Deref for Space {
    type Target = AddressSpace;

    fn deref(&self) -> &AddressSpace {
        self.0.space()
    }
}

pub(crate) fn status(node: &CharDevice) -> Status {
    file::status(libc::S_IFCHR, libc::makedev(node.major(), node.minor()), 0)
}

impl File for pinfork_sandbox::File {
    fn map(&self, _: &Manager, task: &Task, request: MapRequest) -> CallResult<Address> {
        let flags = if request.shared {
            libc::MAP_SHARED
        } else {
            libc::MAP_PRIVATE
        };
        let owner = self.mmap(flags, request.offset)?;
        let MapRequest {
            placement,
            len,
            protection,
            offset,
            ..
        } = request;
        Ok(task
            .space
            .map_device(placement, len, protection, owner, offset)?)
    }

    fn status(&self) -> CallResult<Status> {
        Ok(self.node().map_or(file::status(self.mode(), 0, 0), status))
    }

    fn host(&self) -> Option<BorrowedFd<'_>> {
        self.readiness().ok()
    }

    fn events(&self) -> PollFlags {
        PollFlags::from_bits_truncate(self.poll().cast_unsigned())
    }
}

struct Caller<'a> {
    pid: u32,
    descriptors: &'a Descriptors,
}

impl pinfork_sandbox::Task for Caller<'_> {
    fn pid(&self) -> u32 {
        self.pid
    }

    fn install(&mut self, file: pinfork_sandbox::File, close_on_exec: bool) -> Result<i32, Errno> {
        let flags = libc::O_RDWR | if close_on_exec { libc::O_CLOEXEC } else { 0 };
        self.descriptors
            .open(file, flags)
            .map(int)
            .or(Err(Errno::EMFILE))
    }

    fn file(&self, fd: i32) -> Option<pinfork_sandbox::File> {
        self.descriptors.get(fd).ok()?.as_a().cloned()
    }

    fn close(&mut self, fd: i32) {
        let _ = self.descriptors.close(fd);
    }
}

impl Task {
    fn caller(&self) -> Caller<'_> {
        Caller {
            pid: self.pid,
            descriptors: &self.descriptors,
        }
    }

    pub(crate) fn open_device(&self, node: &CharDevice, flags: i32) -> CallResult {
        let fd = self
            .space
            .0
            .open_device(node.name(), flags, &mut self.caller())?;
        Ok(fd.cast_unsigned().into())
    }

    /// `None` if the call is not pinfork's.
    pub(crate) fn rdma_call(&mut self, number: u64, arguments: [u64; 6]) -> Option<CallResult> {
        let waiting = self.wait.netlink.take();
        let mut call = waiting.unwrap_or_else(|| Call::new(Arch::X86_64, number, arguments));
        match self.space.0.syscall(&mut call, &mut self.caller()) {
            Outcome::NotOurs => None,
            Outcome::Done(result) => Some(result.map_err(CallError::from)),
            Outcome::Wait { timeout, .. } => {
                let open = self.descriptors.get(int(arguments[0])).ok()?;
                self.wait.files.push((open, PollFlags::IN));
                self.wait.deadline =
                    timeout.and_then(|timeout| Instant::now().checked_add(timeout));
                self.wait.netlink = Some(call);
                Some(Err(CallError::Blocked))
            }
        }
    }
}
