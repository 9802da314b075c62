//! The terms in which the allowlist and the drivers describe what may pass.

use std::ops::Range;

use crate::abi::EXTENDED;
use crate::abi::methods::MethodId;
use crate::abi::methods::invoke_write::{CORE_IN, CORE_OUT, WRITE_CMD};

/// What a handle names. They are listed in the order in which they can be destroyed: a window
/// holds its region and its queue pair, and a queue pair may be moving a region's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Object {
    Mw,
    Qp,
    Ah,
    Srq,
    Mr,
    Cq,
    Pd,
    /// A page of mlx5's doorbell registers.
    Uar,
}

/// What a method or a command does. Drivers name their private data by it.
///
/// A method has the handle that it creates or destroys in its [`Kind::Subject`]. A command has a new
/// handle first in its response, and one to destroy first in its request, after any response pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Create(Object),
    Destroy(Object),
    GetContext,
    QueryDevice,
    ResizeCq,
    ModifyQp,
    ModifySrq,
    Reregister,
    AttachMulticast,
    DetachMulticast,
    /// Changes no handle, and no driver has private data for it.
    Plain,
}

/// What an attribute holds.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    /// Up to 8 bytes, inline, that the kernel takes as a number and never follows.
    Number,
    /// An object of the same open file.
    Handle,
    /// The object that the method creates or destroys.
    Subject,
    /// The start of guest memory that is to be registered.
    Address,
    /// The descriptor of a dma-buf.
    DmaBuf,
    /// The same, passed as a number of 4 bytes.
    DmaBufNumber,
    /// The descriptor of an event file.
    EventFile,
    /// Where the kernel puts the descriptor of a new event file.
    NewEventFile,
    /// A structure that the kernel reads.
    Input(Layout),
    /// A structure that the kernel fills.
    Output(Layout),
    /// As many entries as the guest has room for, which the kernel fills.
    OutputArray,
}

/// A structure, as far as the proxy knows it. The host never sees what lies beyond: in an input
/// that must be zeros, and in an output it becomes zeros.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    /// The least that a guest must give, or have room for.
    pub(crate) least: usize,
    pub(crate) known: usize,
    /// Those that are not just numbers.
    pub(crate) fields: &'static [Field],
}

/// A structure of `known` bytes, which the guest may cut short.
pub(crate) const fn up_to(known: usize) -> Layout {
    Layout {
        least: 0,
        known,
        fields: &[],
    }
}

/// A structure of `known` bytes, all of which the guest must give.
pub(crate) const fn bytes(known: usize) -> Layout {
    up_to(known).at_least(known)
}

/// All the bytes of a `T`.
pub(crate) const fn all_of<T>() -> Layout {
    bytes(size_of::<T>())
}

pub(crate) const NOTHING: Layout = bytes(0);

impl Layout {
    pub(crate) const fn at_least(self, least: usize) -> Self {
        Self { least, ..self }
    }

    pub(crate) const fn with(self, fields: &'static [Field]) -> Self {
        Self { fields, ..self }
    }
}

/// A part of a structure that needs more than copying.
#[derive(Debug)]
pub(crate) enum Field {
    /// In an input: bytes that must be zero, or the call gets `EOPNOTSUPP`.
    MustBeZero(Range<usize>),
    /// In an input: a number that the driver gets in place of the guest's.
    Fixed { offset: usize, value: u32 },
    /// In an input: the offset of a completion channel's descriptor, which is negative for none.
    Channel(usize),
    /// In an input: a pointer to a structure that the driver may fill.
    OutputPointer { offset: usize, layout: Layout },
    /// In an output: the offset of a new event file's descriptor.
    NewEventFile(usize),
    /// In an output: bytes that the guest gets as zeros.
    Hidden(Range<usize>),
    /// In an output: 32 flags, of which the guest gets only those in `served`.
    Capabilities { offset: usize, served: u32 },
    /// In an output: the offset of the key by which a queue in the kernel's memory is mapped.
    MappingKey(usize),
}

/// A method of the ioctl.
#[derive(Debug)]
pub(crate) struct Method {
    pub(crate) id: MethodId,
    pub(crate) verb: Verb,
    pub(crate) attributes: &'static [(u16, Kind)],
}

impl Method {
    /// The attribute with the handle that it creates or destroys.
    pub(crate) fn subject(&self) -> Option<u16> {
        let mut attributes = self.attributes.iter();
        let subject = attributes.find(|(_, kind)| matches!(kind, Kind::Subject));
        subject.map(|&(id, _)| id)
    }
}

/// A command of the older interface, which comes by `write` or inside an ioctl.
#[derive(Debug)]
pub(crate) struct Command {
    pub(crate) number: u32,
    pub(crate) verb: Verb,
    pub(crate) request: Layout,
    pub(crate) response: Layout,
}

impl Command {
    /// Whether the request's first 8 bytes say where the response goes.
    pub(crate) fn has_response_pointer(&self) -> bool {
        self.number & EXTENDED == 0 && self.response.known > 0
    }

    /// Where the request has the handle that it destroys.
    pub(crate) fn handle_offset(&self) -> usize {
        if self.has_response_pointer() { 8 } else { 0 }
    }
}

/// A row of the allowlist.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rule {
    Method(&'static Method),
    Command(&'static Command),
}

impl Rule {
    pub(crate) fn verb(self) -> Verb {
        match self {
            Self::Method(method) => method.verb,
            Self::Command(command) => command.verb,
        }
    }

    /// What the attribute `id` holds, leaving aside the driver's private data.
    pub(crate) fn attribute(self, id: u16) -> Option<Kind> {
        match (self, id) {
            (Self::Method(method), _) => (method.attributes.iter())
                .find(|(known, _)| *known == id)
                .map(|(_, kind)| *kind),
            (Self::Command(command), CORE_IN) => Some(Kind::Input(command.request)),
            (Self::Command(command), CORE_OUT) => Some(Kind::Output(command.response)),
            (Self::Command(_), WRITE_CMD) => Some(Kind::Number),
            (Self::Command(_), _) => None,
        }
    }
}
