//! The numbers and structures of `rdma_user_cm.h`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use pinfork_provider::Errno;
use zerocopy::network_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// `RDMA_USER_CM_ABI_VERSION`.
pub(super) const ABI_VERSION: u64 = 4;

/// The default of `net.rdma_ucm.max_backlog`.
pub(super) const MAX_BACKLOG: u32 = 1024;

/// `RDMA_USER_CM_CMD_*`.
pub(super) mod command {
    pub(crate) const CREATE_ID: u32 = 0;
    pub(crate) const DESTROY_ID: u32 = 1;
    pub(crate) const BIND_IP: u32 = 2;
    pub(crate) const RESOLVE_IP: u32 = 3;
    pub(crate) const RESOLVE_ROUTE: u32 = 4;
    pub(crate) const QUERY_ROUTE: u32 = 5;
    pub(crate) const CONNECT: u32 = 6;
    pub(crate) const LISTEN: u32 = 7;
    pub(crate) const ACCEPT: u32 = 8;
    pub(crate) const REJECT: u32 = 9;
    pub(crate) const DISCONNECT: u32 = 10;
    pub(crate) const INIT_QP_ATTR: u32 = 11;
    pub(crate) const GET_EVENT: u32 = 12;
    pub(crate) const GET_OPTION: u32 = 13;
    pub(crate) const SET_OPTION: u32 = 14;
    pub(crate) const NOTIFY: u32 = 15;
    pub(crate) const JOIN_IP_MCAST: u32 = 16;
    pub(crate) const LEAVE_MCAST: u32 = 17;
    pub(crate) const MIGRATE_ID: u32 = 18;
}

/// `RDMA_CM_EVENT_*`.
pub(super) mod event {
    pub(crate) const ADDR_RESOLVED: u32 = 0;
    pub(crate) const ADDR_ERROR: u32 = 1;
    pub(crate) const ROUTE_RESOLVED: u32 = 2;
    pub(crate) const ROUTE_ERROR: u32 = 3;
    pub(crate) const CONNECT_REQUEST: u32 = 4;
    pub(crate) const MULTICAST_JOIN: u32 = 12;
    pub(crate) const MULTICAST_ERROR: u32 = 13;
}

/// `RDMA_PS_*`.
pub(super) mod port_space {
    pub(crate) const IPOIB: u16 = 0x0002;
    pub(crate) const TCP: u16 = 0x0106;
    pub(crate) const UDP: u16 = 0x0111;
    pub(crate) const IB: u16 = 0x013f;
}

/// `IB_QPT_*`.
pub(super) mod qp_type {
    pub(crate) const RC: u8 = 2;
    pub(crate) const UC: u8 = 3;
    pub(crate) const UD: u8 = 4;
}

/// `RDMA_OPTION_*`.
pub(super) mod option {
    pub(crate) const LEVEL_ID: u32 = 0;

    pub(crate) const TOS: u32 = 0;
    pub(crate) const REUSEADDR: u32 = 1;
    pub(crate) const AFONLY: u32 = 2;
    pub(crate) const ACK_TIMEOUT: u32 = 3;
}

const AF_UNSPEC: u16 = 0;
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),+ $(,)? })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
        #[repr(C)]
        pub(super) struct $name {
            $(pub(super) $field: $type),+
        }
    )+};
}

structures! {
    /// `rdma_ucm_cmd_hdr`, with which a `write` starts.
    Header { command: u32, in_len: u16, out_len: u16 }
    /// A `sockaddr_in6`, or a `sockaddr_in` whose address lies in `flow_info`.
    Address { family: u16, port: U16, flow_info: [u8; 4], ip: [u8; 16], scope: u32 }
    /// `rdma_ucm_conn_param`. Only `is_valid` matters to the proxy.
    Parameters { opaque: [u8; 271], is_valid: u8 }

    /// `rdma_ucm_create_id`.
    CreateId { uid: u64, response: u64, port_space: u16, qp_type: u8, reserved: [u8; 5] }
    /// `rdma_ucm_destroy_id`, which also leaves a group, and `rdma_ucm_query`.
    AboutId { response: u64, id: u32, reserved: u32 }
    /// `rdma_ucm_bind_ip`.
    BindIp { unused: u64, address: Address, id: u32 }
    /// `rdma_ucm_resolve_ip`.
    ResolveIp { source: Address, peer: Address, id: u32, timeout_ms: u32 }
    /// `rdma_ucm_resolve_route`.
    ResolveRoute { id: u32, timeout_ms: u32 }
    /// `rdma_ucm_connect`.
    Connect { parameters: Parameters, id: u32, reserved: u32, ece: [u32; 2] }
    /// `rdma_ucm_listen`.
    Listen { id: u32, backlog: u32 }
    /// `rdma_ucm_accept`.
    Accept { uid: u64, parameters: Parameters, id: u32, reserved: u32, ece: [u32; 2] }
    /// `rdma_ucm_reject`.
    Reject { id: u32, opaque: [u8; 260] }
    /// `rdma_ucm_disconnect`.
    Disconnect { id: u32 }
    /// `rdma_ucm_init_qp_attr`.
    InitQpAttr { response: u64, id: u32, qp_state: u32 }
    /// `rdma_ucm_get_event`.
    GetEvent { response: u64 }
    /// `rdma_ucm_set_option`.
    SetOption { value: u64, id: u32, level: u32, name: u32, len: u32 }
    /// `rdma_ucm_notify`.
    Notify { id: u32, event: u32 }
    /// `rdma_ucm_join_ip_mcast`.
    JoinIpMcast { response: u64, uid: u64, group: Address, id: u32 }
    /// `rdma_ucm_migrate_id`.
    MigrateId { response: u64, id: u32, descriptor: i32 }

    /// `rdma_ucm_query_route_resp`.
    Route {
        node_guid: [u8; 8],
        paths: [u8; 128],
        local: Address,
        peer: Address,
        path_count: u32,
        port: u8,
        reserved: [u8; 3],
        device_index: u32,
        reserved1: u32,
    }
    /// `ib_uverbs_qp_attr`.
    QpAttr { opaque: [u8; 144] }
    /// `rdma_ucm_event_resp`.
    Event {
        uid: u64,
        id: u32,
        kind: u32,
        status: i32,
        parameters: [u8; 304],
        reserved: u32,
        ece: [u32; 2],
    }
}

impl Address {
    /// Any family but the two of IP gives `EINVAL`, as on Linux.
    pub(super) fn parse(&self) -> Result<SocketAddr, Errno> {
        let port = self.port.get();
        match self.family {
            AF_INET => Ok((Ipv4Addr::from(self.flow_info), port).into()),
            AF_INET6 => {
                let ip = Ipv6Addr::from(self.ip);
                // The standard library keeps these four bytes as they lie in memory.
                let flow_info = u32::from_ne_bytes(self.flow_info);
                Ok(SocketAddrV6::new(ip, port, flow_info, self.scope).into())
            }
            _ => Err(Errno::EINVAL),
        }
    }

    /// As [`parse`](Self::parse), for an address that may be left out.
    pub(super) fn parse_optional(&self) -> Result<Option<SocketAddr>, Errno> {
        if self.family == AF_UNSPEC {
            return Ok(None);
        }
        self.parse().map(Some)
    }
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let port = U16::new(address.port());
        match address {
            SocketAddr::V4(address) => Self {
                family: AF_INET,
                port,
                flow_info: address.ip().octets(),
                ..Self::new_zeroed()
            },
            SocketAddr::V6(address) => Self {
                family: AF_INET6,
                port,
                flow_info: address.flowinfo().to_ne_bytes(),
                ip: address.ip().octets(),
                scope: address.scope_id(),
            },
        }
    }
}

impl Route {
    /// Either alone will not do: a virtual function's GUID may be 0, and so is a switch's port.
    pub(super) fn has_device(&self) -> bool {
        self.node_guid != [0; 8] || self.port != 0
    }
}
