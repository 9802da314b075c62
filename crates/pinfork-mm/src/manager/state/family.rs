//! Who moves when a shared page is copied: the younger address spaces, and not the one that writes.
//!
//! If the writer moved, as it does on Linux, each fork would leave a job's heap more scattered, and
//! pinning it would take a copy or a host mapping for each piece. So the eldest of those who share
//! a frame keeps it, and the copy goes to the others, who mostly soon exit.
//!
//! This is only a preference. If a sharer is older, is busy or has remapped the page, or if there
//! are too many, the writer takes the copy after all, and a pin can still [gather](super::gather).

use std::collections::BTreeSet;
use std::sync::Arc;

use super::backing::Replaced;
use super::supply::{Grant, Purpose};
use super::{Context, Space, SpaceId};
use crate::manager::address::{Pages, moved_to};
use crate::manager::sync::{Mutex, lock, lock_those_not_busy};

/// Each sharer that moves may cost a call to its platform. A store pays for this many.
const MAX_MOVED_BY_STORE: usize = 8;
/// A pin pays for more, since it fixes the page where it is. No larger family is searched.
const MAX_MOVED: usize = 64;

/// The living address spaces that forks have made of one, and so may share frames.
pub(super) type Family = Arc<Mutex<BTreeSet<SpaceId>>>;

/// Pages that have a copy, both as their first frames.
struct Copied {
    pages: Pages,
    original: u64,
    copy: u64,
    /// The other address spaces that have the original.
    sharers: usize,
}

impl Context<'_> {
    /// The others of the family that `keep` chooses.
    pub(super) fn relatives(&self, keep: impl Fn(SpaceId) -> bool) -> Vec<Arc<Mutex<Space>>> {
        let family = lock(&self.space.family);
        let others = family.iter().copied().filter(|&id| id != self.space.id);
        let ids: Vec<_> = others.filter(|&id| keep(id)).collect();
        drop(family);
        ids.into_iter()
            .filter_map(|id| self.state.space(id))
            .collect()
    }

    /// Ends the sharing of the private pages that `grants` have copied.
    pub(super) fn part_from_sharers(
        &mut self,
        grants: &[Grant],
        purpose: Purpose,
        replaced: &mut Replaced,
    ) {
        let mut copies = Vec::new();
        for Grant { need, frame, .. } in grants {
            let Some(source) = need.source else { continue };
            self.frames
                .users(need.pages.clone(), source, |pages, original, users| {
                    copies.push(Copied {
                        pages,
                        original,
                        copy: frame + (original - source),
                        sharers: users.maps as usize - 1,
                    });
                });
        }
        let most = match purpose {
            Purpose::Pin(_) => MAX_MOVED,
            _ => MAX_MOVED_BY_STORE,
        };
        let younger = self.younger_relatives();
        let may_move = |copied: &Copied| copied.sharers <= most.min(younger.len());
        let mut locked = Vec::new();
        if copies.iter().any(may_move) {
            locked = lock_those_not_busy(&younger);
        }
        for copied in copies {
            let Copied {
                ref pages,
                original,
                copy,
                ..
            } = copied;
            let mut sharers: Vec<_> = (locked.iter_mut())
                .filter(|space| space.table.is_exactly(pages, Some(original)))
                .collect();
            // Only who has a frame can share it further, so with all of them locked the count holds.
            if !may_move(&copied) || sharers.len() + 1 != self.frames.maps(original, pages) {
                self.move_pages(pages.clone(), copy, replaced);
                continue;
            }
            for sharer in &mut sharers {
                sharer.cache.unmap(pages.clone());
                sharer.table.set(pages.clone(), Some(copy));
                self.frames.hold(moved_to(copy, pages));
            }
            let mut unused = vec![moved_to(original, pages); sharers.len()];
            unused.push(moved_to(copy, pages));
            self.frames.release(unused);
        }
    }

    fn younger_relatives(&self) -> Vec<Arc<Mutex<Space>>> {
        // Plain copy-on-write is there to show what happens when the writer moves.
        if !self.frames.options.early_copy || lock(&self.space.family).len() > MAX_MOVED + 1 {
            return Vec::new();
        }
        self.relatives(|id| id > self.space.id)
    }
}
