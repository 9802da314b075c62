//! Signals: what they carry, who gets them, and what a thread does about one.

mod calls;
mod frame;
mod timers;

use std::collections::VecDeque;
use std::io;
use std::ops::{BitAnd, BitOr, Not};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Task;
use super::abi::int;
use super::process::{Id, State, Table};
pub(super) use frame::AlternateStack;
pub(super) use timers::Timers;

pub(super) const LAST_SIGNAL: i32 = 64;
/// The kernel's `SIGRTMIN`. Signals from here on are queued, and the others merge.
const FIRST_REAL_TIME: i32 = 32;
/// Of a thread or a process.
const MAX_PENDING: usize = 1024;

const DEFAULT: u64 = libc::SIG_DFL as u64;
const IGNORE: u64 = libc::SIG_IGN as u64;

/// A set of signals.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(super) struct Mask(pub(super) u64);

impl Mask {
    pub(super) const EMPTY: Self = Self(0);
    const UNBLOCKABLE: Self = Self::of(&[libc::SIGKILL, libc::SIGSTOP]);
    const STOPPING: Self = Self::of(&[libc::SIGSTOP, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU]);
    const IGNORED_BY_DEFAULT: Self =
        Self::of(&[libc::SIGCHLD, libc::SIGCONT, libc::SIGURG, libc::SIGWINCH]);

    const fn of(signals: &[i32]) -> Self {
        match signals {
            [] => Self::EMPTY,
            [first, rest @ ..] => Self(1 << (*first - 1) | Self::of(rest).0),
        }
    }

    fn contains(self, signal: i32) -> bool {
        self & Self::of(&[signal]) != Self::EMPTY
    }
}

impl BitAnd for Mask {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Mask {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Not for Mask {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0)
    }
}

/// `siginfo_t`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Info {
    signal: i32,
    errno: i32,
    code: i32,
    padding: i32,
    /// The sender and its user, a timer and its overruns, or the address of a fault.
    source: u64,
    /// What was queued with it, or a child's status.
    value: u64,
    rest: [u64; 12],
}

impl Info {
    pub(super) fn from_kernel(signal: i32) -> Self {
        Self {
            signal,
            code: libc::SI_KERNEL,
            ..Self::default()
        }
    }

    pub(super) fn from_process(signal: i32, code: i32, sender: Id) -> Self {
        let user = rustix::process::getuid().as_raw();
        let source = u64::from(sender) | u64::from(user) << 32;
        Self {
            signal,
            code,
            source,
            ..Self::default()
        }
    }

    pub(super) fn of_fault(signal: i32, code: i32, address: u64) -> Self {
        Self {
            signal,
            code,
            source: address,
            ..Self::default()
        }
    }

    /// `status` is as `wait4` gives it.
    pub(super) fn of_child(signal: i32, child: Id, status: i32) -> Self {
        let (code, value) = if libc::WIFEXITED(status) {
            (libc::CLD_EXITED, libc::WEXITSTATUS(status))
        } else if libc::WIFCONTINUED(status) {
            (libc::CLD_CONTINUED, libc::SIGCONT)
        } else if libc::WIFSTOPPED(status) {
            (libc::CLD_STOPPED, libc::WSTOPSIG(status))
        } else {
            (libc::CLD_KILLED, libc::WTERMSIG(status))
        };
        Self {
            value: value.cast_unsigned().into(),
            ..Self::from_process(signal, code, child)
        }
    }
}

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Action {
    handler: u64,
    flags: u64,
    restorer: u64,
    mask: u64,
}

impl Action {
    fn has(&self, flag: i32) -> bool {
        int(self.flags) & flag != 0
    }

    fn ignores(&self, signal: i32) -> bool {
        self.handler == IGNORE
            || self.handler == DEFAULT && Mask::IGNORED_BY_DEFAULT.contains(signal)
    }
}

/// Signals that have been sent and not taken.
#[derive(Default)]
pub(super) struct Queue(VecDeque<Info>);

impl Queue {
    fn signals(&self) -> Mask {
        (self.0.iter()).fold(Mask::EMPTY, |all, info| all | Mask::of(&[info.signal]))
    }

    /// Returns false if there is no room.
    fn push(&mut self, info: Info) -> bool {
        let is_real_time = info.signal >= FIRST_REAL_TIME;
        if is_real_time && self.0.len() >= MAX_PENDING {
            return false;
        }
        if is_real_time || !self.signals().contains(info.signal) {
            self.0.push_back(info);
        }
        true
    }

    /// Takes the lowest signal of `wanted`.
    fn take(&mut self, wanted: Mask) -> Option<Info> {
        let candidates = self
            .0
            .iter()
            .enumerate()
            .filter(|(_, info)| wanted.contains(info.signal));
        let (index, _) = candidates.min_by_key(|(_, info)| info.signal)?;
        self.0.remove(index)
    }

    fn discard(&mut self, signals: Mask) {
        self.0.retain(|info| !signals.contains(info.signal));
    }
}

/// What the threads of a process share.
pub(super) struct ProcessSignals {
    actions: [Action; LAST_SIGNAL as usize],
    pending: Queue,
}

impl Default for ProcessSignals {
    fn default() -> Self {
        Self {
            actions: [Action::default(); _],
            pending: Queue::default(),
        }
    }
}

impl ProcessSignals {
    /// A child's.
    pub(super) fn inherited(&self) -> Self {
        Self {
            actions: self.actions,
            pending: Queue::default(),
        }
    }

    pub(super) fn reset_handlers(&mut self) {
        for action in &mut self.actions {
            let handler = if action.handler == IGNORE {
                IGNORE
            } else {
                DEFAULT
            };
            *action = Action {
                handler,
                ..Action::default()
            };
        }
    }

    fn action(&self, signal: i32) -> Action {
        self.actions[signal.unsigned_abs() as usize - 1]
    }

    fn set_action(&mut self, signal: i32, action: Action) {
        self.actions[signal.unsigned_abs() as usize - 1] = action;
    }

    /// Whether its children leave no zombie.
    pub(super) fn wants_no_status(&self) -> bool {
        let action = self.action(libc::SIGCHLD);
        action.handler == IGNORE || action.has(libc::SA_NOCLDWAIT)
    }

    pub(super) fn hears_of_stops(&self) -> bool {
        !self.action(libc::SIGCHLD).has(libc::SA_NOCLDSTOP)
    }
}

/// What a thread has to do before it runs on.
#[derive(Clone, Copy)]
pub(super) enum Delivery {
    Handle(Info, Action),
    End,
}

impl Delivery {
    /// Whether the system call that it has interrupted is made again.
    pub(super) fn restarts(self) -> bool {
        matches!(self, Self::Handle(_, action) if action.has(libc::SA_RESTART))
    }
}

impl Table {
    /// Returns false if the signal is lost, because too many are pending.
    pub(super) fn signal_process(&mut self, pid: Id, info: Info) -> bool {
        let is_blocked = self
            .threads_of(pid)
            .next()
            .is_some_and(|(_, first)| first.mask.contains(info.signal));
        if !self.prepare(pid, info.signal, is_blocked) {
            return true;
        }
        let is_queued = self.process(pid).signals.pending.push(info);
        self.find_takers(pid);
        is_queued
    }

    fn signal_thread(&mut self, tid: Id, info: Info) -> bool {
        let Some(thread) = self.threads.get(&tid) else {
            return true;
        };
        if !self.prepare(thread.pid, info.signal, thread.mask.contains(info.signal)) {
            return true;
        }
        let thread = self.thread(tid);
        thread.bell.interrupt();
        thread.pending.push(info)
    }

    /// Does what a signal does as soon as it is sent, and returns whether it is to be queued too.
    fn prepare(&mut self, pid: Id, signal: i32, is_blocked: bool) -> bool {
        let Some(process) = self
            .processes
            .get(&pid)
            .filter(|process| process.is_alive())
        else {
            return false;
        };
        let is_ignored = process.signals.action(signal).ignores(signal) && !is_blocked;
        if signal == libc::SIGKILL {
            self.end_process(pid, signal);
        } else if signal == libc::SIGCONT {
            self.discard(pid, Mask::STOPPING);
            self.continue_process(pid);
        } else if Mask::STOPPING.contains(signal) {
            self.discard(pid, Mask::of(&[libc::SIGCONT]));
        }
        !is_ignored
    }

    fn discard(&mut self, pid: Id, signals: Mask) {
        self.process(pid).signals.pending.discard(signals);
        for thread in self.threads.values_mut().filter(|thread| thread.pid == pid) {
            thread.pending.discard(signals);
        }
    }

    /// Interrupts, for each signal that a process has pending, the first thread that can take it.
    pub(super) fn find_takers(&mut self, pid: Id) {
        let mut untaken = self.process(pid).signals.pending.signals();
        for (_, thread) in self.threads_of(pid) {
            let takes = untaken & (!thread.mask | thread.awaited);
            if takes != Mask::EMPTY {
                thread.bell.interrupt();
                untaken = untaken & !takes;
            }
        }
    }

    /// Whether a process has a handler for `signal`, or is waiting for it.
    pub(super) fn expects(&self, pid: Id, signal: i32) -> bool {
        let handler = self
            .processes
            .get(&pid)
            .map(|process| process.signals.action(signal).handler);
        handler.is_some_and(|handler| ![DEFAULT, IGNORE].contains(&handler))
            || self
                .threads_of(pid)
                .any(|(_, thread)| thread.awaited.contains(signal))
    }

    /// Takes one of the `wanted` signals that are pending for a thread or for its process.
    fn dequeue(&mut self, tid: Id, wanted: Mask) -> Option<Info> {
        let thread = self.thread(tid);
        let pid = thread.pid;
        let own = thread.pending.take(wanted);
        own.or_else(|| self.process(pid).signals.pending.take(wanted))
    }
}

impl Task {
    /// Whether it has to run a handler or to end. All other signals are dealt with here, so that
    /// they interrupt no call, and a stopped process waits here.
    pub(super) fn is_interrupted(&self) -> bool {
        if self.delivery.get().is_none() && self.bell.take_attention() {
            self.delivery.set(self.take_signal());
        }
        self.delivery.get().is_some()
    }

    fn take_signal(&self) -> Option<Delivery> {
        loop {
            let mut table = self.kernel.table.lock();
            if table.must_end(self.tid) {
                return Some(Delivery::End);
            }
            if table.process(self.pid).state == State::Stopped {
                drop(table);
                let _ = self.bell.listen(&[], None);
                self.bell.silence();
                // That ring may have been for the sleep that this stop has interrupted.
                if self.with_process(|process| process.state != State::Stopped) {
                    self.bell.ring();
                }
                continue;
            }
            let thread = table.thread(self.tid);
            let wanted = !(thread.mask | thread.awaited);
            let info = table.dequeue(self.tid, wanted)?;
            let signals = &mut table.process(self.pid).signals;
            let action = signals.action(info.signal);
            match action.handler {
                _ if action.ignores(info.signal) => {}
                DEFAULT if Mask::STOPPING.contains(info.signal) => {
                    table.stop_process(self.pid, info.signal)
                }
                DEFAULT => table.end_process(self.pid, info.signal),
                _ => {
                    if action.has(libc::SA_RESETHAND) {
                        signals.set_action(
                            info.signal,
                            Action {
                                handler: DEFAULT,
                                ..action
                            },
                        );
                    }
                    return Some(Delivery::Handle(info, action));
                }
            }
        }
    }

    /// Acts on what [`is_interrupted`](Self::is_interrupted) has found.
    pub(super) fn deliver(&mut self) -> io::Result<()> {
        match self.delivery.take() {
            Some(Delivery::Handle(info, action)) => {
                let vector_state = self.cpu.vector_state()?;
                if self.enter_handler(&info, &action, vector_state).is_err() {
                    self.die_of(libc::SIGSEGV);
                }
            }
            Some(Delivery::End) => self.ending = Some(0),
            None => {}
        }
        Ok(())
    }

    /// Raises a signal that its own instruction has caused. Blocked or ignored, that is fatal.
    pub(super) fn force(&self, info: Info) {
        let mut table = self.kernel.table.lock();
        let is_blocked = table.thread(self.tid).mask.contains(info.signal);
        let handler = table.process(self.pid).signals.action(info.signal).handler;
        if is_blocked || [DEFAULT, IGNORE].contains(&handler) {
            drop(table);
            self.die_of(info.signal);
        } else {
            table.signal_thread(self.tid, info);
        }
    }

    pub(super) fn die_of(&self, signal: i32) {
        let (pid, address) = (self.pid, self.registers.rip);
        eprintln!("pinfork-sentry: process {pid} died of signal {signal} at {address:#x}");
        self.kernel.table.lock().end_process(pid, signal);
    }

    /// Sends it a signal that its own system call has caused.
    pub(super) fn raise(&self, signal: i32) {
        let info = Info::from_process(signal, libc::SI_USER, self.pid);
        self.kernel.table.lock().signal_thread(self.tid, info);
    }

    /// Returns the old mask.
    pub(super) fn set_mask(&self, mask: Mask) -> Mask {
        let mut table = self.kernel.table.lock();
        let old = std::mem::replace(&mut table.thread(self.tid).mask, mask & !Mask::UNBLOCKABLE);
        self.bell.ask_attention();
        table.find_takers(self.pid);
        old
    }
}
