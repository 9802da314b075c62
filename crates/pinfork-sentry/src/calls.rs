//! The table of system calls. Any other gets `ENOSYS`, unless the host is shared.

use std::time::Duration;

use crate::file::MAX_DESCRIPTORS;
use crate::kernel::Kernel;
use crate::loader::STACK_LEN;
use crate::stub::GUEST_ADDRESSES;
use crate::task::{CallError, CallResult, INVALID, NOT_SERVED, Task, int};
use crate::tracee::Registers;

const ARCH_SET_FS: u64 = 0x1002;

impl Kernel {
    pub(crate) fn system_call(&mut self, task: &mut Task) -> CallResult {
        #[rustfmt::skip]
        let Registers { orig_rax, rdi: a, rsi: b, rdx: c, r10: d, r8: e, r9: f, .. } = task.registers;
        let (number, arguments) = (orig_rax.cast_signed(), [a, b, c, d, e, f]);
        if let Some(result) = task.rdma_call(orig_rax, arguments) {
            return result;
        }
        let (fd, here) = (int(a), libc::AT_FDCWD);
        match number {
            libc::SYS_brk => Ok(task.brk(a)),
            libc::SYS_mmap => task.mmap(&self.manager, arguments),
            libc::SYS_munmap => task.munmap(a, b),
            libc::SYS_mprotect => task.mprotect(a, b, int(c)),
            libc::SYS_mremap => task.mremap(a, b, c, int(d), e),
            libc::SYS_madvise => task.madvise(a, b, int(c)),
            libc::SYS_msync => task.msync(a, b),
            libc::SYS_memfd_create => task.memfd_create(&self.manager, int(b)),
            libc::SYS_ftruncate => task.ftruncate(fd, b),

            libc::SYS_fork => self.fork(task, libc::SIGCHLD, 0, 0),
            libc::SYS_clone => self.fork(task, int(a), b, d),
            libc::SYS_wait4 => self.processes.wait(task, int(a), b, int(c), d),
            libc::SYS_exit | libc::SYS_exit_group => Err(CallError::Exit((int(a) & 0xff) << 8)),
            libc::SYS_kill | libc::SYS_tkill => self.kill(task, int(a), int(b)),
            libc::SYS_tgkill => self.kill(task, int(b), int(c)),
            libc::SYS_rt_sigaction => self.processes.sigaction(task, [a, b, c]),
            // No signal is ever blocked.
            libc::SYS_rt_sigprocmask => task.write_words_if_asked(c, [0]),
            libc::SYS_getpid | libc::SYS_gettid | libc::SYS_set_tid_address => Ok(task.pid.into()),
            libc::SYS_getppid => Ok(self.processes.parent_of(task.pid).into()),
            libc::SYS_getrlimit => task.write_words(b, [self.limit(int(a))?; 2]),
            libc::SYS_prlimit64 if c == 0 => task.write_words_if_asked(d, [self.limit(int(b))?; 2]),
            libc::SYS_arch_prctl if a == ARCH_SET_FS => task.set_thread_pointer(b),

            libc::SYS_open => self.open(task, here, a, int(b)),
            libc::SYS_openat => self.open(task, fd, b, int(c)),
            libc::SYS_access => self.access(task, here, a, int(b)),
            libc::SYS_faccessat | libc::SYS_faccessat2 => self.access(task, fd, b, int(c)),
            libc::SYS_stat => self.stat(task, here, a, b, 0),
            libc::SYS_lstat => self.stat(task, here, a, b, libc::AT_SYMLINK_NOFOLLOW),
            libc::SYS_newfstatat => self.stat(task, fd, b, c, int(d)),
            libc::SYS_fstat => task.fstat(fd, b),
            libc::SYS_pipe => task.pipe(a, 0),
            libc::SYS_pipe2 => task.pipe(a, int(b)),
            libc::SYS_close => task.descriptors.close(fd),
            libc::SYS_dup => task.descriptors.fcntl(fd, libc::F_DUPFD, 0),
            libc::SYS_dup2 => task.descriptors.duplicate(fd, int(b), None),
            libc::SYS_dup3 => task.descriptors.duplicate(fd, int(b), Some(int(c))),
            libc::SYS_fcntl => task.descriptors.fcntl(fd, int(b), c),
            libc::SYS_ioctl => task.ioctl(fd, int(b).cast_unsigned(), c),
            libc::SYS_lseek => task.descriptors.get(fd)?.file.seek(b, int(c)),
            libc::SYS_read => task.read_file(fd, &[[b, c]], 0),
            libc::SYS_readv => task.read_file(fd, &task.read_vectors(b, c)?, 0),
            libc::SYS_write => task.write_file(fd, &[[b, c]], 0),
            libc::SYS_writev => task.write_file(fd, &task.read_vectors(b, c)?, 0),

            libc::SYS_poll => task.poll(a, b, int(c).try_into().ok().map(Duration::from_millis)),
            libc::SYS_ppoll => task.poll(a, b, task.read_timeout(c)?),
            libc::SYS_futex => task.futex(a, int(b), c, d),
            libc::SYS_pause => task.sleep(None),
            libc::SYS_nanosleep => task.sleep(Some(task.read_duration(a)?)),
            libc::SYS_clock_nanosleep if int(b) & libc::TIMER_ABSTIME == 0 => {
                task.sleep(Some(task.read_duration(c)?))
            }

            libc::SYS_socket if int(a) == libc::AF_NETLINK => {
                Err(CallError::Errno(libc::EPROTONOSUPPORT))
            }
            _ if let Some(share) = &self.share => share.system_call(task, number, arguments),
            libc::SYS_socket => Err(CallError::Errno(libc::EAFNOSUPPORT)),
            libc::SYS_connect..=libc::SYS_getpeername
            | libc::SYS_setsockopt
            | libc::SYS_getsockopt => task
                .descriptors
                .get(fd)
                .and(Err(CallError::Errno(libc::ENOTSOCK))),
            _ => Err(NOT_SERVED),
        }
    }

    /// An `RLIMIT_*`, which a guest cannot change.
    fn limit(&self, resource: i32) -> CallResult {
        Ok(match resource.cast_unsigned() {
            libc::RLIMIT_STACK => STACK_LEN,
            libc::RLIMIT_NOFILE => MAX_DESCRIPTORS as u64,
            libc::RLIMIT_MEMLOCK if let Some(limit) = self.memlock_limit => limit,
            ..=libc::RLIMIT_RTTIME => libc::RLIM_INFINITY,
            _ => return Err(INVALID),
        })
    }
}

impl Task {
    fn set_thread_pointer(&mut self, address: u64) -> CallResult {
        if address >= GUEST_ADDRESSES.end.get() {
            return Err(CallError::Errno(libc::EPERM));
        }
        self.registers.fs_base = address;
        Ok(0)
    }
}
