//! Serving a listener that did not come in a `Handshake`, as an outside program does. Leave this file unchanged.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use pinfork_seccomp::oci::ProfileFormat;

#[test]
fn a_listener_is_marked_with_either_format() -> io::Result<()> {
    // Any open file takes the mark.
    let listener: OwnedFd = io::pipe()?.0.into();
    ProfileFormat::V2.mark(&listener)?;
    ProfileFormat::V1.mark(listener.as_fd())
}
