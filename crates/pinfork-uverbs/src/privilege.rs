//! What Linux would grant on the strength of this process's capabilities, which are not the guest's.
//!
//! Of the verbs that the proxy serves, Linux asks for `CAP_NET_RAW` in three places. The proxy
//! looks at the request, since dropping the capability would change the embedder's thread.

use pinfork_provider::Errno;

use crate::abi::structures::{ModifyQp, qp_type};

/// `IB_QP_QKEY`, in `attr_mask`.
const SETS_QKEY: u32 = 1 << 6;
/// `IB_QP_SET_QKEY`.
const CONTROLLED: u32 = 1 << 31;

/// What the embedder has granted.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Privileges {
    pub(crate) controlled_qkeys: bool,
}

impl Privileges {
    pub(crate) fn check_change(self, change: &ModifyQp) -> Result<(), Errno> {
        let is_controlled = change.attr_mask & SETS_QKEY != 0 && change.qkey & CONTROLLED != 0;
        if is_controlled && !self.controlled_qkeys {
            return Err(Errno::EPERM);
        }
        Ok(())
    }
}

/// Refuses a queue pair that sends raw packets, or sends under another queue pair's number. No
/// grant lifts this, because mlx5 takes a third address for those, which the proxy does not pin.
pub(crate) fn check_new_pair(kind: u64, has_source_qpn: bool) -> Result<(), Errno> {
    if kind == qp_type::RAW_PACKET || has_source_qpn {
        return Err(Errno::EPERM);
    }
    Ok(())
}
