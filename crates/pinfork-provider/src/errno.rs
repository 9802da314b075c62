//! Linux's error numbers.

use core::fmt;

/// The error that Linux gives a guest, in the numbering of x86-64, arm64 and RISC-V.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Errno(i32);

macro_rules! errnos {
    ($($number:literal $name:ident $meaning:literal;)+) => {
        impl Errno {
            $(#[doc = concat!($meaning, ".")] pub const $name: Self = Self($number);)+

            fn describe(self) -> Option<(&'static str, &'static str)> {
                match self.0 {
                    $($number => Some((stringify!($name), $meaning)),)+
                    _ => None,
                }
            }
        }
    };
}

errnos! {
    1 EPERM "The call needs a capability";
    2 ENOENT "There is no such object";
    9 EBADF "There is no such descriptor";
    11 EAGAIN "Nothing is ready";
    13 EACCES "Access is denied";
    16 EBUSY "A dump is still running";
    19 ENODEV "There is no such network interface";
    22 EINVAL "An argument is invalid";
    23 ENFILE "The provider has too many sockets";
    33 EDOM "A time is out of range";
    34 ERANGE "An attribute has the wrong length";
    35 EDEADLK "This process was forked while another thread held the provider's lock";
    61 ENODATA "There is no data";
    90 EMSGSIZE "The message is too long";
    92 ENOPROTOOPT "There is no such option";
    94 ESOCKTNOSUPPORT "Netlink has no such socket type";
    95 EOPNOTSUPP "The operation is not supported";
    98 EADDRINUSE "Another socket has that port";
    105 ENOBUFS "Replies were lost, because the receive buffer was full";
}

impl Errno {
    /// The number, which is positive. A system call returns its negative.
    #[inline]
    pub const fn raw(self) -> i32 {
        self.0
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            Some((name, _)) => f.write_str(name),
            None => write!(f, "Errno({})", self.0),
        }
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            Some((name, meaning)) => write!(f, "{meaning} ({name})"),
            None => write!(f, "errno {}", self.0),
        }
    }
}

impl core::error::Error for Errno {}
