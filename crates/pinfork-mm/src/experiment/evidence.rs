//! The proof that an experiment passed.

use alloc::sync::Arc;
use core::sync::atomic::{AtomicBool, Ordering};

/// Proof that pinned pages stayed put across fork, which a provider needs in order to say 1.
///
/// It comes from a passed experiment and from nowhere else:
///
/// ```
/// # use pinfork_mm::{Evidence, Report};
/// fn obtain(report: &Report) -> Option<Evidence> {
///     report.verdict().evidence().cloned()
/// }
/// ```
///
/// There is no constructor,
///
/// ```compile_fail,E0624
/// let forged = pinfork_mm::Evidence::new(true);
/// ```
///
/// no default,
///
/// ```compile_fail,E0277
/// let forged: pinfork_mm::Evidence = Default::default();
/// ```
///
/// and no way to turn one subject's evidence into the host's:
///
/// ```compile_fail,E0451
/// fn forge(other: pinfork_mm::Evidence) -> pinfork_mm::Evidence {
///     pinfork_mm::Evidence { about_host: true, ..other }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Evidence {
    stands: Arc<AtomicBool>,
    about_host: bool,
}

impl Evidence {
    pub(super) fn new(about_host: bool) -> Self {
        Self {
            stands: Arc::new(AtomicBool::new(true)),
            about_host,
        }
    }

    /// Takes back this evidence and all its clones, for good. Providers that hold it then say 0.
    ///
    /// A client keeps a 1 that it has already heard, so this protects only those that ask later.
    pub fn withdraw(&self) {
        self.stands.store(false, Ordering::Release);
    }

    /// Whether nobody has withdrawn it.
    #[inline]
    pub fn stands(&self) -> bool {
        self.stands.load(Ordering::Acquire)
    }

    /// Whether the subject was the kernel that runs this process, through `host::confirm`.
    ///
    /// Only such evidence says anything about a guest that this kernel forks.
    pub fn is_about_host(&self) -> bool {
        self.about_host
    }
}
