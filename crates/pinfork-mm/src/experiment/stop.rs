//! Why a step ends early.

use alloc::rc::Rc;
use core::fmt;

use crate::{Refutation, Subject};

pub(crate) type Went<S, T = ()> = Result<T, Stop<<S as Subject>::Error>>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Stop<E> {
    #[error("{0}")]
    Refuted(Refutation),
    /// The error is shared because one fork may serve several steps.
    #[error("{0} failed: {1}")]
    Failed(Operation, Rc<E>),
    #[error("the subject gave {0}")]
    Nonsense(&'static str),
}

impl<E> Clone for Stop<E> {
    fn clone(&self) -> Self {
        match self {
            Self::Refuted(refutation) => Self::Refuted(refutation.clone()),
            Self::Failed(operation, error) => Self::Failed(*operation, error.clone()),
            Self::Nonsense(what) => Self::Nonsense(what),
        }
    }
}

pub(super) fn failed<E>(operation: Operation) -> impl FnOnce(E) -> Stop<E> {
    move |error| Stop::Failed(operation, Rc::new(error))
}

/// A call to the subject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    NewSpace,
    Map,
    Pin,
    Unpin,
    Fork,
    Exit,
    ParentStore,
    DeviceStore,
    ChildStore,
    ParentLoad,
    DeviceLoad,
    ChildLoad,
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NewSpace => "making a space",
            Self::Map => "mapping",
            Self::Pin => "pinning",
            Self::Unpin => "unpinning",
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
