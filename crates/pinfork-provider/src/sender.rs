//! Who makes a call on a socket.

use pinfork_mm::Identity;

/// The guest process that makes a call on a [`Socket`](crate::Socket).
///
/// Copy-on-fork is a fact about whatever forks that process. So it hears 1 only if that is the
/// subject of the provider's evidence, whoever opened the socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sender<'a> {
    pub(crate) pid: u32,
    pub(crate) forked_by: &'a Identity,
}

impl<'a> Sender<'a> {
    /// The process that the guest knows as `pid`, from which Linux picks a port, and whose
    /// address space belongs to `forked_by`.
    #[inline]
    pub const fn new(pid: u32, forked_by: &'a Identity) -> Self {
        Self { pid, forked_by }
    }
}
