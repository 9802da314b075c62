//! The commands of `ib_user_verbs.h` that the proxy serves, without their `IB_USER_VERBS_CMD_`.

use super::EXTENDED;

pub(crate) const GET_CONTEXT: u32 = 0;
pub(crate) const QUERY_DEVICE: u32 = 1;
pub(crate) const QUERY_PORT: u32 = 2;
pub(crate) const ALLOC_PD: u32 = 3;
pub(crate) const DEALLOC_PD: u32 = 4;
pub(crate) const CREATE_AH: u32 = 5;
pub(crate) const DESTROY_AH: u32 = 8;
pub(crate) const REG_MR: u32 = 9;
pub(crate) const REREG_MR: u32 = 11;
pub(crate) const DEREG_MR: u32 = 13;
pub(crate) const ALLOC_MW: u32 = 14;
pub(crate) const DEALLOC_MW: u32 = 16;
pub(crate) const CREATE_COMP_CHANNEL: u32 = 17;
pub(crate) const CREATE_CQ: u32 = 18;
pub(crate) const RESIZE_CQ: u32 = 19;
pub(crate) const DESTROY_CQ: u32 = 20;
pub(crate) const REQ_NOTIFY_CQ: u32 = 23;
pub(crate) const CREATE_QP: u32 = 24;
pub(crate) const QUERY_QP: u32 = 25;
pub(crate) const MODIFY_QP: u32 = 26;
pub(crate) const DESTROY_QP: u32 = 27;
pub(crate) const POST_SEND: u32 = 28;
pub(crate) const ATTACH_MCAST: u32 = 30;
pub(crate) const DETACH_MCAST: u32 = 31;
pub(crate) const CREATE_SRQ: u32 = 32;
pub(crate) const MODIFY_SRQ: u32 = 33;
pub(crate) const QUERY_SRQ: u32 = 34;
pub(crate) const DESTROY_SRQ: u32 = 35;
pub(crate) const CREATE_XSRQ: u32 = 39;

pub(crate) const EX_QUERY_DEVICE: u32 = EXTENDED | QUERY_DEVICE;
pub(crate) const EX_CREATE_CQ: u32 = EXTENDED | CREATE_CQ;
pub(crate) const EX_CREATE_QP: u32 = EXTENDED | CREATE_QP;
pub(crate) const EX_MODIFY_QP: u32 = EXTENDED | MODIFY_QP;
pub(crate) const EX_MODIFY_CQ: u32 = EXTENDED | 57;
