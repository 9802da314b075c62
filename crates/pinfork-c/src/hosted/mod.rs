//! A kernel written in C, as `pinfork-sandbox` wants it.

mod options;

use alloc::string::String;
use alloc::vec::Vec;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;

use pinfork_mm::probe::Runner;
use pinfork_mm::{Access, Backing, Experiment, Feature, Report, Request};
use pinfork_provider::Errno;
pub(crate) use pinfork_sandbox::{Call, File};
use pinfork_sandbox::{Host, Kernel, Outcome, Pinned, Pipes, Task, Trial, TrialResult};

use self::options::sandbox_of;
use crate::failure::{Failure, Result};
use crate::handles::AnySandbox;
use crate::processes::{Direct, Launched};
use crate::sys::callbacks::{Callbacks, Space};
use crate::sys::calls::Progress;
use crate::sys::devices::Source;
use crate::sys::paths::Contents;
use crate::sys::task::Descriptors;
use crate::{Mapping, Node};

pub(crate) type Sandbox = pinfork_sandbox::Sandbox<Callbacks>;
pub(crate) type Guest = pinfork_sandbox::Guest<Callbacks>;

pub(crate) fn new_sandbox(kernel: Callbacks, source: Source) -> Result<AnySandbox> {
    sandbox_of(kernel, source).map(AnySandbox::Own)
}

pub(crate) fn new_sandbox_on_host(source: Source) -> Result<AnySandbox> {
    sandbox_of(Host::new(), source).map(AnySandbox::Host)
}

/// The platform of a guest on the host.
pub(crate) fn pid(platform: usize) -> Result<u32> {
    match u32::try_from(platform) {
        Ok(pid @ 1..) => Ok(pid),
        _ => Err(Failure::invalid(
            "the host forks these guests, so platform must be the guest's process id",
        )),
    }
}

pub(crate) fn why_not<K: Kernel>(sandbox: &pinfork_sandbox::Sandbox<K>) -> Option<String> {
    sandbox.copy_on_fork().why_not().map(String::from)
}

pub(crate) fn confirm<K: Kernel>(
    sandbox: &pinfork_sandbox::Sandbox<K>,
    experiment: &Experiment,
) -> Result<Report> {
    sandbox.confirm(experiment).map_err(|error| {
        let message = format_args!("the experiment could not start: {error}");
        Failure::new(Errno::EIO, message)
    })
}

pub(crate) fn sysfs_stat<K: Kernel>(
    sandbox: &pinfork_sandbox::Sandbox<K>,
    path: &str,
    follows: bool,
) -> Result<Node> {
    let tree = sandbox.sysfs();
    let entry = if follows {
        tree.resolve(path)?
    } else {
        tree.lookup(path)?
    };
    Ok(Node {
        mode: entry.mode(),
        inode: entry.inode(),
        len: entry.size(),
        ..Node::default()
    })
}

pub(crate) fn sysfs_read<K: Kernel>(
    sandbox: &pinfork_sandbox::Sandbox<K>,
    path: &str,
    contents: Contents,
) -> Result<Vec<u8>> {
    let tree = sandbox.sysfs();
    Ok(match contents {
        Contents::File => tree.read(path)?,
        Contents::Link => tree.read_link(path)?.into_os_string().into_vec(),
        Contents::Folder => {
            let mut names = Vec::new();
            for (name, _) in tree.list(path)? {
                names.extend(name.bytes().chain([0]));
            }
            names
        }
    })
}

pub(crate) fn syscall<K: Kernel>(
    guest: &pinfork_sandbox::Guest<K>,
    call: &mut Call,
    task: &mut Descriptors,
) -> Result<Progress> {
    Ok(match guest.syscall(call, task) {
        Outcome::NotOurs => Progress::NotOurs,
        // Here the file's readiness wakes those who wait.
        Outcome::Done(result) => Progress::Done { result, wake: 0 },
        Outcome::Wait { timeout, .. } => Progress::Wait { timeout },
    })
}

pub(crate) fn poll(file: &File) -> Result<i16> {
    Ok(file.poll())
}

pub(crate) fn readiness(file: &File) -> Result<i32> {
    Ok(file.readiness().map_err(Errno::from)?.as_raw_fd())
}

pub(crate) fn mmap(file: &File, flags: i32, offset: u64) -> Result<(i32, Mapping)> {
    let host_file = file.mmap(flags, offset)?;
    let descriptor = host_file.as_fd().as_raw_fd();
    Ok((descriptor, Mapping { _file: host_file }))
}

impl Kernel for Callbacks {
    type Space = Space;
    type Platform = usize;

    fn new_space(&self, platform: usize) -> core::result::Result<Space, Errno> {
        Callbacks::new_space(self, platform)
    }

    fn fork(&self, parent: &Space, platform: usize) -> core::result::Result<Space, Errno> {
        parent.fork(platform)
    }

    fn pin(
        &self,
        space: &Space,
        address: u64,
        len: u64,
        access: Access,
    ) -> core::result::Result<Pinned, Errno> {
        let len = usize::try_from(len).or(Err(Errno::EINVAL))?;
        Ok(space.pin(address, len, access)?.into())
    }

    fn experiment(&self, trial: Trial<'_, Self>) -> io::Result<TrialResult> {
        let sandbox = trial.sandbox();
        if self.runs_programs() {
            trial.on_probe_guest(|program| Ok(Launched::new(sandbox, program)?))
        } else {
            Ok(trial.on(Direct::new(sandbox)))
        }
    }
}

impl Pipes<Callbacks> for Launched<'_> {
    fn exchange(&mut self, request: &[u8], reply: &mut [u8]) -> io::Result<()> {
        Ok(Runner::exchange(self, request, reply)?)
    }

    fn guest(&self, pid: u32) -> Option<Guest> {
        Launched::guest(self, pid).ok()
    }

    fn lacks(&self, feature: Feature) -> bool {
        Runner::lacks(self, feature)
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        Runner::page_size(self, backing)
    }

    fn request(&mut self, pid: u32, request: Request<'_>) -> io::Result<u64> {
        Ok(Runner::request(self, pid, request)?)
    }
}

impl Task for Descriptors {
    fn pid(&self) -> u32 {
        Descriptors::pid(self)
    }

    fn install(&mut self, file: File, close_on_exec: bool) -> core::result::Result<i32, Errno> {
        Descriptors::install(self, file, close_on_exec)
    }

    fn file(&self, descriptor: i32) -> Option<File> {
        Descriptors::file(self, descriptor)
    }

    fn dma_buf(&self, descriptor: i32) -> Option<OwnedFd> {
        Descriptors::dma_buf(self, descriptor)
    }

    fn close(&mut self, descriptor: i32) {
        Descriptors::close(self, descriptor);
    }
}
