//! The words that iproute2's `rdma` prints for numbers that pinfork only passes on.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::marker::PhantomData;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::scalars::{Bits, ExpectScalar, Scalar};
use crate::inventory::numbers::{UNKNOWN, same_name};

/// Runs of words, each with the number of its first. They are spelled as `rdma` spells them.
#[derive(Clone, Copy)]
pub(super) struct Words(&'static [(u8, &'static str)]);

pub(super) const SUB_TYPES: Words = Words(&[(SubType::SMI, "smi")]);
pub(super) const QP_TYPES: Words = Words(&[
    (0, "SMI GSI RC UC UD RAW_IPV6 RAW_ETHERTYPE"),
    (8, "RAW_PACKET XRC_INI XRC_TGT"),
    (255, "DRIVER"),
]);
pub(super) const QP_STATES: Words = Words(&[(0, "RESET INIT RTR RTS SQD SQE ERR")]);
pub(super) const MIGRATION_STATES: Words = Words(&[(0, "MIGRATED REARM ARMED")]);
/// Numbered as `rdma` numbers them, so that it prints the same word again.
pub(super) const POLL_CONTEXTS: Words = Words(&[(0, "DIRECT SOFTIRQ WORKQUEUE UNBOUND_WORKQUEUE")]);

/// What has capability bits.
pub(super) trait Capable {
    const BITS: Words;
}

impl Capable for crate::Device {
    const BITS: Words = Words(&[
        (0, "RESIZE_MAX_WR BAD_PKEY_CNTR BAD_QKEY_CNTR RAW_MULTI"),
        (
            4,
            "AUTO_PATH_MIG CHANGE_PHY_PORT UD_AV_PORT_ENFORCE_PORT_ENFORCE",
        ),
        (
            7,
            "CURR_QP_STATE_MOD SHUTDOWN_PORT INIT_TYPE PORT_ACTIVE_EVENT",
        ),
        (11, "SYS_IMAGE_GUID RC_RNR_NAK_GEN SRQ_RESIZE N_NOTIFY_CQ"),
        (15, "LOCAL_DMA_LKEY"),
        (17, "MEM_WINDOW UD_IP_CSUM UD_TSO XRC MEM_MGT_EXTENSIONS"),
        (
            22,
            "BLOCK_MULTICAST_LOOPBACK MEM_WINDOW_TYPE_2A MEM_WINDOW_TYPE_2B",
        ),
        (25, "RC_IP_CSUM RAW_IP_CSUM CROSS_CHANNEL"),
        (
            29,
            "MANAGED_FLOW_STEERING SIGNATURE_HANDOVER ON_DEMAND_PAGING",
        ),
        (32, "SG_GAPS_REG VIRTUAL_FUNCTION RAW_SCATTER_FCS"),
        (35, "RDMA_NETDEV_OPA_VNIC PCI_WRITE_END_PADDING"),
        // Only `ibv_devinfo` prints these.
        (6, "UD_AV_PORT_ENFORCE"),
        (41, "CC_DMA_BOUNCE"),
    ]);
}

impl Capable for crate::Port {
    const BITS: Words = Words(&[
        (
            0,
            "RESERVED SM NOTICE TRAP OPT_IPD AUTO_MIGR SL_MAP MKEY_NVRAM",
        ),
        (8, "PKEY_NVRAM LED_INFO SM_DISABLED SYS_IMAGE_GUID"),
        (
            12,
            "PKEY_SW_EXT_PORT_TRAP CABLE_INFO EXTENDED_SPEEDS CAP_MASK2",
        ),
        (
            16,
            "CM SNMP_TUNNEL REINIT DEVICE_MGMT VENDOR_CLASS DR_NOTICE",
        ),
        (22, "CAP_MASK_NOTICE BOOT_MGMT LINK_LATENCY CLIENT_REG"),
        (
            26,
            "OTHER_LOCAL_CHANGES LINK_SPPED_WIDTH VENDOR_SPECIFIC_MADS",
        ),
        (
            29,
            "MULT_PKER_TRAP MULT_FDB HIERARCHY_INFO SET_NODE_DESC EXT_INFO",
        ),
        (
            34,
            "VIRT SWITCH_POR_STATE_TABLE LINK_WIDTH_2X LINK_SPEED_HDR",
        ),
    ]);
}

impl Words {
    fn all(self) -> impl Iterator<Item = (u8, &'static str)> {
        (self.0.iter()).flat_map(|&(first, words)| (first..=u8::MAX).zip(words.split(' ')))
    }

    /// The numbers for which `rdma` prints `UNKNOWN`.
    fn unnamed(self) -> impl Iterator<Item = u8> {
        (0..=u8::MAX).filter(move |number| self.all().all(|(named, _)| named != *number))
    }

    fn find(self, word: &str) -> Result<u8, String> {
        let found = self.all().find(|(_, known)| same_name(known, word));
        found.map(|(number, _)| number).ok_or_else(|| {
            let known: Vec<_> = self.all().map(|(_, known)| known).collect();
            let word = Scalar::Text(word.into());
            format!("{word} is unknown, expected one of {}", known.join(", "))
        })
    }

    /// A number, or the word for one.
    pub(super) fn number(self, scalar: &Scalar) -> Result<u8, String> {
        match scalar {
            Scalar::Text(word) if same_name(word, UNKNOWN) => {
                Ok(self.unnamed().find(|number| *number > 0).unwrap_or(0))
            }
            Scalar::Text(word) if word.starts_with(char::is_alphabetic) => self.find(word),
            _ => scalar.number(),
        }
    }

    /// `bits`, with the bit called `word` set too.
    fn set(self, bits: u64, word: &str) -> Result<u64, String> {
        let bit = match same_name(word, UNKNOWN) {
            true => (self.unnamed()).find(|bit| *bit < 64 && bits >> bit & 1 == 0),
            false => Some(self.find(word)?),
        };
        Ok(bit.map_or(bits, |bit| bits | 1 << bit))
    }
}

#[derive(Serialize)]
pub(super) struct SubType(pub(super) u8);

impl SubType {
    pub(super) const SMI: u8 = 1;
}

impl<'de> Deserialize<'de> for SubType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = SUB_TYPES.number(&Scalar::deserialize(deserializer)?);
        number.map(Self).map_err(Error::custom)
    }
}

/// Capability bits: a number, `"<SM, CM>"` as `rdma -d` prints them, or `["SM", "CM"]`.
#[derive(Serialize)]
#[serde(transparent, bound = "")]
pub(super) struct Capabilities<T> {
    pub(super) bits: Bits,
    #[serde(skip)]
    of: PhantomData<T>,
}

impl<T> Capabilities<T> {
    pub(super) fn new(bits: u64) -> Self {
        Self {
            bits: Bits(bits),
            of: PhantomData,
        }
    }
}

impl<'de, T: Capable> Deserialize<'de> for Capabilities<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer
            .deserialize_any(ExpectBits(T::BITS))
            .map(Self::new)
    }
}

struct ExpectBits(Words);

const EXPECTED: &str = "bits, as in \"0x1223c76\"";

impl<'de> Visitor<'de> for ExpectBits {
    type Value = u64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(EXPECTED)
    }

    fn visit_u64<E>(self, bits: u64) -> Result<u64, E> {
        Ok(bits)
    }

    fn visit_f64<E: Error>(self, bits: f64) -> Result<u64, E> {
        let scalar = ExpectScalar(EXPECTED).visit_f64(bits)?;
        scalar.number().map_err(E::custom)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<u64, E> {
        let text = text.trim();
        let scalar = Scalar::Text(text.into());
        if text.starts_with(|c: char| c == '<' || c.is_alphabetic()) {
            let words = text.split(|c: char| "<>,".contains(c) || c.is_whitespace());
            (words.filter(|word| !word.is_empty())).try_fold(0, |bits, word| self.0.set(bits, word))
        } else if text.len() > 1 && text.starts_with('0') && text.parse::<u64>().is_ok() {
            Err(format!(
                "{scalar} may be hexadecimal or decimal: write 0x before it, or drop the zeros"
            ))
        } else {
            scalar.number()
        }
        .map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut words: A) -> Result<u64, A::Error> {
        let mut bits = 0;
        while let Some(word) = words.next_element::<String>()? {
            bits = self.0.set(bits, &word).map_err(Error::custom)?;
        }
        Ok(bits)
    }
}
