//! One process: its system calls, its page faults and its descriptors.

use std::collections::BTreeMap;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use pinfork_sandbox::{Arch, Call, Errno, File, Guest, GuestMemory, Outcome, Task};

use crate::kernel::OwnKernel;
use crate::manager::{MANAGED, PAGE};
use crate::tracee::Tracee;

/// The host has the guest's other descriptors, so pinfork's files get numbers far above those.
const DESCRIPTORS: std::ops::Range<i32> = 900..1024;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub(crate) struct Process {
    pub(crate) tracee: Tracee,
    pub(crate) guest: Guest<OwnKernel>,
    files: BTreeMap<i32, File>,
    /// The devices whose queues it has mapped. It holds them until it exits.
    mapped_devices: Vec<Arc<dyn AsFd + Send + Sync>>,
}

impl Process {
    pub(crate) fn new(tracee: Tracee, guest: Guest<OwnKernel>) -> Self {
        Self {
            tracee,
            guest,
            files: BTreeMap::new(),
            mapped_devices: Vec::new(),
        }
    }

    pub(crate) fn fork(&mut self) -> io::Result<Self> {
        let tracee = self.tracee.fork()?;
        Ok(Self {
            guest: self.guest.fork(tracee.pid)?,
            tracee,
            files: self.files.clone(),
            mapped_devices: self.mapped_devices.clone(),
        })
    }

    /// Returns what the guest gets, or `None` if the host is to run the call.
    pub(crate) fn syscall(&mut self, number: u64, args: [u64; 6]) -> Option<Result<u64, Errno>> {
        let guest = self.guest.clone();
        let mut call = Call::new(Arch::X86_64, number, args);
        loop {
            match guest.syscall(&mut call, self) {
                Outcome::Done(result) => return Some(result),
                Outcome::NotOurs => return self.own_syscall(number, args),
                // A real kernel would run its other guests meanwhile.
                Outcome::Wait { file, timeout } => {
                    if file.wait(timeout).is_err() {
                        return Some(call.interrupted());
                    }
                }
            }
        }
    }

    fn own_syscall(&mut self, number: u64, args: [u64; 6]) -> Option<Result<u64, Errno>> {
        let [first, second, third, ..] = args;
        let memory = &self.guest.space().managed;
        Some(match number.cast_signed() {
            // What pinfork's files need of a kernel.
            libc::SYS_openat => self.open(second, int(third))?,
            libc::SYS_close => self.files.remove(&int(first)).map(|_| Ok(0))?,
            libc::SYS_fstat => self.stat(&self.file(int(first))?, second),
            libc::SYS_newfstatat => self.stat(&self.file(int(first))?, third),
            libc::SYS_mmap => self.mmap(args),

            // The rest of the manager's calls.
            libc::SYS_munmap if MANAGED.contains(&first) => {
                memory.borrow_mut().unmap(first, second).map(|()| 0)
            }
            libc::SYS_read if MANAGED.contains(&second) => {
                Err(memory.borrow_mut().make_writable(second, third).err()?)
            }

            // The host must never change the manager's pages behind its back.
            libc::SYS_mprotect if !MANAGED.contains(&first) => return None,
            libc::SYS_mprotect | libc::SYS_mremap | libc::SYS_madvise | libc::SYS_brk => {
                Err(Errno::ENOSYS)
            }
            libc::SYS_clone | libc::SYS_clone3 | libc::SYS_vfork => Err(Errno::ENOSYS),
            libc::SYS_execve | libc::SYS_execveat | libc::SYS_rseq => Err(Errno::ENOSYS),
            _ => return None,
        })
    }

    fn open(&mut self, path_address: u64, flags: i32) -> Option<Result<u64, Errno>> {
        let path = self.read_path(path_address)?;
        let name = path.strip_prefix("/dev/infiniband/")?;
        let opened = self.guest.clone().open_device(name, flags, self);
        Some(opened.map(|descriptor| descriptor.cast_unsigned().into()))
    }

    fn read_path(&self, address: u64) -> Option<String> {
        let mut path = Vec::new();
        for address in address..address.checked_add(libc::PATH_MAX as u64)? {
            let mut byte = [0];
            self.guest.read(address, &mut byte).ok()?;
            if byte == [0] {
                break;
            }
            path.extend(byte);
        }
        String::from_utf8(path).ok()
    }

    /// libibverbs checks that it has opened the device that it meant to.
    fn stat(&self, file: &File, address: u64) -> Result<u64, Errno> {
        let device = match file.node() {
            Some(node) => libc::makedev(node.major(), node.minor()),
            None => 0,
        };
        let mut stat = [0; size_of::<libc::stat>()];
        stat[offset_of!(libc::stat, st_mode)..][..4].copy_from_slice(&file.mode().to_ne_bytes());
        stat[offset_of!(libc::stat, st_rdev)..][..8].copy_from_slice(&device.to_ne_bytes());
        self.guest.write(address, &stat).map(|()| 0)
    }

    fn mmap(&mut self, args: [u64; 6]) -> Result<u64, Errno> {
        let [address, len, protection, flags, descriptor, offset] = args;
        let (protection, flags) = (int(protection), int(flags));
        if flags & libc::MAP_ANONYMOUS == 0 {
            let file = self.file(int(descriptor)).ok_or(Errno::ENOSYS)?;
            let device = file.mmap(flags, offset)?;
            let mapped = self
                .tracee
                .map_file(device.as_fd(), len, protection, offset)?;
            self.mapped_devices.push(device);
            return Ok(mapped);
        }
        let fixed = (flags & libc::MAP_FIXED != 0).then_some(address);
        if len == 0 || protection != READ_WRITE || !fixed.unwrap_or(0).is_multiple_of(PAGE) {
            return Err(Errno::EINVAL);
        }
        let mut memory = self.guest.space().managed.borrow_mut();
        memory.map(fixed, len, flags & libc::MAP_SHARED != 0)
    }

    /// Pages are always readable, so a fault that can be mended is a store's.
    pub(crate) fn page_fault(&mut self, address: u64) -> Result<(), Errno> {
        let mut memory = self.guest.space().managed.borrow_mut();
        memory.make_writable(address, 1)
    }

    /// Brings the host's page tables up to date with the manager's, and lets the guest go on.
    pub(crate) fn resume(&mut self) -> io::Result<()> {
        let frames = self.guest.sandbox().kernel().manager.file.as_raw_fd();
        for change in self.guest.space().managed.borrow_mut().take_changes() {
            self.tracee.apply(&change, frames)?;
        }
        self.tracee.resume()
    }
}

impl Task for Process {
    fn pid(&self) -> u32 {
        self.tracee.pid.as_raw().cast_unsigned()
    }

    fn install(&mut self, file: File, _close_on_exec: bool) -> Result<i32, Errno> {
        let mut free = DESCRIPTORS.filter(|descriptor| !self.files.contains_key(descriptor));
        let descriptor = free.next().ok_or(Errno::EMFILE)?;
        self.files.insert(descriptor, file);
        Ok(descriptor)
    }

    fn file(&self, descriptor: i32) -> Option<File> {
        self.files.get(&descriptor).cloned()
    }

    fn close(&mut self, descriptor: i32) {
        self.files.remove(&descriptor);
    }
}

/// An `int` argument, of whose register Linux reads only so much.
#[expect(clippy::cast_possible_truncation, reason = "that is the point")]
fn int(register: u64) -> i32 {
    register as i32
}
