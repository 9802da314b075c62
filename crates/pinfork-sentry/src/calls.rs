//! The table of system calls. Any other gets `ENOSYS`, and none is passed to the host.

use std::io::{self, Read, Write};

use crate::dma;
use crate::kernel::Kernel;
use crate::stub::GUEST_ADDRESSES;
use crate::sys::Registers;
use crate::task::{Descriptor, Reply, Stop, Task, capped, int};

const ARCH_SET_FS: u64 = 0x1002;

impl Kernel {
    pub(crate) fn system_call(&mut self, task: &mut Task) -> Reply {
        let Registers {
            orig_rax: number,
            rdi: a,
            rsi: b,
            rdx: c,
            r10: d,
            r8: e,
            r9: f,
            ..
        } = task.registers;
        let fd = u64::from(int(a).cast_unsigned());
        match number.cast_signed() {
            libc::SYS_brk => Ok(task.brk(a)),
            libc::SYS_mmap => task.mmap(a, b, int(c), int(d)),
            libc::SYS_munmap => task.munmap(a, b),
            libc::SYS_mprotect => task.mprotect(a, b, int(c)),
            libc::SYS_mremap => task.mremap(a, b, c, int(d), e),
            libc::SYS_madvise => task.madvise(a, b, int(c)),

            libc::SYS_fork => self.fork(task, libc::SIGCHLD as u64, 0, 0),
            libc::SYS_clone => self.fork(task, a, b, d),
            libc::SYS_wait4 => self.wait(task, int(a), b, int(c)),
            libc::SYS_exit | libc::SYS_exit_group => Err(Stop::Exit((int(a) & 0xff) << 8)),
            libc::SYS_tgkill if a == u64::from(task.pid) && int(c) == libc::SIGABRT => {
                Err(Stop::Exit(libc::SIGABRT))
            }
            libc::SYS_getpid | libc::SYS_gettid | libc::SYS_set_tid_address => Ok(task.pid.into()),
            libc::SYS_getppid => Ok(self.parent_of(task).into()),
            libc::SYS_sched_yield => Ok(0),
            libc::SYS_arch_prctl if a == ARCH_SET_FS => task.set_thread_pointer(b),

            libc::SYS_read => task.read_descriptor(fd, b, c),
            libc::SYS_write => task.write_descriptor(fd, &[[b, c]]),
            libc::SYS_writev => task.write_descriptor(fd, &task.read_vectors(b, c)?),
            libc::SYS_close => task
                .descriptors
                .remove(&fd)
                .map(|_| 0)
                .ok_or(Stop::Errno(libc::EBADF)),
            libc::SYS_open => dma::open(task, a),
            libc::SYS_openat => dma::open(task, b),
            libc::SYS_ioctl => dma::ioctl(task, &self.pin_sources, fd, int(b), c),

            libc::SYS_socket => task.socket(&self.provider, int(a), int(b), int(c)),
            libc::SYS_bind => task.bind(fd, b, c),
            libc::SYS_connect => task.connect(fd, b, c),
            libc::SYS_getsockname => task.getsockname(fd, b, c),
            libc::SYS_setsockopt => task.setsockopt(fd, int(b), int(c), d, e),
            libc::SYS_getsockopt => task.getsockopt(fd, int(b), int(c), d, e),
            libc::SYS_sendto => task.send(fd, &[[b, c]], int(d), e, f),
            libc::SYS_sendmsg => task.sendmsg(fd, b, int(c)),
            libc::SYS_recvfrom => task.recvfrom(fd, [b, c], int(d), e, f),
            libc::SYS_recvmsg => task.recvmsg(fd, b, int(c)),
            _ => Err(Stop::Errno(libc::ENOSYS)),
        }
    }
}

impl Task {
    fn set_thread_pointer(&mut self, address: u64) -> Reply {
        if address >= GUEST_ADDRESSES.end.get() {
            return Err(Stop::Errno(libc::EPERM));
        }
        self.registers.fs_base = address;
        Ok(0)
    }

    fn read_descriptor(&self, fd: u64, address: u64, len: u64) -> Reply {
        match self.descriptor(fd)? {
            Descriptor::Netlink { .. } if len == 0 => Ok(0),
            Descriptor::Netlink { .. } => self.recvfrom(fd, [address, len], 0, 0, 0),
            Descriptor::Input => {
                let mut bytes = vec![0; capped(len)];
                let len = io::stdin().read(&mut bytes)?;
                self.write(address, &bytes[..len]).map(|()| len as u64)
            }
            _ => Err(Stop::Errno(libc::EBADF)),
        }
    }

    fn write_descriptor(&self, fd: u64, vectors: &[[u64; 2]]) -> Reply {
        let stream: &mut dyn Write = match self.descriptor(fd)? {
            Descriptor::Netlink { .. } => return self.send(fd, vectors, 0, 0, 0),
            Descriptor::Output => &mut io::stdout(),
            Descriptor::Errors => &mut io::stderr(),
            _ => return Err(Stop::Errno(libc::EBADF)),
        };
        let bytes = self.gather(vectors)?;
        match stream.write_all(&bytes).and_then(|()| stream.flush()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                Err(Stop::Exit(libc::SIGPIPE))
            }
            written => Ok(written.map(|()| bytes.len() as u64)?),
        }
    }
}
