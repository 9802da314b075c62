//! What a merged profile must trap, as the manual says it and without any of the crate's code.

/// Each trapped call, with its number on x86-64 and arguments with which it is trapped.
pub(crate) const TRAPS: [(&str, u32, [u64; 6]); 9] = [
    ("socket", 41, [16, 3, 20, 0, 0, 0]),
    ("connect", 42, [248, 0, 12, 0, 0, 0]),
    ("recvfrom", 45, [511, 0, 0, 0, 0, 1 << 46]),
    ("recvmsg", 47, [960, 0, 0x42, 0, 0, 0]),
    ("bind", 49, [1023, 0, 12, 0, 0, 0]),
    ("getsockname", 51, [1272, 0, 0, 0, 0, 0]),
    ("socketpair", 53, [16, 3, 20, 0, 0, 0]),
    ("setsockopt", 54, [255, 270, 0, 0, 0, 0]),
    ("getsockopt", 55, [1000, 270, 0, 0, 0, 0]),
];

/// Some of the calls that only earlier formats trapped, with their numbers on x86-64.
pub(crate) const FORMER_TRAPS: [(&str, u32); 9] = [
    ("read", 0),
    ("close", 3),
    ("ioctl", 16),
    ("accept", 43),
    ("sendto", 44),
    ("sendmsg", 46),
    ("listen", 50),
    ("fcntl", 72),
    ("epoll_ctl", 233),
];

/// Both kinds, with their numbers.
pub(crate) fn all_calls() -> impl Iterator<Item = (&'static str, u32)> {
    let trapped = TRAPS.map(|(name, number, _)| (name, number));
    trapped.into_iter().chain(FORMER_TRAPS)
}

pub(crate) fn is_trapped(call: &str, arguments: [u64; 6]) -> bool {
    let [first, second, third, ..] = arguments.map(|argument| argument & 0xffff_ffff);
    let has_trapped_number = first % 256 >= 248 || (960..1024).contains(&(first % 65_536));
    match call {
        "socket" | "socketpair" => (first, third) == (16, 20),
        "getsockname" => has_trapped_number,
        "bind" | "connect" => has_trapped_number && third == 12,
        "setsockopt" | "getsockopt" => has_trapped_number && second == 270,
        "recvfrom" => has_trapped_number && arguments[5] != 0,
        "recvmsg" => has_trapped_number && third & 0x40 != 0,
        _ => false,
    }
}
