//! A queue pair that talks to itself: a reliable connection, or datagrams where a card has none.

use std::ffi::{CStr, c_uint};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use super::abi::{self, AhAttr, Opaque, PortAttr, Sge};
use super::{Device, Handle, errno};
use crate::host::{PinError, PinErrorKind};

/// Whoever receives a datagram must make room for so many bytes in front of it.
pub(super) const ROUTING_HEADER: usize = 40;

/// Any key will do that lacks the top bit, which takes a privilege.
const QKEY: u32 = 0x7069_6e66;
const SEND_ID: u64 = 1;
const RECEIVE_ID: u64 = 2;

/// How long to wait for a request to complete. The device gives up by itself well before.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long to wait for a datagram. Nobody reports one that is lost.
const DATAGRAM_PATIENCE: Duration = Duration::from_secs(2);
/// How long to poll before sleeping between polls.
const SPIN: Duration = Duration::from_micros(200);

pub(super) struct QueuePair {
    handle: Handle<abi::Qp>,
    /// Its own address, for datagrams. `None` for a reliable connection.
    own_address: Option<Handle<Opaque>>,
    completions: Handle<Opaque>,
    device: Arc<Device>,
    mtu: c_uint,
}

fn failed(call: &str) -> impl FnOnce(io::Error) -> PinError {
    move |error| PinError::at_setup(call, &error)
}

impl QueuePair {
    pub(super) fn to_itself(
        device: &Arc<Device>,
        mut address: AhAttr,
        port: &PortAttr,
    ) -> Result<Self, PinError> {
        let (f, none) = (&device.functions, ptr::null_mut());
        // SAFETY: the context is open, and `device` keeps it so.
        let completions = unsafe {
            let completions = (f.ibv_create_cq)(device.context.as_ptr(), 2, none, none, 0);
            Handle::new(completions, f.ibv_destroy_cq)
        }
        .map_err(failed("ibv_create_cq"))?;
        let reliable = create(device, &completions, abi::QPT_RC, 1);
        let (handle, own_address) = match reliable.map_err(failed("ibv_create_qp")) {
            Err(error) if error.kind() == PinErrorKind::Unavailable => {
                // A datagram's header and its bytes go to different places.
                let handle = create(device, &completions, abi::QPT_UD, 2)
                    .map_err(failed("ibv_create_qp, for a connection and for datagrams"))?;
                // SAFETY: the domain is alive, and `device` keeps it so.
                let own_address = unsafe {
                    let own_address = (f.ibv_create_ah)(device.domain.as_ptr(), &mut address);
                    Handle::new(own_address, f.ibv_destroy_ah)
                }
                .map_err(failed("ibv_create_ah"))?;
                (handle, Some(own_address))
            }
            reliable => (reliable?, None),
        };
        let queue_pair = Self {
            handle,
            own_address,
            completions,
            device: device.clone(),
            mtu: port.active_mtu,
        };
        queue_pair
            .make_ready(address)
            .map_err(failed("ibv_modify_qp"))?;
        Ok(queue_pair)
    }

    fn make_ready(&self, address: AhAttr) -> io::Result<()> {
        let mut attributes = abi::QpAttr {
            qp_access_flags: self.remote_access(),
            port_num: address.port_num,
            qkey: QKEY,
            ah_attr: address,
            path_mtu: self.mtu,
            dest_qp_num: self.number(),
            max_rd_atomic: 1,
            max_dest_rd_atomic: 1,
            min_rnr_timer: 12,
            // Eight tries of 4.096 µs × 2¹⁴, or half a second in all.
            timeout: 14,
            retry_cnt: 7,
            ..Default::default()
        };
        let states = match self.is_reliable() {
            true => abi::RC_STATES,
            false => abi::UD_STATES,
        };
        let modify = self.device.functions.ibv_modify_qp;
        for (state, mask) in states {
            attributes.qp_state = state;
            // SAFETY: the queue pair is alive, and the attributes are whole.
            errno(unsafe { modify(self.handle.as_ptr(), &mut attributes, mask) })?;
        }
        Ok(())
    }

    pub(super) fn is_reliable(&self) -> bool {
        self.own_address.is_none()
    }

    /// What the far end of its requests must allow.
    pub(super) fn remote_access(&self) -> c_uint {
        match self.is_reliable() {
            true => abi::ACCESS_REMOTE_READ | abi::ACCESS_REMOTE_WRITE,
            false => 0,
        }
    }

    /// In bytes. A datagram is one packet.
    pub(super) fn largest_message(&self) -> usize {
        // `enum ibv_mtu` counts from 1, for 256 bytes, to 5, for 4,096.
        match self.is_reliable() {
            true => usize::MAX,
            false => 128 << self.mtu.clamp(1, 5),
        }
    }

    fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive.
        unsafe { (*self.handle.as_ptr()).qp_num }
    }

    /// Carries out an RDMA READ or WRITE on a reliable connection.
    pub(super) fn rdma(
        &self,
        opcode: c_uint,
        local: Sge,
        rdma: abi::RemoteMemory,
    ) -> io::Result<()> {
        self.post_send(opcode, local, abi::Target { rdma })?;
        self.next_completion(PATIENCE).map(drop)
    }

    /// Sends `from` as a datagram, and receives its header and its bytes `into` those two places.
    pub(super) fn send(&self, from: Sge, mut into: [Sge; 2]) -> io::Result<()> {
        let own_address = self
            .own_address
            .as_ref()
            .ok_or(io::ErrorKind::Unsupported)?;
        let expected = ROUTING_HEADER + from.length as usize;
        let mut request = abi::RecvWr {
            wr_id: RECEIVE_ID,
            next: ptr::null_mut(),
            sg_list: into.as_mut_ptr(),
            num_sge: 2,
        };
        let context = self.device.context.as_ptr();
        // SAFETY: the queue pair is alive, and the device checks both ranges against their keys.
        errno(unsafe {
            ((*context).post_recv)(self.handle.as_ptr(), &mut request, &mut ptr::null_mut())
        })?;
        let ud = abi::Recipient {
            ah: own_address.as_ptr(),
            remote_qpn: self.number(),
            remote_qkey: QKEY,
        };
        self.post_send(abi::WR_SEND, from, abi::Target { ud })?;
        // The two complete in either order.
        for patience in [PATIENCE, DATAGRAM_PATIENCE] {
            let completion = self.next_completion(patience)?;
            if completion.wr_id == RECEIVE_ID && completion.byte_len as usize != expected {
                let len = completion.byte_len;
                return Err(io::Error::other(format!(
                    "a datagram of {expected} bytes arrived with {len}"
                )));
            }
        }
        Ok(())
    }

    fn post_send(&self, opcode: c_uint, mut local: Sge, wr: abi::Target) -> io::Result<()> {
        let mut request = abi::SendWr {
            wr_id: SEND_ID,
            next: ptr::null_mut(),
            sg_list: &mut local,
            num_sge: 1,
            opcode,
            send_flags: abi::SEND_SIGNALED,
            imm_data: 0,
            wr,
            other_opcodes: Default::default(),
        };
        let context = self.device.context.as_ptr();
        // SAFETY: the queue pair is alive, and the device checks each range against its key.
        errno(unsafe {
            ((*context).post_send)(self.handle.as_ptr(), &mut request, &mut ptr::null_mut())
        })
    }

    /// Fails unless it tells of a success.
    fn next_completion(&self, patience: Duration) -> io::Result<abi::Wc> {
        let context = self.device.context.as_ptr();
        let (start, mut completion) = (Instant::now(), abi::Wc::default());
        loop {
            let waited = start.elapsed();
            // SAFETY: the completion queue is alive, and there is room for one entry.
            match unsafe { ((*context).poll_cq)(self.completions.as_ptr(), 1, &mut completion) } {
                1.. => break,
                ..0 => return Err(io::Error::other("ibv_poll_cq failed")),
                0 if waited > patience => return Err(io::ErrorKind::TimedOut.into()),
                0 if waited > SPIN => thread::sleep(waited / 4),
                0 => {}
            }
        }
        if completion.status != abi::WC_SUCCESS {
            let describe = self.device.functions.ibv_wc_status_str;
            // SAFETY: it returns a constant string for every status.
            let status = unsafe { CStr::from_ptr(describe(completion.status)) };
            return Err(io::Error::other(status.to_string_lossy()));
        }
        Ok(completion)
    }
}

/// The caller drops the queue pair before `completions`.
fn create(
    device: &Device,
    completions: &Handle<Opaque>,
    qp_type: c_uint,
    max_recv_sge: u32,
) -> io::Result<Handle<abi::Qp>> {
    let mut wanted = abi::QpInitAttr {
        send_cq: completions.as_ptr(),
        recv_cq: completions.as_ptr(),
        cap: abi::QpCap {
            max_send_wr: 1,
            max_recv_wr: 1,
            max_send_sge: 1,
            max_recv_sge,
            // Inline data would be copied by the CPU.
            max_inline_data: 0,
        },
        qp_type,
        // With this on, mlx5 puts a short RDMA READ into its completion, and the CPU stores it.
        sq_sig_all: 0,
        ..Default::default()
    };
    let f = &device.functions;
    // SAFETY: the domain and the completion queue are alive, and outlive the queue pair.
    unsafe {
        let queue_pair = (f.ibv_create_qp)(device.domain.as_ptr(), &mut wanted);
        Handle::new(queue_pair, f.ibv_destroy_qp)
    }
}
