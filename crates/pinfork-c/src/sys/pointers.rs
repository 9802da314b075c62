//! Checking what C passes in, and telling it what went wrong.

use alloc::boxed::Box;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::{c_char, c_int};
use core::slice;

use pinfork_provider::Errno;

use crate::failure::{Failure, Result};

/// The size of the buffer for a message, with its NUL. A longer message is cut.
pub const PINFORK_MESSAGE_SIZE: usize = 1024;

/// No structure will grow past this, so a larger size is a field that was never set.
const MAX_STRUCTURE: usize = 4096;

/// Runs the body of a function. That may leave a message even when it succeeds.
///
/// # Safety
///
/// `message` is null or has [`PINFORK_MESSAGE_SIZE`] writable bytes.
pub(super) unsafe fn boundary(
    message: *mut c_char,
    body: impl FnOnce(&mut String) -> Result<c_int>,
) -> c_int {
    let mut text = String::new();
    let status = catch_panic(|| body(&mut text)).unwrap_or_else(|failure| {
        text = failure.message;
        -failure.errno.raw()
    });
    if !message.is_null() {
        let len = text.floor_char_boundary(PINFORK_MESSAGE_SIZE - 1);
        // SAFETY: the caller promises room for `len` bytes and one more.
        unsafe { message.copy_from_nonoverlapping(text.as_ptr().cast(), len) };
        // SAFETY: as above.
        unsafe { message.add(len).write(0) };
    }
    status
}

#[cfg(feature = "std")]
fn catch_panic(body: impl FnOnce() -> Result<c_int>) -> Result<c_int> {
    let bug = "pinfork panicked, which is a bug in it; standard error has the details";
    let caught = std::panic::catch_unwind(core::panic::AssertUnwindSafe(body));
    caught.unwrap_or_else(|_| Err(Failure::new(Errno::EIO, bug)))
}

/// Here a panic ends in `pinfork_abort`.
#[cfg(not(feature = "std"))]
fn catch_panic(body: impl FnOnce() -> Result<c_int>) -> Result<c_int> {
    body()
}

pub(super) fn check<T>(pointer: *const T, name: &str) -> Result<()> {
    match pointer {
        _ if pointer.is_null() => Err(Failure::null(name)),
        _ if !pointer.is_aligned() => Err(Failure::invalid(format!("{name} is misaligned"))),
        _ => Ok(()),
    }
}

/// # Safety
///
/// Unless it is null or misaligned, `pointer` leads to a `T` that nobody changes during `'a`.
pub(super) unsafe fn shared<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    check(pointer, name)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { &*pointer })
}

/// # Safety
///
/// Unless it is null or misaligned, `pointer` leads to a `T` that nobody else uses during `'a`.
pub(super) unsafe fn exclusive<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    check(pointer, name)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { &mut *pointer })
}

/// Stores null where a new object is to go, so that a failure leaves nothing to free.
///
/// # Safety
///
/// As [`exclusive`], except that what `pointer` leads to need not be initialised.
pub(super) unsafe fn output<'a, T>(pointer: *mut *mut T, name: &str) -> Result<&'a mut *mut T> {
    check(pointer, name)?;
    // SAFETY: the caller's promise.
    unsafe { pointer.write(core::ptr::null_mut()) };
    // SAFETY: the same, and it is initialised now.
    Ok(unsafe { &mut *pointer })
}

/// Gives `value` to C, which hands it back to [`free`].
pub(super) fn boxed<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// # Safety
///
/// Unless it is null, `pointer` leads to a string that ends in a NUL.
pub(super) unsafe fn text(pointer: *const c_char, name: &str) -> Result<String> {
    check(pointer, name)?;
    // Anything but volatile reads becomes a call of `strlen`, which a freestanding kernel may lack.
    // SAFETY: the caller's promise, since no byte after the NUL is read.
    let bytes = (0..).map(|index| unsafe { pointer.cast::<u8>().add(index).read_volatile() });
    let bytes: Vec<u8> = bytes.take_while(|&byte| byte != 0).collect();
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// # Safety
///
/// Unless it is null or misaligned, `pointer` came from [`boxed`] and is not used again.
pub(super) unsafe fn free<T>(pointer: *mut T) {
    let _ = catch_panic(|| {
        check(pointer, "")?;
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(pointer) });
        Ok(0)
    });
}

/// A copy of a structure that starts with its size, checked as Linux's `copy_struct_from_user`
/// does. Each structure is at its first version, so none may be shorter than ours.
///
/// # Safety
///
/// Unless it is null or misaligned, `pointer` leads to as many bytes as its first field says. Any
/// bytes are a `T`.
pub(super) unsafe fn structure<T: Copy>(pointer: *const T, name: &str) -> Result<T> {
    check(pointer, name)?;
    // SAFETY: the caller's promise.
    let size = unsafe { pointer.cast::<usize>().read() };
    if !(size_of::<T>()..=MAX_STRUCTURE).contains(&size) {
        let message = format!("{name}->size is {size}; set it to sizeof *{name}");
        return Err(Failure::invalid(message));
    }
    let end = pointer.wrapping_add(1).cast::<u8>();
    // SAFETY: these are the rest of its `size` bytes.
    let newer = unsafe { slice::from_raw_parts(end, size - size_of::<T>()) };
    if newer.iter().any(|&byte| byte != 0) {
        let message = format!("{name} uses a field that this library lacks; install a newer one");
        return Err(Failure::new(Errno::E2BIG, message));
    }
    // SAFETY: it has that many bytes.
    Ok(unsafe { pointer.read() })
}

#[cfg(test)]
mod tests {
    use core::ffi::CStr;

    use super::*;

    fn told(body: fn(&mut String) -> Result<c_int>) -> (c_int, String) {
        let mut message = [1; PINFORK_MESSAGE_SIZE];
        // SAFETY: it has that size.
        let status = unsafe { boundary(message.as_mut_ptr().cast(), body) };
        let message = CStr::from_bytes_until_nul(&message).unwrap();
        (status, message.to_str().unwrap().into())
    }

    #[test]
    fn a_panic_becomes_an_error() {
        let (status, message) = told(|_| panic!("on purpose"));
        assert_eq!((status, &message[..16]), (-5, "pinfork panicked"));
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let told = told(|_| Err(Failure::invalid("é".repeat(600))));
        assert_eq!(told, (-22, "é".repeat(511)));
    }
}
