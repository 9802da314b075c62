//! The calls that treat the socket as a file, after Linux's `fs/fcntl.c`, `fs/ioctl.c` and
//! `fs/read_write.c`.

use super::Call;
use super::arguments::{int, read_int, unsigned};
use super::numbers::Name;
use crate::socket::SOCK_NONBLOCK as O_NONBLOCK;
use crate::{Errno, GuestMemory, Socket};

const F_GETFL: i32 = 3;
const F_SETFL: i32 = 4;

const O_RDWR: i32 = 0o2;
const O_APPEND: i32 = 0o2000;
const O_ASYNC: i32 = 0o20000;
const O_NOATIME: i32 = 0o1000000;

const FIONBIO: i32 = 0x5421;
const FIONCLEX: i32 = 0x5450;
const FIOCLEX: i32 = 0x5451;
const FIOASYNC: i32 = 0x5452;
const FIOSETOWN: i32 = 0x8901;
const SIOCGPGRP: i32 = 0x8904;
const FIRST_INTERFACE_IOCTL: i32 = 0x8910;
const LAST_INTERFACE_IOCTL: i32 = 0x89ff;

const SEEK_MAX: u64 = 4;

#[inline]
pub(super) fn is_our_fcntl(command: i32) -> bool {
    matches!(command, F_GETFL | F_SETFL)
}

#[inline]
pub(super) fn is_our_ioctl(request: i32) -> bool {
    !matches!(
        request,
        FIOCLEX | FIONCLEX | FIOSETOWN..=SIOCGPGRP | FIRST_INTERFACE_IOCTL..=LAST_INTERFACE_IOCTL
    )
}

/// The error of a call that needs a position or a disk.
pub(super) fn refusal(call: &Call) -> Errno {
    let [_, _, whence, position, ..] = call.arguments;
    match call.name {
        Name::LSeek if unsigned(whence) <= SEEK_MAX => Errno::ESPIPE,
        Name::PRead
        | Name::PWrite
        | Name::PReadV
        | Name::PWriteV
        | Name::PReadV2
        | Name::PWriteV2
            if position.cast_signed() >= 0 =>
        {
            Errno::ESPIPE
        }
        _ => Errno::EINVAL,
    }
}

impl Socket {
    pub(super) fn fcntl(&mut self, call: &Call) -> Result<u64, Errno> {
        let [_, command, flags, ..] = call.arguments.map(int);
        if command == F_GETFL {
            return Ok((O_RDWR | self.status_flags).cast_unsigned().into());
        }
        if flags & call.arch.o_direct() != 0 {
            return Err(Errno::EINVAL);
        }
        self.status_flags = flags & (O_APPEND | O_NONBLOCK | O_ASYNC | O_NOATIME);
        Ok(0)
    }

    /// Netlink has no ioctl of its own, not even `FIONREAD`.
    pub(super) fn ioctl(
        &mut self,
        call: &Call,
        memory: &(impl GuestMemory + ?Sized),
    ) -> Result<(), Errno> {
        let flag = match int(call.arguments[1]) {
            FIONBIO => O_NONBLOCK,
            FIOASYNC => O_ASYNC,
            // Departure: Linux has other answers for those that are about a file system.
            _ => return Err(Errno::ENOTTY),
        };
        self.set_status_flag(flag, read_int(memory, call.arguments[2])? != 0);
        Ok(())
    }
}
