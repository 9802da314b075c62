//! One open file of the host's driver, its objects, and the rule for releasing their pins.
//!
//! A pin is released only when the driver says that the registration failed or is destroyed.
//! Closing the file is no such word: a mapping or a copy of the descriptor anywhere keeps it open.

use std::collections::BTreeMap;
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsFd, BorrowedFd};
use std::process;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pinfork_mm::Access;
use pinfork_provider::Errno;

use crate::drivers::Driver;
use crate::limits::{Budget, Charge};
use crate::registration::Registration;
use crate::request::Request;
use crate::schema::{Object, Verb};
use crate::sys::submit;
use crate::{EventFile, Host, Limit};

/// What a request made.
pub(crate) enum Made {
    Nothing,
    Object(Object, u32),
    EventFile(EventFile),
}

/// An object that the driver has.
struct Entry {
    object: Object,
    /// Only [`release`](Self::release) unpins, so that a panic or an oversight leaks instead.
    registration: ManuallyDrop<Option<Registration>>,
    _charge: Charge,
}

impl Entry {
    fn release(self) {
        drop(ManuallyDrop::into_inner(self.registration));
    }
}

pub(crate) struct Context {
    host: Box<dyn Host>,
    pub(crate) driver: &'static Driver,
    pub(crate) budget: Budget,
    /// By handle. Locked across each request that depends on it or changes it, because the driver
    /// gives a freed handle to the next object. No guest memory is touched or unpinned meanwhile.
    objects: Mutex<BTreeMap<u32, Entry>>,
    /// The host's process that opened the file.
    owner: u32,
    _charge: Charge,
}

impl Context {
    pub(crate) fn new(
        host: Box<dyn Host>,
        driver: &'static Driver,
        budget: &Budget,
    ) -> Result<Self, Errno> {
        Ok(Self {
            host,
            driver,
            budget: budget.clone(),
            objects: Mutex::default(),
            owner: process::id(),
            _charge: budget.charge(Limit::Files, 1)?,
        })
    }

    /// Has the driver run `request`, and keeps track of what that did.
    pub(crate) fn run(&self, request: &mut Request) -> Result<Made, Errno> {
        match request.rule.verb() {
            Verb::Create(object) => return self.create(object, request),
            Verb::Destroy(_) => self.remove(request)?,
            _ if request.new_event_file.is_some() => {
                let charge = self.budget.charge(Limit::Files, 1)?;
                let file = submit(&*self.host, request)?.ok_or(Errno::EIO)?;
                return EventFile::new(file, charge).map(Made::EventFile);
            }
            _ => {
                let _objects = (request.makes_writable)
                    .map(|handle| self.lock_if_writable(handle))
                    .transpose()?;
                submit(&*self.host, request)?;
            }
        }
        Ok(Made::Nothing)
    }

    pub(crate) fn destroy(&self, object: Object, handle: u32) -> Result<(), Errno> {
        self.remove(&mut Request::destroy(self.driver, object, handle)?)
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<u32, Entry>> {
        self.objects.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn create(&self, object: Object, request: &mut Request) -> Result<Made, Errno> {
        let slot = request.new_handle().ok_or(Errno::EINVAL)?;
        let charge = self.budget.charge(Limit::Objects, 1)?;
        let entry = Entry {
            object,
            registration: ManuallyDrop::new(request.registration.take()),
            _charge: charge,
        };
        let mut objects = self.lock();
        if let Err(errno) = submit(&*self.host, request) {
            drop(objects);
            entry.release();
            return Err(errno);
        }
        let handle = request.get(slot)?;
        let replaced = objects.insert(handle, entry);
        drop(objects);
        // The driver reused the handle, so an earlier destroy did its work and still failed.
        if let Some(entry) = replaced {
            entry.release();
        }
        Ok(Made::Object(object, handle))
    }

    fn remove(&self, request: &mut Request) -> Result<(), Errno> {
        let handle = request.destroys.and_then(|handle| handle.try_into().ok());
        let mut objects = self.lock();
        submit(&*self.host, request)?;
        let removed = handle.and_then(|handle| objects.remove(&handle));
        drop(objects);
        if let Some(entry) = removed {
            entry.release();
        }
        Ok(())
    }

    /// Refuses to let a device write under a read-only pin, whose host address may well be
    /// writable. Linux does so in `ib_umem_check_rereg`, where it has that.
    fn lock_if_writable(&self, handle: u32) -> Result<MutexGuard<'_, BTreeMap<u32, Entry>>, Errno> {
        let objects = self.lock();
        let entry = objects.get(&handle);
        match entry.and_then(|entry| entry.registration.as_ref()) {
            Some(registration) if registration.access == Access::ReadOnly => Err(Errno::EACCES),
            _ => Ok(objects),
        }
    }
}

impl AsFd for Context {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.host.as_fd()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // A forked copy of this process shares the open file, and the objects are its parent's.
        if process::id() != self.owner {
            return;
        }
        let mut entries: Vec<_> = mem::take(&mut *self.lock()).into_iter().collect();
        entries.sort_by_key(|(_, entry)| entry.object);
        for (handle, entry) in entries {
            match self.destroy(entry.object, handle) {
                Ok(()) | Err(Errno::ENOENT) => entry.release(),
                Err(errno) if entry.registration.is_some() => tracing::warn!(
                    %errno,
                    "the RDMA driver would not destroy a memory region, so its memory stays \
                     pinned until this process ends; see the kernel's log"
                ),
                // Linux destroys the rest with the file, such as a queue pair in a multicast group.
                Err(_) => {}
            }
        }
    }
}
