//! The commands of nldev, and how they are packed into a netlink message type.

use core::fmt;

/// `RDMA_NL_NLDEV`, in the top six bits of a message type.
const CLIENT: u16 = 5 << 10;
const OPERATION_MASK: u16 = (1 << 10) - 1;

/// An nldev command. Linux adds commands, so any number is one.
#[doc(alias = "rdma_nldev_command")]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Command(u16);

macro_rules! commands {
    ($($(#[$doc:meta])+ $number:literal $name:ident;)+) => {
        impl Command {
            $($(#[$doc])+ pub const $name: Self = Self($number);)+

            /// Linux's name without `RDMA_NLDEV_CMD_`, if Linux 6.12 has this command.
            pub const fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($number => Some(stringify!($name)),)+
                    _ => None,
                }
            }
        }
    };
}

commands! {
    /// Describes one device, or dumps them all.
    #[doc(alias = "RDMA_NLDEV_CMD_GET")]
    1 GET;
    /// Renames a device, moves it to a network namespace or sets its interrupt moderation.
    2 SET;
    /// Creates a software device on a network interface.
    3 NEWLINK;
    /// Removes a software device.
    4 DELLINK;
    /// Describes one port, or dumps those of a device.
    5 PORT_GET;
    /// Reads the settings of the RDMA subsystem, copy-on-fork among them.
    #[doc(alias = "RDMA_NLDEV_CMD_SYS_GET")]
    6 SYS_GET;
    /// Changes the settings of the RDMA subsystem.
    7 SYS_SET;
    /// Counts the resources of one device, or of each.
    9 RES_GET;
    /// Lists queue pairs.
    10 RES_QP_GET;
    /// Lists connection manager ids.
    11 RES_CM_ID_GET;
    /// Lists completion queues.
    12 RES_CQ_GET;
    /// Lists memory regions.
    13 RES_MR_GET;
    /// Lists protection domains.
    14 RES_PD_GET;
    /// Finds a character device: `uverbs`, `umad`, `issm` or `rdma_cm`.
    #[doc(alias = "RDMA_NLDEV_CMD_GET_CHARDEV")]
    15 GET_CHARDEV;
    /// Binds or enables counters.
    16 STAT_SET;
    /// Reads counters.
    17 STAT_GET;
    /// Unbinds a counter.
    18 STAT_DEL;
    /// Reads a driver's own record of a queue pair.
    19 RES_QP_GET_RAW;
    /// Reads a driver's own record of a completion queue.
    20 RES_CQ_GET_RAW;
    /// Reads a driver's own record of a memory region.
    21 RES_MR_GET_RAW;
    /// Lists user contexts.
    22 RES_CTX_GET;
    /// Lists shared receive queues.
    23 RES_SRQ_GET;
    /// Lists a port's counters, and which optional ones are on.
    24 STAT_GET_STATUS;
    /// Reads a driver's own record of a shared receive queue.
    25 RES_SRQ_GET_RAW;
    /// Creates a sub-device.
    26 NEWDEV;
    /// Removes a sub-device.
    27 DELDEV;
    /// An event that the kernel multicasts. It is no request.
    28 MONITOR;
}

impl Command {
    /// The command in a header's `nlmsg_type`, unless that belongs to another netlink client.
    #[inline]
    pub const fn from_message_type(message_type: u16) -> Option<Self> {
        if message_type & !OPERATION_MASK == CLIENT {
            Some(Self(message_type & OPERATION_MASK))
        } else {
            None
        }
    }

    /// The `nlmsg_type` of this command.
    #[doc(alias = "RDMA_NL_GET_TYPE")]
    #[inline]
    pub const fn message_type(self) -> u16 {
        CLIENT | self.0
    }

    /// Whether Linux asks for `CAP_NET_ADMIN`.
    #[doc(alias = "RDMA_NL_ADMIN_PERM")]
    #[inline]
    pub const fn needs_admin(self) -> bool {
        matches!(
            self,
            Self::SET
                | Self::NEWLINK
                | Self::DELLINK
                | Self::SYS_SET
                | Self::STAT_SET
                | Self::STAT_DEL
                | Self::RES_QP_GET_RAW
                | Self::RES_CQ_GET_RAW
                | Self::RES_MR_GET_RAW
                | Self::RES_SRQ_GET_RAW
                | Self::NEWDEV
                | Self::DELDEV
        )
    }
}

impl fmt::Debug for Command {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "Command({})", self.0),
        }
    }
}
