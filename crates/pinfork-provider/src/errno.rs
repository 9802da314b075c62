//! Linux's error numbers.

use core::fmt;

const MAX_ERRNO: i32 = 4095;
const MIN_RETURN: i32 = -MAX_ERRNO;

/// The error that Linux gives a guest, in the numbering of x86-64, arm64 and RISC-V.
///
/// It converts to and from a raw number and `std::io::Error`, and from the memory manager's error.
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
    3 ESRCH "There is no such process";
    4 EINTR "A signal interrupted the call";
    5 EIO "Input or output failed";
    6 ENXIO "There is no such device or address";
    7 E2BIG "An argument is too long";
    8 ENOEXEC "The file is not a program";
    9 EBADF "There is no such descriptor";
    10 ECHILD "There is no child to wait for";
    11 EAGAIN "Nothing is ready";
    12 ENOMEM "There is not enough memory";
    13 EACCES "Access is denied";
    14 EFAULT "An address is bad";
    16 EBUSY "It is in use";
    17 EEXIST "It exists already";
    18 EXDEV "The two are on different devices";
    19 ENODEV "There is no such device";
    20 ENOTDIR "It is not a directory";
    21 EISDIR "It is a directory";
    22 EINVAL "An argument is invalid";
    23 ENFILE "Too many files are open in all";
    24 EMFILE "The process has too many descriptors";
    25 ENOTTY "There is no such ioctl";
    27 EFBIG "The file is too large";
    28 ENOSPC "There is no room";
    29 ESPIPE "The descriptor has no position";
    30 EROFS "The file system is read-only";
    32 EPIPE "The other end is closed";
    33 EDOM "A value is outside what the call takes";
    34 ERANGE "A length or a result is out of range";
    35 EDEADLK "The call would wait for ever on a lock";
    36 ENAMETOOLONG "A name is too long";
    38 ENOSYS "There is no such system call";
    40 ELOOP "There are too many symbolic links";
    61 ENODATA "There is no data";
    71 EPROTO "The protocol was violated";
    75 EOVERFLOW "A value is too large for its type";
    77 EBADFD "The descriptor is in the wrong state";
    88 ENOTSOCK "The descriptor is not a socket";
    90 EMSGSIZE "The message is too long";
    92 ENOPROTOOPT "There is no such option";
    93 EPROTONOSUPPORT "There is no such protocol";
    94 ESOCKTNOSUPPORT "There is no such socket type";
    95 EOPNOTSUPP "The operation is not supported";
    97 EAFNOSUPPORT "There is no such address family";
    98 EADDRINUSE "Another socket has that address";
    99 EADDRNOTAVAIL "The address is not available";
    105 ENOBUFS "A buffer is full";
    107 ENOTCONN "The socket is not connected";
    110 ETIMEDOUT "The time ran out";
    111 ECONNREFUSED "Nothing listens there";
}

impl Errno {
    /// The error of this number, named here or not. The sign is ignored, so what a failed system
    /// call returned will do.
    ///
    /// 0 and numbers past 4095 become [`EIO`](Self::EIO): a guest would take them for success.
    #[inline]
    pub const fn from_raw(number: i32) -> Self {
        match number {
            1..=MAX_ERRNO => Self(number),
            MIN_RETURN..=-1 => Self(-number),
            _ => Self::EIO,
        }
    }

    /// The number, which is positive. A system call returns its negative.
    #[inline]
    pub const fn raw(self) -> i32 {
        self.0
    }
}

/// An error that did not come from the operating system becomes [`Errno::EIO`].
#[cfg(feature = "std")]
impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Self {
        error.raw_os_error().map_or(Self::EIO, Self::from_raw)
    }
}

#[cfg(feature = "std")]
impl From<Errno> for std::io::Error {
    fn from(errno: Errno) -> Self {
        Self::from_raw_os_error(errno.0)
    }
}

#[cfg(feature = "manager")]
impl From<pinfork_mm::manager::Error> for Errno {
    fn from(error: pinfork_mm::manager::Error) -> Self {
        Self::from_raw(error.errno())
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
