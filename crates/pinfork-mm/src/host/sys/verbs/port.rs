//! A device's ports, and the addresses under which each can reach itself.

use std::ffi::c_int;

use super::Device;
use super::abi::{self, AhAttr, Gid, GlobalRoute, PortAttr};

/// How many of a port's addresses to try before giving up on it.
const ADDRESSES_TRIED: usize = 4;

pub(super) fn query_port(device: &Device, number: u8) -> Option<PortAttr> {
    let mut port = PortAttr::default();
    // SAFETY: the context is open, and `port` is valid for writing.
    let result =
        unsafe { (device.functions.ibv_query_port)(device.context.as_ptr(), number, &mut port) };
    (result == 0).then_some(port)
}

/// The ways in which a port can address itself, likeliest first.
pub(super) fn addresses(device: &Device, port_num: u8, port: &PortAttr) -> Vec<AhAttr> {
    let local = AhAttr {
        dlid: port.lid,
        port_num,
        ..Default::default()
    };
    // EFA has no link layer and no LID. Intel's Ethernet ports report a LID that means nothing.
    let has_lid = port.lid != 0 && port.link_layer != abi::LINK_LAYER_ETHERNET;
    if has_lid && port.flags & abi::QPF_GRH_REQUIRED == 0 {
        return vec![local];
    }
    let indices = (0..=u8::MAX).take_while(|&index| c_int::from(index) < port.gid_tbl_len);
    let routes = indices.filter_map(|sgid_index| {
        let (mut dgid, context) = (Gid::default(), device.context.as_ptr());
        // SAFETY: the context is open, and `dgid` is valid for writing.
        let result = unsafe {
            (device.functions.ibv_query_gid)(context, port_num, sgid_index.into(), &mut dgid)
        };
        // An entry that is unused, or belongs to another network namespace, is zero.
        (result == 0 && dgid != Gid::default()).then_some(GlobalRoute {
            dgid,
            sgid_index,
            hop_limit: 1,
            ..Default::default()
        })
    });
    let mut routes: Vec<GlobalRoute> = routes.collect();
    // The link-local entry is there even when the interface has no such address.
    routes.sort_by_key(|route| route.dgid.0[0].to_ne_bytes().starts_with(&[0xfe, 0x80]));
    let global = |grh| AhAttr {
        grh,
        is_global: 1,
        ..local
    };
    routes
        .into_iter()
        .take(ADDRESSES_TRIED)
        .map(global)
        .collect()
}
