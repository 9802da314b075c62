//! The three parts of ptrace for which nix has no safe call.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;

/// Has `command` start as this thread's tracee.
pub(crate) fn trace(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, which is allowed between fork and exec.
    unsafe { command.pre_exec(|| Ok(ptrace::traceme()?)) }
}

/// The `si_code` and `si_addr` of the signal that stopped a tracee.
pub(crate) fn fault(pid: Pid) -> io::Result<(i32, u64)> {
    let info = ptrace::getsiginfo(pid)?;
    // SAFETY: every byte of the union is initialised, and the pointer is never followed.
    Ok((info.si_code, unsafe { info.si_addr() }.addr() as u64))
}

/// The `AUDIT_ARCH_*` of the system call that stopped a tracee.
///
/// nix's `syscall_info` gives the kernel a size of 0, so it gets nothing back.
pub(crate) fn call_architecture(pid: Pid) -> io::Result<u32> {
    let mut info = [0u32; 2];
    let (request, size) = (libc::PTRACE_GET_SYSCALL_INFO, size_of_val(&info));
    // SAFETY: this request writes no more bytes of its structure than it is told to.
    Errno::result(unsafe { libc::ptrace(request, pid.as_raw(), size, &raw mut info) })?;
    Ok(info[1])
}
