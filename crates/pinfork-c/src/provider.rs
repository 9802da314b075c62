//! A provider with its devices and its strict way to evidence, and the sockets that it opens.

use alloc::format;
use alloc::string::String;

use core::task::Waker;
#[cfg(feature = "std")]
use std::os::fd::AsRawFd;
#[cfg(feature = "std")]
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[cfg(feature = "std")]
use pinfork_devices::Devices;
use pinfork_mm::{Identity, Report};
use pinfork_provider::syscall::{Call, Outcome};
use pinfork_provider::{Answer, Errno, GuestMemory, Inventory};

use crate::failure::{Failure, Result};

/// The kernel's side of NETLINK_RDMA in one network namespace.
#[derive(Clone, Debug)]
pub struct Provider {
    inner: pinfork_provider::Provider,
    /// That of the embedder's memory manager.
    pub(crate) manager: Identity,
    waker: Option<Waker>,
    #[cfg(feature = "std")]
    host: Option<Arc<Mutex<Devices>>>,
}

/// One open socket, which all descriptors for it share.
#[derive(Debug)]
pub struct Socket {
    inner: pinfork_provider::Socket,
    provider: Provider,
}

impl Provider {
    pub(crate) fn new(inventory: Inventory) -> Result<Self> {
        let inner = pinfork_provider::Provider::new(&Identity::HOST, inventory);
        Ok(Self {
            inner,
            manager: Identity::unique(),
            waker: None,
            #[cfg(feature = "std")]
            host: None,
        })
    }

    /// Ties it to `subject`, and lets the `experiment` decide what it says. Returns why, if that is 0.
    pub(crate) fn confirm(
        &self,
        subject: &Identity,
        experiment: impl FnOnce() -> Result<Report>,
    ) -> Result<Option<String>> {
        let _ = subject;
        let report = experiment()?;
        let Some(evidence) = report.verdict().evidence() else {
            return Ok(Some(format!("{}", report.verdict())));
        };
        self.inner.set_evidence(evidence.clone())?;
        Ok(match self.answer()? {
            Answer::On => None,
            answer => Some(format!("{answer}")),
        })
    }

    pub(crate) fn answer(&self) -> Result<Answer> {
        Ok(self.inner.copy_on_fork()?)
    }

    pub(crate) fn open(&self, call: &Call) -> core::result::Result<Socket, Errno> {
        let mut inner = self.inner.open(call)?;
        if let Some(waker) = &self.waker {
            inner.set_waker(waker.clone())?;
        }
        Ok(Socket {
            inner,
            provider: self.clone(),
        })
    }
}

#[cfg(feature = "std")]
impl Provider {
    pub(crate) fn of_host(waker: Option<Waker>) -> Result<Self> {
        let unreadable = |error: pinfork_devices::Error| match core::error::Error::source(&error) {
            Some(cause) => Failure::new(Errno::EIO, format_args!("{error}: {cause}")),
            None => Failure::new(Errno::EIO, &error),
        };
        let mut devices = Devices::host().map_err(unreadable)?;
        let provider = Self::new(devices.read().map_err(unreadable)?)?;
        Ok(Self {
            waker,
            host: Some(Arc::new(devices.into())),
            ..provider
        })
    }

    pub(crate) fn confirm_host(&self) -> Result<Option<String>> {
        let found = || pinfork_mm::host::confirm(&Default::default());
        self.confirm(&Identity::HOST, || Ok(found().report().clone()))
    }

    /// Returns the descriptor that says when to do this again.
    pub(crate) fn update(&self) -> Result<i32> {
        let fixed = || Failure::invalid("this provider's devices are not the host's");
        let mut devices = self.devices().ok_or_else(fixed)?;
        devices.update(&self.inner);
        Ok(devices.events().ok_or_else(fixed)?.as_raw_fd())
    }

    fn refresh(&self, request: &[u8]) {
        if let Some(mut devices) = self.devices() {
            devices.refresh(&self.inner, request);
        }
    }

    fn devices(&self) -> Option<MutexGuard<'_, Devices>> {
        let devices = self.host.as_ref()?.lock();
        Some(devices.unwrap_or_else(PoisonError::into_inner))
    }
}

#[cfg(not(feature = "std"))]
impl Provider {
    pub(crate) fn of_host(_: Option<Waker>) -> Result<Self> {
        Err(Failure::no_host())
    }

    pub(crate) fn confirm_host(&self) -> Result<Option<String>> {
        Err(Failure::no_host())
    }

    pub(crate) fn update(&self) -> Result<i32> {
        Err(Failure::no_host())
    }

    fn refresh(&self, _: &[u8]) {}
}

impl Socket {
    pub(crate) fn call(&mut self, call: &mut Call, pid: u32, memory: &impl GuestMemory) -> Outcome {
        let refresh = |request: &[u8]| self.provider.refresh(request);
        self.inner.call_with(
            call,
            pinfork_provider::Sender::new(pid, &Identity::HOST),
            memory,
            refresh,
        )
    }

    pub(crate) fn poll(&self) -> i16 {
        self.inner.poll()
    }
}
