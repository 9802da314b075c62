//! Telling a process from its forked children, with no global and no `pthread_atfork`.

use std::process;
use std::sync::atomic::{AtomicU8, Ordering};

use rustix::mm::{Advice, MapFlags};

use crate::sys::Mapping;

/// The process that made this value.
///
/// Whatever holds a device's memory can ask it, so as to release nothing in a forked child.
#[derive(Debug)]
pub struct Owner {
    pid: u32,
    /// A page that fork wipes. A process id alone is not enough: the first process of a new PID
    /// namespace can have its parent's. `None` where the kernel cannot wipe.
    mark: Option<Mapping>,
}

impl Owner {
    /// The calling process.
    #[allow(clippy::new_without_default, reason = "no process is a default")]
    pub fn new() -> Self {
        let mark = Mapping::anonymous(1, MapFlags::PRIVATE).ok();
        let owner = Self {
            pid: process::id(),
            mark: mark.filter(|page| page.advise(Advice::LinuxWipeOnFork).is_ok()),
        };
        if let Some(mark) = owner.mark() {
            mark.store(1, Ordering::Relaxed);
        }
        owner
    }

    /// Whether the caller is that process. Takes no lock, and as a rule makes no system call.
    pub fn is_here(&self) -> bool {
        match self.mark() {
            Some(mark) => mark.load(Ordering::Relaxed) == 1,
            None => process::id() == self.pid,
        }
    }

    fn mark(&self) -> Option<&AtomicU8> {
        // SAFETY: the byte is writable while `self` lives, and is reached in no other way.
        Some(unsafe { AtomicU8::from_ptr(self.mark.as_ref()?.whole().as_ptr().cast()) })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use crate::Access;
    use crate::host::sys::mapping::Pinnable;
    use crate::host::{PinSources, Span};

    #[test]
    fn a_forked_child_can_neither_use_nor_release_a_pin() {
        let span = Span::new(Arc::new(Pinnable::private(1).unwrap()), 0..1).unwrap();
        let mut pin = match PinSources::default().pin(span.clone(), Access::ReadWrite) {
            Ok(pin) => pin,
            Err(error) => return pinfork_testkit::cannot_run(&error.to_string()),
        };
        // SAFETY: glibc keeps its allocator usable in the child, which ends in `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let told = (pin.write(0, &[9])).is_err_and(|e| e.to_string().contains("forked child"));
            drop(pin);
            // SAFETY: it ends the child.
            unsafe { libc::_exit(i32::from(!told)) };
        }
        let mut status = -1;
        // SAFETY: `status` is valid for writing.
        unsafe { libc::waitpid(child, &mut status, 0) };
        span.store(0, &[1]).unwrap();
        let mut found = [0];
        pin.read(0, &mut found).unwrap();
        assert_eq!((status, found), (0, [1]));
    }
}
