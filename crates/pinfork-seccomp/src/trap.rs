//! The one table of trapped system calls, from which the BPF filter and the OCI profile are made.
//!
//! Seccomp sees descriptor numbers, not their kind, so a trap on every `sendmsg` would tax all of a
//! guest's sockets. Our sockets are therefore given numbers in a small [`WINDOW`], and most calls
//! are trapped only there. Outside it, the traps are the few that libnl and iproute2 cannot do
//! without.

use std::ops::RangeInclusive;
use std::os::fd::RawFd;

/// Below 1024, so that `select` and the usual RLIMIT_NOFILE allow it, and aligned to its size, so
/// that one masked comparison describes it: OCI runtimes OR two conditions on one argument.
pub(crate) const WINDOW: RangeInclusive<RawFd> = 992..=1023;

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

const fn is(argument: u8, value: libc::c_int) -> Condition {
    Condition {
        argument,
        mask: u32::MAX,
        value: value.cast_unsigned(),
    }
}

const fn trap(name: &'static str, number: libc::c_long, when: &'static [Condition]) -> Trap {
    Trap { name, number, when }
}

const IN_WINDOW: &[Condition] = &[Condition {
    argument: 0,
    mask: !(*WINDOW.end() - *WINDOW.start()).cast_unsigned(),
    value: WINDOW.start().cast_unsigned(),
}];
const NETLINK_RDMA: &[Condition] = &[is(0, libc::AF_NETLINK), is(2, libc::NETLINK_RDMA)];
const NETLINK_LEVEL: &[Condition] = &[is(1, libc::SOL_NETLINK)];
/// The size of `sockaddr_nl`. IP addresses are longer, so TCP and UDP never pay for this trap.
const NETLINK_ADDRESS: &[Condition] = &[is(2, 12)];

/// Whether the system call `name` has a row in [`TRAPS`].
pub(crate) fn is_trapped(name: &str) -> bool {
    TRAPS.iter().any(|trap| trap.name == name)
}

/// `read`, `write` and `sendmsg` are absent on purpose, since they work untrapped. Files would pay
/// for the first two, and runc refuses a notification on `write`. `sendmsg` is how libnl asks, and
/// how a listener gets to its supervisor: a trap would add a sixth to each query of libibverbs.
pub(crate) const TRAPS: &[Trap] = &[
    trap("recvfrom", libc::SYS_recvfrom, IN_WINDOW),
    trap("sendto", libc::SYS_sendto, IN_WINDOW),
    trap("recvmsg", libc::SYS_recvmsg, IN_WINDOW),
    trap("socket", libc::SYS_socket, NETLINK_RDMA),
    trap("socketpair", libc::SYS_socketpair, NETLINK_RDMA),
    trap("bind", libc::SYS_bind, IN_WINDOW),
    trap("bind", libc::SYS_bind, NETLINK_ADDRESS),
    trap("connect", libc::SYS_connect, IN_WINDOW),
    trap("connect", libc::SYS_connect, NETLINK_ADDRESS),
    trap("getsockname", libc::SYS_getsockname, &[]),
    trap("getpeername", libc::SYS_getpeername, IN_WINDOW),
    trap("setsockopt", libc::SYS_setsockopt, IN_WINDOW),
    trap("setsockopt", libc::SYS_setsockopt, NETLINK_LEVEL),
    trap("getsockopt", libc::SYS_getsockopt, IN_WINDOW),
    trap("getsockopt", libc::SYS_getsockopt, NETLINK_LEVEL),
    trap("shutdown", libc::SYS_shutdown, IN_WINDOW),
    trap("listen", libc::SYS_listen, IN_WINDOW),
    trap("accept", libc::SYS_accept, IN_WINDOW),
    trap("accept4", libc::SYS_accept4, IN_WINDOW),
];
