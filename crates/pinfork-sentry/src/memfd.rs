//! `memfd_create`: a file of the manager's.

use std::cell::Cell;

use pinfork_mm::manager::{Address, Manager, Mapping, MemoryFile};

use crate::file::{self, File, Status};
use crate::memory::MapRequest;
use crate::task::{CallResult, INVALID, Task};

struct Memfd {
    file: MemoryFile,
    position: Cell<u64>,
}

impl File for Memfd {
    fn read(&self, buffer: &mut [u8]) -> CallResult<usize> {
        let len = self.file.read(self.position.get(), buffer)?;
        self.position.update(|position| position + len as u64);
        Ok(len)
    }

    fn write(&self, bytes: &[u8]) -> CallResult<usize> {
        self.file.write(self.position.get(), bytes)?;
        self.position
            .update(|position| position + bytes.len() as u64);
        Ok(bytes.len())
    }

    fn seek(&self, offset: u64, whence: i32) -> CallResult {
        let start = match whence {
            libc::SEEK_SET => 0,
            libc::SEEK_CUR => self.position.get(),
            libc::SEEK_END => self.file.size()?,
            _ => return Err(INVALID),
        };
        let position = start.checked_add_signed(offset.cast_signed());
        (self.position).set(position.filter(|at| at.cast_signed() >= 0).ok_or(INVALID)?);
        Ok(self.position.get())
    }

    fn map(&self, _: &Manager, task: &Task, request: MapRequest) -> CallResult<Address> {
        match request.shared {
            true => task.map(request, Mapping::SharedFile(&self.file, request.offset)),
            false => task.map(request, Mapping::PrivateFile(&self.file, request.offset)),
        }
    }

    fn status(&self) -> CallResult<Status> {
        Ok(file::status(libc::S_IFREG, 0, self.file.size()?))
    }
}

impl Task {
    pub(crate) fn memfd_create(&self, manager: &Manager, flags: i32) -> CallResult {
        let flags = match flags.cast_unsigned() {
            0 => libc::O_RDWR,
            libc::MFD_CLOEXEC => libc::O_RDWR | libc::O_CLOEXEC,
            _ => return Err(INVALID),
        };
        let (file, position) = (manager.file()?, Cell::default());
        self.descriptors.open(Memfd { file, position }, flags)
    }

    pub(crate) fn ftruncate(&self, fd: i32, len: u64) -> CallResult {
        let open = self.descriptors.get(fd)?;
        open.as_a::<Memfd>().ok_or(INVALID)?.file.resize(len)?;
        Ok(0)
    }
}
