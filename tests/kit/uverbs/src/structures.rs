//! The structures of Linux's headers, as a guest fills them and the mock driver reads them.

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The structure at the start of `bytes`, whose missing end counts as zeros.
pub fn parse<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    let len = bytes.len().min(size_of::<T>());
    value.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
    value
}

/// For the fields that a test does not care about.
pub fn zeros<T: FromZeros>() -> T {
    T::new_zeroed()
}

macro_rules! structures {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),*
        }
    )*};
}

structures! {
    /// `ib_uverbs_ioctl_hdr`.
    Header {
        length: u16, object: u16, method: u16, count: u16, reserved1: u64, driver: u32,
        reserved2: u32,
    }
    /// `ib_uverbs_attr`.
    Attribute { id: u16, len: u16, flags: u16, reserved: u16, data: u64 }
    /// `ib_uverbs_reg_mr`.
    RegMr { response: u64, start: u64, length: u64, iova: u64, pd: u32, access: u32 }
    /// `ib_uverbs_rereg_mr`.
    ReregMr {
        response: u64, mr: u32, flags: u32, start: u64, length: u64, iova: u64, pd: u32,
        access: u32,
    }
    /// `ib_uverbs_create_cq`.
    CreateCq { response: u64, user_handle: u64, cqe: u32, vector: u32, channel: i32, reserved: u32 }
    /// `ib_uverbs_ex_create_cq`.
    ExCreateCq { user_handle: u64, cqe: u32, vector: u32, channel: i32, rest: [u32; 3] }
    /// `ib_uverbs_resize_cq`.
    ResizeCq { response: u64, cq: u32, cqe: u32 }
    /// `ib_uverbs_qp_cap`.
    Capacity { send_wr: u32, recv_wr: u32, send_sge: u32, recv_sge: u32, inline: u32 }
    /// `ib_uverbs_ex_create_qp`. The plain command has a pointer, and then all before `comp_mask`.
    ExCreateQp {
        user_handle: u64, handles: [u32; 4], capacity: Capacity, sq_sig_all: u8, kind: u8,
        is_srq: u8, reserved: u8, comp_mask: u32, create_flags: u32, ind_table: u32,
        source_qpn: u32,
    }
    /// `ib_uverbs_modify_qp`.
    ModifyQp { paths: [u64; 8], qp: u32, attr_mask: u32, qkey: u32, rest: [u32; 9] }
    /// `ib_uverbs_attach_mcast`.
    Membership { gid: [u8; 16], qp: u32, mlid: u16, reserved: u16 }
    /// `ib_uverbs_create_srq`.
    CreateSrq { response: u64, user_handle: u64, pd: u32, max_wr: u32, max_sge: u32, limit: u32 }
    /// `ib_uverbs_create_xsrq`.
    CreateXsrq {
        response: u64, user_handle: u64, kind: u32, pd: u32, max_wr: u32, max_sge: u32,
        rest: [u32; 4],
    }
    /// `ib_uverbs_modify_srq`.
    ModifySrq { srq: u32, attr_mask: u32, max_wr: u32, limit: u32 }
    /// `ib_uverbs_post_send`.
    PostSend { response: u64, qp: u32, wr_count: u32, sge_count: u32, wqe_size: u32 }
    /// `efa_ibv_create_cq`.
    EfaCq { comp_mask: u32, entry_size: u32, sub_cqs: u16, flags: u8, reserved: [u8; 5] }
    /// `efa_ibv_create_qp`.
    EfaQp {
        comp_mask: u32, rq_ring_size: u32, sq_ring_size: u32, kind: u32, flags: u16, sl: u8,
        reserved: [u8; 5],
    }
    /// `mlx5_ib_alloc_ucontext_req_v2`.
    Mlx5Context {
        bfregs: [u32; 2], flags: u32, comp_mask: u32, cqe_version: u8, reserved: [u8; 7],
        lib_caps: u64,
    }
    /// `mlx5_ib_create_cq`.
    Mlx5Cq { buffer: u64, doorbell: u64, cqe_size: u32, options: [u16; 3], reserved: [u8; 6] }
    /// `mlx5_ib_resize_cq`.
    Mlx5Resize { buffer: u64, cqe_size: u16, reserved: [u8; 6] }
    /// `mlx5_ib_create_qp`.
    Mlx5Qp {
        buffer: u64, doorbell: u64, sq_count: u32, rq_count: u32, rq_shift: u32, flags: u32,
        indices: [u32; 2], sq_buffer_or_key: u64, options: [u16; 3], reserved: u16,
    }
    /// `mlx5_ib_create_srq`.
    Mlx5Srq { buffer: u64, doorbell: u64, flags: u32, reserved0: u32, uidx: u32, reserved1: u32 }
}
