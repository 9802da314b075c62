//! The system calls and the files that are pinfork's: `NETLINK_RDMA` sockets, devices and their events.

use std::os::fd::{BorrowedFd, OwnedFd};

use pinfork_sandbox::{Arch, Call, Outcome};
use rustix::event::PollFlags;

use crate::kernel::Task;
use crate::kernel::abi::{Status, int};
use crate::kernel::errno::{Errno, Result};
use crate::kernel::file::{File, Mappable, OpenFile};
use crate::kernel::memory::MapRequest;

impl Task {
    /// `None` if the call is not pinfork's.
    pub(crate) fn rdma_call(&self, number: i64, arguments: [u64; 6]) -> Option<Result> {
        let mut call = Call::new(Arch::X86_64, number.cast_unsigned(), arguments);
        loop {
            let (file, timeout) = match self
                .resources
                .memory
                .guest
                .syscall(&mut call, &mut Caller(self))
            {
                Outcome::NotOurs => return None,
                Outcome::Done(result) => return Some(result.map_err(Errno::from)),
                Outcome::Wait { file, timeout } => (file, timeout),
            };
            let watched = [(
                OpenFile::new(RdmaFile::new(self, file), libc::O_RDWR),
                PollFlags::IN,
            )];
            match self.sleep(&watched, timeout) {
                Ok(()) => {}
                Err(Errno::RESTART) => {
                    let errno = if timeout.is_some() {
                        Errno::EINTR
                    } else {
                        Errno::RESTART
                    };
                    return Some(call.interrupted().map_err(|_| errno));
                }
                Err(errno) => return Some(Err(errno)),
            }
        }
    }

    /// Opens `name` in `/dev/infiniband`.
    pub(crate) fn open_rdma_device(&self, name: &str, flags: i32) -> Result {
        let fd = self
            .resources
            .memory
            .guest
            .open_device(name, flags, &mut Caller(self))?;
        Ok(fd.unsigned_abs().into())
    }
}

/// A task, as pinfork sees it.
struct Caller<'a>(&'a Task);

impl pinfork_sandbox::Task for Caller<'_> {
    fn pid(&self) -> u32 {
        self.0.pid
    }

    fn install(
        &mut self,
        file: pinfork_sandbox::File,
        close_on_exec: bool,
    ) -> std::result::Result<i32, pinfork_sandbox::Errno> {
        let open = OpenFile::new(RdmaFile::new(self.0, file), libc::O_RDWR);
        let flags = if close_on_exec { libc::O_CLOEXEC } else { 0 };
        self.0
            .install(open, flags)
            .map(int)
            .or(Err(pinfork_sandbox::Errno::EMFILE))
    }

    fn file(&self, fd: i32) -> Option<pinfork_sandbox::File> {
        Some(self.0.file(fd).ok()?.as_a::<RdmaFile>()?.file.clone())
    }

    /// The host checks that it is one. A guest can have one only as a standard stream.
    fn dma_buf(&self, fd: i32) -> Option<OwnedFd> {
        self.0.file(fd).ok()?.file.host()?.try_clone_to_owned().ok()
    }

    fn close(&mut self, fd: i32) {
        let _ = self.0.close(fd);
    }
}

/// One of pinfork's files among the guest's others. Its own calls never come here.
struct RdmaFile {
    file: pinfork_sandbox::File,
    /// Whether a device of the host can make it ready.
    hears_the_host: bool,
}

impl RdmaFile {
    fn new(task: &Task, file: pinfork_sandbox::File) -> Self {
        Self {
            file,
            hears_the_host: task.kernel.embedding.has_host_devices,
        }
    }
}

impl File for RdmaFile {
    fn status(&self) -> Result<Status> {
        Ok(match self.file.node() {
            Some(node) => Status::of_device(node.major(), node.minor()),
            None => Status::new(self.file.mode()),
        })
    }

    fn mappable(&self, request: &MapRequest) -> Result<Mappable> {
        let flags = if request.is_shared {
            libc::MAP_SHARED
        } else {
            libc::MAP_PRIVATE
        };
        Ok(Mappable::Device(self.file.mmap(flags, request.offset)?))
    }

    fn poll(&self, events: PollFlags) -> PollFlags {
        let found = PollFlags::from_bits_truncate(self.file.poll().cast_unsigned());
        found & (events | PollFlags::ERR | PollFlags::HUP)
    }

    fn readiness(&self, events: PollFlags) -> Result<Option<(BorrowedFd<'_>, PollFlags)>> {
        let wants_input = events.intersects(PollFlags::IN | PollFlags::RDNORM);
        Ok(wants_input.then_some((self.file.readiness()?, PollFlags::IN)))
    }

    fn is_internal(&self) -> bool {
        !self.hears_the_host
    }
}
