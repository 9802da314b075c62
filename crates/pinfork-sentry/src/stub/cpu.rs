//! The host thread on which one guest thread runs.

use std::cell::Cell;
use std::marker::PhantomData;
use std::time::Duration;
use std::{fs, io};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, gettid};

use super::pairs::{Pace, free_tracer};
use super::tracee::{Event, Registers, Tracee};
use super::{Stub, image, sys};

/// What stops a running guest. A thread that is not traced yet ignores it.
pub(super) const INTERRUPT: Signal = Signal::SIGURG;

thread_local! {
    /// This thread's `Cpu`. It is stopped whenever this thread does anything but run it.
    static OWN: Cell<Option<HostThread>> = const { Cell::new(None) };
}

pub(super) fn own_tracee_in(process: Pid) -> Option<Tracee> {
    let own = OWN.get().filter(|own| own.process == process)?;
    Some(Tracee::new(own.thread))
}

/// What other threads may know of a [`Cpu`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct HostThread {
    process: Pid,
    thread: Pid,
}

impl HostThread {
    pub(crate) fn id(self) -> Pid {
        self.thread
    }

    /// Makes [`Cpu::run`] return soon.
    pub(crate) fn interrupt(self) {
        sys::signal_thread(self.process, self.thread, INTERRUPT);
    }

    pub(crate) fn cpu_time(self) -> io::Result<Duration> {
        let Self { process, thread } = self;
        let text = fs::read_to_string(format!("/proc/{process}/task/{thread}/schedstat"))?;
        let nanoseconds = text.split(' ').next().unwrap_or_default().parse();
        Ok(Duration::from_nanos(nanoseconds.map_err(io::Error::other)?))
    }
}

/// A new thread of a stub, which waits for its tracer.
pub(crate) struct NewCpu {
    stub: Stub,
    pub(crate) host: HostThread,
}

impl NewCpu {
    pub(crate) fn new(stub: &Stub) -> io::Result<Self> {
        let flags = libc::CLONE_VM | libc::CLONE_FILES | libc::CLONE_SIGHAND | libc::CLONE_THREAD;
        let clone = stub.prepare(libc::SYS_clone, [flags.cast_unsigned().into()]);
        // A thread that is cloned by a `Cpu` would start with that guest's registers.
        let thread = stub.call_through_keeper(clone.at(image::CLONE))?;
        let host = HostThread {
            process: stub.process.0,
            thread: Pid::from_raw(thread.try_into().map_err(io::Error::other)?),
        };
        let stub = stub.clone();
        Ok(Self { stub, host })
    }

    /// Ties it to the calling thread.
    pub(crate) fn attach(self) -> io::Result<Cpu> {
        // The thread that started this one may have been tied to one CPU.
        free_tracer(gettid())?;
        let tracee = Tracee::seize(self.host.thread)?;
        OWN.set(Some(self.host));
        Ok(Cpu {
            stub: self.stub,
            host: self.host,
            tracee,
            pace: Pace::new(),
            not_send: PhantomData,
        })
    }
}

/// A thread of a stub that is stopped, except while [`run`](Self::run) runs it. It ends on drop.
pub(crate) struct Cpu {
    stub: Stub,
    pub(crate) host: HostThread,
    tracee: Tracee,
    pace: Pace,
    not_send: PhantomData<*const ()>,
}

impl Cpu {
    /// Runs the guest from `registers` up to its next signal or system call.
    pub(crate) fn run(&mut self, registers: &mut Registers) -> io::Result<Event> {
        if self.pace.count_stop() {
            // Apart, they are only slower.
            let _ = self.stub.common.pairs.join(self.host.thread);
        }
        self.tracee.run_guest(registers)
    }

    /// The host's CPUs on which the guest thread `of` has asked to run.
    pub(crate) fn affinity(&self, of: HostThread) -> nix::Result<CpuSet> {
        (self.stub.common.pairs).apart(of.thread, || sched_getaffinity(of.thread))
    }

    pub(crate) fn set_affinity(&self, of: HostThread, cpus: &CpuSet) -> nix::Result<()> {
        (self.stub.common.pairs).apart(of.thread, || sched_setaffinity(of.thread, cpus))
    }

    /// The `si_code` and `si_addr` of the signal that stopped it.
    pub(crate) fn fault(&self) -> io::Result<(i32, u64)> {
        sys::fault(self.host.thread)
    }

    /// The floating-point and vector registers, as `XSAVE` stores them.
    pub(crate) fn vector_state(&self) -> io::Result<Vec<u8>> {
        self.tracee.vector_state()
    }

    pub(crate) fn set_vector_state(&self, state: &[u8]) -> io::Result<()> {
        sys::set_vector_state(self.host.thread, state)
    }
}

impl Drop for Cpu {
    fn drop(&mut self) {
        if OWN.get() == Some(self.host) {
            OWN.set(None);
        }
        // Its id is about to be free for any thread of the host.
        self.stub.common.pairs.apart(self.host.thread, || ());
        // This fails as it succeeds: with a thread that has ended.
        let _ = self.tracee.call(&self.stub.prepare(libc::SYS_exit, []));
        let _ = waitpid(self.host.thread, Some(WaitPidFlag::__WALL));
    }
}
