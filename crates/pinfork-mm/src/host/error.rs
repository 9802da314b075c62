//! Why a host pin was not taken.

use std::io;

/// Why a host pin was not taken.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct PinError {
    kind: PinErrorKind,
    message: String,
    errno: Option<i32>,
}

/// What a [`PinError`] means for the chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PinErrorKind {
    /// The source cannot work on this host. From a chain: none of its sources can.
    Unavailable,
    /// Every source that might have worked lacks a property that the caller required.
    Refused,
    /// The source works, and this request failed, as with `ENOMEM` or `EFAULT`.
    Failed,
    /// The chain or the pin belongs to the process that forked this one.
    Inherited,
}

impl PinError {
    /// The source cannot work on this host, so the chain moves on.
    pub fn unavailable(why: impl Into<String>) -> Self {
        Self::new(PinErrorKind::Unavailable, why)
    }

    /// `call` failed with `error`, and the chain stops there.
    pub fn failed(call: &str, error: &io::Error) -> Self {
        Self::from_call(PinErrorKind::Failed, call, error)
    }

    /// What it means for the chain.
    pub fn kind(&self) -> PinErrorKind {
        self.kind
    }

    /// The errno behind it, if there is one.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.errno
    }

    /// An error of any kind, with no errno.
    pub fn new(kind: PinErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            errno: None,
        }
    }

    /// A call that sets a source up has failed. A shortage is no reason to fall back.
    pub(super) fn at_setup(call: &str, error: &io::Error) -> Self {
        use libc::{EAGAIN, EFAULT, EMFILE, ENFILE, ENOMEM};
        match error.raw_os_error() {
            Some(ENOMEM | EFAULT | EMFILE | ENFILE | EAGAIN) => Self::failed(call, error),
            _ => Self::from_call(PinErrorKind::Unavailable, call, error),
        }
    }

    pub(super) fn inherited() -> Self {
        let message = "host pins belong to the process that made them, and this is a forked child \
                       of it: start afresh with new PinSources";
        Self::new(PinErrorKind::Inherited, message)
    }

    /// Rewrites the message.
    pub(super) fn map(mut self, rewrite: impl FnOnce(&str) -> String) -> Self {
        self.message = rewrite(&self.message);
        self
    }

    fn from_call(kind: PinErrorKind, call: &str, error: &io::Error) -> Self {
        Self {
            errno: error.raw_os_error(),
            ..Self::new(kind, format!("{call}: {error}"))
        }
    }
}
