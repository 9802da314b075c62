//! What a function tells the embedder when it fails.

use alloc::format;
use alloc::string::{String, ToString};
use core::fmt::Display;

use pinfork_provider::{Errno, ProviderError};

pub(crate) type Result<T> = core::result::Result<T, Failure>;

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) errno: Errno,
    pub(crate) message: String,
}

impl Failure {
    pub(crate) fn new(errno: Errno, message: impl Display) -> Self {
        let message = message.to_string();
        Self { errno, message }
    }

    pub(crate) fn invalid(message: impl Display) -> Self {
        Self::new(Errno::EINVAL, message)
    }

    pub(crate) fn null(name: &str) -> Self {
        Self::invalid(format!("{name} is null"))
    }

    #[cfg(not(feature = "std"))]
    pub(crate) fn no_host() -> Self {
        let message = "this library was built without std, and has no host; describe the devices, \
                       and confirm your own memory manager";
        Self::new(Errno::EOPNOTSUPP, message)
    }
}

impl From<ProviderError> for Failure {
    fn from(error: ProviderError) -> Self {
        Self::new(error.into(), error)
    }
}
