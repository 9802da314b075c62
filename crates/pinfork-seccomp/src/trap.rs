//! The one table of trapped system calls, from which the BPF filter and the OCI profile are made.
//!
//! Seccomp sees descriptor numbers, not their kind, and a trapped call is slow, can be interrupted
//! and fails once the supervisor is gone. So apart from making a NETLINK_RDMA socket, calls are
//! trapped only on numbers that a guest's own descriptors do not have:
//!
//! - the *window*, a few real numbers at the very top of what RLIMIT_NOFILE could allow;
//! - the *virtual* numbers, which are too large for any descriptor table.

/// A window is aligned to its length, so that one masked comparison describes it: OCI runtimes OR
/// two conditions on one argument.
pub(crate) const WINDOW_LEN: u32 = 32;

/// A profile is made before any limit is known, so its window ends at the default of `fs.nr_open`.
pub(crate) const PROFILE_WINDOW: u32 = (1 << 20) - WINDOW_LEN;

/// The first virtual number, and also how many there are. A table that held it would take 8 GiB,
/// and `kvmalloc` stops at 2.
pub(crate) const FIRST_VIRTUAL: u32 = 1 << 30;

/// `argument & mask == value`. Every argument tested is a C `int`, so the upper half is ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Condition {
    pub(crate) argument: u8,
    pub(crate) mask: u32,
    pub(crate) value: u32,
}

/// A system call that is trapped when all the conditions hold. Each names a different argument.
/// A call may have several rows, and is trapped when any of them matches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trap {
    pub(crate) name: &'static str,
    pub(crate) number: libc::c_long,
    pub(crate) when: &'static [Condition],
}

pub(crate) const fn is(argument: u8, value: libc::c_int) -> Condition {
    Condition {
        argument,
        mask: u32::MAX,
        value: value.cast_unsigned(),
    }
}

const fn is_virtual(argument: u8) -> Condition {
    Condition {
        argument,
        mask: !(FIRST_VIRTUAL - 1),
        value: FIRST_VIRTUAL,
    }
}

pub(crate) const fn trap(
    name: &'static str,
    number: libc::c_long,
    when: &'static [Condition],
) -> Trap {
    Trap { name, number, when }
}

pub(crate) const IN_WINDOW: &[Condition] = &[Condition {
    argument: 0,
    mask: !(WINDOW_LEN - 1),
    value: PROFILE_WINDOW,
}];
const VIRTUAL: &[Condition] = &[is_virtual(0)];
const NETLINK_RDMA: &[Condition] = &[is(0, libc::AF_NETLINK), is(2, libc::NETLINK_RDMA)];

/// Whether the system call `name` has a row in [`TRAPS`].
#[cfg(feature = "oci")]
pub(crate) fn is_trapped(name: &str) -> bool {
    TRAPS.iter().any(|trap| trap.name == name)
}

/// Only our own filter has this row, since runc refuses any notification on `write`.
pub(crate) const WRITE: Trap = trap("write", libc::SYS_write, VIRTUAL);

/// The commonest calls come first, since the filter looks for a call in this order. In the window,
/// the calls that the kernel can make alone have no row.
pub(crate) const TRAPS: &[Trap] = &[
    trap("read", libc::SYS_read, VIRTUAL),
    trap("recvfrom", libc::SYS_recvfrom, IN_WINDOW),
    trap("recvfrom", libc::SYS_recvfrom, VIRTUAL),
    trap("sendto", libc::SYS_sendto, IN_WINDOW),
    trap("sendto", libc::SYS_sendto, VIRTUAL),
    trap("recvmsg", libc::SYS_recvmsg, IN_WINDOW),
    trap("recvmsg", libc::SYS_recvmsg, VIRTUAL),
    trap("sendmsg", libc::SYS_sendmsg, VIRTUAL),
    trap("ioctl", libc::SYS_ioctl, VIRTUAL),
    trap("close", libc::SYS_close, VIRTUAL),
    trap("readv", libc::SYS_readv, VIRTUAL),
    trap("writev", libc::SYS_writev, VIRTUAL),
    trap("recvmmsg", libc::SYS_recvmmsg, VIRTUAL),
    trap("sendmmsg", libc::SYS_sendmmsg, VIRTUAL),
    trap("epoll_ctl", libc::SYS_epoll_ctl, &[is_virtual(2)]),
    trap("fcntl", libc::SYS_fcntl, IN_WINDOW),
    trap("fcntl", libc::SYS_fcntl, VIRTUAL),
    trap("dup", libc::SYS_dup, IN_WINDOW),
    trap("dup", libc::SYS_dup, VIRTUAL),
    trap("socket", libc::SYS_socket, NETLINK_RDMA),
    trap("socketpair", libc::SYS_socketpair, NETLINK_RDMA),
    trap("bind", libc::SYS_bind, IN_WINDOW),
    trap("bind", libc::SYS_bind, VIRTUAL),
    trap("connect", libc::SYS_connect, IN_WINDOW),
    trap("connect", libc::SYS_connect, VIRTUAL),
    trap("getsockname", libc::SYS_getsockname, IN_WINDOW),
    trap("getsockname", libc::SYS_getsockname, VIRTUAL),
    trap("getpeername", libc::SYS_getpeername, IN_WINDOW),
    trap("getpeername", libc::SYS_getpeername, VIRTUAL),
    trap("setsockopt", libc::SYS_setsockopt, IN_WINDOW),
    trap("setsockopt", libc::SYS_setsockopt, VIRTUAL),
    trap("getsockopt", libc::SYS_getsockopt, IN_WINDOW),
    trap("getsockopt", libc::SYS_getsockopt, VIRTUAL),
    trap("shutdown", libc::SYS_shutdown, IN_WINDOW),
    trap("shutdown", libc::SYS_shutdown, VIRTUAL),
    trap("listen", libc::SYS_listen, IN_WINDOW),
    trap("listen", libc::SYS_listen, VIRTUAL),
    trap("accept", libc::SYS_accept, IN_WINDOW),
    trap("accept", libc::SYS_accept, VIRTUAL),
    trap("accept4", libc::SYS_accept4, IN_WINDOW),
    trap("accept4", libc::SYS_accept4, VIRTUAL),
];
