//! The actions that a failure or a refutation names.

use core::fmt;

/// Something that the subject was asked to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    NewSpace,
    Map,
    /// Any [`Change`](super::op::Change).
    Change,
    Pin,
    Unpin,
    LimitMemory,
    Fork,
    Exit,
    ParentStore,
    DeviceStore,
    ChildStore,
    ParentLoad,
    DeviceLoad,
    ChildLoad,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NewSpace => "making a space",
            Self::Map => "mapping",
            Self::Change => "changing a mapping",
            Self::Pin => "pinning",
            Self::Unpin => "unpinning",
            Self::LimitMemory => "limiting memory",
            Self::Fork => "forking",
            Self::Exit => "an exit",
            Self::ParentStore => "the parent's store",
            Self::DeviceStore => "the device's store",
            Self::ChildStore => "a child's store",
            Self::ParentLoad => "the parent's load",
            Self::DeviceLoad => "the device's load",
            Self::ChildLoad => "a child's load",
        })
    }
}
