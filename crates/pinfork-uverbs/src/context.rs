//! One open file of the host's driver, its objects, and the rule for releasing their pins.
//!
//! A pin is released only when the driver says that its object was not made, is destroyed, or has
//! moved to other memory. Closing the file is no such word: a mapping or a copy of the descriptor
//! anywhere keeps it open.

use std::collections::BTreeMap;
use std::mem::{self, ManuallyDrop};
use std::os::fd::{AsFd, BorrowedFd};
use std::process;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pinfork_mm::Access;
use pinfork_provider::Errno;
use zerocopy::IntoBytes;

use crate::abi::commands::DETACH_MCAST;
use crate::abi::structures::Membership;
use crate::drivers::Driver;
use crate::limits::{Budget, Charge};
use crate::mappings::Mappings;
use crate::pin::Backing;
use crate::privilege::Privileges;
use crate::request::{Change, Request};
use crate::schema::{Object, Verb};
use crate::sys::submit;
use crate::{EventFile, Host, Limit};

/// What a request made.
pub(crate) enum Made {
    Nothing,
    Object(Object, u32),
    EventFile(EventFile),
}

/// Memory that the driver may be using. Only [`Context::release`] unpins it, so that a panic or an
/// oversight leaks instead.
type InUse = ManuallyDrop<Backing>;

/// An object that the driver has.
struct Entry {
    object: Object,
    backing: InUse,
    /// The multicast groups of a queue pair, which cannot be destroyed while it is in any.
    groups: BTreeMap<Membership, Charge>,
    _charge: Charge,
}

pub(crate) struct Context {
    host: Box<dyn Host>,
    pub(crate) driver: &'static Driver,
    pub(crate) budget: Budget,
    pub(crate) privileges: Privileges,
    pub(crate) mappings: Mappings,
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
        privileges: Privileges,
    ) -> Result<Self, Errno> {
        Ok(Self {
            host,
            driver,
            budget: budget.clone(),
            privileges,
            mappings: Mappings::default(),
            objects: Mutex::default(),
            owner: process::id(),
            _charge: budget.charge(Limit::Files, 1)?,
        })
    }

    /// Has the driver run `request`, and keeps track of what that did.
    pub(crate) fn run(&self, request: &mut Request) -> Result<Made, Errno> {
        if let Verb::Create(object) = request.rule.verb() {
            return self.create(object, request);
        }
        if request.new_event_file.is_some() {
            let charge = self.budget.charge(Limit::Files, 1)?;
            let file = submit(&*self.host, request)?.ok_or(Errno::EIO)?;
            return EventFile::new(file, charge).map(Made::EventFile);
        }
        match request.change {
            Some(Change::Destroy(handle)) => self.remove(handle, request)?,
            Some(Change::Resize(handle)) => self.resize(handle, request)?,
            Some(Change::MakeWritable(handle)) => self.make_writable(handle, request)?,
            Some(Change::Attach(group)) => self.attach(group, request)?,
            Some(Change::Detach(group)) => self.detach(group, request)?,
            None => self.submit(request)?,
        }
        Ok(Made::Nothing)
    }

    pub(crate) fn destroy(&self, object: Object, handle: u32) -> Result<(), Errno> {
        let mut request = Request::destroy(self.driver, object, handle)?;
        self.remove(handle.into(), &mut request)
    }

    fn submit(&self, request: &mut Request) -> Result<(), Errno> {
        submit(&*self.host, request).map(drop)
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<u32, Entry>> {
        self.objects.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Call it without the lock, once the driver has let go.
    fn release(&self, backing: InUse) {
        let mut backing = ManuallyDrop::into_inner(backing);
        if let Some(charge) = backing.charge.take() {
            self.mappings
                .keep_while_mapped(charge, &backing.mapping_keys);
        }
    }

    fn create(&self, object: Object, request: &mut Request) -> Result<Made, Errno> {
        let slot = request.new_handle().ok_or(Errno::EINVAL)?;
        request.make_room(slot)?;
        let charge = self.budget.charge(Limit::Objects, 1)?;
        let mut backing = InUse::new(mem::take(&mut request.backing));
        let mut objects = self.lock();
        if let Err(errno) = self.submit(request) {
            drop(objects);
            self.release(backing);
            return Err(errno);
        }
        let handle = request.get(slot)?;
        backing.mapping_keys = request.mapping_keys();
        let entry = Entry {
            object,
            backing,
            groups: BTreeMap::new(),
            _charge: charge,
        };
        let replaced = objects.insert(handle, entry);
        drop(objects);
        // The driver reused the handle, so an earlier destroy did its work and still failed.
        if let Some(entry) = replaced {
            self.release(entry.backing);
        }
        Ok(Made::Object(object, handle))
    }

    fn remove(&self, handle: u64, request: &mut Request) -> Result<(), Errno> {
        let mut objects = self.lock();
        self.submit(request)?;
        let removed = u32::try_from(handle)
            .ok()
            .and_then(|handle| objects.remove(&handle));
        drop(objects);
        if let Some(entry) = removed {
            self.release(entry.backing);
        }
        Ok(())
    }

    fn resize(&self, handle: u32, request: &mut Request) -> Result<(), Errno> {
        let mut objects = self.lock();
        let entry = objects.get_mut(&handle).ok_or(Errno::ENOENT)?;
        let mut spare = InUse::new(mem::take(&mut request.backing));
        let result = self.submit(request);
        // Asked for the number of entries that it has, mlx5 succeeds and stays on the old buffer.
        let stays = spare.entries.is_some() && spare.entries == entry.backing.entries;
        if result.is_ok() && !stays {
            spare.mapping_keys = request.mapping_keys();
            spare.doorbell = entry.backing.doorbell.take();
            mem::swap(&mut entry.backing, &mut spare);
        }
        drop(objects);
        self.release(spare);
        result
    }

    /// Refuses to let a device write under a read-only pin, whose host address may well be
    /// writable. Linux does so in `ib_umem_check_rereg`, where it has that.
    fn make_writable(&self, handle: u32, request: &mut Request) -> Result<(), Errno> {
        let objects = self.lock();
        let pin = objects
            .get(&handle)
            .and_then(|entry| entry.backing.buffer.as_ref());
        if pin.is_some_and(|pin| pin.access == Access::ReadOnly) {
            return Err(Errno::EACCES);
        }
        self.submit(request)
    }

    fn attach(&self, group: Membership, request: &mut Request) -> Result<(), Errno> {
        let charge = self.budget.charge(Limit::Objects, 1)?;
        let mut objects = self.lock();
        self.submit(request)?;
        if let Some(entry) = objects.get_mut(&group.qp) {
            entry.groups.insert(group, charge);
        }
        Ok(())
    }

    fn detach(&self, group: Membership, request: &mut Request) -> Result<(), Errno> {
        let mut objects = self.lock();
        self.submit(request)?;
        if let Some(entry) = objects.get_mut(&group.qp) {
            entry.groups.remove(&group);
        }
        Ok(())
    }

    fn leave(&self, group: Membership) -> Result<(), Errno> {
        let command = self.driver.command(DETACH_MCAST)?;
        self.submit(&mut Request::command(
            self.driver,
            command,
            group.as_bytes().to_vec(),
        )?)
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
            for &group in entry.groups.keys() {
                // If this fails, so does the destroy.
                let _ = self.leave(group);
            }
            let is_pinned = entry.backing.buffer.is_some() || entry.backing.doorbell.is_some();
            match self.destroy(entry.object, handle) {
                Err(errno) if is_pinned && errno != Errno::ENOENT => tracing::warn!(
                    %errno,
                    object = ?entry.object,
                    "the RDMA driver would not destroy a region or a queue, so its memory stays \
                     pinned until this process ends; see the kernel's log"
                ),
                // Linux destroys the rest with the file.
                _ => self.release(entry.backing),
            }
        }
    }
}
