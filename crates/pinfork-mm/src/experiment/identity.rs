//! Telling one subject from another.

use alloc::sync::Arc;
use core::fmt;

/// Names whatever forks a guest: the host kernel, a manager or an embedder's own kernel.
///
/// Clones are equal, and no other two are. Comparing them compares one pointer.
#[derive(Clone)]
pub struct Identity(Option<Arc<()>>);

impl Identity {
    /// The kernel that runs this process. Only the experiment in module `host` gives evidence
    /// about it.
    pub const HOST: Self = Self(None);

    /// A new identity. Keep it with the kernel that it names, for that kernel's
    /// [`Subject`](crate::Subject) and its providers.
    pub fn unique() -> Self {
        Self(Some(Arc::new(())))
    }
}

impl PartialEq for Identity {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

impl Eq for Identity {}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            None => f.write_str("Identity(host)"),
            Some(unique) => write!(f, "Identity({:p})", Arc::as_ptr(unique)),
        }
    }
}
