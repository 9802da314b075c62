//! All that a guest may ask of `rdma_cm`. What is not named here never reaches the host.
//!
//! Left out on purpose:
//!
//! - `QUERY`, `BIND`, `RESOLVE_ADDR`, `JOIN_MCAST` and `RESOLVE_IB_SERVICE` take InfiniBand
//!   addresses, which [`Addresses`](super::Addresses) cannot judge. librdmacm tries `BIND` first,
//!   and keeps to the IP commands if that fails.
//! - `WRITE_CM_EVENT` fills the host's kernel with events.
//! - The option `IB_PATH` points an id at any peer. librdmacm then has the kernel find the path.

use std::mem::offset_of;

use pinfork_provider::{Errno, GuestMemory};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{self, command, option, port_space, qp_type};

/// A guest's command, copied out of its memory.
pub(super) enum Command {
    CreateId(abi::CreateId),
    DestroyId(abi::AboutId),
    BindIp(abi::BindIp),
    ResolveIp(abi::ResolveIp),
    ResolveRoute(abi::ResolveRoute),
    /// With the room that the guest has for the response.
    QueryRoute(abi::AboutId, usize),
    Connect(abi::Connect),
    Listen(abi::Listen),
    Accept(abi::Accept),
    Reject(abi::Reject),
    Disconnect(abi::Disconnect),
    InitQpAttr(abi::InitQpAttr),
    /// With the room that the guest has for the response.
    GetEvent(abi::GetEvent, usize),
    SetOption(abi::SetOption),
    Notify(abi::Notify),
    JoinIpMcast(abi::JoinIpMcast),
    LeaveMcast(abi::AboutId),
    MigrateId(abi::MigrateId),
}

impl Command {
    /// The command in the guest's `write` of `len` bytes at `address`.
    #[doc(alias = "ucma_write")]
    pub(super) fn read(memory: &impl GuestMemory, address: u64, len: u64) -> Result<Self, Errno> {
        let message = Message::read(memory, address, len)?;
        Ok(match message.header.command {
            command::CREATE_ID => Self::CreateId(message.with_response(size_of::<u32>())?),
            command::DESTROY_ID => Self::DestroyId(message.with_response(size_of::<u32>())?),
            command::BIND_IP => Self::BindIp(message.body()?),
            command::RESOLVE_IP => Self::ResolveIp(message.body()?),
            command::RESOLVE_ROUTE => Self::ResolveRoute(message.body()?),
            command::QUERY_ROUTE => Self::QueryRoute(
                message.with_response(offset_of!(abi::Route, device_index))?,
                message.room().min(size_of::<abi::Route>()),
            ),
            command::CONNECT => Self::Connect(message.with_tail(offset_of!(abi::Connect, ece))?),
            command::LISTEN => Self::Listen(message.body()?),
            command::ACCEPT => Self::Accept(message.with_tail(offset_of!(abi::Accept, ece))?),
            command::REJECT => Self::Reject(message.body()?),
            command::DISCONNECT => Self::Disconnect(message.body()?),
            command::INIT_QP_ATTR => {
                Self::InitQpAttr(message.with_response(size_of::<abi::QpAttr>())?)
            }
            command::GET_EVENT => Self::GetEvent(
                message.with_response(offset_of!(abi::Event, reserved))?,
                message.room().min(size_of::<abi::Event>()),
            ),
            command::SET_OPTION => Self::SetOption(message.body()?),
            command::NOTIFY => Self::Notify(message.body()?),
            command::JOIN_IP_MCAST => Self::JoinIpMcast(message.with_response(size_of::<u32>())?),
            command::LEAVE_MCAST => Self::LeaveMcast(message.with_response(size_of::<u32>())?),
            command::MIGRATE_ID => Self::MigrateId(message.body()?),
            // Linux has never had it.
            command::GET_OPTION => return Err(Errno::ENOSYS),
            number => {
                tracing::debug!(number, "refused a command of rdma_cm");
                // What a kernel says that is too old to know the command.
                return Err(Errno::EINVAL);
            }
        })
    }
}

/// Whether an id may be made with this port space and type of queue pair.
pub(super) fn allows_id(request: &abi::CreateId) -> bool {
    match request.port_space {
        // These imply the type.
        port_space::TCP | port_space::UDP | port_space::IPOIB => true,
        port_space::IB => matches!(request.qp_type, qp_type::RC | qp_type::UC | qp_type::UD),
        _ => false,
    }
}

/// The length of an option's value, if the option may be set.
pub(super) fn option_len(request: &abi::SetOption) -> Option<usize> {
    match (request.level, request.name) {
        (option::LEVEL_ID, option::TOS | option::ACK_TIMEOUT) => Some(size_of::<u8>()),
        (option::LEVEL_ID, option::REUSEADDR | option::AFONLY) => Some(size_of::<i32>()),
        _ => None,
    }
}

/// A `write` whose header has been read.
struct Message<'a, M> {
    memory: &'a M,
    header: abi::Header,
    body_address: u64,
}

impl<'a, M: GuestMemory> Message<'a, M> {
    fn read(memory: &'a M, address: u64, len: u64) -> Result<Self, Errno> {
        let header_len = size_of::<abi::Header>() as u64;
        let body_len = len.checked_sub(header_len).ok_or(Errno::EINVAL)?;
        let mut header = abi::Header {
            command: 0,
            in_len: 0,
            out_len: 0,
        };
        memory.read(address, header.as_mut_bytes())?;
        if u64::from(header.in_len) > body_len {
            return Err(Errno::EINVAL);
        }
        Ok(Self {
            memory,
            header,
            body_address: address.checked_add(header_len).ok_or(Errno::EFAULT)?,
        })
    }

    fn room(&self) -> usize {
        self.header.out_len.into()
    }

    /// Like Linux, it reads the whole body whatever length the header gives.
    fn body<T: FromBytes + IntoBytes>(&self) -> Result<T, Errno> {
        self.prefix(size_of::<T>())
    }

    /// The body of a command whose response takes at least `len` bytes.
    fn with_response<T: FromBytes + IntoBytes>(&self, len: usize) -> Result<T, Errno> {
        if self.room() < len {
            return Err(Errno::ENOSPC);
        }
        self.body()
    }

    /// A body that older programs end at `tail`. A tail that is not all there counts as zeros.
    fn with_tail<T: FromBytes + IntoBytes>(&self, tail: usize) -> Result<T, Errno> {
        match usize::from(self.header.in_len) {
            len if len < tail => Err(Errno::EINVAL),
            len if len < size_of::<T>() => self.prefix(tail),
            _ => self.body(),
        }
    }

    fn prefix<T: FromBytes + IntoBytes>(&self, len: usize) -> Result<T, Errno> {
        let mut body = T::new_zeroed();
        let bytes = &mut body.as_mut_bytes()[..len];
        self.memory.read(self.body_address, bytes)?;
        Ok(body)
    }
}
