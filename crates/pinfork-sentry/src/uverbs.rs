//! The host's RDMA devices: listed by `pinfork-devices`, and opened through `pinfork-uverbs`.

use std::os::fd::{AsFd, BorrowedFd};

use pinfork_devices::Devices;
use pinfork_mm::manager::{Address, Manager};
use pinfork_provider::{CharDevice, Device, Errno, Provider};
use pinfork_uverbs::{DeviceFile, EventFile, Process, Proxy};
use rustix::event::PollFlags;
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::file::{self, Descriptors, File, Status};
use crate::memory::MapRequest;
use crate::task::{CallError, CallResult, NOT_READY, Task, int};

pub(crate) const FOLDER: &[u8] = b"/dev/infiniband/";

pub(crate) struct HostDevices {
    pub(crate) devices: Devices,
    /// The sentry's own, to which the host charges every guest's registrations.
    pub(crate) memlock_limit: u64,
    proxy: Proxy,
}

impl HostDevices {
    pub(crate) fn new(devices: Devices) -> Self {
        let mut memlock = getrlimit(Resource::Memlock);
        memlock.current = memlock.maximum;
        let _ = setrlimit(Resource::Memlock, memlock);

        let proxy = Proxy::new();
        for device in devices.inventory().devices() {
            if let Some(Err(why)) = device.uverbs().map(|node| proxy.supports(node)) {
                eprintln!(
                    "pinfork-sentry: {:?} is listed, but cannot be opened: {why}",
                    device.name()
                );
            }
        }
        Self {
            devices,
            memlock_limit: memlock.current.unwrap_or(libc::RLIM_INFINITY),
            proxy,
        }
    }

    /// Becomes readable when the host's devices change.
    pub(crate) fn events(&self) -> Option<BorrowedFd<'_>> {
        self.devices.events()
    }

    /// Returns whether there were any.
    pub(crate) fn forward_events(&mut self, provider: &Provider) -> bool {
        let is_ready = |fd| !file::host_events(fd, PollFlags::IN).is_empty();
        let has_events = self.events().is_some_and(is_ready);
        if has_events {
            self.devices.update(provider);
        }
        has_events
    }

    /// The node called `name` in [`FOLDER`], if the guest may see its device.
    pub(crate) fn node(&self, name: &[u8]) -> Option<CharDevice> {
        let inventory = self.devices.inventory();
        let mut nodes = inventory.devices().iter().filter_map(Device::uverbs);
        nodes.find(|node| node.name().as_bytes() == name).cloned()
    }

    pub(crate) fn open(&self, task: &Task, node: &CharDevice, flags: i32) -> CallResult {
        let file = self.proxy.open(node, &Caller::of(task))?;
        let status = status(node);
        task.descriptors.open(Uverbs { file, status }, flags)
    }
}

pub(crate) fn status(node: &CharDevice) -> Status {
    file::status(libc::S_IFCHR, libc::makedev(node.major(), node.minor()), 0)
}

/// A task, as the proxy sees it.
struct Caller<'a> {
    pid: u32,
    descriptors: &'a Descriptors,
}

impl<'a> Caller<'a> {
    fn of(task: &'a Task) -> Self {
        let (pid, descriptors) = (task.pid, &task.descriptors);
        Self { pid, descriptors }
    }
}

impl Process for Caller<'_> {
    fn id(&self) -> u64 {
        self.pid.into()
    }

    fn install(&mut self, file: EventFile) -> Result<i32, Errno> {
        let opened = self
            .descriptors
            .open(file, libc::O_RDONLY | libc::O_CLOEXEC);
        opened.map(int).map_err(|_| Errno::EMFILE)
    }

    fn event_file(&self, fd: i32) -> Option<EventFile> {
        self.descriptors.get(fd).ok()?.as_a().cloned()
    }

    fn close(&mut self, fd: i32) {
        let _ = self.descriptors.close(fd);
    }
}

struct Uverbs {
    file: DeviceFile,
    status: Status,
}

impl File for Uverbs {
    fn ioctl(&self, task: &Task, request: u32, argument: u64) -> CallResult {
        self.file
            .ioctl(&task.space, &mut Caller::of(task), request, argument)?;
        Ok(0)
    }

    fn map(&self, _: &Manager, task: &Task, request: MapRequest) -> CallResult<Address> {
        let MapRequest {
            placement,
            len,
            protection,
            shared,
            offset,
        } = request;
        let owner = self.file.mmap(if shared {
            libc::MAP_SHARED
        } else {
            libc::MAP_PRIVATE
        })?;
        Ok(task
            .space
            .map_device(placement, len, protection, owner, offset)?)
    }

    fn status(&self) -> CallResult<Status> {
        Ok(self.status)
    }
}

impl File for EventFile {
    fn host(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }
}

impl Task {
    /// `read` and `write`, for which the proxy takes the guest's own pointer. `None` if the call is
    /// not for the proxy.
    pub(crate) fn uverbs_call(
        &mut self,
        number: i64,
        [fd, address, len, ..]: [u64; 6],
    ) -> Option<CallResult> {
        let open = self.descriptors.get(int(fd)).ok()?;
        let result = match number {
            libc::SYS_read => open.as_a::<EventFile>()?.read(&self.space, address, len),
            libc::SYS_write => {
                let Uverbs { file, .. } = open
                    .as_a()
                    .filter(|_| open.allows(libc::O_WRONLY).is_ok())?;
                file.write(&self.space, &mut Caller::of(self), address, len)
            }
            _ => return None,
        };
        Some(match result.map_err(CallError::from) {
            Err(NOT_READY) if number == libc::SYS_read => {
                Err(self.not_ready(open, PollFlags::IN, 0))
            }
            result => result,
        })
    }
}
