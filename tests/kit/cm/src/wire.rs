//! The numbers and layouts of `rdma_user_cm.h`.

use std::net::{IpAddr, SocketAddr};

pub const CREATE_ID: u32 = 0;
pub const DESTROY_ID: u32 = 1;
pub const BIND_IP: u32 = 2;
pub const RESOLVE_IP: u32 = 3;
pub const RESOLVE_ROUTE: u32 = 4;
pub const QUERY_ROUTE: u32 = 5;
pub const CONNECT: u32 = 6;
pub const LISTEN: u32 = 7;
pub const ACCEPT: u32 = 8;
pub const REJECT: u32 = 9;
pub const DISCONNECT: u32 = 10;
pub const INIT_QP_ATTR: u32 = 11;
pub const GET_EVENT: u32 = 12;
pub const GET_OPTION: u32 = 13;
pub const SET_OPTION: u32 = 14;
pub const NOTIFY: u32 = 15;
pub const JOIN_IP_MCAST: u32 = 16;
pub const LEAVE_MCAST: u32 = 17;
pub const MIGRATE_ID: u32 = 18;

pub const ADDR_RESOLVED: u32 = 0;
pub const ADDR_ERROR: u32 = 1;
pub const ROUTE_RESOLVED: u32 = 2;
pub const CONNECT_REQUEST: u32 = 4;
pub const ESTABLISHED: u32 = 9;
pub const DEVICE_REMOVAL: u32 = 11;
pub const MULTICAST_JOIN: u32 = 12;

pub const PORT_SPACE_TCP: u16 = 0x106;
pub const MAX_BACKLOG: u32 = 1024;

/// `rdma_ucm_query_route_resp`.
pub mod route {
    pub const LEN: usize = 208;
    pub const LOCAL: usize = 136;
    pub const PEER: usize = 164;
    pub const PORT: usize = 196;
    pub const DEVICE_INDEX: usize = 200;
}

/// `rdma_ucm_event_resp`, which starts with the user id.
pub mod event {
    pub const LEN: usize = 336;
    pub const ID: usize = 8;
    pub const KIND: usize = 12;
    pub const STATUS: usize = 16;
    /// A byte of the private data, which only the mock uses so.
    pub const IS_OF_HIDDEN_DEVICE: usize = 28;
}

/// A command's sizes, and the offsets of its fields.
#[derive(Clone, Copy)]
pub struct Layout {
    pub len: usize,
    pub id: Option<usize>,
    pub uid: Option<usize>,
    pub pointer: Option<usize>,
    pub response_len: usize,
    /// The local address, the peer or the group.
    pub address: Option<usize>,
}

// The offsets of fields that only one command has.
pub const BACKLOG: usize = 4;
pub const PORT_SPACE: usize = 16;
/// `conn_param.valid` in `ACCEPT`.
pub const HAS_PARAMETERS: usize = 279;
pub const OPTION_LEVEL: usize = 12;
pub const OPTION_NAME: usize = 16;
pub const OPTION_LEN: usize = 20;
pub const MIGRATE_FROM: usize = 12;

/// The layout of each command that takes IP addresses or none.
pub fn layout(command: u32) -> Option<Layout> {
    let plain = |len, id| Layout {
        len,
        id: Some(id),
        uid: None,
        pointer: None,
        response_len: 0,
        address: None,
    };
    let asking = |response_len| Layout {
        pointer: Some(0),
        response_len,
        ..plain(16, 8)
    };
    Some(match command {
        CREATE_ID => Layout {
            len: 24,
            id: None,
            uid: Some(0),
            pointer: Some(8),
            ..asking(4)
        },
        DESTROY_ID | LEAVE_MCAST | MIGRATE_ID => asking(4),
        BIND_IP => Layout {
            address: Some(8),
            ..plain(40, 36)
        },
        RESOLVE_IP => Layout {
            address: Some(28),
            ..plain(64, 56)
        },
        RESOLVE_ROUTE | LISTEN | NOTIFY => plain(8, 0),
        QUERY_ROUTE => asking(route::LEN),
        CONNECT => plain(288, 272),
        ACCEPT => Layout {
            uid: Some(0),
            ..plain(296, 280)
        },
        REJECT => plain(264, 0),
        DISCONNECT => plain(4, 0),
        INIT_QP_ATTR => asking(144),
        GET_EVENT => Layout {
            len: 8,
            id: None,
            ..asking(event::LEN)
        },
        SET_OPTION => Layout {
            len: 24,
            ..asking(0)
        },
        JOIN_IP_MCAST => Layout {
            len: 48,
            id: Some(44),
            uid: Some(8),
            address: Some(16),
            ..asking(4)
        },
        _ => return None,
    })
}

const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;

pub fn get<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    bytes[offset..][..N].try_into().unwrap()
}

pub fn get_u32(bytes: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(get(bytes, offset))
}

pub fn get_u64(bytes: &[u8], offset: usize) -> u64 {
    u64::from_ne_bytes(get(bytes, offset))
}

pub fn put(bytes: &mut [u8], offset: usize, value: &[u8]) {
    bytes[offset..][..value.len()].copy_from_slice(value);
}

pub fn get_address(bytes: &[u8], offset: usize) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(get(bytes, offset + 2));
    match u16::from_ne_bytes(get(bytes, offset)) {
        AF_INET => Some((get::<4>(bytes, offset + 4), port).into()),
        AF_INET6 => Some((get::<16>(bytes, offset + 8), port).into()),
        _ => None,
    }
}

pub fn put_address(bytes: &mut [u8], offset: usize, address: SocketAddr) {
    put(bytes, offset + 2, &address.port().to_be_bytes());
    match address.ip() {
        IpAddr::V4(ip) => {
            put(bytes, offset, &AF_INET.to_ne_bytes());
            put(bytes, offset + 4, &ip.octets());
        }
        IpAddr::V6(ip) => {
            put(bytes, offset, &AF_INET6.to_ne_bytes());
            put(bytes, offset + 8, &ip.octets());
        }
    }
}
