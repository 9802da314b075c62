//! As much of `<infiniband/verbs.h>` as a loopback queue pair needs. rdma-core keeps it stable.
//!
//! A structure that libibverbs allocates is declared only up to the last field that we read.

use std::ffi::{c_char, c_int, c_uint, c_void};

pub(super) const ACCESS_LOCAL_WRITE: c_uint = 1;
pub(super) const ACCESS_REMOTE_WRITE: c_uint = 2;
pub(super) const ACCESS_REMOTE_READ: c_uint = 4;
pub(super) const LINK_LAYER_ETHERNET: u8 = 2;
pub(super) const PORT_ACTIVE: c_uint = 4;
pub(super) const QPF_GRH_REQUIRED: u8 = 1;
const QPS_INIT: c_uint = 1;
const QPS_RTR: c_uint = 2;
const QPS_RTS: c_uint = 3;
pub(super) const QPT_RC: c_uint = 2;
pub(super) const QPT_UD: c_uint = 4;
pub(super) const SEND_SIGNALED: c_uint = 2;
pub(super) const WC_SUCCESS: c_uint = 0;
pub(super) const WR_RDMA_WRITE: c_uint = 0;
pub(super) const WR_SEND: c_uint = 2;
pub(super) const WR_RDMA_READ: c_uint = 4;

const QP_STATE: c_int = 1 << 0;
const QP_ACCESS_FLAGS: c_int = 1 << 3;
const QP_PKEY_INDEX: c_int = 1 << 4;
const QP_PORT: c_int = 1 << 5;
const QP_QKEY: c_int = 1 << 6;
const QP_AV: c_int = 1 << 7;
const QP_PATH_MTU: c_int = 1 << 8;
const QP_TIMEOUT: c_int = 1 << 9;
const QP_RETRY_CNT: c_int = 1 << 10;
const QP_RNR_RETRY: c_int = 1 << 11;
const QP_RQ_PSN: c_int = 1 << 12;
const QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
const QP_MIN_RNR_TIMER: c_int = 1 << 15;
const QP_SQ_PSN: c_int = 1 << 16;
const QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
const QP_DEST_QPN: c_int = 1 << 20;

/// The states that a reliable queue pair goes through, and the attributes that each takes.
pub(super) const RC_STATES: [(c_uint, c_int); 3] = [
    (
        QPS_INIT,
        QP_STATE | QP_ACCESS_FLAGS | QP_PKEY_INDEX | QP_PORT,
    ),
    (
        QPS_RTR,
        QP_STATE
            | QP_AV
            | QP_PATH_MTU
            | QP_RQ_PSN
            | QP_MIN_RNR_TIMER
            | QP_MAX_DEST_RD_ATOMIC
            | QP_DEST_QPN,
    ),
    (
        QPS_RTS,
        QP_STATE | QP_TIMEOUT | QP_RETRY_CNT | QP_RNR_RETRY | QP_MAX_QP_RD_ATOMIC | QP_SQ_PSN,
    ),
];
/// The same for datagrams.
pub(super) const UD_STATES: [(c_uint, c_int); 3] = [
    (QPS_INIT, QP_STATE | QP_PKEY_INDEX | QP_PORT | QP_QKEY),
    (QPS_RTR, QP_STATE),
    (QPS_RTS, QP_STATE | QP_SQ_PSN),
];

/// `ibv_device`, `ibv_pd`, `ibv_cq` or `ibv_ah`, which we only pass along.
pub(super) type Opaque = c_void;

/// `ibv_poll_cq`, `ibv_post_send` and `ibv_post_recv` are inline, and call through this table.
#[repr(C)]
pub(super) struct Context {
    _before: [usize; 12],
    pub(super) poll_cq: unsafe extern "C" fn(*mut Opaque, c_int, *mut Wc) -> c_int,
    _between: [usize; 13],
    pub(super) post_send: unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int,
    pub(super) post_recv: unsafe extern "C" fn(*mut Qp, *mut RecvWr, *mut *mut RecvWr) -> c_int,
}

#[repr(C)]
pub(super) struct Mr {
    _before: [usize; 4],
    _handle: u32,
    pub(super) lkey: u32,
    pub(super) rkey: u32,
}

#[repr(C)]
pub(super) struct Qp {
    _before: [usize; 6],
    _handle: u32,
    pub(super) qp_num: u32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct PortAttr {
    pub(super) state: c_uint,
    _max_mtu: c_uint,
    pub(super) active_mtu: c_uint,
    pub(super) gid_tbl_len: c_int,
    _counters: [u32; 4],
    _pkey_tbl_len: u16,
    pub(super) lid: u16,
    _link: [u8; 10],
    pub(super) link_layer: u8,
    pub(super) flags: u8,
    /// Room for the fields that later releases have added.
    _after: [u32; 8],
}

#[derive(Clone, Copy, Default, PartialEq)]
#[repr(C)]
pub(super) struct Gid(pub(super) [u64; 2]);

#[derive(Default)]
#[repr(C)]
pub(super) struct QpCap {
    pub(super) max_send_wr: u32,
    pub(super) max_recv_wr: u32,
    pub(super) max_send_sge: u32,
    pub(super) max_recv_sge: u32,
    pub(super) max_inline_data: u32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct QpInitAttr {
    pub(super) qp_context: *mut c_void,
    pub(super) send_cq: *mut Opaque,
    pub(super) recv_cq: *mut Opaque,
    pub(super) srq: *mut c_void,
    pub(super) cap: QpCap,
    pub(super) qp_type: c_uint,
    pub(super) sq_sig_all: c_int,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct GlobalRoute {
    pub(super) dgid: Gid,
    pub(super) flow_label: u32,
    pub(super) sgid_index: u8,
    pub(super) hop_limit: u8,
    pub(super) traffic_class: u8,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct AhAttr {
    pub(super) grh: GlobalRoute,
    pub(super) dlid: u16,
    pub(super) sl: u8,
    pub(super) src_path_bits: u8,
    pub(super) static_rate: u8,
    pub(super) is_global: u8,
    pub(super) port_num: u8,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct QpAttr {
    pub(super) qp_state: c_uint,
    pub(super) cur_qp_state: c_uint,
    pub(super) path_mtu: c_uint,
    pub(super) path_mig_state: c_uint,
    pub(super) qkey: u32,
    pub(super) rq_psn: u32,
    pub(super) sq_psn: u32,
    pub(super) dest_qp_num: u32,
    pub(super) qp_access_flags: c_uint,
    pub(super) cap: QpCap,
    pub(super) ah_attr: AhAttr,
    pub(super) alt_ah_attr: AhAttr,
    pub(super) pkey_index: u16,
    pub(super) alt_pkey_index: u16,
    pub(super) en_sqd_async_notify: u8,
    pub(super) sq_draining: u8,
    pub(super) max_rd_atomic: u8,
    pub(super) max_dest_rd_atomic: u8,
    pub(super) min_rnr_timer: u8,
    pub(super) port_num: u8,
    pub(super) timeout: u8,
    pub(super) retry_cnt: u8,
    pub(super) rnr_retry: u8,
    pub(super) alt_port_num: u8,
    pub(super) alt_timeout: u8,
    pub(super) rate_limit: u32,
}

#[repr(C)]
pub(super) struct Sge {
    pub(super) addr: u64,
    pub(super) length: u32,
    pub(super) lkey: u32,
}

#[repr(C)]
pub(super) struct RecvWr {
    pub(super) wr_id: u64,
    pub(super) next: *mut Self,
    pub(super) sg_list: *mut Sge,
    pub(super) num_sge: c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct RemoteMemory {
    pub(super) remote_addr: u64,
    pub(super) rkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Recipient {
    pub(super) ah: *mut Opaque,
    pub(super) remote_qpn: u32,
    pub(super) remote_qkey: u32,
}

#[repr(C)]
pub(super) union Target {
    pub(super) rdma: RemoteMemory,
    pub(super) ud: Recipient,
}

#[repr(C)]
pub(super) struct SendWr {
    pub(super) wr_id: u64,
    pub(super) next: *mut Self,
    pub(super) sg_list: *mut Sge,
    pub(super) num_sge: c_int,
    pub(super) opcode: c_uint,
    pub(super) send_flags: c_uint,
    pub(super) imm_data: u32,
    pub(super) wr: Target,
    pub(super) other_opcodes: [u32; 18],
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Wc {
    pub(super) wr_id: u64,
    pub(super) status: c_uint,
    _opcode: c_uint,
    _vendor_err: u32,
    pub(super) byte_len: u32,
    _after: [u32; 6],
}

macro_rules! functions {
    ($($name:ident: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// libibverbs' entry points, under their own names.
        pub(super) struct Functions {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Functions {
            /// # Safety
            ///
            /// `library` is libibverbs, and is never unloaded.
            pub(super) unsafe fn find(library: &libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is the one that the header declares.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    ibv_get_device_list: fn(*mut c_int) -> *mut *mut Opaque;
    ibv_free_device_list: fn(*mut *mut Opaque);
    ibv_get_device_name: fn(*mut Opaque) -> *const c_char;
    ibv_open_device: fn(*mut Opaque) -> *mut Context;
    ibv_close_device: fn(*mut Context) -> c_int;
    ibv_query_port: fn(*mut Context, u8, *mut PortAttr) -> c_int;
    ibv_query_gid: fn(*mut Context, u8, c_int, *mut Gid) -> c_int;
    ibv_alloc_pd: fn(*mut Context) -> *mut Opaque;
    ibv_dealloc_pd: fn(*mut Opaque) -> c_int;
    ibv_reg_mr: fn(*mut Opaque, *mut c_void, usize, c_uint) -> *mut Mr;
    ibv_dereg_mr: fn(*mut Mr) -> c_int;
    ibv_create_cq: fn(*mut Context, c_int, *mut c_void, *mut c_void, c_int) -> *mut Opaque;
    ibv_destroy_cq: fn(*mut Opaque) -> c_int;
    ibv_create_qp: fn(*mut Opaque, *mut QpInitAttr) -> *mut Qp;
    ibv_modify_qp: fn(*mut Qp, *mut QpAttr, c_int) -> c_int;
    ibv_destroy_qp: fn(*mut Qp) -> c_int;
    ibv_create_ah: fn(*mut Opaque, *mut AhAttr) -> *mut Opaque;
    ibv_destroy_ah: fn(*mut Opaque) -> c_int;
    ibv_wc_status_str: fn(c_uint) -> *const c_char;
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;
    use std::mem::offset_of;
    use std::process::Command;

    use pinfork_testkit::{Need, require, run, scratch};

    use super::*;

    #[test]
    fn the_declarations_match_the_header() {
        require!(Need::Package("libibverbs-dev"));
        let mut source = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
        let mut claim = |c: &str, relation: &str, ours: usize| {
            writeln!(source, "_Static_assert(({c}) {relation} {ours}, \"{c}\");").unwrap();
        };
        macro_rules! fields {
            ($ours:ty, $c:literal $(in $path:literal)?: $($field:ident)*) => {
                let within = concat!($($path)?);
                $(claim(
                    &format!("offsetof(struct {}, {within}{})", $c, stringify!($field)),
                    "==",
                    offset_of!($ours, $field),
                );)*
            };
        }
        fields!(Context, "ibv_context" in "ops.": poll_cq post_send post_recv);
        fields!(Mr, "ibv_mr": lkey rkey);
        fields!(Qp, "ibv_qp": qp_num);
        fields!(PortAttr, "ibv_port_attr": state active_mtu gid_tbl_len lid link_layer flags);
        fields!(QpInitAttr, "ibv_qp_init_attr": send_cq recv_cq cap qp_type sq_sig_all);
        fields!(GlobalRoute, "ibv_global_route": dgid sgid_index hop_limit);
        fields!(AhAttr, "ibv_ah_attr": dlid is_global port_num);
        fields!(QpAttr, "ibv_qp_attr": qkey path_mtu dest_qp_num qp_access_flags ah_attr max_rd_atomic);
        fields!(QpAttr, "ibv_qp_attr": max_dest_rd_atomic port_num timeout retry_cnt rate_limit);
        fields!(Sge, "ibv_sge": addr length lkey);
        fields!(SendWr, "ibv_send_wr": sg_list num_sge opcode send_flags wr);
        fields!(RecvWr, "ibv_recv_wr": wr_id next sg_list num_sge);
        fields!(Wc, "ibv_wc": wr_id status byte_len);
        for (field, offset) in [
            ("rdma.rkey", offset_of!(SendWr, wr.rdma.rkey)),
            ("ud.remote_qpn", offset_of!(SendWr, wr.ud.remote_qpn)),
            ("ud.remote_qkey", offset_of!(SendWr, wr.ud.remote_qkey)),
        ] {
            claim(
                &format!("offsetof(struct ibv_send_wr, wr.{field})"),
                "==",
                offset,
            );
        }
        for (c, size) in [
            ("ibv_port_attr", size_of::<PortAttr>()),
            ("ibv_qp_init_attr", size_of::<QpInitAttr>()),
            ("ibv_qp_attr", size_of::<QpAttr>()),
            ("ibv_send_wr", size_of::<SendWr>()),
            ("ibv_wc", size_of::<Wc>()),
        ] {
            claim(&format!("sizeof(struct {c})"), "<=", size);
        }
        macro_rules! constants {
            ($($name:ident)*) => {
                $(claim(concat!("IBV_", stringify!($name)), "==", $name as usize);)*
            };
        }
        constants!(ACCESS_LOCAL_WRITE ACCESS_REMOTE_WRITE ACCESS_REMOTE_READ LINK_LAYER_ETHERNET);
        constants!(PORT_ACTIVE QPF_GRH_REQUIRED QPS_INIT QPS_RTR QPS_RTS QPT_RC WC_SUCCESS);
        constants!(WR_RDMA_WRITE WR_RDMA_READ WR_SEND SEND_SIGNALED QPT_UD);
        constants!(QP_STATE QP_ACCESS_FLAGS QP_PKEY_INDEX QP_PORT QP_QKEY QP_AV QP_PATH_MTU);
        constants!(QP_TIMEOUT QP_RETRY_CNT QP_RNR_RETRY QP_RQ_PSN QP_MAX_QP_RD_ATOMIC);
        constants!(QP_MIN_RNR_TIMER QP_SQ_PSN QP_MAX_DEST_RD_ATOMIC QP_DEST_QPN);
        let folder = scratch();
        let file = folder.path().join("abi.c");
        std::fs::write(&file, source).unwrap();
        run(Command::new("cc").arg("-fsyntax-only").arg(file)).success();
    }
}
