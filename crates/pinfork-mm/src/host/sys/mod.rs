//! The system calls behind [`host`](super), each behind a safe function.

#![allow(unsafe_code)]

pub(super) mod child;
pub(super) mod mapping;
pub(super) mod owner;
pub(super) mod pipe;
pub(super) mod ring;
pub(super) mod span;
pub(super) mod verbs;

use std::io;

/// Turns C's -1 into the errno that goes with it, for the few calls that rustix lacks.
fn check<T: PartialEq + From<i8>>(result: T) -> io::Result<T> {
    match result == T::from(-1) {
        true => Err(io::Error::last_os_error()),
        false => Ok(result),
    }
}

/// Makes `call` again for as long as a signal interrupts it.
fn uninterrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
