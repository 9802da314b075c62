//! A pin with a guard of the test's own.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use pinfork_mm::Access;
use pinfork_mm::manager::Pin;
use pinfork_uverbs::Pinned;

/// All of `pin`, which is `len` bytes. `witness` is dropped just before it is released.
pub(crate) fn pinned(pin: Pin, len: u64, access: Access, witness: impl Send + 'static) -> Pinned {
    let bytes = NonNull::slice_from_raw_parts(pin.host_address().unwrap(), len.try_into().unwrap());
    // SAFETY: the host address is valid until the pin is dropped, and no reference covers it.
    unsafe { Pinned::new(bytes, access, (witness, pin)) }
}
