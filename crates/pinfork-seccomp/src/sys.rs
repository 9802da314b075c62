//! The calls that nix does not wrap. See seccomp_unotify(2).
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::unistd::Pid;

/// Installs `program` on the calling thread and returns its listener.
pub(crate) fn install_filter(
    program: &[libc::sock_filter],
    flags: libc::c_ulong,
) -> nix::Result<OwnedFd> {
    let program = libc::sock_fprog {
        len: program.len().try_into().map_err(|_| Errno::E2BIG)?,
        filter: program.as_ptr().cast_mut(),
    };
    let flags = flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    let mode = libc::SECCOMP_SET_MODE_FILTER;
    // SAFETY: the kernel only reads `program` and its `len` instructions, which outlive the call.
    let fd = Errno::result(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) })?;
    let fd = RawFd::try_from(fd).map_err(|_| Errno::EBADF)?;
    // SAFETY: with NEW_LISTENER the result is a new descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Fails unless this kernel can notify a listener at all.
pub(crate) fn check_notifications() -> nix::Result<()> {
    let (query, action) = (libc::SECCOMP_GET_ACTION_AVAIL, libc::SECCOMP_RET_USER_NOTIF);
    // SAFETY: the query reads one `u32`.
    Errno::result(unsafe { libc::syscall(libc::SYS_seccomp, query, 0, &action) }).map(drop)
}

/// Takes the next notification. It blocks when there is none, whatever O_NONBLOCK says.
pub(crate) fn receive(listener: BorrowedFd<'_>) -> nix::Result<libc::seccomp_notif> {
    // SAFETY: the structure is all integers, and the kernel insists that it be zeroed.
    let mut notification: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    let (fd, request) = (listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV);
    // SAFETY: the request writes one `seccomp_notif`.
    Errno::result(unsafe { libc::ioctl(fd, request, &mut notification) })?;
    Ok(notification)
}

pub(crate) fn send(listener: BorrowedFd<'_>, reply: &libc::seccomp_notif_resp) -> nix::Result<()> {
    let (fd, request) = (listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND);
    // SAFETY: the request reads one `seccomp_notif_resp`.
    Errno::result(unsafe { libc::ioctl(fd, request, reply) }).map(drop)
}

pub(crate) fn id_valid(listener: BorrowedFd<'_>, id: u64) -> bool {
    let (fd, request) = (listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID);
    // SAFETY: the request reads one `u64`.
    unsafe { libc::ioctl(fd, request, &id) == 0 }
}

/// Returns the descriptor's number in the guest.
pub(crate) fn add_fd(
    listener: BorrowedFd<'_>,
    add: &libc::seccomp_notif_addfd,
) -> nix::Result<RawFd> {
    let (fd, request) = (listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD);
    // SAFETY: the request reads one `seccomp_notif_addfd`.
    Errno::result(unsafe { libc::ioctl(fd, request, add) })
}

/// Asks that guest and supervisor hand one CPU back and forth (Linux 6.6).
#[doc(alias = "SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP")]
pub(crate) fn wake_synchronously(listener: BorrowedFd<'_>) -> nix::Result<()> {
    const SYNC_WAKE_UP: libc::c_ulong = 1;
    let (fd, request) = (listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS);
    // SAFETY: the request takes its flags by value.
    Errno::result(unsafe { libc::ioctl(fd, request, SYNC_WAKE_UP) }).map(drop)
}

/// The kernel memory held by what a Unix socket has sent and its peer has not read.
#[doc(alias = "SIOCOUTQ")]
pub(crate) fn unread_memory(socket: BorrowedFd<'_>) -> nix::Result<usize> {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the request writes one `int`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) })?;
    Ok(bytes.try_into().unwrap_or(0))
}

/// Whether `thread` has a file open as `fd`.
pub(crate) fn has_file(thread: Pid, fd: RawFd) -> nix::Result<bool> {
    const KCMP_FILE: libc::c_long = 0;
    let (thread, fd) = (libc::c_long::from(thread.as_raw()), libc::c_long::from(fd));
    // SAFETY: this comparison takes only numbers.
    match Errno::result(unsafe { libc::syscall(libc::SYS_kcmp, thread, thread, KCMP_FILE, fd, fd) })
    {
        Err(Errno::EBADF) => Ok(false),
        compared => compared.map(|_| true),
    }
}
