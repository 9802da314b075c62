//! The one table of trapped system calls, from which the BPF filter and the OCI profile are made.
//!
//! Seccomp sees descriptor numbers, not their kind. A trapped call is slow, can be interrupted, and
//! fails once the supervisor is gone. So apart from making a NETLINK_RDMA socket, a call is trapped
//! only if a Unix socket cannot stand in for it, and only on the few *trapped numbers*, which are
//! the ones that our sockets get.

use std::ops::Range;
use std::os::fd::RawFd;

/// A test of one argument.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Condition {
    /// `argument & mask == value`, for a C `int`, whose upper half Linux ignores.
    Bits { argument: u8, mask: u32, value: u32 },
    /// The argument is a pointer other than NULL.
    NotNull { argument: u8 },
}

/// Numbers that the limits of 256 and 1,024, and `select`, all leave room for.
///
/// Each set is one masked comparison, since OCI runtimes OR two conditions on one argument. A merge
/// cuts a profile's rule once for each bit of a mask, so the masks ignore the upper bits, and the
/// sets repeat.
const NUMBER_SETS: [NumberSet; 2] = [
    NumberSet::repeating(248..256, 256),
    NumberSet::repeating(WIDE_RUN, 1 << 16),
];

/// The longest run of trapped numbers: the last that `select` can take.
pub(crate) const WIDE_RUN: Range<RawFd> = 960..1024;

#[derive(Clone, Copy)]
struct NumberSet {
    mask: u32,
    value: u32,
}

impl NumberSet {
    /// `run` is aligned to its length, which like `period` is a power of two.
    const fn repeating(run: Range<RawFd>, period: RawFd) -> Self {
        Self {
            mask: (period - (run.end - run.start)).cast_unsigned(),
            value: run.start.cast_unsigned(),
        }
    }
}

pub(crate) fn is_trapped_number(number: RawFd) -> bool {
    let contains = |set: &NumberSet| number.cast_unsigned() & set.mask == set.value;
    NUMBER_SETS.iter().any(contains)
}

/// All of them, lowest first.
pub(crate) fn trapped_numbers() -> impl Iterator<Item = RawFd> {
    (0..RawFd::MAX).filter(|&number| is_trapped_number(number))
}

/// A system call, and when it is trapped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Trap {
    #[cfg_attr(not(feature = "oci"), expect(dead_code))]
    pub(crate) name: &'static str,
    pub(crate) number: libc::c_long,
    when: &'static [Condition],
    /// Whether its first argument is a descriptor, which must then have a trapped number.
    has_descriptor: bool,
}

impl Trap {
    /// The call is trapped when all the conditions of any row hold. In a row, each tests another argument.
    pub(crate) fn rows(&self) -> Vec<Vec<Condition>> {
        if !self.has_descriptor {
            return vec![self.when.to_vec()];
        }
        let row = |NumberSet { mask, value }| {
            let descriptor = Condition::Bits {
                argument: 0,
                mask,
                value,
            };
            [self.when, &[descriptor]].concat()
        };
        NUMBER_SETS.map(row).into()
    }
}

const fn is(argument: u8, value: libc::c_int) -> Condition {
    Condition::Bits {
        argument,
        mask: u32::MAX,
        value: value.cast_unsigned(),
    }
}

const fn has_flag(argument: u8, flag: libc::c_int) -> Condition {
    Condition::Bits {
        argument,
        mask: flag.cast_unsigned(),
        value: flag.cast_unsigned(),
    }
}

const fn opening(name: &'static str, number: libc::c_long) -> Trap {
    const NETLINK_RDMA: &[Condition] = &[is(0, libc::AF_NETLINK), is(2, libc::NETLINK_RDMA)];
    Trap {
        name,
        number,
        when: NETLINK_RDMA,
        has_descriptor: false,
    }
}

const fn on_socket(name: &'static str, number: libc::c_long, when: &'static [Condition]) -> Trap {
    Trap {
        name,
        number,
        when,
        has_descriptor: true,
    }
}

/// The size of a `sockaddr_nl`.
pub(crate) const ADDRESS_LEN: usize = 12;

#[expect(clippy::cast_possible_truncation)]
const NETLINK_ADDRESS: &[Condition] = &[is(2, ADDRESS_LEN as libc::c_int)];
const NETLINK_OPTION: &[Condition] = &[is(1, libc::SOL_NETLINK)];
/// Go checks the family of a reply's sender. `recv` asks for no sender.
const WANTS_SENDER: &[Condition] = &[Condition::NotNull { argument: 5 }];
/// On Linux a reply is there when the send returns. Only a receive that does not wait can tell.
const DOES_NOT_WAIT: &[Condition] = &[has_flag(2, libc::MSG_DONTWAIT)];

/// The commonest calls come first, since the filter looks for a call in this order.
pub(crate) const TRAPS: &[Trap] = &[
    on_socket("recvfrom", libc::SYS_recvfrom, WANTS_SENDER),
    on_socket("recvmsg", libc::SYS_recvmsg, DOES_NOT_WAIT),
    // libnl checks the family, and libmnl learns its port.
    on_socket("getsockname", libc::SYS_getsockname, &[]),
    on_socket("setsockopt", libc::SYS_setsockopt, NETLINK_OPTION),
    on_socket("getsockopt", libc::SYS_getsockopt, NETLINK_OPTION),
    on_socket("bind", libc::SYS_bind, NETLINK_ADDRESS),
    on_socket("connect", libc::SYS_connect, NETLINK_ADDRESS),
    opening("socket", libc::SYS_socket),
    opening("socketpair", libc::SYS_socketpair),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trapped_numbers_are_those_of_the_manual() {
        let runs = [248..256, 504..512, 760..768, 960..1024, 1272..1280];
        let expected: Vec<RawFd> = runs.into_iter().flatten().collect();
        let numbers = trapped_numbers().take_while(|&number| number < 1500);
        assert_eq!(numbers.collect::<Vec<_>>(), expected);
    }
}
