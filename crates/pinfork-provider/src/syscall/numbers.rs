//! What differs between the guests' architectures.

/// The architecture of a guest, which numbers its system calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arch {
    /// x86-64, without x32 and the 32-bit calls.
    X86_64,
    /// 64-bit Arm.
    #[doc(alias = "arm64")]
    Aarch64,
}

macro_rules! calls {
    ($($name:ident $x86_64:literal $aarch64:literal;)+) => {
        /// A system call that may be about a netlink socket.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs, reason = "they are Linux's")]
        #[non_exhaustive]
        pub enum Name {
            $($name,)+
        }

        impl Arch {
            /// The numbers of all calls that [`Call::decode`](super::Call::decode) may take, for a
            /// sandbox that traps only some.
            pub fn numbers(self) -> &'static [u64] {
                match self {
                    Self::X86_64 => &[$($x86_64),+],
                    Self::Aarch64 => &[$($aarch64),+],
                }
            }

            #[inline]
            pub(super) fn name(self, number: u64) -> Option<Name> {
                match (self, number) {
                    $((Self::X86_64, $x86_64) | (Self::Aarch64, $aarch64) => Some(Name::$name),)+
                    _ => None,
                }
            }
        }
    };
}

// From Linux's `arch/x86/entry/syscalls/syscall_64.tbl` and `include/uapi/asm-generic/unistd.h`.
calls! {
    Socket 41 198;
    SocketPair 53 199;
    Bind 49 200;
    Listen 50 201;
    Accept 43 202;
    Accept4 288 242;
    Connect 42 203;
    GetSockName 51 204;
    GetPeerName 52 205;
    SetSockOpt 54 208;
    GetSockOpt 55 209;
    Shutdown 48 210;
    SendTo 44 206;
    RecvFrom 45 207;
    SendMsg 46 211;
    RecvMsg 47 212;
    SendMmsg 307 269;
    RecvMmsg 299 243;
    Read 0 63;
    Write 1 64;
    ReadV 19 65;
    WriteV 20 66;
    PRead 17 67;
    PWrite 18 68;
    PReadV 295 69;
    PWriteV 296 70;
    PReadV2 327 286;
    PWriteV2 328 287;
    LSeek 8 62;
    FSync 74 82;
    FDataSync 75 83;
    FTruncate 77 46;
    Fcntl 72 25;
    Ioctl 16 29;
}

impl Arch {
    /// The one that this code was built for, which is that of guests that run on the host's CPU.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    pub const NATIVE: Self = if cfg!(target_arch = "x86_64") {
        Self::X86_64
    } else {
        Self::Aarch64
    };

    pub(super) fn o_direct(self) -> i32 {
        match self {
            Self::X86_64 => 0o40000,
            Self::Aarch64 => 0o200000,
        }
    }

    /// Whether a range could be a process's memory with the deepest page tables. Linux asks that
    /// before it takes a datagram off the queue.
    #[doc(alias = "access_ok")]
    #[inline]
    pub(super) fn is_user_range(self, address: u64, len: u64) -> bool {
        let (address, limit) = match self {
            Self::X86_64 => (address, 1 << 56),
            // The top byte is a tag.
            Self::Aarch64 => (address & u64::MAX >> 8, 1 << 52),
        };
        address.checked_add(len).is_some_and(|end| end <= limit)
    }
}
