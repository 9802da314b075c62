//! The socket calls that take a guest's bytes as they are, for which no crate has a safe form.

#![allow(unsafe_code)]

use std::mem;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use libc::{c_int, sockaddr, socklen_t};
use nix::errno::Errno as HostErrno;

use super::control::Control;
use crate::kernel::errno::{Errno, Result, require};

const MAX_ADDRESS_LEN: usize = size_of::<libc::sockaddr_storage>();

fn len_of(bytes: &[u8]) -> Result<socklen_t> {
    bytes.len().try_into().map_err(|_| Errno::EINVAL)
}

pub(super) fn bind(fd: BorrowedFd<'_>, address: &[u8]) -> Result<()> {
    let len = len_of(address)?;
    // SAFETY: the kernel reads `len` bytes, at any alignment.
    HostErrno::result(unsafe { libc::bind(fd.as_raw_fd(), address.as_ptr().cast(), len) })?;
    Ok(())
}

pub(super) fn connect(fd: BorrowedFd<'_>, address: &[u8]) -> Result<()> {
    let len = len_of(address)?;
    // SAFETY: the kernel reads `len` bytes, at any alignment.
    HostErrno::result(unsafe { libc::connect(fd.as_raw_fd(), address.as_ptr().cast(), len) })?;
    Ok(())
}

type AddressCall = unsafe extern "C" fn(c_int, *mut sockaddr, *mut socklen_t) -> c_int;

fn address(call: AddressCall, fd: BorrowedFd<'_>) -> Result<Vec<u8>> {
    let mut address = vec![0u8; MAX_ADDRESS_LEN];
    let mut len = len_of(&address)?;
    // SAFETY: both calls that this is used for write `len`, and no more bytes than it said.
    HostErrno::result(unsafe { call(fd.as_raw_fd(), address.as_mut_ptr().cast(), &raw mut len) })?;
    address.truncate(len as usize);
    Ok(address)
}

pub(super) fn own_address(fd: BorrowedFd<'_>) -> Result<Vec<u8>> {
    address(libc::getsockname, fd)
}

pub(super) fn peer_address(fd: BorrowedFd<'_>) -> Result<Vec<u8>> {
    address(libc::getpeername, fd)
}

fn empty_header() -> libc::msghdr {
    // SAFETY: it has only integers and pointers, which may be zero.
    unsafe { mem::zeroed() }
}

pub(super) fn send(
    fd: BorrowedFd<'_>,
    bytes: &[u8],
    name: &[u8],
    control: &[u8],
    flags: i32,
) -> Result<usize> {
    let mut vector = libc::iovec {
        iov_base: bytes.as_ptr().cast_mut().cast(),
        iov_len: bytes.len(),
    };
    let mut header = empty_header();
    (header.msg_iov, header.msg_iovlen) = (&raw mut vector, 1);
    if !name.is_empty() {
        (header.msg_name, header.msg_namelen) = (name.as_ptr().cast_mut().cast(), len_of(name)?);
    }
    (header.msg_control, header.msg_controllen) =
        (control.as_ptr().cast_mut().cast(), control.len());
    // SAFETY: the kernel only reads the three slices, within their lengths.
    let sent = unsafe {
        libc::sendmsg(
            fd.as_raw_fd(),
            &raw const header,
            flags | libc::MSG_NOSIGNAL,
        )
    };
    Ok(HostErrno::result(sent)?.unsigned_abs())
}

pub(super) struct Received {
    /// With `MSG_TRUNC`, it can be more than the buffer held.
    pub(super) len: usize,
    pub(super) name: Vec<u8>,
    /// All but those with descriptors.
    pub(super) controls: Vec<Control>,
    pub(super) descriptors: Vec<OwnedFd>,
    pub(super) flags: i32,
}

pub(super) fn receive(
    fd: BorrowedFd<'_>,
    buffer: &mut [u8],
    control_room: usize,
    flags: i32,
) -> Result<Received> {
    let (mut name, mut control) = (vec![0u8; MAX_ADDRESS_LEN], vec![0u8; control_room]);
    let mut vector = libc::iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    let mut header = empty_header();
    (header.msg_iov, header.msg_iovlen) = (&raw mut vector, 1);
    (header.msg_namelen, header.msg_name) = (len_of(&name)?, name.as_mut_ptr().cast());
    (header.msg_controllen, header.msg_control) = (control.len(), control.as_mut_ptr().cast());
    // SAFETY: the kernel writes the header, and the three buffers within their lengths.
    let len = unsafe {
        libc::recvmsg(
            fd.as_raw_fd(),
            &raw mut header,
            flags | libc::MSG_CMSG_CLOEXEC,
        )
    };
    let len = HostErrno::result(len)?.unsigned_abs();
    name.truncate(header.msg_namelen as usize);
    control.truncate(header.msg_controllen);

    let (mut controls, mut descriptors) = (Control::parse_all(&control)?, Vec::new());
    controls.retain(|control| {
        let Some(numbers) = control.descriptors() else {
            return true;
        };
        // SAFETY: the kernel has just opened each of these for us.
        descriptors.extend(numbers.map(|number| unsafe { OwnedFd::from_raw_fd(number) }));
        false
    });
    Ok(Received {
        len,
        name,
        controls,
        descriptors,
        flags: header.msg_flags & !libc::MSG_CMSG_CLOEXEC,
    })
}

/// An option whose value holds no pointer and no descriptor.
pub(super) struct PlainOption {
    level: i32,
    name: i32,
}

impl PlainOption {
    #[rustfmt::skip]
    pub(super) fn new(level: i32, name: i32) -> Result<Self> {
        use libc::*;
        let names: &[i32] = match level {
            SOL_SOCKET => &[
                SO_ACCEPTCONN, SO_BINDTODEVICE, SO_BROADCAST, SO_DOMAIN, SO_DONTROUTE, SO_ERROR,
                SO_KEEPALIVE, SO_LINGER, SO_OOBINLINE, SO_PEERCRED, SO_PRIORITY, SO_PROTOCOL,
                SO_RCVBUF, SO_RCVLOWAT, SO_REUSEADDR, SO_REUSEPORT, SO_SNDBUF, SO_SNDLOWAT,
                SO_TIMESTAMP, SO_TIMESTAMPNS, SO_TYPE,
            ],
            IPPROTO_TCP => &[
                TCP_CONGESTION, TCP_CORK, TCP_DEFER_ACCEPT, TCP_INFO, TCP_KEEPCNT, TCP_KEEPIDLE,
                TCP_KEEPINTVL, TCP_LINGER2, TCP_MAXSEG, TCP_NODELAY, TCP_NOTSENT_LOWAT,
                TCP_QUICKACK, TCP_SYNCNT, TCP_USER_TIMEOUT, TCP_WINDOW_CLAMP,
            ],
            IPPROTO_IP => &[
                IP_ADD_MEMBERSHIP, IP_BIND_ADDRESS_NO_PORT, IP_DROP_MEMBERSHIP, IP_MTU,
                IP_MTU_DISCOVER, IP_MULTICAST_IF, IP_MULTICAST_LOOP, IP_MULTICAST_TTL, IP_PKTINFO,
                IP_RECVERR, IP_TOS, IP_TTL,
            ],
            IPPROTO_IPV6 => &[
                IPV6_ADD_MEMBERSHIP, IPV6_DROP_MEMBERSHIP, IPV6_MTU, IPV6_MTU_DISCOVER,
                IPV6_MULTICAST_HOPS, IPV6_MULTICAST_IF, IPV6_MULTICAST_LOOP, IPV6_RECVERR,
                IPV6_RECVPKTINFO, IPV6_TCLASS, IPV6_UNICAST_HOPS, IPV6_V6ONLY,
            ],
            SOL_NETLINK => &[
                NETLINK_ADD_MEMBERSHIP, NETLINK_CAP_ACK, NETLINK_DROP_MEMBERSHIP, NETLINK_EXT_ACK,
                NETLINK_GET_STRICT_CHK, NETLINK_NO_ENOBUFS, NETLINK_PKTINFO,
            ],
            _ => &[],
        };
        require(names.contains(&name), Errno::ENOPROTOOPT)?;
        Ok(Self { level, name })
    }

    pub(super) fn set(self, fd: BorrowedFd<'_>, value: &[u8]) -> Result<()> {
        let (fd, len) = (fd.as_raw_fd(), len_of(value)?);
        // SAFETY: the kernel reads `len` bytes, and follows nothing in them.
        HostErrno::result(unsafe {
            libc::setsockopt(fd, self.level, self.name, value.as_ptr().cast(), len)
        })?;
        Ok(())
    }

    pub(super) fn get(self, fd: BorrowedFd<'_>, room: usize) -> Result<Vec<u8>> {
        let mut value = vec![0u8; room];
        let (fd, mut len) = (fd.as_raw_fd(), len_of(&value)?);
        // SAFETY: the kernel writes `len`, and no more bytes than it said.
        HostErrno::result(unsafe {
            libc::getsockopt(
                fd,
                self.level,
                self.name,
                value.as_mut_ptr().cast(),
                &raw mut len,
            )
        })?;
        value.truncate(len as usize);
        Ok(value)
    }
}

/// A request that reads and fills one `struct ifreq`, and follows no pointer in it.
pub(super) struct InterfaceQuestion(u64);

type InterfaceRequest = [u64; size_of::<libc::ifreq>() / size_of::<u64>()];

impl InterfaceQuestion {
    #[rustfmt::skip]
    pub(super) fn new(request: u32) -> Result<Self> {
        use libc::*;
        match request.into() {
            request @ (SIOCGIFADDR | SIOCGIFBRDADDR | SIOCGIFDSTADDR | SIOCGIFFLAGS | SIOCGIFHWADDR
            | SIOCGIFINDEX | SIOCGIFMAP | SIOCGIFMETRIC | SIOCGIFMTU | SIOCGIFNAME
            | SIOCGIFNETMASK | SIOCGIFTXQLEN) => Ok(Self(request)),
            // As a driver without ethtool support answers.
            SIOCETHTOOL => Err(Errno::EOPNOTSUPP),
            _ => Err(Errno::ENOTTY),
        }
    }

    pub(super) fn ask(
        self,
        fd: BorrowedFd<'_>,
        mut request: InterfaceRequest,
    ) -> Result<InterfaceRequest> {
        // SAFETY: the kernel touches nothing but this one structure.
        HostErrno::result(unsafe { libc::ioctl(fd.as_raw_fd(), self.0, &raw mut request) })?;
        Ok(request)
    }
}

/// `SIOCGIFCONF`: as many `struct ifreq` as fit in `room` bytes.
pub(super) fn interface_list(fd: BorrowedFd<'_>, room: usize) -> Result<Vec<u8>> {
    let mut list = vec![0u8; room];
    let mut request = libc::ifconf {
        ifc_len: len_of(&list)?.cast_signed(),
        ifc_ifcu: libc::__c_anonymous_ifc_ifcu {
            ifcu_buf: list.as_mut_ptr().cast(),
        },
    };
    // SAFETY: the kernel writes `request`, and no more of `list` than that says there is.
    HostErrno::result(unsafe { libc::ioctl(fd.as_raw_fd(), libc::SIOCGIFCONF, &raw mut request) })?;
    list.truncate(request.ifc_len.unsigned_abs() as usize);
    Ok(list)
}
