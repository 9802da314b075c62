//! The functions on a sandbox.

use alloc::string::{String, ToString};
use core::ffi::{c_char, c_int};

use pinfork_mm::Experiment;

use super::callbacks::Callbacks;
use super::devices::{DeviceSource, Source};
use super::kernel::Kernel;
use super::pointers::{boundary, boxed, free, output, shared, structure, text};
use crate::{Sandbox, backend};

/// Makes a sandbox whose guests `kernel` forks, and runs the brief experiment on that kernel.
///
/// If the experiment does not confirm, this still succeeds, and guests hear COPY_ON_FORK=0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_sandbox_new(
    kernel: *const Kernel,
    devices: *const DeviceSource,
    sandbox: *mut *mut Sandbox,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers and callbacks are as the header says.
        let (sandbox, kernel, source) = unsafe {
            (
                output(sandbox, "sandbox")?,
                Callbacks::new(structure(kernel, "kernel")?)?,
                Source::from_pointer(devices)?,
            )
        };
        *sandbox = boxed(Sandbox(backend::new_sandbox(kernel, source)?));
        Ok(0)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// The same for a tracer, whose guests are forked by the kernel that runs this process.
///
/// Such a guest needs no proxy: let it open the host's own nodes. The experiment forks this process
/// a few times, so make the sandbox early.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_sandbox_new_on_host(
    devices: *const DeviceSource,
    sandbox: *mut *mut Sandbox,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let (sandbox, source) =
            unsafe { (output(sandbox, "sandbox")?, Source::from_pointer(devices)?) };
        *sandbox = boxed(Sandbox(backend::new_sandbox_on_host(source)?));
        Ok(0)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Returns what a guest that asks now would hear: 1, or 0 with a message that says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_sandbox_copy_on_fork(
    sandbox: *const Sandbox,
    message: *mut c_char,
) -> c_int {
    let body = |message: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let Some(why_not) = unsafe { shared(sandbox, "sandbox") }?.why_not() else {
            return Ok(1);
        };
        *message = why_not;
        Ok(0)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Runs the whole experiment, with its thousands of forks, as your own tests should.
///
/// Returns 1 if it confirms, or 0 with a message that says why not. A refutation makes guests hear 0
/// for good. An experiment that cannot finish changes nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_sandbox_confirm(
    sandbox: *const Sandbox,
    message: *mut c_char,
) -> c_int {
    let body = |message: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let sandbox = unsafe { shared(sandbox, "sandbox") }?;
        let report = sandbox.confirm(&Experiment::default())?;
        if report.verdict().evidence().is_some() {
            return Ok(1);
        }
        *message = report.verdict().to_string();
        Ok(0)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Makes guests hear 0 for good, as when a check of your own finds that a pinned page has moved.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_sandbox_withdraw(
    sandbox: *const Sandbox,
    reason: *const c_char,
    message: *mut c_char,
) -> c_int {
    let body = |_: &mut String| {
        // SAFETY: the embedder's pointers are as the header says.
        let (sandbox, reason) = unsafe { (shared(sandbox, "sandbox")?, text(reason, "reason")) };
        // A missing reason must not leave a 1 standing.
        sandbox.withdraw(reason.unwrap_or_else(|_| "the embedder withdrew the 1".into()));
        Ok(0)
    };
    // SAFETY: as above.
    unsafe { boundary(message, body) }
}

/// Frees a sandbox, unless it is null. Its guests and files go on working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfork_sandbox_free(sandbox: *mut Sandbox) {
    // SAFETY: we made it, and the embedder is done with it.
    unsafe { free(sandbox) }
}
