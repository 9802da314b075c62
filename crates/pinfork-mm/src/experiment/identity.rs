//! Telling one subject from another, and remembering that one was refuted.

use alloc::sync::Arc;
use core::fmt;
use core::sync::atomic::{AtomicBool, Ordering};

/// Whether the host has been refuted. A process has one host, so this is a static.
static HOST_IS_REFUTED: AtomicBool = AtomicBool::new(false);

/// Names whatever forks a guest: the host kernel, a manager or an embedder's own kernel.
///
/// Clones are equal, and no other two are. Comparing them compares one pointer.
#[derive(Clone)]
pub struct Identity {
    /// `None` for the host.
    is_refuted: Option<Arc<AtomicBool>>,
}

impl Identity {
    /// The kernel that runs this process. Only the experiment in module `host` gives evidence
    /// about it.
    pub const HOST: Self = Self { is_refuted: None };

    /// A new identity. Keep it with the kernel that it names, for that kernel's
    /// [`Subject`](crate::Subject) and its providers.
    pub fn unique() -> Self {
        Self {
            is_refuted: Some(Arc::default()),
        }
    }

    /// Records that this subject has let a pinned page move. All evidence about it is withdrawn,
    /// and no later experiment confirms it.
    ///
    /// An experiment that refutes the subject calls this. So should a check of your own at run time.
    pub fn refute(&self) {
        self.flag().store(true, Ordering::Release);
    }

    /// Whether it has been [refuted](Self::refute).
    #[inline]
    pub fn is_refuted(&self) -> bool {
        self.flag().load(Ordering::Acquire)
    }

    #[inline]
    fn flag(&self) -> &AtomicBool {
        self.is_refuted.as_deref().unwrap_or(&HOST_IS_REFUTED)
    }
}

impl PartialEq for Identity {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        core::ptr::eq(self.flag(), other.flag())
    }
}

impl Eq for Identity {}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.is_refuted {
            None => f.write_str("Identity(host)"),
            Some(flag) => write!(f, "Identity({:p})", Arc::as_ptr(flag)),
        }
    }
}
