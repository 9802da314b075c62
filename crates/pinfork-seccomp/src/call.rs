//! One trapped system call: its arguments, the memory they point to, and the reply.

use std::cell::RefCell;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

use crate::filter::NATIVE_ARCH;
use crate::sys;

/// No architecture has a smaller page.
const PAGE: usize = 4096;

/// How a call ends, unless it fails with an errno.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    /// The kernel runs the call as if it had not been trapped.
    Continue,
    /// The call returns this.
    Return(i64),
    /// The guest has its result already.
    Sent,
}

/// A guest thread that waits in a system call.
#[derive(Debug)]
pub(crate) struct Call<'a> {
    listener: BorrowedFd<'a>,
    notification: libc::seccomp_notif,
    /// The address and a copy of the page that was read last. A `msghdr` and what it points to are
    /// usually neighbours on the stack, and a page costs little more to fetch than a word.
    page: RefCell<(usize, Vec<u8>)>,
}

impl<'a> Call<'a> {
    /// Blocks unless `listener` has polled readable. Fails if a signal has withdrawn the call.
    pub(crate) fn receive(listener: BorrowedFd<'a>) -> nix::Result<Self> {
        Ok(Self {
            listener,
            notification: sys::receive(listener)?,
            page: RefCell::default(),
        })
    }

    /// The system call's number, unless it is another architecture's.
    pub(crate) fn number(&self) -> Option<libc::c_long> {
        let data: &libc::seccomp_data = &self.notification.data;
        (data.arch == NATIVE_ARCH).then_some(data.nr.into())
    }

    pub(crate) fn thread(&self) -> Pid {
        Pid::from_raw(self.notification.pid.cast_signed())
    }

    /// An argument of type `int`, whose upper half Linux ignores.
    #[allow(clippy::cast_possible_truncation)]
    pub(crate) fn int(&self, index: usize) -> i32 {
        self.notification.data.args[index] as i32
    }

    /// An argument that is a pointer or a `size_t`.
    #[allow(clippy::cast_possible_truncation)] // Only 64-bit architectures are supported.
    pub(crate) fn word(&self, index: usize) -> usize {
        self.notification.data.args[index] as usize
    }

    /// False for a guest that is not dumpable or is another user's, unless we are privileged.
    pub(crate) fn is_within_reach(&self) -> nix::Result<bool> {
        let code = usize::try_from(self.notification.data.instruction_pointer).unwrap_or(0);
        match self.read::<1>(code) {
            Ok(_) | Err(Errno::EFAULT) => Ok(true),
            // A thread that was killed just now is out of reach too, which is nothing to report.
            Err(_) => self.still_waits().map(|()| false),
        }
    }

    pub(crate) fn read<const N: usize>(&self, base: usize) -> nix::Result<[u8; N]> {
        let mut bytes: [u8; N] = [0; N];
        self.read_into(base, &mut bytes)?;
        Ok(bytes)
    }

    /// Reads a `socklen_t *`.
    pub(crate) fn read_length(&self, base: usize) -> nix::Result<usize> {
        length(i32::from_ne_bytes(self.read(base)?))
    }

    /// Reads bytes that the provider will keep or echo. Had the thread died, its id might by now be
    /// a stranger's, and so would they.
    pub(crate) fn read_checked(&self, base: usize, bytes: &mut [u8]) -> nix::Result<()> {
        self.read_into(base, bytes)?;
        self.still_waits()
    }

    /// Reads what only says where the result goes. The write checks that the thread still waits.
    pub(crate) fn read_into(&self, base: usize, bytes: &mut [u8]) -> nix::Result<()> {
        let (len, offset): (usize, usize) = (bytes.len(), base % PAGE);
        if len == 0 || offset + len > PAGE {
            return self.fetch(base, bytes);
        }
        let (base, mut page) = (base - offset, self.page.borrow_mut());
        if page.0 != base || page.1.is_empty() {
            let mut copy: Vec<u8> = vec![0; PAGE];
            self.fetch(base, &mut copy)?;
            *page = (base, copy);
        }
        bytes.copy_from_slice(&page.1[offset..offset + len]);
        Ok(())
    }

    fn fetch(&self, base: usize, bytes: &mut [u8]) -> nix::Result<()> {
        let len: usize = bytes.len();
        let remote: [RemoteIoVec; 1] = [RemoteIoVec { base, len }];
        let read: usize = process_vm_readv(self.thread(), &mut [IoSliceMut::new(bytes)], &remote)?;
        whole(read, len)
    }

    /// Writes a value and its length, as calls with a `socklen_t *` return them.
    pub(crate) fn write_sized(
        &self,
        (base, value): (usize, &[u8]),
        (len_base, len): (usize, usize),
    ) -> nix::Result<()> {
        let len: [u8; 4] = u32::try_from(len).map_err(|_| Errno::EINVAL)?.to_ne_bytes();
        let local: [IoSlice<'_>; 2] = [IoSlice::new(value), IoSlice::new(&len)];
        let remote = [(base, value.len()), (len_base, len.len())];
        let remote: [RemoteIoVec; 2] = remote.map(|(base, len)| RemoteIoVec { base, len });
        // A thread that has left the call may have put its buffer to another use.
        self.still_waits()?;
        let written: usize = process_vm_writev(self.thread(), &local, &remote)?;
        whole(written, value.len() + len.len())
    }

    fn still_waits(&self) -> nix::Result<()> {
        match sys::id_valid(self.listener, self.notification.id) {
            true => Ok(()),
            false => Err(Errno::EINTR),
        }
    }

    /// Makes a copy of `file` the call's result, as number `slot` or else the lowest free one.
    pub(crate) fn return_file(
        &self,
        file: BorrowedFd<'_>,
        slot: Option<RawFd>,
        close_on_exec: bool,
    ) -> nix::Result<Reply> {
        const SETFD: u32 = 1;
        const SEND: u32 = 2;
        let add = |flags: u32| {
            let request = libc::seccomp_notif_addfd {
                id: self.notification.id,
                flags: flags | slot.map_or(0, |_| SETFD),
                srcfd: file.as_raw_fd().cast_unsigned(),
                newfd: slot.unwrap_or(0).cast_unsigned(),
                newfd_flags: u32::from(close_on_exec) * libc::O_CLOEXEC.cast_unsigned(),
            };
            sys::add_fd(self.listener, &request)
        };
        // If a signal to us interrupted ADDFD with SEND, the guest's call would return 0.
        let mask: SigSet = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let result: nix::Result<Reply> = match add(SEND) {
            // Before Linux 5.14 it takes two steps, and a signal in between leaks the descriptor.
            Err(Errno::EINVAL) => add(0).map(|fd| Reply::Return(fd.into())),
            result => result.map(|_| Reply::Sent),
        };
        mask.thread_set_mask()?;
        result
    }

    pub(crate) fn finish(self, result: nix::Result<Reply>) {
        const CONTINUE: u32 = 1;
        let (val, error, flags): (i64, i32, u32) = match result {
            Ok(Reply::Sent) => return,
            Ok(Reply::Continue) => (0, 0, CONTINUE),
            Ok(Reply::Return(value)) => (value, 0, 0),
            Err(errno) => (0, -(errno as i32), 0),
        };
        let reply = libc::seccomp_notif_resp {
            id: self.notification.id,
            val,
            error,
            flags,
        };
        // This fails when the thread was interrupted or killed, and then nobody is left to tell.
        let _ = sys::send(self.listener, &reply);
    }
}

/// Checks a `socklen_t`, which Linux reads as signed.
pub(crate) fn length(len: i32) -> nix::Result<usize> {
    len.try_into().map_err(|_| Errno::EINVAL)
}

fn whole(copied: usize, wanted: usize) -> nix::Result<()> {
    match copied == wanted {
        true => Ok(()),
        false => Err(Errno::EFAULT),
    }
}
