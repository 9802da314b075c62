//! A table of descriptors, and the calls that only change it.

use std::mem;
use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::Mutex;

use super::OpenFile;
use crate::kernel::Task;
use crate::kernel::abi::{int, size};
use crate::kernel::errno::{Errno, Result, require};

/// Of one process.
pub(in crate::kernel) const MAX_DESCRIPTORS: usize = 1 << 16;

#[derive(Clone)]
struct Descriptor {
    open: Arc<OpenFile>,
    closes_on_exec: bool,
}

/// Indexed by number. A file is never dropped under its lock, since a last close can take long.
pub(crate) struct Descriptors(Mutex<Vec<Option<Descriptor>>>);

impl Descriptors {
    pub(in crate::kernel) fn of(files: Vec<Arc<OpenFile>>) -> Self {
        let descriptor = |open| {
            Some(Descriptor {
                open,
                closes_on_exec: false,
            })
        };
        Self(Mutex::new(files.into_iter().map(descriptor).collect()))
    }

    pub(in crate::kernel) fn copy(&self) -> Self {
        Self(Mutex::new(self.0.lock().clone()))
    }

    fn with<T>(&self, fd: i32, call: impl FnOnce(&mut Descriptor) -> T) -> Result<T> {
        let mut table = self.0.lock();
        let slot = usize::try_from(fd).ok().and_then(|fd| table.get_mut(fd));
        slot.and_then(Option::as_mut).map(call).ok_or(Errno::EBADF)
    }

    pub(crate) fn get(&self, fd: i32) -> Result<Arc<OpenFile>> {
        self.with(fd, |descriptor| Arc::clone(&descriptor.open))
    }

    pub(in crate::kernel) fn numbers(&self) -> Vec<usize> {
        let table = self.0.lock();
        (0..table.len()).filter(|&fd| table[fd].is_some()).collect()
    }

    /// Returns what was there.
    fn put(
        table: &mut Vec<Option<Descriptor>>,
        fd: usize,
        descriptor: Descriptor,
    ) -> Option<Descriptor> {
        if fd >= table.len() {
            table.resize(fd + 1, None);
        }
        table[fd].replace(descriptor)
    }

    /// Calls `goes` on each descriptor in `range`, and returns those for which it is true.
    fn remove(
        &self,
        range: RangeInclusive<usize>,
        goes: impl Fn(&mut Descriptor) -> bool,
    ) -> Vec<Descriptor> {
        let mut table = self.0.lock();
        let slots = table
            .iter_mut()
            .take(range.end().saturating_add(1))
            .skip(*range.start());
        slots.filter_map(|slot| slot.take_if(&goes)).collect()
    }
}

impl Task {
    pub(crate) fn file(&self, fd: i32) -> Result<Arc<OpenFile>> {
        self.resources.descriptors.get(fd)
    }

    /// Gives `open` the lowest free descriptor. Of `flags`, only `O_CLOEXEC` counts.
    pub(crate) fn install(&self, open: Arc<OpenFile>, flags: i32) -> Result {
        self.install_from(0, open, flags & libc::O_CLOEXEC != 0)
    }

    fn install_from(&self, lowest: usize, open: Arc<OpenFile>, closes_on_exec: bool) -> Result {
        let limit = size(self.limit(libc::RLIMIT_NOFILE));
        let mut table = self.resources.descriptors.0.lock();
        let is_free = |&fd: &usize| table.get(fd).is_none_or(Option::is_none);
        let fd = (lowest..limit).find(is_free).ok_or(Errno::EMFILE)?;
        Descriptors::put(
            &mut table,
            fd,
            Descriptor {
                open,
                closes_on_exec,
            },
        );
        Ok(fd as u64)
    }

    /// Installs both ends of a pipe or a pair of sockets, and tells the guest of them.
    pub(in crate::kernel) fn install_pair(
        &self,
        ends: [Arc<OpenFile>; 2],
        flags: i32,
        numbers_at: u64,
    ) -> Result {
        let [first, second] = ends;
        let undo = |fd| {
            let _ = self.close(fd);
        };
        let first = int(self.install(first, flags)?);
        let second = int(self.install(second, flags).inspect_err(|_| undo(first))?);
        self.write(numbers_at, &[first, second])
            .inspect_err(|_| [first, second].into_iter().for_each(undo))
    }

    fn after_closing(&self, closed: impl IntoIterator<Item = Descriptor>) {
        for descriptor in closed {
            self.kernel.locks.release(self.pid, &descriptor.open);
        }
        self.kernel.unix.sweep();
    }

    pub(crate) fn close(&self, fd: i32) -> Result {
        let fd = usize::try_from(fd).map_err(|_| Errno::EBADF)?;
        let closed = self.resources.descriptors.remove(fd..=fd, |_| true);
        require(!closed.is_empty(), Errno::EBADF)?;
        self.after_closing(closed);
        Ok(0)
    }

    pub(in crate::kernel) fn close_range(&self, first: u32, last: u32, flags: u32) -> Result {
        require(
            first <= last && flags & !libc::CLOSE_RANGE_CLOEXEC == 0,
            Errno::EINVAL,
        )?;
        let only_marks = flags != 0;
        let closed =
            self.resources
                .descriptors
                .remove(first as usize..=last as usize, |descriptor| {
                    descriptor.closes_on_exec = true;
                    !only_marks
                });
        self.after_closing(closed);
        Ok(0)
    }

    pub(in crate::kernel) fn close_on_exec(&self) {
        let closed = self
            .resources
            .descriptors
            .remove(0..=usize::MAX, |descriptor| descriptor.closes_on_exec);
        self.after_closing(closed);
    }

    /// `dup3`, and with no `flags` `dup2`.
    pub(in crate::kernel) fn duplicate(&self, old: i32, new: i32, flags: Option<i32>) -> Result {
        require(
            flags.is_none_or(|flags| flags & !libc::O_CLOEXEC == 0 && old != new),
            Errno::EINVAL,
        )?;
        let open = self.file(old)?;
        let fd = u64::try_from(new).map_err(|_| Errno::EBADF)?;
        if old != new {
            require(fd < self.limit(libc::RLIMIT_NOFILE), Errno::EBADF)?;
            let descriptor = Descriptor {
                open,
                closes_on_exec: flags == Some(libc::O_CLOEXEC),
            };
            let replaced = Descriptors::put(
                &mut self.resources.descriptors.0.lock(),
                size(fd),
                descriptor,
            );
            self.after_closing(replaced);
        }
        Ok(fd)
    }

    /// `F_DUPFD` and `F_DUPFD_CLOEXEC`.
    pub(super) fn duplicate_from(&self, fd: i32, lowest: u32, closes_on_exec: bool) -> Result {
        let open = self.file(fd)?;
        require(
            u64::from(lowest) < self.limit(libc::RLIMIT_NOFILE),
            Errno::EINVAL,
        )?;
        self.install_from(lowest as usize, open, closes_on_exec)
    }

    /// Returns whether a descriptor closed on exec, before any `new` setting.
    pub(super) fn set_close_on_exec(&self, fd: i32, new: Option<bool>) -> Result<bool> {
        self.resources.descriptors.with(fd, |descriptor| {
            let new = new.unwrap_or(descriptor.closes_on_exec);
            mem::replace(&mut descriptor.closes_on_exec, new)
        })
    }
}
