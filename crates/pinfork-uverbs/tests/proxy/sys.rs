//! A fork of the test.

#![allow(unsafe_code)]

/// What `check` says in a forked child. The parent drops it unrun.
pub(crate) fn in_child(check: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child takes no lock that another test uses, but for glibc's, which survive fork.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: this ends the child.
        unsafe { libc::_exit(check().into()) }
    }
    let mut status = 0;
    // SAFETY: `status` has room for the answer.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    libc::WEXITSTATUS(status) == 1
}
