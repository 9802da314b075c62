//! Why a script did not pass.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::vec::Vec;

use super::action::Action;
use super::op::Op;
use crate::{Feature, Processes, Refutation, Request, Step};

pub(crate) type StepResult<S, T = ()> = Result<T, Failure<<S as Processes>::Error>>;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure<E> {
    /// With the operations that were carried out.
    #[error("{0}")]
    Refuted(Box<Refutation>, Vec<Op>),
    /// The error is shared because one fork may serve several steps.
    #[error("{0} failed: {1}")]
    Error(Action, Rc<E>),
    #[error("the subject lacks {}", .0.name())]
    Lacking(Feature),
    #[error("the subject gave {0}")]
    Nonsense(&'static str),
}

impl<E> Failure<E> {
    /// Whether a sound subject that is short of something could fail so, in a step that asks for
    /// more than the basic ones do.
    pub(crate) fn may_be_a_limit(&self, step: Step) -> bool {
        match self {
            Self::Error(
                Action::NewSpace | Action::Map | Action::Change | Action::Pin | Action::Fork,
                _,
            ) => !step.is_basic(),
            Self::Error(Action::ParentStore | Action::ChildStore, _) => step.is_long(),
            _ => false,
        }
    }

    /// Whether a wrong byte showed before any fork.
    #[cfg(feature = "host")]
    pub(crate) fn is_refuted_without_fork(&self) -> bool {
        matches!(self, Self::Refuted(refutation, _) if !refutation.has_fork())
    }

    /// A refutation by the script of [`Step::Protect`], with or without its fork.
    #[cfg(all(test, feature = "host"))]
    pub(crate) fn of_protect(forks: bool) -> Self {
        let refutation = Refutation {
            step: Step::Protect,
            load: Action::DeviceLoad,
            after: Action::ParentStore,
            offset: 0,
            expected: vec![1],
            found: vec![2],
            sequence: Vec::new(),
            has_fork: forks,
        };
        Self::Refuted(Box::new(refutation), Vec::new())
    }
}

impl<E> Clone for Failure<E> {
    fn clone(&self) -> Self {
        match self {
            Self::Refuted(refutation, ops) => Self::Refuted(refutation.clone(), ops.clone()),
            Self::Error(call, error) => Self::Error(*call, error.clone()),
            Self::Lacking(feature) => Self::Lacking(*feature),
            Self::Nonsense(what) => Self::Nonsense(what),
        }
    }
}

/// The earlier of two results, unless the later is graver: what can be excused must not hide what
/// cannot, such as a kernel that has crashed.
pub(super) fn graver<E>(
    step: Step,
    earlier: Result<(), Failure<E>>,
    later: Result<(), Failure<E>>,
) -> Result<(), Failure<E>> {
    let gravity = |result: &Result<(), Failure<E>>| match result {
        Ok(()) => 0,
        Err(Failure::Refuted(..)) => 3,
        Err(Failure::Lacking(_)) => 1,
        Err(failure) if failure.may_be_a_limit(step) => 1,
        Err(_) => 2,
    };
    match gravity(&later) > gravity(&earlier) {
        true => later,
        false => earlier,
    }
}

pub(super) fn failed<E>(call: Action) -> impl FnOnce(E) -> Failure<E> {
    move |error| Failure::Error(call, Rc::new(error))
}

/// Makes `request`, unless the subject lacks its feature.
pub(super) fn request<S: Processes + ?Sized>(
    subject: &mut S,
    space: &mut S::Space,
    request: Request<'_>,
    call: Action,
) -> StepResult<S, u64> {
    if subject.lacks(request.feature()) {
        return Err(Failure::Lacking(request.feature()));
    }
    subject.request(space, request).map_err(failed(call))
}
