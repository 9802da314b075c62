//! Acknowledgements and errors, after `netlink_ack`.

use pinfork_nldev::{AttributeId, Header, MessageView, Policy, Type, Writer};

use super::Socket;
use super::options::{NETLINK_CAP_ACK, NETLINK_EXT_ACK};
use super::queue::charge_for;
use crate::Errno;
use crate::nldev::Complaint;

const NLM_F_CAPPED: u16 = 0x100;
const NLM_F_ACK_TLVS: u16 = 0x200;

const NLMSGERR_ATTR_MSG: AttributeId = AttributeId::new(1);
const NLMSGERR_ATTR_OFFS: AttributeId = AttributeId::new(2);
const NLMSGERR_ATTR_POLICY: AttributeId = AttributeId::new(4);

const POLICY_TYPE: AttributeId = AttributeId::new(1);
const POLICY_MIN_SIGNED: AttributeId = AttributeId::new(2);
const POLICY_MAX_SIGNED: AttributeId = AttributeId::new(3);
const POLICY_MIN_UNSIGNED: AttributeId = AttributeId::new(4);
const POLICY_MAX_UNSIGNED: AttributeId = AttributeId::new(5);
const POLICY_MAX_LENGTH: AttributeId = AttributeId::new(7);

impl Socket {
    pub(super) fn acknowledge(
        &mut self,
        request: &MessageView<'_>,
        error: Option<Errno>,
        complaint: &Complaint,
    ) {
        let capped = error.is_none() || self.options.is_on(NETLINK_CAP_ACK);
        let echo = if capped {
            &request.bytes()[..Header::LEN]
        } else {
            request.bytes()
        };
        let text = complaint
            .text
            .filter(|_| self.options.is_on(NETLINK_EXT_ACK));
        let policy = complaint
            .policy
            .filter(|_| text.is_some() && error.is_some());
        let flags =
            if capped { NLM_F_CAPPED } else { 0 } | if text.is_some() { NLM_F_ACK_TLVS } else { 0 };

        let header = Header::new(
            Header::NLMSG_ERROR,
            flags,
            request.header().sequence(),
            self.port,
        );
        let mut allocated = 0;
        let written = Writer::message(self.queue.tail(), header, |writer| {
            writer.raw(&(-error.map_or(0, Errno::raw)).to_ne_bytes());
            writer.raw(echo);
            if let Some(text) = text {
                writer.string(NLMSGERR_ATTR_MSG, text);
            }
            allocated = writer.written();
            if let Some(policy) = policy {
                allocated += 8 + estimate(policy);
                if let Some(offset) = complaint.offset {
                    writer.u32(NLMSGERR_ATTR_OFFS, offset);
                }
                describe(writer, policy);
            }
        });
        if let Ok(len) = written {
            // An acknowledgement that does not fit is lost, and the queue has noted that.
            let _ = self.queue.offer(len, charge_for(allocated));
        }
    }
}

/// As `netlink_policy_dump_attr_size_estimate`, which sizes the buffer that the guest is charged.
fn estimate(policy: Policy) -> usize {
    match policy.value_type() {
        Type::Bytes => 0,
        Type::Nest | Type::String => 32,
        _ => 48,
    }
}

/// As `netlink_policy_dump_write_attr`. The numbers are those of `enum netlink_attribute_type`.
fn describe(writer: &mut Writer<'_>, policy: Policy) {
    let unsigned = |max: u64| Some([(POLICY_MIN_UNSIGNED, 0), (POLICY_MAX_UNSIGNED, max)]);
    let signed = |max: i64| {
        let (min, max) = ((-max - 1).cast_unsigned(), max.cast_unsigned());
        Some([(POLICY_MIN_SIGNED, min), (POLICY_MAX_SIGNED, max)])
    };
    let (type_number, range) = match policy.value_type() {
        Type::U8 => (2, unsigned(u8::MAX.into())),
        Type::U32 => (4, unsigned(u32::MAX.into())),
        Type::U64 => (5, unsigned(u64::MAX)),
        Type::S32 => (8, signed(i32::MAX.into())),
        Type::S64 => (9, signed(i64::MAX)),
        Type::String => (12, None),
        Type::Nest => (13, None),
        _ => return,
    };
    writer.nest(NLMSGERR_ATTR_POLICY, |writer| {
        for (id, bound) in range.into_iter().flatten() {
            writer.u64(id, bound);
        }
        if let Some(max_len) = policy.max_len().and_then(|len| len.try_into().ok()) {
            writer.u32(POLICY_MAX_LENGTH, max_len);
        }
        writer.u32(POLICY_TYPE, type_number);
    });
}
