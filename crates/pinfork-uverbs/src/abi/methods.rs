//! The objects, methods and attributes of `ib_user_ioctl_cmds.h`, as far as the proxy serves them.
//!
//! A module has one method, and its attributes without their prefix: `create_cq::CQE` is
//! `UVERBS_ATTR_CREATE_CQ_CQE`.

/// Which method of which object an ioctl calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MethodId {
    pub(crate) object: u16,
    pub(crate) method: u16,
}

/// `enum uverbs_default_objects`.
pub(crate) mod object {
    pub(crate) const DEVICE: u16 = 0;
    pub(crate) const PD: u16 = 1;
    pub(crate) const CQ: u16 = 3;
    pub(crate) const QP: u16 = 4;
    pub(crate) const SRQ: u16 = 5;
    pub(crate) const AH: u16 = 6;
    pub(crate) const MR: u16 = 7;
    pub(crate) const MW: u16 = 8;
    pub(crate) const ASYNC_EVENT: u16 = 16;
}

/// Makes a module for each `name = (object, method) { ATTRIBUTE = id }`.
macro_rules! methods {
    ($($name:ident = ($object:expr, $method:expr) { $($attribute:ident = $id:expr),* $(,)? })*) => {$(
        pub(crate) mod $name {
            use super::*;

            pub(crate) const METHOD: $crate::abi::methods::MethodId =
                $crate::abi::methods::MethodId { object: $object, method: $method };
            $(pub(crate) const $attribute: u16 = $id;)*
        }
    )*};
}
pub(crate) use methods;

methods! {
    invoke_write = (object::DEVICE, 0) { CORE_IN = 0, CORE_OUT = 1, WRITE_CMD = 2 }
    query_port = (object::DEVICE, 2) { PORT_NUM = 0, RESP = 1 }
    get_context = (object::DEVICE, 3) { NUM_COMP_VECTORS = 0, CORE_SUPPORT = 1 }
    query_gid_table = (object::DEVICE, 5) {
        ENTRY_SIZE = 0,
        FLAGS = 1,
        RESP_ENTRIES = 2,
        RESP_NUM_ENTRIES = 3,
    }
    query_gid_entry = (object::DEVICE, 6) { PORT = 0, GID_INDEX = 1, FLAGS = 2, RESP_ENTRY = 3 }
    query_port_speed = (object::DEVICE, 7) { PORT_NUM = 0, RESP = 1 }

    destroy_pd = (object::PD, 0) { HANDLE = 0 }

    create_cq = (object::CQ, 0) {
        HANDLE = 0,
        CQE = 1,
        USER_HANDLE = 2,
        COMP_CHANNEL = 3,
        COMP_VECTOR = 4,
        FLAGS = 5,
        RESP_CQE = 6,
        EVENT_FD = 7,
    }
    destroy_cq = (object::CQ, 1) { HANDLE = 0, RESP = 1 }

    create_qp = (object::QP, 0) {
        HANDLE = 0,
        XRCD_HANDLE = 1,
        PD_HANDLE = 2,
        SRQ_HANDLE = 3,
        SEND_CQ_HANDLE = 4,
        RECV_CQ_HANDLE = 5,
        IND_TABLE_HANDLE = 6,
        USER_HANDLE = 7,
        CAP = 8,
        TYPE = 9,
        FLAGS = 10,
        SOURCE_QPN = 11,
        EVENT_FD = 12,
        RESP_CAP = 13,
        RESP_QP_NUM = 14,
    }
    destroy_qp = (object::QP, 1) { HANDLE = 0, RESP = 1 }

    create_srq = (object::SRQ, 0) {
        HANDLE = 0,
        PD_HANDLE = 1,
        XRCD_HANDLE = 2,
        CQ_HANDLE = 3,
        USER_HANDLE = 4,
        MAX_WR = 5,
        MAX_SGE = 6,
        LIMIT = 7,
        MAX_NUM_TAGS = 8,
        TYPE = 9,
        EVENT_FD = 10,
        RESP_MAX_WR = 11,
        RESP_MAX_SGE = 12,
        RESP_SRQ_NUM = 13,
    }
    destroy_srq = (object::SRQ, 1) { HANDLE = 0, RESP = 1 }

    destroy_ah = (object::AH, 0) { HANDLE = 0 }

    destroy_mr = (object::MR, 1) { HANDLE = 0 }
    reg_dmabuf_mr = (object::MR, 4) {
        HANDLE = 0,
        PD_HANDLE = 1,
        OFFSET = 2,
        LENGTH = 3,
        IOVA = 4,
        FD = 5,
        ACCESS_FLAGS = 6,
        RESP_LKEY = 7,
        RESP_RKEY = 8,
    }
    reg_mr = (object::MR, 5) {
        HANDLE = 0,
        PD_HANDLE = 1,
        IOVA = 3,
        ADDR = 4,
        LENGTH = 5,
        ACCESS_FLAGS = 6,
        FD = 7,
        FD_OFFSET = 8,
        RESP_LKEY = 9,
        RESP_RKEY = 10,
    }

    destroy_mw = (object::MW, 0) { HANDLE = 0 }

    alloc_async_event = (object::ASYNC_EVENT, 0) { FD_HANDLE = 0 }
}
