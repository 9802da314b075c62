//! What the sockets of one network namespace share: the answers and the ports.

use alloc::borrow::Cow;
use alloc::collections::BTreeSet;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicUsize, Ordering};

use pinfork_mm::{Evidence, Identity};

use crate::facts::Facts;
use crate::listeners::Listeners;
use crate::lock::Lock;
use crate::{Answer, Errno, Event, Inventory, Socket};

/// Where Linux looks for a port when the process id is taken: downwards from -4097.
const FIRST_SPARE_PORT: u32 = (-4097i32).cast_unsigned();
const LAST_SPARE_PORT: u32 = i32::MIN.cast_unsigned();

/// The kernel's side of `NETLINK_RDMA` in one network namespace. Clones are the same provider.
///
/// # Locking
///
/// One lock guards the ports, the current inventory and the events under way. It is held briefly
/// by the methods here, when a socket gets or frees its port, by a socket's first request after the
/// inventory or the evidence was replaced, and by calls on a socket that hears monitor events.
/// Other requests take no lock and write to no shared memory.
///
/// Without the `std` feature the lock spins, so do not call in from an interrupt handler. With
/// it, a forked child that inherits the lock held gets [`ProviderError::HeldAtFork`] or
/// [`Errno::EDEADLK`] instead of hanging, and can make a provider of its own.
#[derive(Clone, Debug)]
pub struct Provider(Arc<Shared>);

/// Why a [`Provider`] could not be read or changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProviderError {
    /// This process was forked while another thread held the provider's lock.
    #[error(
        "this process was forked while another thread was using the provider; make a new \
         provider in the child"
    )]
    HeldAtFork,
}

#[derive(Debug)]
struct Shared {
    generation: Generation,
    sockets: AtomicUsize,
    socket_limit: AtomicUsize,
    state: Lock<State>,
}

/// That of the current [`Facts`]. Every request reads it, so it has its cache lines to itself.
#[derive(Debug)]
#[repr(align(128))]
struct Generation(AtomicUsize);

#[derive(Debug)]
struct State {
    facts: Arc<Facts>,
    ports: BTreeSet<u32>,
    next_spare_port: u32,
    listeners: Listeners,
}

impl Provider {
    /// How many sockets may be open at once, unless [`set_socket_limit`](Self::set_socket_limit)
    /// says otherwise.
    pub const DEFAULT_SOCKET_LIMIT: usize = 4096;

    /// A provider of these devices, for the guests that `subject` forks: a memory manager, or
    /// [`Identity::HOST`]. It says `COPY_ON_FORK=0` until it is given evidence about that subject.
    pub fn new(subject: &Identity, inventory: Inventory) -> Self {
        let facts = Facts::new(subject.clone(), inventory);
        Self(Arc::new(Shared {
            generation: Generation(AtomicUsize::new(facts.generation)),
            sockets: AtomicUsize::new(0),
            socket_limit: AtomicUsize::new(Self::DEFAULT_SOCKET_LIMIT),
            state: Lock::new(State {
                facts: Arc::new(facts),
                ports: BTreeSet::new(),
                next_spare_port: FIRST_SPARE_PORT,
                listeners: Listeners::default(),
            }),
        }))
    }

    /// Says `COPY_ON_FORK=1` from now on, for as long as `evidence` stands.
    ///
    /// On evidence about anything but its subject it says 0, and leaves that evidence standing for
    /// others.
    pub fn set_evidence(&self, evidence: Evidence) -> Result<(), ProviderError> {
        self.change(|facts| facts.evidence = Some(evidence))
    }

    /// What a guest of its subject would hear now, and why if that is 0.
    pub fn copy_on_fork(&self) -> Result<Answer, ProviderError> {
        let facts = self.facts()?;
        Ok(facts.copy_on_fork(&facts.subject))
    }

    /// The evidence that it was last given, even if that has been withdrawn.
    pub fn evidence(&self) -> Result<Option<Evidence>, ProviderError> {
        Ok(self.facts()?.evidence.clone())
    }

    /// Replaces the devices, for open sockets too, and sends the monitor events that the
    /// [difference](Event::between) calls for.
    ///
    /// As in Linux, a dump in progress goes on from its position in the new list.
    pub fn set_inventory(&self, inventory: Inventory) -> Result<(), ProviderError> {
        self.change_and_tell(
            |facts| facts.inventory = inventory,
            |old, new| Event::between(old, new).into(),
        )
    }

    /// As [`set_inventory`](Self::set_inventory), but sends exactly `events`, such as a kernel's own.
    pub fn set_inventory_with_events(
        &self,
        inventory: Inventory,
        events: &[Event],
    ) -> Result<(), ProviderError> {
        self.change_and_tell(|facts| facts.inventory = inventory, |_, _| events.into())
    }

    /// Sets how many sockets may be open at once. Those already open stay so.
    pub fn set_socket_limit(&self, limit: usize) {
        self.0.socket_limit.store(limit, Ordering::Relaxed);
    }

    /// `socket(AF_NETLINK, socket_type, NETLINK_RDMA)`.
    ///
    /// `SOCK_CLOEXEC` is accepted, and acting on it is up to the embedder's descriptor table. Past
    /// the socket limit, the error is [`Errno::ENFILE`].
    pub fn socket(&self, socket_type: i32) -> Result<Socket, Errno> {
        crate::socket::check_type(socket_type)?;
        let facts = self.facts()?;
        let limit = self.0.socket_limit.load(Ordering::Relaxed);
        let one_more = |open| (open < limit).then_some(open + 1);
        (self.0.sockets)
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more)
            .map_err(|_| Errno::ENFILE)?;
        Ok(Socket::new(self.clone(), facts, socket_type))
    }

    fn facts(&self) -> Result<Arc<Facts>, ProviderError> {
        Ok(self.0.state.lock()?.facts.clone())
    }

    fn change(&self, change: impl FnOnce(&mut Facts)) -> Result<(), ProviderError> {
        self.change_and_tell(change, |_, _| Cow::default())
    }

    /// `events` is given the old inventory and the new, if anyone listens.
    fn change_and_tell<'a>(
        &self,
        change: impl FnOnce(&mut Facts),
        events: impl FnOnce(&Inventory, &Inventory) -> Cow<'a, [Event]>,
    ) -> Result<(), ProviderError> {
        let mut state = self.0.state.lock()?;
        let mut facts = Facts::clone(&state.facts);
        change(&mut facts);
        let mut wakers = Vec::new();
        if !state.listeners.is_empty() {
            let events = events(&state.facts.inventory, &facts.inventory);
            wakers = state.listeners.post(&events);
        }
        facts.generation = facts.generation.wrapping_add(1);
        (self.0.generation.0).store(facts.generation, Ordering::Release);
        let old = core::mem::replace(&mut state.facts, Arc::new(facts));
        // Freeing thousands of devices is no work for under the lock, nor is the embedder's code.
        drop(state);
        drop(old);
        wakers.iter().for_each(|waker| waker.wake_by_ref());
        Ok(())
    }

    pub(crate) fn with_listeners<T>(
        &self,
        work: impl FnOnce(&mut Listeners) -> T,
    ) -> Result<T, ProviderError> {
        Ok(work(&mut self.0.state.lock()?.listeners))
    }

    /// Brings a socket's facts up to date.
    #[inline]
    pub(crate) fn refresh(&self, facts: &mut Arc<Facts>) -> Result<(), ProviderError> {
        if facts.generation != self.0.generation.0.load(Ordering::Acquire) {
            *facts = self.facts()?;
        }
        Ok(())
    }

    pub(crate) fn claim_port(&self, port: u32) -> Result<(), Errno> {
        let was_free = self.0.state.lock()?.ports.insert(port);
        if was_free {
            Ok(())
        } else {
            Err(Errno::EADDRINUSE)
        }
    }

    /// As `netlink_autobind`: the process id if it is free, or else a negative number.
    pub(crate) fn claim_any_port(&self, pid: u32) -> Result<u32, Errno> {
        let mut state = self.0.state.lock()?;
        let mut port = pid;
        while port == 0 || !state.ports.insert(port) {
            port = state.next_spare_port;
            state.next_spare_port = match port {
                LAST_SPARE_PORT => FIRST_SPARE_PORT,
                _ => port - 1,
            };
        }
        Ok(port)
    }

    pub(crate) fn close(&self, port: Option<u32>) {
        if let Some(port) = port
            && let Ok(mut state) = self.0.state.lock()
        {
            state.ports.remove(&port);
            state.listeners.leave(port);
        }
        self.0.sockets.fetch_sub(1, Ordering::Relaxed);
    }
}

impl From<ProviderError> for Errno {
    fn from(error: ProviderError) -> Self {
        match error {
            ProviderError::HeldAtFork => Self::EDEADLK,
        }
    }
}
