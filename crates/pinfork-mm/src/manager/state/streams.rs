//! Telling a guest that runs straight through its memory from one that touches a page here and there.
//!
//! A fault here costs several of Linux's, so it pays to get ahead of the guest. But frames that it
//! never uses are wasted, so a stream earns its window: by faulting exactly where the last one ended.

use std::collections::VecDeque;

use crate::manager::address::{BLOCK, Pages, aligned_around};

/// The streams that an address space follows at once: a few for each of its busy threads.
const MAX_STREAMS: usize = 64;
/// Up to this many pages, a window is as long as the stream so far. Past it, it is a quarter.
pub(super) const SHORT_WINDOW: u64 = 16;
const MAX_WINDOW: u64 = 4 * BLOCK;

/// Faults that followed one another, upwards or downwards.
#[derive(Debug)]
struct Stream {
    /// The pages around its last fault that need no other.
    reached: Pages,
    store: bool,
    /// The pages that it has covered.
    len: u64,
    /// The page next to `reached` that has its frame, and was kept from the platform.
    ///
    /// A guest that takes long strides would land on the end of every aligned window, and so look
    /// like a stream for ever. Like the mark of Linux's readahead, this page finds it out.
    mark: Option<u64>,
}

/// The pages that a fault should deal with.
#[derive(Clone, Debug)]
pub(super) struct Window {
    pub(super) pages: Pages,
    /// The page at its far end.
    pub(super) last: u64,
    /// Whether they are for stores. A load from the mark of a stream of stores goes on with it.
    pub(super) store: bool,
    /// The length of its stream before it.
    behind: u64,
}

/// The latest is first.
#[derive(Default)]
pub(super) struct Streams(VecDeque<Stream>);

impl Streams {
    /// The window for a fault at `page`. Its stream is forgotten until [`record`](Self::record).
    pub(super) fn window(&mut self, page: u64, store: bool) -> Window {
        let continues = |stream: &Stream| {
            let adjacent = page == stream.reached.end || page + 1 == stream.reached.start;
            (adjacent && stream.store == store) || stream.mark == Some(page)
        };
        let found = self.0.iter().position(continues);
        let Some(stream) = found.and_then(|index| self.0.remove(index)) else {
            return Window {
                pages: page..page + 1,
                last: page,
                store,
                behind: 0,
            };
        };
        let earned = (stream.len / 4).max(stream.len.min(SHORT_WINDOW));
        let len = 1 << earned.clamp(1, MAX_WINDOW).ilog2();
        let skipped = u64::from(stream.mark == Some(page));
        let (pages, last) = if page >= stream.reached.end {
            let end = aligned_around(page + skipped, len).end;
            (page..end, end - 1)
        } else {
            let start = aligned_around(page.saturating_sub(skipped), len).start;
            (start..page + 1, start)
        };
        Window {
            pages,
            last,
            store: store || stream.store,
            behind: stream.len,
        }
    }

    /// Notes that the fault of `window` covered so many pages, and that the guest can use `reached`.
    pub(super) fn record(
        &mut self,
        window: &Window,
        covered: u64,
        reached: Pages,
        mark: Option<u64>,
    ) {
        self.0.truncate(MAX_STREAMS - 1);
        self.0.push_front(Stream {
            reached,
            store: window.store,
            len: window.behind.saturating_add(covered),
            mark,
        });
    }
}

/// Nothing, since guesses are no part of the books.
impl std::fmt::Debug for Streams {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Streams").finish_non_exhaustive()
    }
}
