//! A reliable queue pair connected to itself, which moves bytes by real DMA.
//!
//! The device copies between a pinned registration and a small buffer of ours: RDMA WRITE to read the
//! registration, RDMA READ to write it.

use std::ffi::{CStr, c_int, c_uint};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use super::abi::{self, AhAttr, Gid, GlobalRoute, Opaque, PortAttr};
use super::{Device, Handle, Registration};
use crate::host::sys::mapping::Pinnable;
use crate::host::{PinError, PinErrorKind, Span};

/// The size of the buffer. It counts against `RLIMIT_MEMLOCK`.
const BUFFER: usize = 16 * 1024;
/// How many of a port's addresses to try before giving up on it.
const ADDRESSES_TRIED: usize = 4;
/// How long to wait for a completion. The device gives up by itself well before.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long to poll before sleeping between polls.
const SPIN: Duration = Duration::from_micros(200);
const REMOTE: c_uint = abi::ACCESS_REMOTE_READ | abi::ACCESS_REMOTE_WRITE;

pub(in crate::host) struct Loopback {
    /// `None` after a failure, so that no request can still be running.
    queue_pair: Option<Handle<abi::Qp>>,
    completions: Handle<Opaque>,
    buffer: Registration,
}

impl Loopback {
    /// Connects over the first active port and address that carries a byte.
    pub(in crate::host) fn new(device: &Arc<Device>) -> Result<Self, PinError> {
        let mut failure = PinError::unavailable("no port is active");
        // A shortage is the caller's answer. A later port's excuse would turn it into a fallback.
        let mut note = |error| {
            if failure.kind() != PinErrorKind::Failed {
                failure = error;
            }
        };
        for (port, number) in (1..=u8::MAX).map_while(|n| Some((query_port(device, n)?, n))) {
            if port.state != abi::PORT_ACTIVE {
                continue;
            }
            note(PinError::unavailable(
                "its port has no address in this network namespace",
            ));
            for address in addresses(device, number, &port) {
                match Self::connect(device, address, port.active_mtu) {
                    Ok(loopback) => return Ok(loopback),
                    Err(error) => note(error),
                }
            }
        }
        Err(failure)
    }

    fn connect(device: &Arc<Device>, address: AhAttr, mtu: c_uint) -> Result<Self, PinError> {
        let f = &device.functions;
        let failed = |call| move |error| PinError::at_setup(call, &error);
        let buffer = Pinnable::shared(BUFFER).and_then(|m| Span::new(Arc::new(m), 0..BUFFER));
        let buffer = buffer.map_err(failed("mmap"))?;
        let buffer = Registration::with_flags(device, buffer, abi::ACCESS_LOCAL_WRITE | REMOTE)
            .map_err(failed("ibv_reg_mr"))?;
        let none = ptr::null_mut();
        // SAFETY: the context is open, and `buffer` keeps it so.
        let completions = unsafe {
            Handle::new(
                (f.ibv_create_cq)(device.context.as_ptr(), 2, none, none, 0),
                f.ibv_destroy_cq,
            )
        }
        .map_err(failed("ibv_create_cq"))?;
        let mut wanted = abi::QpInitAttr {
            send_cq: completions.as_ptr(),
            recv_cq: completions.as_ptr(),
            cap: abi::QpCap {
                max_send_wr: 1,
                max_recv_wr: 1,
                max_send_sge: 1,
                max_recv_sge: 1,
                // Inline data would be copied by the CPU.
                max_inline_data: 0,
            },
            qp_type: abi::QPT_RC,
            sq_sig_all: 1,
            ..Default::default()
        };
        // SAFETY: the domain and the completion queue are alive, and outlive the queue pair.
        let queue_pair = unsafe {
            Handle::new(
                (f.ibv_create_qp)(device.domain.as_ptr(), &mut wanted),
                f.ibv_destroy_qp,
            )
        }
        .map_err(failed("ibv_create_qp for a reliable connection"))?;
        let mut attributes = abi::QpAttr {
            qp_access_flags: REMOTE,
            port_num: address.port_num,
            ah_attr: address,
            path_mtu: mtu,
            // SAFETY: the queue pair is alive.
            dest_qp_num: unsafe { (*queue_pair.as_ptr()).qp_num },
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            // Eight tries of 4.096 µs × 2¹⁴, or half a second in all.
            timeout: 14,
            retry_cnt: 7,
            ..Default::default()
        };
        for (state, mask) in [
            (abi::QPS_INIT, abi::TO_INIT),
            (abi::QPS_RTR, abi::TO_RTR),
            (abi::QPS_RTS, abi::TO_RTS),
        ] {
            attributes.qp_state = state;
            // SAFETY: the queue pair is alive, and the attributes are whole.
            errno(unsafe { (f.ibv_modify_qp)(queue_pair.as_ptr(), &mut attributes, mask) })
                .map_err(failed("ibv_modify_qp"))?;
        }
        let mut loopback = Self {
            queue_pair: Some(queue_pair),
            completions,
            buffer,
        };
        let last_byte = abi::Sge {
            addr: loopback.buffer.address(BUFFER - 1),
            length: 1,
            lkey: loopback.buffer.keys().lkey,
        };
        (loopback.request(abi::WR_RDMA_WRITE, last_byte)).map_err(failed("a first transfer"))?;
        Ok(loopback)
    }

    /// Has the device read `registration`, which is on the same device.
    pub(in crate::host) fn read(
        &mut self,
        registration: &Registration,
        offset: usize,
        bytes: &mut [u8],
    ) -> io::Result<()> {
        for (part, offset) in bytes.chunks_mut(BUFFER).zip((offset..).step_by(BUFFER)) {
            self.request(
                abi::WR_RDMA_WRITE,
                locate(registration, offset, part.len())?,
            )?;
            self.buffer.span.load(0, part)?;
        }
        Ok(())
    }

    /// Has the device write `registration`, which is on the same device.
    pub(in crate::host) fn write(
        &mut self,
        registration: &Registration,
        offset: usize,
        bytes: &[u8],
    ) -> io::Result<()> {
        for (part, offset) in bytes.chunks(BUFFER).zip((offset..).step_by(BUFFER)) {
            self.buffer.span.store(0, part)?;
            self.request(abi::WR_RDMA_READ, locate(registration, offset, part.len())?)?;
        }
        Ok(())
    }

    pub(in crate::host) fn device(&self) -> &Arc<Device> {
        &self.buffer.device
    }

    pub(in crate::host) fn is_broken(&self) -> bool {
        self.queue_pair.is_none()
    }

    /// Carries out one request between `local` and the start of the buffer.
    fn request(&mut self, opcode: c_uint, mut local: abi::Sge) -> io::Result<()> {
        let queue_pair = self.queue_pair.take().ok_or(io::ErrorKind::NotConnected)?;
        let device = self.device();
        let context = device.context.as_ptr();
        let mut request = abi::SendWr {
            sg_list: &mut local,
            num_sge: 1,
            opcode,
            remote_addr: self.buffer.address(0),
            rkey: self.buffer.keys().rkey,
            ..Default::default()
        };
        // SAFETY: the queue pair is alive, and the device checks both ranges against their keys.
        errno(unsafe {
            ((*context).post_send)(queue_pair.as_ptr(), &mut request, &mut ptr::null_mut())
        })?;
        let (posted, mut completion) = (Instant::now(), abi::Wc::default());
        loop {
            let waited = posted.elapsed();
            // SAFETY: the completion queue is alive, and there is room for one entry.
            match unsafe { ((*context).poll_cq)(self.completions.as_ptr(), 1, &mut completion) } {
                1.. => break,
                ..0 => return Err(io::Error::other("ibv_poll_cq failed")),
                0 if waited > PATIENCE => return Err(io::ErrorKind::TimedOut.into()),
                0 if waited > SPIN => thread::sleep(waited / 4),
                0 => {}
            }
        }
        if completion.status != abi::WC_SUCCESS {
            // SAFETY: it returns a constant string for every status.
            let status =
                unsafe { CStr::from_ptr((device.functions.ibv_wc_status_str)(completion.status)) };
            return Err(io::Error::other(status.to_string_lossy()));
        }
        self.queue_pair = Some(queue_pair);
        Ok(())
    }
}

fn locate(registration: &Registration, offset: usize, len: usize) -> io::Result<abi::Sge> {
    registration.span.check(offset, len)?;
    Ok(abi::Sge {
        addr: registration.address(offset),
        length: u32::try_from(len).map_err(io::Error::other)?,
        lkey: registration.keys().lkey,
    })
}

fn query_port(device: &Device, number: u8) -> Option<PortAttr> {
    let mut port = PortAttr::default();
    // SAFETY: the context is open, and `port` is valid for writing.
    let result =
        unsafe { (device.functions.ibv_query_port)(device.context.as_ptr(), number, &mut port) };
    (result == 0).then_some(port)
}

/// The ways in which a port can address itself, likeliest first.
fn addresses(device: &Device, port_num: u8, port: &PortAttr) -> Vec<AhAttr> {
    let local = AhAttr {
        dlid: port.lid,
        port_num,
        ..Default::default()
    };
    if port.link_layer != abi::LINK_LAYER_ETHERNET && port.flags & abi::QPF_GRH_REQUIRED == 0 {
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

/// Most of libibverbs returns the errno itself.
fn errno(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(result.abs())),
    }
}
