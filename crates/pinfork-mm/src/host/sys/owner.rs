//! Telling a process from its forked children, with no global and no `pthread_atfork`.

use std::process;

use super::mapping::Mapping;

/// The process that made this value.
#[derive(Debug)]
pub(crate) struct Owner {
    pid: u32,
    /// A page that fork wipes. A process id alone is not enough: the first process of a new PID
    /// namespace can have its parent's. `None` where the kernel cannot wipe.
    mark: Option<Mapping>,
}

impl Owner {
    pub(crate) fn new() -> Self {
        let mark = Mapping::wiped_on_fork().ok();
        if let Some(mark) = &mark {
            // SAFETY: the page is writable, and nobody else has it yet.
            unsafe { mark.as_ptr().write_volatile(1) };
        }
        let pid = process::id();
        Self { pid, mark }
    }

    /// Whether the caller is that process. Takes no lock, and as a rule makes no system call.
    pub(crate) fn is_here(&self) -> bool {
        match &self.mark {
            // SAFETY: the page is readable, and is never written again.
            Some(mark) => unsafe { mark.as_ptr().read_volatile() == 1 },
            None => process::id() == self.pid,
        }
    }
}
