//! What C holds pointers to.

use alloc::string::String;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::fmt;

use pinfork_mm::{Experiment, Report};
use pinfork_provider::{CharDevice, Errno};

use crate::backend;
use crate::failure::Result;
use crate::sys::calls::Progress;
use crate::sys::paths::{Contents, Node};
use crate::sys::task::Descriptors;

/// RDMA for the guests of one kernel, in one network namespace.
#[derive(Debug)]
pub struct Sandbox(pub(crate) AnySandbox);

/// One address space. The threads of a process share it.
#[derive(Debug)]
pub struct Guest(pub(crate) AnyGuest);

/// An open NETLINK_RDMA socket, device or file of events. It counts its references.
#[derive(Debug)]
pub struct File(pub(crate) backend::File);

/// Holds the host's file behind a guest's mapping of a device.
pub struct Mapping {
    pub(crate) _file: Arc<dyn Send + Sync>,
}

#[derive(Debug)]
pub(crate) enum AnySandbox {
    Own(backend::Sandbox),
    #[cfg(feature = "std")]
    Host(pinfork_sandbox::Sandbox<pinfork_sandbox::Host>),
}

#[derive(Debug)]
pub(crate) enum AnyGuest {
    Own(backend::Guest),
    #[cfg(feature = "std")]
    Host(pinfork_sandbox::Guest<pinfork_sandbox::Host>),
}

/// Evaluates `$body` on what is inside, whichever kernel that has.
macro_rules! on_either {
    ($kind:ident, $value:expr, |$inner:ident| $body:expr) => {
        match $value {
            $kind::Own($inner) => $body,
            #[cfg(feature = "std")]
            $kind::Host($inner) => $body,
        }
    };
}

impl Sandbox {
    pub(crate) fn spawn(&self, platform: usize) -> Result<Guest> {
        Ok(Guest(match &self.0 {
            AnySandbox::Own(sandbox) => AnyGuest::Own(sandbox.spawn(platform)?),
            #[cfg(feature = "std")]
            AnySandbox::Host(sandbox) => AnyGuest::Host(sandbox.spawn(backend::pid(platform)?)?),
        }))
    }

    /// Why guests hear 0, if they do.
    pub(crate) fn why_not(&self) -> Option<String> {
        on_either!(AnySandbox, &self.0, |sandbox| backend::why_not(sandbox))
    }

    pub(crate) fn confirm(&self, experiment: &Experiment) -> Result<Report> {
        on_either!(AnySandbox, &self.0, |sandbox| {
            backend::confirm(sandbox, experiment)
        })
    }

    pub(crate) fn withdraw(&self, reason: String) {
        on_either!(AnySandbox, &self.0, |sandbox| sandbox.withdraw(reason));
    }

    pub(crate) fn nodes(&self) -> Vec<CharDevice> {
        on_either!(AnySandbox, &self.0, |sandbox| sandbox.nodes())
    }

    pub(crate) fn sysfs_stat(&self, path: &str, follows: bool) -> Result<Node> {
        on_either!(AnySandbox, &self.0, |sandbox| {
            backend::sysfs_stat(sandbox, path, follows)
        })
    }

    pub(crate) fn sysfs_read(&self, path: &str, contents: Contents) -> Result<Vec<u8>> {
        on_either!(AnySandbox, &self.0, |sandbox| {
            backend::sysfs_read(sandbox, path, contents)
        })
    }
}

impl Guest {
    pub(crate) fn fork(&self, platform: usize) -> Result<Self> {
        Ok(Self(match &self.0 {
            AnyGuest::Own(guest) => AnyGuest::Own(guest.fork(platform)?),
            #[cfg(feature = "std")]
            AnyGuest::Host(guest) => AnyGuest::Host(guest.fork(backend::pid(platform)?)?),
        }))
    }

    /// The guest, unless it is the host's.
    pub(crate) fn of_own_kernel(&self) -> Option<&backend::Guest> {
        match &self.0 {
            AnyGuest::Own(guest) => Some(guest),
            #[cfg(feature = "std")]
            AnyGuest::Host(_) => None,
        }
    }

    pub(crate) fn syscall(
        &self,
        call: &mut backend::Call,
        task: &mut Descriptors,
    ) -> Result<Progress> {
        on_either!(AnyGuest, &self.0, |guest| {
            backend::syscall(guest, call, task)
        })
    }

    pub(crate) fn open_device(
        &self,
        name: &str,
        flags: i32,
        task: &mut Descriptors,
    ) -> core::result::Result<i32, Errno> {
        on_either!(AnyGuest, &self.0, |guest| {
            guest.open_device(name, flags, task)
        })
    }
}

impl fmt::Debug for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Mapping").finish_non_exhaustive()
    }
}
