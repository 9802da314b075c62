//! `fork`, `vfork`, `clone` and `clone3`.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use pinfork_mm::manager::PAGE_SIZE;
use zerocopy::{FromBytes, IntoBytes};

use super::{Id, NAME_LEN, Process, Resources, Thread};
use crate::kernel::abi::{int, size};
use crate::kernel::errno::{Errno, Result, require};
use crate::kernel::memory::StoreGuess;
use crate::kernel::signal::{AlternateStack, LAST_SIGNAL, Mask, Queue};
use crate::kernel::wait::Bell;
use crate::kernel::{Kernel, Task};
use crate::stub::{GUEST_ADDRESSES, NewCpu, Registers};

/// Only `clone3` has room for it.
const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const SERVED_FLAGS: u64 = CLONE_CLEAR_SIGHAND
    | (libc::CLONE_VM
        | libc::CLONE_FS
        | libc::CLONE_FILES
        | libc::CLONE_SIGHAND
        | libc::CLONE_VFORK
        | libc::CLONE_THREAD
        | libc::CLONE_SYSVSEM
        | libc::CLONE_SETTLS
        | libc::CLONE_PARENT_SETTID
        | libc::CLONE_CHILD_CLEARTID
        | libc::CLONE_DETACHED
        | libc::CLONE_UNTRACED
        | libc::CLONE_CHILD_SETTID) as u64;

/// The first version of `struct clone_args`.
#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(in crate::kernel) struct CloneRequest {
    flags: u64,
    pidfd_at: u64,
    child_tid_at: u64,
    parent_tid_at: u64,
    exit_signal: u64,
    stack: u64,
    stack_len: u64,
    thread_pointer: u64,
}

impl CloneRequest {
    /// From the arguments of `clone`.
    pub(in crate::kernel) fn new(arguments: [u64; 6]) -> Self {
        let [flags, stack, parent_tid_at, child_tid_at, thread_pointer, _] = arguments;
        Self {
            flags: u64::from((int(flags) & !libc::CSIGNAL).cast_unsigned()),
            exit_signal: flags & libc::CSIGNAL as u64,
            child_tid_at,
            parent_tid_at,
            stack,
            thread_pointer,
            ..Self::default()
        }
    }

    /// For `fork` and `vfork`.
    pub(in crate::kernel) fn of_process(flags: i32) -> Self {
        Self::new([
            (flags | libc::SIGCHLD).cast_unsigned().into(),
            0,
            0,
            0,
            0,
            0,
        ])
    }

    fn has(&self, flag: i32) -> bool {
        int(self.flags) & flag != 0
    }

    fn check(&self) -> Result<()> {
        let implies = |flag, other| !self.has(flag) || self.has(other);
        require(
            implies(libc::CLONE_THREAD, libc::CLONE_SIGHAND)
                && implies(libc::CLONE_SIGHAND, libc::CLONE_VM)
                && self.exit_signal <= LAST_SIGNAL as u64,
            Errno::EINVAL,
        )?;
        require(
            self.flags & !SERVED_FLAGS == 0
                && implies(libc::CLONE_SIGHAND, libc::CLONE_THREAD)
                && !(self.has(libc::CLONE_VFORK) && self.has(libc::CLONE_THREAD)),
            Errno::ENOSYS,
        )?;
        let is_valid = self.thread_pointer < GUEST_ADDRESSES.end.get();
        require(is_valid || !self.has(libc::CLONE_SETTLS), Errno::EPERM)
    }
}

/// All that a task starts with, on its way to its thread of the sentry.
pub(in crate::kernel) struct Seed {
    pub(in crate::kernel) kernel: Arc<Kernel>,
    pub(in crate::kernel) pid: Id,
    pub(in crate::kernel) tid: Id,
    cpu: NewCpu,
    resources: Resources,
    registers: Registers,
    vector_state: Option<Vec<u8>>,
    bell: Arc<Bell>,
    clear_tid_at: u64,
    alternate_stack: AlternateStack,
    store_guess: StoreGuess,
}

impl Seed {
    /// It has no ids yet.
    pub(super) fn new(
        kernel: &Arc<Kernel>,
        resources: Resources,
        registers: Registers,
    ) -> io::Result<Self> {
        Ok(Self {
            kernel: Arc::clone(kernel),
            pid: 0,
            tid: 0,
            bell: Bell::new()?,
            cpu: NewCpu::new(&resources.memory.stub)?,
            resources,
            registers,
            vector_state: None,
            clear_tid_at: 0,
            alternate_stack: AlternateStack::DISABLED,
            store_guess: StoreGuess::default(),
        })
    }

    /// Its entry in the table.
    pub(super) fn thread(&self, name: [u8; NAME_LEN], mask: Mask) -> Thread {
        Thread {
            pid: self.pid,
            bell: Arc::clone(&self.bell),
            host: self.cpu.host,
            name,
            mask,
            awaited: Mask::EMPTY,
            pending: Queue::default(),
            must_end: false,
            resources: Arc::new(self.resources.downgrade()),
        }
    }

    /// Starts the task, which is in the table. After an error it is not.
    pub(super) fn start(self) -> io::Result<()> {
        let (kernel, tid) = (Arc::clone(&self.kernel), self.tid);
        let started = thread::Builder::new().spawn(|| Task::live(self));
        started.map(drop).inspect_err(|_| {
            kernel.table.lock().processes.remove(&tid);
            kernel.remove_thread(tid, 0, Duration::ZERO);
        })
    }

    pub(in crate::kernel) fn grow(self) -> io::Result<Task> {
        let cpu = self.cpu.attach()?;
        if let Some(state) = &self.vector_state {
            cpu.set_vector_state(state)?;
        }
        Ok(Task {
            kernel: self.kernel,
            pid: self.pid,
            tid: self.tid,
            cpu,
            resources: self.resources,
            registers: self.registers,
            bell: self.bell,
            clear_tid_at: self.clear_tid_at,
            delivery: Cell::new(None),
            saved_mask: Cell::new(None),
            alternate_stack: self.alternate_stack,
            store_guess: self.store_guess,
            ending: None,
        })
    }
}

impl Task {
    pub(in crate::kernel) fn clone3(&self, address: u64, len: u64) -> Result {
        require(len <= PAGE_SIZE, Errno::E2BIG)?;
        let bytes = self.read_bytes(address, size(len))?;
        let (request, later_fields) =
            CloneRequest::read_from_prefix(&bytes).map_err(|_| Errno::EINVAL)?;
        require(later_fields.iter().all(|&byte| byte == 0), Errno::ENOSYS)?;
        require(
            (request.stack == 0) == (request.stack_len == 0),
            Errno::EINVAL,
        )?;
        self.clone_task(&request)
    }

    pub(in crate::kernel) fn clone_task(&self, request: &CloneRequest) -> Result {
        request.check()?;
        self.kernel.table.lock().check_room(self.pid)?;
        let mut seed = self.seed(request)?;
        self.enter(&mut seed, request)?;

        // Linux too ignores bad addresses here.
        let tid = seed.tid;
        if request.has(libc::CLONE_PARENT_SETTID) {
            let _ = self.write(request.parent_tid_at, &tid);
        }
        if request.has(libc::CLONE_CHILD_SETTID) {
            let _ = seed
                .resources
                .memory
                .write(request.child_tid_at, tid.as_bytes());
        }
        seed.start().map_err(|_| Errno::EAGAIN)?;
        if request.has(libc::CLONE_VFORK) {
            self.wait_for_vfork(tid);
        }
        Ok(tid.into())
    }

    fn seed(&self, request: &CloneRequest) -> Result<Seed> {
        // Asked first, since that also frees this thread from its CPU, and a fork lends threads.
        let affinity = self.cpu.affinity(self.cpu.host)?;
        let mut resources = self.resources.clone();
        if !request.has(libc::CLONE_FILES) {
            resources.descriptors = Arc::new(resources.descriptors.copy());
        }
        if !request.has(libc::CLONE_FS) {
            resources.place = Arc::new(Mutex::new(self.resources.place.lock().clone()));
        }
        if !request.has(libc::CLONE_VM) {
            resources.memory = Arc::new(resources.memory.fork(&self.kernel)?);
        }

        let mut registers = Registers {
            rax: 0,
            ..self.registers
        };
        if request.stack != 0 {
            registers.rsp = request.stack.wrapping_add(request.stack_len);
        }
        if request.has(libc::CLONE_SETTLS) {
            registers.fs_base = request.thread_pointer;
        }
        let mut seed = Seed::new(&self.kernel, resources, registers).map_err(|_| Errno::EAGAIN)?;
        self.cpu.set_affinity(seed.cpu.host, &affinity)?;
        seed.vector_state = Some(self.cpu.vector_state()?);
        seed.store_guess = self.store_guess.clone();
        if request.has(libc::CLONE_CHILD_CLEARTID) {
            seed.clear_tid_at = request.child_tid_at;
        }
        if !request.has(libc::CLONE_VM) || request.has(libc::CLONE_VFORK) {
            seed.alternate_stack = self.alternate_stack;
        }
        Ok(seed)
    }

    /// Gives `seed` its ids and its place in the table.
    fn enter(&self, seed: &mut Seed, request: &CloneRequest) -> Result<()> {
        let mut table = self.kernel.table.lock();
        table.check_room(self.pid)?;
        seed.tid = table.new_id();
        if request.has(libc::CLONE_THREAD) {
            seed.pid = self.pid;
        } else {
            seed.pid = seed.tid;
            let parent = table.process(self.pid);
            let mut child = Process {
                group: parent.group,
                session: parent.session,
                signals: parent.signals.inherited(),
                exit_signal: int(request.exit_signal),
                vfork_waiter: request.has(libc::CLONE_VFORK).then_some(self.tid),
                ..Process::new(self.pid, parent.limits)
            };
            if request.flags & CLONE_CLEAR_SIGHAND != 0 {
                child.signals.reset_handlers();
            }
            table.processes.insert(seed.pid, child);
        }
        let creator = table.thread(self.tid);
        let thread = Thread {
            must_end: creator.must_end && seed.pid == self.pid,
            ..seed.thread(creator.name, creator.mask)
        };
        table.threads.insert(seed.tid, thread);
        Ok(())
    }

    /// Only its own death ends this wait early.
    fn wait_for_vfork(&self, child: Id) {
        loop {
            let table = self.kernel.table.lock();
            let waiter = table
                .processes
                .get(&child)
                .and_then(|child| child.vfork_waiter);
            if waiter != Some(self.tid) || table.must_end(self.tid) {
                return;
            }
            drop(table);
            let _ = self.bell.listen(&[], None);
            self.bell.silence();
        }
    }
}
