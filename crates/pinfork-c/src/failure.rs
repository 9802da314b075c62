//! What a function tells the embedder when it fails.

use alloc::format;
use alloc::string::{String, ToString};
use core::fmt::Display;

use pinfork_provider::Errno;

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
                       and give a kernel of your own";
        Self::new(Errno::EOPNOTSUPP, message)
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::new(errno, errno)
    }
}
