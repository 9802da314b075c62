//! The structures of `ib_user_verbs.h` that the proxy looks into. It copies the others unread.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `ib_uverbs_get_context_resp`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct GetContextResponse {
    pub(crate) async_fd: i32,
    pub(crate) num_comp_vectors: u32,
}

/// `ib_uverbs_ex_query_device_resp`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct ExQueryDeviceResponse {
    pub(crate) base: [u8; 176],
    pub(crate) comp_mask: u32,
    pub(crate) response_length: u32,
    pub(crate) odp_caps: [u8; 24],
    pub(crate) timestamp_mask: u64,
    pub(crate) hca_core_clock: u64,
    pub(crate) device_cap_flags_ex: u64,
    pub(crate) rss_caps: [u8; 16],
    pub(crate) max_wq_type_rq: u32,
    pub(crate) raw_packet_caps: u32,
    pub(crate) tm_caps: [u8; 24],
    pub(crate) cq_moderation_caps: [u8; 8],
    pub(crate) max_dm_size: u64,
    pub(crate) xrc_odp_caps: u32,
    pub(crate) reserved: u32,
}

/// `ib_uverbs_reg_mr`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct RegMr {
    pub(crate) response: u64,
    pub(crate) start: u64,
    pub(crate) length: u64,
    pub(crate) iova: u64,
    pub(crate) pd: u32,
    pub(crate) access: u32,
}

/// `ib_uverbs_rereg_mr`.
#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct ReregMr {
    pub(crate) response: u64,
    pub(crate) mr: u32,
    pub(crate) flags: u32,
    pub(crate) start: u64,
    pub(crate) length: u64,
    pub(crate) iova: u64,
    pub(crate) pd: u32,
    pub(crate) access: u32,
}

/// `ib_uverbs_create_cq`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct CreateCq {
    pub(crate) response: u64,
    pub(crate) user_handle: u64,
    pub(crate) cqe: u32,
    pub(crate) comp_vector: u32,
    pub(crate) comp_channel: i32,
    pub(crate) reserved: u32,
}

/// `ib_uverbs_ex_create_cq`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct ExCreateCq {
    pub(crate) user_handle: u64,
    pub(crate) cqe: u32,
    pub(crate) comp_vector: u32,
    pub(crate) comp_channel: i32,
    pub(crate) comp_mask: u32,
    pub(crate) flags: u32,
    pub(crate) reserved: u32,
}

/// `ib_uverbs_resize_cq`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct ResizeCq {
    pub(crate) response: u64,
    pub(crate) cq: u32,
    pub(crate) cqe: u32,
}

/// `ib_uverbs_qp_cap`.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct QpCapacity {
    pub(crate) max_send_wr: u32,
    pub(crate) max_recv_wr: u32,
    pub(crate) max_send_sge: u32,
    pub(crate) max_recv_sge: u32,
    pub(crate) max_inline_data: u32,
}

/// What the two commands that create a queue pair have in common.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct NewQp {
    pub(crate) user_handle: u64,
    pub(crate) pd: u32,
    pub(crate) send_cq: u32,
    pub(crate) recv_cq: u32,
    pub(crate) srq: u32,
    pub(crate) capacity: QpCapacity,
    pub(crate) sq_sig_all: u8,
    pub(crate) qp_type: u8,
    pub(crate) is_srq: u8,
    pub(crate) reserved: u8,
}

/// `ib_uverbs_create_qp`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct CreateQp {
    pub(crate) response: u64,
    pub(crate) qp: NewQp,
}

/// `ib_uverbs_ex_create_qp`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct ExCreateQp {
    pub(crate) qp: NewQp,
    pub(crate) comp_mask: u32,
    pub(crate) create_flags: u32,
    pub(crate) rwq_ind_table: u32,
    pub(crate) source_qpn: u32,
}

/// `ib_uverbs_modify_qp`, with which the extended command starts too.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct ModifyQp {
    pub(crate) dest: [u8; 32],
    pub(crate) alt_dest: [u8; 32],
    pub(crate) qp: u32,
    pub(crate) attr_mask: u32,
    pub(crate) qkey: u32,
    pub(crate) rest: [u8; 36],
}

/// `ib_uverbs_attach_mcast` and `ib_uverbs_detach_mcast`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Membership {
    pub(crate) gid: [u8; 16],
    pub(crate) qp: u32,
    pub(crate) mlid: u16,
    pub(crate) reserved: u16,
}

/// `ib_uverbs_create_srq`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct CreateSrq {
    pub(crate) response: u64,
    pub(crate) user_handle: u64,
    pub(crate) pd: u32,
    pub(crate) max_wr: u32,
    pub(crate) max_sge: u32,
    pub(crate) srq_limit: u32,
}

/// `ib_uverbs_create_xsrq`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct CreateXsrq {
    pub(crate) response: u64,
    pub(crate) user_handle: u64,
    pub(crate) srq_type: u32,
    pub(crate) pd: u32,
    pub(crate) max_wr: u32,
    pub(crate) max_sge: u32,
    pub(crate) srq_limit: u32,
    pub(crate) max_num_tags: u32,
    pub(crate) xrcd: u32,
    pub(crate) cq: u32,
}

/// `ib_uverbs_modify_srq`.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct ModifySrq {
    pub(crate) srq: u32,
    pub(crate) attr_mask: u32,
    pub(crate) max_wr: u32,
    pub(crate) srq_limit: u32,
}

/// `ib_uverbs_post_send`, without the work requests that may follow.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct PostSend {
    pub(crate) response: u64,
    pub(crate) qp: u32,
    pub(crate) wr_count: u32,
    pub(crate) sge_count: u32,
    pub(crate) wqe_size: u32,
}

/// `enum ib_uverbs_qp_type`.
pub(crate) mod qp_type {
    pub(crate) const RC: u64 = 2;
    pub(crate) const UC: u64 = 3;
    pub(crate) const UD: u64 = 4;
    pub(crate) const RAW_PACKET: u64 = 8;
    pub(crate) const XRC_INI: u64 = 9;
    pub(crate) const XRC_TGT: u64 = 10;
    pub(crate) const DRIVER: u64 = 0xff;
}
