//! The table of system calls. Any other gets `ENOSYS`.

use std::path::Path;

use rustix::process::{getegid, geteuid};

use super::Task;
use super::abi::{Timespec, int, uint};
use super::errno::{Errno, Result};
use super::file::Buffers;
use super::fs::Creation;
use super::process::CloneRequest;

const HERE: i32 = libc::AT_FDCWD;
const STAY: i32 = libc::AT_SYMLINK_NOFOLLOW;

impl Task {
    pub(super) fn system_call(&mut self, number: i64, arguments: [u64; 6]) -> Result {
        if let Some(result) = self.rdma_call(number, arguments) {
            return result;
        }
        let tables = [
            Self::memory_call,
            Self::file_call,
            Self::path_call,
            Self::process_call,
            Self::signal_call,
            Self::socket_call,
            Self::machine_call,
        ];
        let mut answers = tables
            .into_iter()
            .map(|table| table(self, number, arguments));
        answers
            .find(|&answer| answer != Err(Errno::ENOSYS))
            .unwrap_or(Err(Errno::ENOSYS))
    }

    fn memory_call(&mut self, number: i64, arguments: [u64; 6]) -> Result {
        let [a, b, c, ..] = arguments;
        match number {
            libc::SYS_futex => self.futex(arguments),
            libc::SYS_brk => Ok(self.brk(a)),
            libc::SYS_mmap => self.mmap(arguments),
            libc::SYS_munmap => self.munmap(a, b),
            libc::SYS_mprotect => self.mprotect(a, b, c),
            libc::SYS_mremap => self.mremap(arguments),
            libc::SYS_madvise => self.madvise(a, b, int(c)),
            libc::SYS_msync => self.msync(a, b, int(c)),
            libc::SYS_mincore => self.mincore(a, b, c),
            libc::SYS_mlock | libc::SYS_mlock2 => self.mlock(a, b),
            libc::SYS_munlock => self.munlock(a, b),
            libc::SYS_mlockall => self.mlock(0, 0),
            libc::SYS_munlockall => Ok(0),
            libc::SYS_mbind => self.mbind(a, b, int(c)),
            libc::SYS_set_mempolicy => self.set_mempolicy(int(a)),
            libc::SYS_get_mempolicy => self.get_mempolicy(arguments),
            libc::SYS_memfd_create => self.memfd_create(a, uint(b)),
            libc::SYS_shmget => self.shmget(int(a), b, int(c)),
            libc::SYS_shmat => self.shmat(int(a), b, int(c)),
            libc::SYS_shmdt => self.shmdt(a),
            libc::SYS_shmctl => self.shmctl(int(a), int(b), c),
            libc::SYS_process_vm_readv => self.copy_between_processes(arguments, false),
            libc::SYS_process_vm_writev => self.copy_between_processes(arguments, true),
            _ => Err(Errno::ENOSYS),
        }
    }

    fn file_call(&mut self, number: i64, arguments: [u64; 6]) -> Result {
        let [a, b, c, d, ..] = arguments;
        let fd = int(a);
        match number {
            libc::SYS_read => self.read_file(fd, &Buffers::one(b, c), None),
            libc::SYS_pread64 => self.read_file(fd, &Buffers::one(b, c), Some(d)),
            libc::SYS_readv => self.read_file(fd, &self.read_vectors(b, c)?, None),
            libc::SYS_preadv => self.read_file(fd, &self.read_vectors(b, c)?, Some(d)),
            libc::SYS_write => self.write_file(fd, &Buffers::one(b, c), None),
            libc::SYS_pwrite64 => self.write_file(fd, &Buffers::one(b, c), Some(d)),
            libc::SYS_writev => self.write_file(fd, &self.read_vectors(b, c)?, None),
            libc::SYS_pwritev => self.write_file(fd, &self.read_vectors(b, c)?, Some(d)),
            libc::SYS_lseek => self.file(fd)?.file.seek(b.cast_signed(), int(c)),
            libc::SYS_fstat => self.write(b, &self.file(fd)?.file.status()?),
            libc::SYS_fsync | libc::SYS_fdatasync => self.file(fd)?.file.sync().map(|()| 0),
            libc::SYS_fadvise64 => self.file(fd).map(|_| 0),
            libc::SYS_ftruncate => self.ftruncate(fd, b),
            libc::SYS_fallocate => self.fallocate(fd, uint(b), c, d),
            libc::SYS_flock => self.flock(fd, int(b)),
            libc::SYS_fcntl => self.fcntl(fd, int(b), c),
            libc::SYS_ioctl => self.ioctl(fd, uint(b), c),
            libc::SYS_getdents64 => self.getdents(fd, b, uint(c)),

            libc::SYS_close => self.close(fd),
            libc::SYS_close_range => self.close_range(uint(a), uint(b), uint(c)),
            libc::SYS_dup => self.fcntl(fd, libc::F_DUPFD, 0),
            libc::SYS_dup2 => self.duplicate(fd, int(b), None),
            libc::SYS_dup3 => self.duplicate(fd, int(b), Some(int(c))),
            libc::SYS_pipe => self.pipe(a, 0),
            libc::SYS_pipe2 => self.pipe(a, int(b)),
            libc::SYS_eventfd => self.eventfd(uint(a), 0),
            libc::SYS_eventfd2 => self.eventfd(uint(a), int(b)),
            libc::SYS_timerfd_create => self.timerfd_create(int(a), int(b)),
            libc::SYS_timerfd_settime => self.timerfd_settime(fd, uint(b), c, d),
            libc::SYS_timerfd_gettime => self.timerfd_settime(fd, 0, 0, b),

            libc::SYS_poll => self.poll(a, b, int(c)),
            libc::SYS_ppoll => self.ppoll(arguments),
            libc::SYS_select => self.select(arguments),
            libc::SYS_pselect6 => self.pselect(arguments),
            libc::SYS_epoll_create if int(a) <= 0 => Err(Errno::EINVAL),
            libc::SYS_epoll_create => self.epoll_create(0),
            libc::SYS_epoll_create1 => self.epoll_create(int(a)),
            libc::SYS_epoll_ctl => self.epoll_ctl(fd, int(b), int(c), d),
            libc::SYS_epoll_wait => self.epoll_pwait([a, b, c, d, 0, 0]),
            libc::SYS_epoll_pwait => self.epoll_pwait(arguments),
            libc::SYS_epoll_pwait2 => self.epoll_pwait2(arguments),
            _ => Err(Errno::ENOSYS),
        }
    }

    fn path_call(&mut self, number: i64, [a, b, c, d, e, _]: [u64; 6]) -> Result {
        let fd = int(a);
        match number {
            libc::SYS_open => self.open(HERE, a, int(b), uint(c)),
            libc::SYS_openat => self.open(fd, b, int(c), uint(d)),
            libc::SYS_creat => self.open(
                HERE,
                a,
                libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC,
                uint(b),
            ),
            libc::SYS_stat => self.stat(HERE, a, b, 0),
            libc::SYS_lstat => self.stat(HERE, a, b, STAY),
            libc::SYS_newfstatat => self.stat(fd, b, c, int(d)),
            libc::SYS_statfs => self.statfs(HERE, &self.read_path(a)?, 0, b),
            libc::SYS_fstatfs => self.statfs(fd, Path::new(""), libc::AT_EMPTY_PATH, b),
            libc::SYS_access => self.access(HERE, a, int(b), 0),
            libc::SYS_faccessat => self.access(fd, b, int(c), 0),
            libc::SYS_faccessat2 => self.access(fd, b, int(c), int(d)),
            libc::SYS_readlink => self.readlink(HERE, a, b, int(c)),
            libc::SYS_readlinkat => self.readlink(fd, b, c, int(d)),
            libc::SYS_getcwd => self.getcwd(a, b),
            libc::SYS_chdir => self.chdir(HERE, &self.read_path(a)?),
            libc::SYS_fchdir => self.chdir(fd, Path::new(".")),
            libc::SYS_umask => Ok(self.umask(uint(a))),

            libc::SYS_mkdir => self.create(HERE, &self.read_path(a)?, Creation::Folder(uint(b))),
            libc::SYS_mkdirat => self.create(fd, &self.read_path(b)?, Creation::Folder(uint(c))),
            libc::SYS_symlink => self.create(
                HERE,
                &self.read_path(b)?,
                Creation::Link(self.read_path(a)?),
            ),
            libc::SYS_symlinkat => self.create(
                int(b),
                &self.read_path(c)?,
                Creation::Link(self.read_path(a)?),
            ),
            libc::SYS_link => self.link((HERE, a), (HERE, b), 0),
            libc::SYS_linkat => self.link((fd, b), (int(c), d), int(e)),
            libc::SYS_unlink => self.unlink(HERE, a, 0),
            libc::SYS_rmdir => self.unlink(HERE, a, libc::AT_REMOVEDIR),
            libc::SYS_unlinkat => self.unlink(fd, b, int(c)),
            libc::SYS_rename => self.rename((HERE, a), (HERE, b), 0),
            libc::SYS_renameat => self.rename((fd, b), (int(c), d), 0),
            libc::SYS_renameat2 => self.rename((fd, b), (int(c), d), uint(e)),
            libc::SYS_truncate => self.truncate(a, b),
            libc::SYS_chmod => self.chmod(HERE, Some(a), uint(b)),
            libc::SYS_fchmod => self.chmod(fd, None, uint(b)),
            libc::SYS_fchmodat => self.chmod(fd, Some(b), uint(c)),
            libc::SYS_chown => self.chown(HERE, Some(a), [b, c].map(uint), 0),
            libc::SYS_lchown => self.chown(HERE, Some(a), [b, c].map(uint), STAY),
            libc::SYS_fchown => self.chown(fd, None, [b, c].map(uint), 0),
            libc::SYS_fchownat => self.chown(fd, Some(b), [c, d].map(uint), int(e)),
            libc::SYS_utimensat => self.utimensat(fd, b, c, int(d)),
            // As on a file system without extended attributes.
            libc::SYS_setxattr..=libc::SYS_fremovexattr => Err(Errno::EOPNOTSUPP),
            _ => Err(Errno::ENOSYS),
        }
    }

    fn process_call(&mut self, number: i64, arguments: [u64; 6]) -> Result {
        let [a, b, c, d, e, _] = arguments;
        match number {
            libc::SYS_fork => self.clone_task(&CloneRequest::of_process(0)),
            libc::SYS_vfork => self.clone_task(&CloneRequest::of_process(
                libc::CLONE_VM | libc::CLONE_VFORK,
            )),
            libc::SYS_clone => self.clone_task(&CloneRequest::new(arguments)),
            libc::SYS_clone3 => self.clone3(a, b),
            libc::SYS_execve => self.execve(HERE, [a, b, c], 0),
            libc::SYS_execveat => self.execve(int(a), [b, c, d], int(e)),
            libc::SYS_exit => self.exit(a),
            libc::SYS_exit_group => self.exit_group(a),
            libc::SYS_wait4 => self.wait4(int(a), b, int(c), d),
            libc::SYS_waitid => self.waitid(arguments),

            libc::SYS_getpid => Ok(self.pid.into()),
            libc::SYS_gettid => Ok(self.tid.into()),
            libc::SYS_getppid => Ok(self.with_process(|process| process.parent).into()),
            libc::SYS_set_tid_address => {
                self.clear_tid_at = a;
                Ok(self.tid.into())
            }
            libc::SYS_getpgrp => self.getpgid(0),
            libc::SYS_getpgid => self.getpgid(int(a)),
            libc::SYS_setpgid => self.setpgid(int(a), int(b)),
            libc::SYS_getsid => self.getsid(int(a)),
            libc::SYS_setsid => self.setsid(),
            libc::SYS_getrlimit => self.prlimit(0, uint(a), 0, b),
            libc::SYS_setrlimit => self.prlimit(0, uint(a), b, 0),
            libc::SYS_prlimit64 => self.prlimit(int(a), uint(b), c, d),
            libc::SYS_prctl => self.prctl(int(a), b),
            libc::SYS_arch_prctl => self.arch_prctl(int(a), b),
            _ => Err(Errno::ENOSYS),
        }
    }

    fn signal_call(&mut self, number: i64, [a, b, c, d, ..]: [u64; 6]) -> Result {
        match number {
            libc::SYS_rt_sigaction => self.sigaction(int(a), b, c, d),
            libc::SYS_rt_sigprocmask => self.sigprocmask(int(a), b, c, d),
            libc::SYS_rt_sigreturn => self.sigreturn(),
            libc::SYS_rt_sigpending => self.sigpending(a),
            libc::SYS_rt_sigsuspend => self.sigsuspend(a, b),
            libc::SYS_rt_sigtimedwait => self.sigtimedwait(a, b, c, d),
            libc::SYS_sigaltstack => self.sigaltstack(a, b),
            libc::SYS_pause => self.pause(),
            libc::SYS_kill => self.kill(int(a), int(b)),
            libc::SYS_tkill => self.kill_thread(None, int(a), int(b)),
            libc::SYS_tgkill => self.kill_thread(Some(int(a)), int(b), int(c)),
            libc::SYS_rt_sigqueueinfo => self.queue_signal(int(a), None, int(b), c),
            libc::SYS_rt_tgsigqueueinfo => self.queue_signal(int(a), Some(int(b)), int(c), d),
            libc::SYS_alarm => self.alarm(uint(a)),
            libc::SYS_setitimer => self.setitimer(int(a), b, c),
            libc::SYS_getitimer => self.setitimer(int(a), 0, b),
            libc::SYS_timer_create => self.timer_create(int(a), b, c),
            libc::SYS_timer_settime => self.timer_settime(int(a), int(b), c, d),
            libc::SYS_timer_gettime => self.timer_settime(int(a), 0, 0, b),
            libc::SYS_timer_delete => self.timer_delete(int(a)),
            _ => Err(Errno::ENOSYS),
        }
    }

    fn socket_call(&mut self, number: i64, arguments: [u64; 6]) -> Result {
        let [a, b, c, d, ..] = arguments;
        let fd = int(a);
        match number {
            libc::SYS_socket => self.socket(int(a), int(b), int(c)),
            libc::SYS_socketpair => self.socketpair(int(a), int(b), int(c), d),
            libc::SYS_bind => self.bind(fd, b, int(c)),
            libc::SYS_listen => self.listen(fd, int(b)),
            libc::SYS_connect => self.connect(fd, b, int(c)),
            libc::SYS_accept => self.accept(fd, b, c, 0),
            libc::SYS_accept4 => self.accept(fd, b, c, int(d)),
            libc::SYS_shutdown => self.shutdown(fd, int(b)),
            libc::SYS_getsockname => self.getsockname(fd, b, c),
            libc::SYS_getpeername => self.getpeername(fd, b, c),
            libc::SYS_setsockopt => self.setsockopt(arguments),
            libc::SYS_getsockopt => self.getsockopt(arguments),
            libc::SYS_sendto => self.sendto(arguments),
            libc::SYS_sendmsg => self.sendmsg(fd, b, int(c)),
            libc::SYS_sendmmsg => self.sendmmsg(fd, b, uint(c), int(d)),
            libc::SYS_recvfrom => self.recvfrom(arguments),
            libc::SYS_recvmsg => self.recvmsg(fd, b, int(c)),
            _ => Err(Errno::ENOSYS),
        }
    }

    fn machine_call(&mut self, number: i64, [a, b, c, d, ..]: [u64; 6]) -> Result {
        let (user, group) = (|| geteuid().as_raw(), || getegid().as_raw());
        match number {
            libc::SYS_clock_gettime => self.write(b, &Timespec::from(self.read_clock(int(a))?)),
            libc::SYS_clock_getres => self.clock_getres(int(a), b),
            libc::SYS_gettimeofday => self.gettimeofday(a, b),
            libc::SYS_time => self.time(a),
            libc::SYS_nanosleep => self.clock_nanosleep(libc::CLOCK_MONOTONIC, 0, a, b),
            libc::SYS_clock_nanosleep => self.clock_nanosleep(int(a), int(b), c, d),
            libc::SYS_getrusage => self.getrusage(int(a), b),
            libc::SYS_times => self.times(a),

            libc::SYS_sched_yield => {
                std::thread::yield_now();
                Ok(0)
            }
            libc::SYS_sched_getaffinity => self.sched_getaffinity(int(a), uint(b), c),
            libc::SYS_sched_setaffinity => self.sched_setaffinity(int(a), uint(b), c),
            libc::SYS_sched_getscheduler => self.default_scheduling(int(a), 0),
            libc::SYS_sched_getparam => self.default_scheduling(int(a), b),
            libc::SYS_getcpu => self.getcpu(a, b),

            libc::SYS_getuid | libc::SYS_geteuid => Ok(user().into()),
            libc::SYS_getgid | libc::SYS_getegid => Ok(group().into()),
            libc::SYS_getresuid => self.report_ids(user(), [a, b, c]),
            libc::SYS_getresgid => self.report_ids(group(), [a, b, c]),
            libc::SYS_setuid => self.keep_ids(user(), &[a]),
            libc::SYS_setgid => self.keep_ids(group(), &[a]),
            libc::SYS_setreuid => self.keep_ids(user(), &[a, b]),
            libc::SYS_setregid => self.keep_ids(group(), &[a, b]),
            libc::SYS_setresuid => self.keep_ids(user(), &[a, b, c]),
            libc::SYS_setresgid => self.keep_ids(group(), &[a, b, c]),
            libc::SYS_getgroups => self.getgroups(int(a), b),
            libc::SYS_capget => self.capget(a, b),

            libc::SYS_uname => self.uname(a),
            libc::SYS_sysinfo => self.sysinfo(a),
            libc::SYS_getrandom => self.getrandom(a, b),
            _ => Err(Errno::ENOSYS),
        }
    }
}
