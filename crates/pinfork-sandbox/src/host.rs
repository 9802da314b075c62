//! The kernel that runs this process, for a sandbox whose guests are host processes.

use std::io::{self, IoSlice, IoSliceMut};

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use pinfork_mm::host::PinSources;
use pinfork_mm::{Access, Identity};
use pinfork_provider::{Errno, GuestMemory};
use pinfork_uverbs::Pinned;

use crate::kernel::Sealed;
use crate::{Kernel, Trial, TrialResult};

/// The [`Kernel`] of a tracer or a supervisor, whose guests the host forks.
///
/// A guest's platform is its process id on the host, and this process must be allowed to trace it.
/// Such a guest needs no proxy: let it open the host's own nodes.
///
/// The experiment forks this process a few times, which takes longer the more memory is resident,
/// so make the sandbox early. It needs io_uring or an RDMA device.
#[derive(Clone, Debug, Default)]
pub struct Host {
    pub(crate) pin_sources: PinSources,
}

impl Host {
    /// The host, with the default chain of pin sources for the experiment.
    pub fn new() -> Self {
        Self::default()
    }
}

impl From<PinSources> for Host {
    fn from(pin_sources: PinSources) -> Self {
        Self { pin_sources }
    }
}

impl Kernel for Host {
    type Space = HostProcess;
    type Platform = u32;

    fn new_space(&self, pid: u32) -> Result<HostProcess, Errno> {
        let pid = i32::try_from(pid).or(Err(Errno::ESRCH))?;
        Ok(HostProcess(Pid::from_raw(pid)))
    }

    /// The host has forked already, so this only names the child.
    fn fork(&self, _parent: &HostProcess, child: u32) -> Result<HostProcess, Errno> {
        self.new_space(child)
    }

    /// A driver pins only the memory of the process that calls it.
    fn pin(&self, _: &HostProcess, _: u64, _: u64, _: Access) -> Result<Pinned, Errno> {
        Err(Errno::EOPNOTSUPP)
    }

    fn experiment(&self, trial: Trial<'_, Self>) -> io::Result<TrialResult> {
        Ok(trial.on_host())
    }

    fn identity(&self, _: Sealed) -> Identity {
        Identity::HOST
    }
}

/// The memory of a process on the host.
#[derive(Debug)]
#[allow(unreachable_pub, reason = "embedders only use it as a `GuestMemory`")]
pub struct HostProcess(Pid);

impl GuestMemory for HostProcess {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Errno> {
        let remote = remote(address, bytes.len())?;
        let copied = process_vm_readv(self.0, &mut [IoSliceMut::new(bytes)], &[remote]);
        all_or_fault(copied, remote.len)
    }

    fn write(&self, address: u64, bytes: &[u8]) -> Result<(), Errno> {
        let remote = remote(address, bytes.len())?;
        let copied = process_vm_writev(self.0, &[IoSlice::new(bytes)], &[remote]);
        all_or_fault(copied, remote.len)
    }
}

fn remote(address: u64, len: usize) -> Result<RemoteIoVec, Errno> {
    let base = usize::try_from(address).or(Err(Errno::EFAULT))?;
    Ok(RemoteIoVec { base, len })
}

fn all_or_fault(copied: nix::Result<usize>, len: usize) -> Result<(), Errno> {
    if copied == Ok(len) {
        Ok(())
    } else {
        Err(Errno::EFAULT)
    }
}
