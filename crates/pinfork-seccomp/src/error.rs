//! Why guests cannot be served, in words for the operator.

use std::ffi::CStr;
use std::io;

use nix::errno::Errno;

use crate::sys;

/// A failure of the supervisor or its filter. A guest's own mistakes are never errors here.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The thread already has a filter with a listener, and Linux allows one.
    #[error(
        "this process already has a seccomp listener, and Linux allows only one. That happens \
         inside another `pinfork run`, in a container that `pinfork agent` or LXD serves, and \
         under WSL. If pinfork is the outer one, start the command without a second `run`"
    )]
    ListenerInUse,
    /// The kernel lacks seccomp listeners, or the means to hand a guest a descriptor.
    #[error("{}", why_unsupported())]
    Unsupported,
    /// `/proc` is missing, or shows another PID namespace.
    #[error(
        "/proc is not mounted for this PID namespace, so guests' descriptors cannot be told \
         apart. Mount it, for example with `unshare --mount-proc`"
    )]
    ForeignProc,
    /// A security policy keeps the supervisor out of every guest's memory.
    #[error(
        "guests' memory is out of reach. Allow process_vm_readv and process_vm_writev, and either \
         set kernel.yama.ptrace_scope to 1, or keep it at 2 and grant CAP_SYS_PTRACE"
    )]
    NoMemoryAccess,
    /// A system call failed.
    #[error("cannot {action}")]
    #[non_exhaustive]
    System {
        /// What was being done.
        action: &'static str,
        /// The kernel's answer.
        source: io::Error,
    },
}

impl Error {
    pub(crate) fn doing(action: &'static str) -> impl FnOnce(nix::Error) -> Self {
        move |errno| Self::System {
            action,
            source: errno.into(),
        }
    }
}

/// What may stand in for the kernel, and has no seccomp listeners.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Emulator {
    /// gVisor.
    Gvisor,
    /// qemu-user, or else a kernel that was built without seccomp.
    QemuUser,
}

impl Emulator {
    /// The one that runs this process, if any.
    pub fn running() -> Option<Self> {
        // gVisor makes up its kernel's build date, and it is always the same.
        const GVISOR_VERSION: &CStr = c"#1 SMP Sun Jan 10 15:06:54 PST 2016";
        if rustix::system::uname().version() == GVISOR_VERSION {
            return Some(Self::Gvisor);
        }
        (sys::check_notifications() == Err(Errno::ENOSYS)).then_some(Self::QemuUser)
    }
}

fn why_unsupported() -> &'static str {
    match Emulator::running() {
        Some(Emulator::Gvisor) => {
            "this is gVisor, which has no seccomp listeners: there the sandbox kernel itself must \
             answer NETLINK_RDMA, as runsc does with --rdmaproxy and a device"
        }
        Some(Emulator::QemuUser) => {
            "there are no seccomp listeners here, nor a seccomp call at all. That is so under \
             qemu-user, which also refuses NETLINK_RDMA by itself: use a whole virtual machine"
        }
        None => {
            "this kernel has no usable seccomp listeners, which need Linux 5.9 or later. gVisor has \
             none at all: there the sandbox kernel itself must answer NETLINK_RDMA"
        }
    }
}
