//! The names of Linux's uverbs ABI. They are counted, as its headers' enums are, so that the
//! proxy's own numbers are held to a second reading.

/// Gives the names the numbers from `$first` on.
macro_rules! numbered {
    ($type:ty = $first:expr;) => {};
    ($type:ty = $first:expr; $name:ident $($rest:ident)*) => {
        pub const $name: $type = $first;
        numbered!($type = $name + 1; $($rest)*);
    };
}

/// Makes a module with a method's id and its attributes, which are numbered from `$first` on.
macro_rules! method {
    ($name:ident = ($object:ident, $method:ident) from $first:expr; $($attribute:ident)*) => {
        pub mod $name {
            use super::*;

            pub const METHOD: MethodId = (object::$object, method::$method);
            numbered!(u16 = $first; $($attribute)*);
        }
    };
}

/// An object, and one of its methods.
pub type MethodId = (u16, u16);

pub const VERBS_IOCTL: u32 = 0xc018_1b01;
/// Where the ids that belong to a driver start.
pub const DRIVER: u16 = 1 << 12;
numbered!(u16 = DRIVER; UHW_IN UHW_OUT AFTER_UHW);

pub const MANDATORY: u16 = 1 << 0;
pub const VALID_OUTPUT: u16 = 1 << 1;

/// The sizes of `ib_uverbs_ioctl_hdr` and `ib_uverbs_attr`.
pub const HEADER: usize = 24;
pub const ATTRIBUTE: usize = 16;

pub mod object {
    numbered!(u16 = 0; DEVICE PD COMP_CHANNEL CQ QP SRQ AH MR MW FLOW XRCD RWQ_IND_TBL WQ
        FLOW_ACTION DM COUNTERS ASYNC_EVENT);
    numbered!(u16 = super::DRIVER; DEVX DEVX_OBJ DEVX_UMEM FLOW_MATCHER DEVX_ASYNC_CMD_FD
        DEVX_ASYNC_EVENT_FD VAR PP UAR);
}

pub mod method {
    numbered!(u16 = 0; INVOKE_WRITE INFO_HANDLES QUERY_PORT GET_CONTEXT QUERY_CONTEXT
        QUERY_GID_TABLE QUERY_GID_ENTRY QUERY_PORT_SPEED);
    numbered!(u16 = 0; QUEUE_CREATE QUEUE_DESTROY);
    numbered!(u16 = 0; DM_MR_REG MR_DESTROY ADVISE_MR QUERY_MR REG_DMABUF_MR REG_MR);
    numbered!(u16 = 0; ONLY_METHOD);
    numbered!(u16 = super::DRIVER; EFA_MR_QUERY);
    numbered!(u16 = super::DRIVER; UAR_OBJ_ALLOC UAR_OBJ_DESTROY);
}

method!(invoke_write = (DEVICE, INVOKE_WRITE) from 0; CORE_IN CORE_OUT WRITE_CMD);
method!(query_port = (DEVICE, QUERY_PORT) from 0; PORT_NUM RESP);
method!(query_port_speed = (DEVICE, QUERY_PORT_SPEED) from 0; PORT_NUM RESP);
method!(get_context = (DEVICE, GET_CONTEXT) from 0; NUM_COMP_VECTORS CORE_SUPPORT FD_ARR);
method!(query_gid_table = (DEVICE, QUERY_GID_TABLE) from 0; ENTRY_SIZE FLAGS ENTRIES NUM_ENTRIES);
method!(query_gid_entry = (DEVICE, QUERY_GID_ENTRY) from 0; PORT GID_INDEX FLAGS ENTRY);
method!(create_cq = (CQ, QUEUE_CREATE) from 0; HANDLE CQE USER_HANDLE COMP_CHANNEL COMP_VECTOR FLAGS
    RESP_CQE EVENT_FD BUFFER_VA BUFFER_LENGTH BUFFER_FD BUFFER_OFFSET BUF_UMEM);
method!(create_qp = (QP, QUEUE_CREATE) from 0; HANDLE XRCD PD SRQ SEND_CQ RECV_CQ IND_TABLE
    USER_HANDLE CAP TYPE FLAGS SOURCE_QPN EVENT_FD RESP_CAP RESP_QP_NUM BUF_UMEM);
method!(create_srq = (SRQ, QUEUE_CREATE) from 0; HANDLE PD XRCD CQ USER_HANDLE MAX_WR MAX_SGE LIMIT
    MAX_NUM_TAGS TYPE EVENT_FD RESP_MAX_WR RESP_MAX_SGE RESP_SRQ_NUM);
method!(reg_dmabuf_mr = (MR, REG_DMABUF_MR) from 0; HANDLE PD OFFSET LENGTH IOVA FD ACCESS_FLAGS
    LKEY RKEY);
method!(reg_mr = (MR, REG_MR) from 0; HANDLE PD DMA_HANDLE IOVA ADDR LENGTH ACCESS_FLAGS FD
    FD_OFFSET LKEY RKEY);
method!(destroy_cq = (CQ, QUEUE_DESTROY) from 0; HANDLE RESP);
method!(destroy_qp = (QP, QUEUE_DESTROY) from 0; HANDLE RESP);
method!(destroy_srq = (SRQ, QUEUE_DESTROY) from 0; HANDLE RESP);
method!(destroy_mr = (MR, MR_DESTROY) from 0; HANDLE);
method!(destroy_pd = (PD, ONLY_METHOD) from 0; HANDLE);
method!(destroy_ah = (AH, ONLY_METHOD) from 0; HANDLE);
method!(destroy_mw = (MW, ONLY_METHOD) from 0; HANDLE);
method!(alloc_async_event = (ASYNC_EVENT, ONLY_METHOD) from 0; FD_HANDLE);
method!(efa_query_mr = (MR, EFA_MR_QUERY) from DRIVER; HANDLE VALIDITY RECV_IC_ID READ_IC_ID
    RDMA_RECV_IC_ID);
method!(alloc_uar = (UAR, UAR_OBJ_ALLOC) from DRIVER; HANDLE TYPE MMAP_OFFSET MMAP_LENGTH PAGE_ID);
method!(destroy_uar = (UAR, UAR_OBJ_DESTROY) from DRIVER; HANDLE);
numbered!(u16 = AFTER_UHW; MLX5_CQ_UAR_INDEX MLX5_CQ_DBR_BUF_UMEM);

/// The commands of `ib_user_verbs.h`.
pub mod cmd {
    numbered!(u32 = 0; GET_CONTEXT QUERY_DEVICE QUERY_PORT ALLOC_PD DEALLOC_PD CREATE_AH MODIFY_AH
        QUERY_AH DESTROY_AH REG_MR REG_SMR REREG_MR QUERY_MR DEREG_MR ALLOC_MW BIND_MW DEALLOC_MW
        CREATE_COMP_CHANNEL CREATE_CQ RESIZE_CQ DESTROY_CQ POLL_CQ PEEK_CQ REQ_NOTIFY_CQ CREATE_QP
        QUERY_QP MODIFY_QP DESTROY_QP POST_SEND POST_RECV ATTACH_MCAST DETACH_MCAST CREATE_SRQ
        MODIFY_SRQ QUERY_SRQ DESTROY_SRQ POST_SRQ_RECV OPEN_XRCD CLOSE_XRCD CREATE_XSRQ OPEN_QP);

    pub const EXTENDED: u32 = 1 << 31;
    const THRESHOLD: u32 = 50;
    pub const EX_QUERY_DEVICE: u32 = EXTENDED | QUERY_DEVICE;
    pub const EX_CREATE_CQ: u32 = EXTENDED | CREATE_CQ;
    pub const EX_CREATE_QP: u32 = EXTENDED | CREATE_QP;
    pub const EX_MODIFY_QP: u32 = EXTENDED | MODIFY_QP;
    numbered!(u32 = EXTENDED | THRESHOLD; EX_CREATE_FLOW EX_DESTROY_FLOW EX_CREATE_WQ EX_MODIFY_WQ
        EX_DESTROY_WQ EX_CREATE_RWQ_IND_TBL EX_DESTROY_RWQ_IND_TBL EX_MODIFY_CQ);

    /// The sizes of the request and of the response, of each command that is known to be safe.
    pub fn sizes(command: u32) -> Option<(usize, usize)> {
        Some(match command {
            GET_CONTEXT => (8, 8),
            QUERY_DEVICE => (8, 176),
            QUERY_PORT => (16, 40),
            ALLOC_PD | CREATE_COMP_CHANNEL => (8, 4),
            DEALLOC_PD | DESTROY_AH | DEREG_MR | DEALLOC_MW => (4, 0),
            CREATE_AH => (56, 4),
            REG_MR => (40, 12),
            REREG_MR => (48, 8),
            ALLOC_MW | RESIZE_CQ | DESTROY_CQ => (16, 8),
            CREATE_CQ => (32, 8),
            REQ_NOTIFY_CQ => (8, 0),
            CREATE_QP => (56, 32),
            QUERY_QP => (16, 128),
            MODIFY_QP => (112, 0),
            DESTROY_QP | DESTROY_SRQ => (16, 4),
            POST_SEND => (24, 4),
            ATTACH_MCAST | DETACH_MCAST => (24, 0),
            CREATE_SRQ => (32, 16),
            MODIFY_SRQ | EX_MODIFY_CQ => (16, 0),
            QUERY_SRQ => (16, 16),
            CREATE_XSRQ => (48, 16),
            EX_QUERY_DEVICE => (8, 304),
            EX_CREATE_CQ => (32, 16),
            EX_CREATE_QP => (64, 40),
            EX_MODIFY_QP => (120, 8),
            _ => return None,
        })
    }
}

pub mod access {
    pub const LOCAL_WRITE: u32 = 1 << 0;
    pub const REMOTE_WRITE: u32 = 1 << 1;
    pub const REMOTE_READ: u32 = 1 << 2;
    pub const REMOTE_ATOMIC: u32 = 1 << 3;
    pub const MW_BIND: u32 = 1 << 4;
    pub const ON_DEMAND: u32 = 1 << 6;
    pub const UNKNOWN: u32 = 1 << 15;
}

pub mod rereg {
    pub const TRANSLATION: u32 = 1 << 0;
    pub const PD: u32 = 1 << 1;
    pub const ACCESS: u32 = 1 << 2;
}

pub mod qp_type {
    numbered!(u8 = 0; SMI GSI RC UC UD);
    numbered!(u8 = 8; RAW_PACKET XRC_INI XRC_TGT);
    pub const DRIVER: u8 = 0xff;
}

numbered!(u32 = 0; BASIC_SRQ XRC_SRQ TAG_MATCHING_SRQ);
pub const SRQ_MAX_WR: u32 = 1 << 0;
pub const SRQ_LIMIT: u32 = 1 << 1;
pub const QP_QKEY: u32 = 1 << 6;
pub const CONTROLLED_QKEY: u32 = 1 << 31;
pub const CREATE_SOURCE_QPN: u32 = 1 << 10;
pub const MLX5_DEVX: u32 = 1 << 0;
pub const MLX5_DCT: u32 = 1 << 4;
pub const MLX5_DCI: u32 = 1 << 5;
