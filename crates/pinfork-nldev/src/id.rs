//! The one table of nldev's attributes: number, name, type and policy.

use core::fmt;

use crate::policy::{Policy, Type};

/// Which attribute this is: its number, without flag bits. Linux adds attributes, so any number
/// is one.
#[doc(alias = "rdma_nldev_attr")]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttributeId(u16);

macro_rules! attributes {
    ($(
        $number:literal $name:ident: $type:ident $(, $rule:ident($($limit:literal)?))?
        => $doc:literal;
    )+) => {
        impl AttributeId {
            $(#[doc = $doc] pub const $name: Self = Self($number);)+

            /// Linux's name without `RDMA_NLDEV_` and `ATTR_`, if Linux 6.12 has this attribute.
            pub const fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($number => Some(stringify!($name)),)+
                    _ => None,
                }
            }

            /// The type of its value, and what Linux checks in a request.
            pub const fn policy(self) -> Policy {
                match self.0 {
                    $($number => const { Policy::of(Type::$type)$(.$rule($($limit)?))? },)+
                    _ => Policy::of(Type::Bytes),
                }
            }
        }
    };
}

// Linux limits most of the strings that only it sends to one byte, so no request can carry them.
attributes! {
    1 DEV_INDEX: U32 => "The device's index, which survives a rename.";
    2 DEV_NAME: String, at_most(64) => "The device's name.";
    3 PORT_INDEX: U32 => "A port's number; in a device's description, its last port.";
    4 CAP_FLAGS: U64, unchecked() => "A device's or a port's capability bits.";
    5 FW_VERSION: String, at_most(1) => "The firmware's version.";
    6 NODE_GUID: U64 => "The node GUID.";
    7 SYS_IMAGE_GUID: U64 => "The system image GUID.";
    8 SUBNET_PREFIX: U64 => "An InfiniBand port's subnet prefix.";
    9 LID: U32 => "An InfiniBand port's local identifier.";
    10 SM_LID: U32 => "The local identifier of the subnet manager.";
    11 LMC: U8 => "The LID mask count.";
    12 PORT_STATE: U8 => "A port's logical state.";
    13 PORT_PHYS_STATE: U8 => "A port's physical state.";
    14 DEV_NODE_TYPE: U8 => "Channel adapter, switch, RNIC and so on.";
    15 RES_SUMMARY: Nest => "The table of resource counts.";
    16 RES_SUMMARY_ENTRY: Nest => "One resource count.";
    17 RES_SUMMARY_ENTRY_NAME: String, at_most(1) => "The kind of resource counted.";
    18 RES_SUMMARY_ENTRY_CURR: U64 => "How many of that kind exist.";
    19 RES_QP: Nest => "A table of queue pairs.";
    20 RES_QP_ENTRY: Nest => "One queue pair.";
    21 RES_LQPN: U32 => "The local queue pair number.";
    22 RES_RQPN: U32 => "The remote queue pair number.";
    23 RES_RQ_PSN: U32 => "The receive packet sequence number.";
    24 RES_SQ_PSN: U32 => "The send packet sequence number.";
    25 RES_PATH_MIG_STATE: U8 => "The path migration state.";
    26 RES_TYPE: U8 => "The type of a queue pair or a shared receive queue.";
    27 RES_STATE: U8 => "The state of a queue pair or a connection manager id.";
    28 RES_PID: U32 => "The process that owns a resource.";
    29 RES_KERN_NAME: String, at_most(1) => "The kernel module that owns a resource.";
    30 RES_CM_ID: Nest => "A table of connection manager ids.";
    31 RES_CM_ID_ENTRY: Nest => "One connection manager id.";
    32 RES_PS: U32 => "The port space.";
    33 RES_SRC_ADDR: Bytes, at_least(128) => "The source address, a `sockaddr_storage`.";
    34 RES_DST_ADDR: Bytes, at_least(128) => "The destination address, a `sockaddr_storage`.";
    35 RES_CQ: Nest => "A table of completion queues.";
    36 RES_CQ_ENTRY: Nest => "One completion queue.";
    37 RES_CQE: U32 => "How many entries a completion queue holds.";
    38 RES_USECNT: U64 => "How many users a resource has.";
    39 RES_POLL_CTX: U8 => "Where the kernel polls a completion queue.";
    40 RES_MR: Nest => "A table of memory regions.";
    41 RES_MR_ENTRY: Nest => "One memory region.";
    42 RES_RKEY: U32 => "The remote key.";
    43 RES_LKEY: U32 => "The local key.";
    44 RES_IOVA: U64 => "The address that the device uses for a memory region.";
    45 RES_MRLEN: U64 => "The length of a memory region.";
    46 RES_PD: Nest => "A table of protection domains.";
    47 RES_PD_ENTRY: Nest => "One protection domain.";
    48 RES_LOCAL_DMA_LKEY: U32 => "The local key to all memory.";
    49 RES_UNSAFE_GLOBAL_RKEY: U32 => "The remote key to all memory.";
    50 NDEV_INDEX: U32 => "The index of a port's network interface.";
    51 NDEV_NAME: String, at_most(16) => "The name of a port's network interface.";
    52 DRIVER: Nest => "A table of a driver's own values.";
    53 DRIVER_ENTRY: Nest => "One of a driver's own values.";
    54 DRIVER_STRING: String, at_most(1) => "A driver's key, or its text value.";
    55 DRIVER_PRINT_TYPE: U8 => "Whether to print a driver's value in hexadecimal.";
    56 DRIVER_S32: S32 => "A driver's signed 32-bit value.";
    57 DRIVER_U32: U32 => "A driver's unsigned 32-bit value.";
    58 DRIVER_S64: S64 => "A driver's signed 64-bit value.";
    59 DRIVER_U64: U64 => "A driver's unsigned 64-bit value.";
    60 RES_PDN: U32 => "The number of a protection domain.";
    61 RES_CQN: U32 => "The number of a completion queue.";
    62 RES_MRN: U32 => "The number of a memory region.";
    63 RES_CM_IDN: U32 => "The number of a connection manager id.";
    64 RES_CTXN: U32 => "The number of a user context.";
    65 LINK_TYPE: String, at_most(16) => "The driver of a new software device, such as `rxe`.";
    66 SYS_NETNS_MODE: U8 => "1 if network namespaces share devices, 0 if each has its own.";
    67 DEV_PROTOCOL: String, at_most(1) => "`ib`, `opa`, `iw`, `roce` or `usnic`.";
    68 NET_NS_FD: U32 => "A descriptor of the network namespace to move a device to.";
    69 CHARDEV_TYPE: String, at_most(32) => "The kind of character device asked for.";
    70 CHARDEV_NAME: String, at_most(1) => "The name of a character device.";
    71 CHARDEV_ABI: U64 => "The ABI version of a character device.";
    72 CHARDEV: U64 => "The number of a character device, as a `dev_t`.";
    73 UVERBS_DRIVER_ID: U32 => "The driver id by which libibverbs picks its provider.";
    74 STAT_MODE: U32 => "How counters are bound: not at all, automatically or by hand.";
    75 STAT_RES: U32 => "The kind of resource counted, as the number of its table's attribute.";
    76 STAT_AUTO_MODE_MASK: U32 => "What automatic binding groups by.";
    77 STAT_COUNTER: Nest => "A table of counter sets.";
    78 STAT_COUNTER_ENTRY: Nest => "One counter set.";
    79 STAT_COUNTER_ID: U32 => "The number of a counter set.";
    80 STAT_HWCOUNTERS: Nest => "A table of hardware counters.";
    81 STAT_HWCOUNTER_ENTRY: Nest => "One hardware counter.";
    82 STAT_HWCOUNTER_ENTRY_NAME: String => "The name of a hardware counter.";
    83 STAT_HWCOUNTER_ENTRY_VALUE: U64 => "The value of a hardware counter.";
    84 DEV_DIM: U8 => "Whether dynamic interrupt moderation is on.";
    85 RES_RAW: Bytes => "A driver's own record of a resource.";
    86 RES_CTX: Nest => "A table of user contexts.";
    87 RES_CTX_ENTRY: Nest => "One user context.";
    88 RES_SRQ: Nest => "A table of shared receive queues.";
    89 RES_SRQ_ENTRY: Nest => "One shared receive queue.";
    90 RES_SRQN: U32 => "The number of a shared receive queue.";
    91 MIN_RANGE: U32 => "The first number of a range.";
    92 MAX_RANGE: U32 => "The last number of a range.";
    93 SYS_COPY_ON_FORK: U8 => "1 if fork copies pinned pages, so that the parent keeps its own.";
    94 STAT_HWCOUNTER_INDEX: U32 => "The position of a hardware counter.";
    95 STAT_HWCOUNTER_DYNAMIC: U8 => "Whether an optional hardware counter is on.";
    96 SYS_PRIVILEGED_QKEY_MODE: U8 => "Whether every user may set a controlled QKEY.";
    97 DRIVER_DETAILS: U8 => "Whether to include the resources that drivers keep for themselves.";
    98 RES_SUBTYPE: String, at_most(1) => "A driver's name for the type of a resource.";
    99 DEV_TYPE: U8 => "The type of a sub-device.";
    100 PARENT_NAME: String => "The name of a sub-device's parent.";
    101 NAME_ASSIGN_TYPE: U8 => "1 if the user chose the device's name.";
    102 EVENT_TYPE: U8 => "What a monitor event reports.";
    103 SYS_MONITOR_MODE: U8, unchecked() => "1 if the kernel multicasts monitor events.";
}

impl AttributeId {
    /// The attribute in an `nla_type`, whose two flag bits are ignored.
    #[inline]
    pub const fn new(number: u16) -> Self {
        Self(number & 0x3fff)
    }

    /// Linux's number for it.
    #[inline]
    pub const fn number(self) -> u16 {
        self.0
    }
}

impl fmt::Debug for AttributeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "AttributeId({})", self.0),
        }
    }
}
