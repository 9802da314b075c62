//! Changing a mapping, on the subject and in the model.

use super::action::Action;
use super::area::end_of;
use super::failure::{Failure, StepResult, failed, request};
use super::model::{Model, Page, View};
use super::op::{Change, Pages};
use crate::{Processes, Request};

/// Applies `change` to as many of `pages` as one call can take, and returns those as they were.
pub(super) fn apply<S: Processes + ?Sized>(
    subject: &mut S,
    space: &mut S::Space,
    model: &mut Model,
    pages: &Pages,
    change: Change,
) -> StepResult<S, Option<View>> {
    let Some(view) = reach(model, pages, change) else {
        return Ok(None);
    };
    let (address, len) = (view.address(view.bytes.start), view.bytes.len());
    let new_address = match request_for(change, address, len, model.page_size) {
        Some(asked) => request(subject, space, asked, Action::Change)?,
        None => {
            let replaced = subject.replace(space, address, len);
            replaced.map_err(failed(Action::Change))?;
            address
        }
    };
    if matches!(change, Change::Remap | Change::Grow) {
        end_of(new_address, len, model.page_size)?;
    }
    if change == Change::Remap && new_address == address {
        let what = "the old address for pages that should move";
        return Err(Failure::Nonsense(what));
    }

    let mut changed = view.pages().to_vec();
    for page in &mut changed {
        match change {
            Change::Replace => *page = model.replacement(page),
            Change::Protect(access) => page.access = Some(access),
            Change::ProtectNone => page.access = None,
            Change::Remap | Change::Grow => page.address = page.address - address + new_address,
            Change::Unmap => page.is_mapped = false,
            Change::Discard => model.discard(page),
            Change::FreeLazily => {}
            Change::DontFork => page.is_inherited = false,
            Change::DoFork => page.is_inherited = true,
        }
    }
    model.set_apart(pages, &changed);
    Ok(Some(view))
}

/// The first of `pages` that one call can apply `change` to.
fn reach(model: &Model, pages: &Pages, change: Change) -> Option<View> {
    let view = match change {
        Change::Remap | Change::Grow => model.in_one_mapping(pages)?,
        _ => model.contiguous(pages)?,
    };
    let can_be_freed = |page: &Page| page.is_anonymous() && page.is_writable();
    if change == Change::FreeLazily && !view.pages().iter().all(can_be_freed) {
        return None;
    }
    Some(view)
}

/// `None` for the one change that every subject has a method for.
fn request_for(
    change: Change,
    address: u64,
    len: usize,
    page_size: usize,
) -> Option<Request<'static>> {
    Some(match change {
        Change::Replace => return None,
        Change::Protect(access) => Request::Protect {
            address,
            len,
            access,
        },
        Change::ProtectNone => Request::ProtectNone { address, len },
        Change::Remap => Request::Remap { address, len },
        Change::Grow => Request::Grow {
            address,
            len,
            new_len: len + page_size,
        },
        Change::Unmap => Request::Unmap { address, len },
        Change::Discard => Request::Discard { address, len },
        Change::FreeLazily => Request::FreeLazily { address, len },
        Change::DontFork => Request::DontFork { address, len },
        Change::DoFork => Request::DoFork { address, len },
    })
}
