//! The embedder's end of a running probe guest.

use std::io;
use std::marker::PhantomData;

use pinfork_mm::probe::Runner;
use pinfork_mm::{Backing, Feature, Request};

use crate::{Guest, Kernel};

/// A probe guest that you have launched, for [`Trial::on_probe_guest`](crate::Trial::on_probe_guest).
///
/// Its processes are named by the ids that they know themselves by. What is left of them when this
/// is dropped is yours to kill.
pub trait Pipes<K: Kernel> {
    /// Puts `request` on the guest's standard input, and fills `reply` from its standard output.
    ///
    /// All of the guest's processes share those two, which must block. If a process dies of a
    /// signal no reply will come, so fail then, or after a time.
    fn exchange(&mut self, request: &[u8], reply: &mut [u8]) -> io::Result<()>;

    /// The address space of process `pid`.
    fn guest(&self, pid: u32) -> Option<Guest<K>>;

    /// Declares that no guest can ever use `feature`. All others must work.
    ///
    /// This is asked only about `Fork`, `SharedFiles`, `PrivateFiles`, `MemoryLimit` and
    /// `DeviceMappings`. The probe guest finds out the others by making their calls.
    fn lacks(&self, feature: Feature) -> bool;

    /// The size in bytes of a page of `backing`, or `None` if no guest can get such pages.
    fn page_size(&self, backing: Backing) -> Option<usize>;

    /// Carries out for process `pid` a request that no system call makes: [`Request::LimitMemory`]
    /// or [`Request::MapDevice`], unless the kernel lacks its feature. On pinfork's manager, pass it
    /// to [`AddressSpace::arrange`](pinfork_mm::manager::AddressSpace::arrange).
    fn request(&mut self, pid: u32, request: Request<'_>) -> io::Result<u64>;
}

/// Those pipes, as the probe guest's driver wants them.
pub(super) struct Piped<P, K> {
    pipes: P,
    kernel: PhantomData<K>,
}

impl<P: Pipes<K>, K: Kernel> Piped<P, K> {
    pub(super) fn new(pipes: P) -> Self {
        Self {
            pipes,
            kernel: PhantomData,
        }
    }

    pub(super) fn guest(&self, pid: u32) -> Option<Guest<K>> {
        self.pipes.guest(pid)
    }
}

impl<P: Pipes<K>, K: Kernel> Runner for Piped<P, K> {
    type Error = io::Error;

    fn exchange(&mut self, request: &[u8], reply: &mut [u8]) -> io::Result<()> {
        self.pipes.exchange(request, reply)
    }

    fn lacks(&self, feature: Feature) -> bool {
        self.pipes.lacks(feature)
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        self.pipes.page_size(backing)
    }

    fn request(&mut self, pid: u32, request: Request<'_>) -> io::Result<u64> {
        self.pipes.request(pid, request)
    }
}
