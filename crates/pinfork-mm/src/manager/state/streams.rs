//! Telling a guest that runs straight through its memory from one that touches a page here and there.
//!
//! A fault here costs several of Linux's, so it pays to get ahead of the guest. But frames that it
//! never uses are wasted, so a stream earns its window: by faulting exactly where the last one ended.

use std::collections::VecDeque;
use std::{fmt, mem};

use crate::manager::address::{BLOCK, Pages, aligned_around, count};

/// The streams that an address space follows at once: a few for each of its busy threads.
const MAX_STREAMS: usize = 64;
/// Up to this many pages, a window is as long as the stream so far. Past it, it is a quarter.
pub(super) const SHORT_WINDOW: u64 = 16;
const MAX_WINDOW: u64 = 4 * BLOCK;
/// The most new streams that get a head start before another has to prove itself.
const MAX_HEAD_STARTS: u32 = 15;

/// How far a fault got.
#[derive(Debug)]
pub(super) struct Reach {
    /// The pages around it that need no other fault.
    pub(super) usable: Pages,
    /// The pages that it gave frames, if they had none.
    pub(super) backed: Pages,
    /// The page next to `usable` that has its frame, and was kept from the platform.
    ///
    /// A guest that takes long strides would land on the end of every aligned window, and so look
    /// like a stream for ever. Like the mark of Linux's readahead, this page finds it out.
    pub(super) mark: Option<u64>,
}

/// Faults that followed one another, upwards or downwards.
#[derive(Debug)]
struct Stream {
    last: Reach,
    store: bool,
    /// The pages that it has covered.
    len: u64,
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

impl Window {
    /// Whether its length is owed to other streams, which is no ground for filling in holes.
    pub(super) fn is_head_start(&self) -> bool {
        self.behind == 0 && count(&self.pages) > 1
    }
}

/// What a guest that rewrites one buffer after another has earned: that the next few start at
/// [`SHORT_WINDOW`] pages. A stream that starts without that is on trial, and must get as far.
#[derive(Default)]
struct Habit {
    on_trial: bool,
    passed_in_a_row: u32,
    head_starts: u32,
}

impl Habit {
    /// Whether a new stream of stores gets a head start.
    fn start(&mut self) -> bool {
        if self.head_starts > 0 {
            self.head_starts -= 1;
            return true;
        }
        if self.on_trial {
            self.passed_in_a_row = 0;
        }
        self.on_trial = true;
        false
    }

    fn pass(&mut self) {
        if mem::take(&mut self.on_trial) {
            self.head_starts = self.passed_in_a_row;
            self.passed_in_a_row = MAX_HEAD_STARTS.min(self.passed_in_a_row + 1);
        }
    }
}

#[derive(Default)]
pub(super) struct Streams {
    /// The latest is first.
    streams: VecDeque<Stream>,
    habit: Habit,
}

impl Streams {
    /// The window for a fault at `page`. Its stream is forgotten until [`record`](Self::record).
    pub(super) fn window(&mut self, page: u64, store: bool) -> Window {
        let continues = |stream: &Stream| {
            let Reach { usable, mark, .. } = &stream.last;
            let adjacent = page == usable.end || page + 1 == usable.start;
            (adjacent && stream.store == store) || *mark == Some(page)
        };
        let found = self.streams.iter().position(continues);
        let Some(stream) = found.and_then(|index| self.streams.remove(index)) else {
            let len = if store && self.habit.start() {
                SHORT_WINDOW
            } else {
                1
            };
            let end = aligned_around(page, len).end;
            return Window {
                pages: page..end,
                last: end - 1,
                store,
                behind: 0,
            };
        };
        let earned = (stream.len / 4).max(stream.len.min(SHORT_WINDOW));
        let len = 1 << earned.clamp(1, MAX_WINDOW).ilog2();
        let Reach { usable, backed, .. } = stream.last;
        let (pages, last) = if page >= usable.end {
            let end = aligned_around(page.max(backed.end), len).end;
            (page..end, end - 1)
        } else {
            let start = aligned_around(page.min(backed.start.saturating_sub(1)), len).start;
            (start..page + 1, start)
        };
        Window {
            pages,
            last,
            store: store || stream.store,
            behind: stream.len,
        }
    }

    /// Notes how far the fault of `window` got.
    pub(super) fn record(&mut self, window: &Window, reach: Reach) {
        let covered = count(if window.store {
            &reach.backed
        } else {
            &reach.usable
        });
        let len = window.behind.saturating_add(covered);
        if window.store && (1..SHORT_WINDOW).contains(&window.behind) && len >= SHORT_WINDOW {
            self.habit.pass();
        }
        self.streams.truncate(MAX_STREAMS - 1);
        self.streams.push_front(Stream {
            last: reach,
            store: window.store,
            len,
        });
    }
}

/// Nothing, since guesses are no part of the books.
impl fmt::Debug for Streams {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Streams").finish_non_exhaustive()
    }
}
