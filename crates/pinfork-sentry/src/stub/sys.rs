//! The parts of ptrace for which nix has no safe call.

#![allow(unsafe_code)]

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::Pid;

const NT_X86_XSTATE: usize = 0x202;
/// More than any x86-64 CPU stores with `XSAVE`, which is 11 KiB with AMX.
const MAX_VECTOR_STATE_LEN: usize = 16 << 10;

/// Has `command` start as this thread's tracee.
pub(super) fn trace(command: &mut Command) -> &mut Command {
    let prepare = || {
        // A blocked signal would never stop it.
        SigSet::empty().thread_set_mask()?;
        Ok(ptrace::traceme()?)
    };
    // SAFETY: the closure only makes system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(prepare) }
}

/// The `si_code` and `si_addr` of the signal that stopped a tracee.
pub(super) fn fault(pid: Pid) -> io::Result<(i32, u64)> {
    let info = ptrace::getsiginfo(pid)?;
    // SAFETY: every byte of the union is initialised, and the pointer is never followed.
    Ok((info.si_code, unsafe { info.si_addr() }.addr() as u64))
}

/// The `AUDIT_ARCH_*` of the system call that stopped a tracee.
///
/// nix's `syscall_info` gives the kernel a size of 0, so it gets nothing back.
pub(super) fn call_architecture(pid: Pid) -> io::Result<u32> {
    let mut info = [0u32; 2];
    let (request, size) = (libc::PTRACE_GET_SYSCALL_INFO, size_of_val(&info));
    // SAFETY: this request writes no more bytes of its structure than it is told to.
    Errno::result(unsafe { libc::ptrace(request, pid.as_raw(), size, &raw mut info) })?;
    Ok(info[1])
}

pub(super) fn vector_state(pid: Pid) -> io::Result<Vec<u8>> {
    let mut state = vec![0u8; MAX_VECTOR_STATE_LEN];
    let mut vector = libc::iovec {
        iov_base: state.as_mut_ptr().cast(),
        iov_len: state.len(),
    };
    let request = libc::PTRACE_GETREGSET;
    // SAFETY: the kernel writes to `vector`, and to no more of `state` than that describes.
    Errno::result(unsafe { libc::ptrace(request, pid.as_raw(), NT_X86_XSTATE, &raw mut vector) })?;
    state.truncate(vector.iov_len);
    Ok(state)
}

/// The host refuses a `state` that the CPU could not load.
pub(super) fn set_vector_state(pid: Pid, state: &[u8]) -> io::Result<()> {
    let mut vector = libc::iovec {
        iov_base: state.as_ptr().cast_mut().cast(),
        iov_len: state.len(),
    };
    let request = libc::PTRACE_SETREGSET;
    // SAFETY: the kernel writes to `vector`, and only reads the bytes that it describes.
    Errno::result(unsafe { libc::ptrace(request, pid.as_raw(), NT_X86_XSTATE, &raw mut vector) })?;
    Ok(())
}

/// `tgkill`. A thread that has ended needs no signal.
pub(super) fn signal_thread(process: Pid, thread: Pid, signal: Signal) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::tgkill(process.as_raw(), thread.as_raw(), signal as i32) };
}
