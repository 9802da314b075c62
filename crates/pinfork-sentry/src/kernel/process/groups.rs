//! Process groups and sessions. There is no controlling terminal.

use super::{Id, Process, Table};
use crate::kernel::Task;
use crate::kernel::errno::{Errno, Result, require};

impl Table {
    /// The process that a call names, where 0 is the caller.
    pub(in crate::kernel) fn named(&mut self, pid: i32, caller: Id) -> Result<(Id, &mut Process)> {
        let pid = if pid == 0 {
            caller
        } else {
            pid.cast_unsigned()
        };
        Ok((pid, self.processes.get_mut(&pid).ok_or(Errno::ESRCH)?))
    }
}

impl Task {
    pub(in crate::kernel) fn getpgid(&self, pid: i32) -> Result {
        Ok(self
            .kernel
            .table
            .lock()
            .named(pid, self.pid)?
            .1
            .group
            .into())
    }

    pub(in crate::kernel) fn getsid(&self, pid: i32) -> Result {
        Ok(self
            .kernel
            .table
            .lock()
            .named(pid, self.pid)?
            .1
            .session
            .into())
    }

    pub(in crate::kernel) fn setpgid(&self, pid: i32, group: i32) -> Result {
        let group = Id::try_from(group).map_err(|_| Errno::EINVAL)?;
        let mut table = self.kernel.table.lock();
        let session = table.process(self.pid).session;
        let (pid, process) = table.named(pid, self.pid)?;
        require(pid == self.pid || process.parent == self.pid, Errno::ESRCH)?;
        require(process.session == session && session != pid, Errno::EPERM)?;
        let group = if group == 0 { pid } else { group };
        let is_member = |other: &Process| other.group == group && other.session == session;
        require(
            group == pid || table.processes.values().any(is_member),
            Errno::EPERM,
        )?;
        table.process(pid).group = group;
        Ok(0)
    }

    pub(in crate::kernel) fn setsid(&self) -> Result {
        let mut table = self.kernel.table.lock();
        let is_leader = table
            .processes
            .values()
            .any(|process| process.group == self.pid);
        require(!is_leader, Errno::EPERM)?;
        let process = table.process(self.pid);
        (process.group, process.session) = (self.pid, self.pid);
        Ok(self.pid.into())
    }
}
