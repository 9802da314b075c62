//! Asking a subject for the memory of an area.

use super::action::Action;
use super::failure::{Failure, StepResult, failed, request};
use super::family::page_size;
use super::model::{Model, Page, TABLE, is_landmark};
use super::op::{Layout, Pages};
use crate::{Backing, Request, Subject};

/// No area is larger, so a subject with large ordinary pages gets fewer of them.
const MAX_LEN: usize = 128 << 20;

/// Maps `area` in `space`, and adds it to the model.
pub(super) fn map<S: Subject + ?Sized>(
    subject: &mut S,
    space: &mut S::Space,
    model: &mut Model,
    area: &Pages,
    layout: Layout,
) -> StepResult<S> {
    let page = model.page_size;
    let count = area.range.len().min(MAX_LEN / page);
    let (len, half) = (count * page, count / 2 * page);
    // Returns the address of a mapping of at least `len` bytes, and its end.
    let mut anonymous = |len: usize, backing| {
        let unit = page_size(subject, backing)?;
        let len = len.next_multiple_of(unit);
        let address = subject
            .map(space, len, backing)
            .map_err(failed(Action::Map))?;
        Ok::<_, Failure<_>>((address, end_of(address, len, unit)?))
    };
    let mut pages = match layout {
        Layout::Plain | Layout::Large => model.mapping(anonymous(len, Backing::Base)?.0, count),
        Layout::Pair => {
            let (a, b) = (
                anonymous(half, Backing::Base)?,
                anonymous(half, Backing::Base)?,
            );
            let halves = [a.min(b), a.max(b)].map(|(start, _)| model.mapping(start, count / 2));
            halves.concat()
        }
        Layout::AcrossTables => {
            let span = (TABLE * page).min(MAX_LEN);
            let (start, _) = anonymous(len + span, Backing::Base)?;
            let border = (start + half as u64).next_multiple_of(span as u64);
            model.mapping(border - half as u64, count)
        }
        Layout::EndOfHugePage(backing) => {
            model.mapping(anonymous(len, backing)?.1 - len as u64, count)
        }
        Layout::AcrossHugePages(backing) => {
            let side = (len - half).next_multiple_of(page_size(subject, backing)?);
            let start = subject.map(space, 2 * side, backing);
            let start = start.map_err(failed(Action::Map))?;
            end_of(start, 2 * side, page)?;
            model.mapping(start + (side - half) as u64, count)
        }
        Layout::File(sharing) => {
            let contents = &model.next_stamp()(&(0..len));
            let address = request(
                subject,
                space,
                Request::MapFile { contents, sharing },
                Action::Map,
            )?;
            end_of(address, len, page)?;
            model.file(address, contents, sharing)
        }
        Layout::Heap => {
            let address = request(subject, space, Request::GrowHeap { len }, Action::Map)?;
            end_of(address, len, page)?;
            model.mapping(address, count)
        }
    };
    if layout == Layout::Large {
        watch_landmarks(&mut pages, page);
    }
    model.add_area(area, pages);
    Ok(())
}

/// The end of `len` bytes that a subject has put at `address`, which must be aligned to `unit`.
pub(super) fn end_of<E>(address: u64, len: usize, unit: usize) -> Result<u64, Failure<E>> {
    let end = address.checked_add(len as u64);
    end.filter(|end| end.is_multiple_of(unit as u64))
        .ok_or(Failure::Nonsense("an impossible address"))
}

/// Landmarks count from the start of the area, and page tables from address 0.
fn watch_landmarks(pages: &mut [Page], page_size: usize) {
    let count = pages.len();
    for (number, page) in pages.iter_mut().enumerate() {
        let next_in_table = (page.address / page_size as u64 + 1) % TABLE as u64;
        page.watched = next_in_table <= 1 || is_landmark(number, count);
    }
}
