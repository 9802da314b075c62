//! `madvise`, as in Linux's `mm/madvise.c`.

use std::sync::Arc;

#[cfg(test)]
use super::bugs::Bug;
use super::files::File;
use super::layout::{has_hole, require_aligned};
use super::region::Region;
use super::{Context, Space, State};
use crate::manager::address::Pages;
use crate::manager::error::Result;
use crate::manager::sync::Mutex;
use crate::manager::{Address, Advice, Error};

/// Holes to make in files. That reaches other address spaces, so it waits until this one is unlocked.
type Punches = Vec<(Arc<File>, Pages)>;

impl State {
    /// Skips holes and reports them at the end, but stops at a region that refuses the advice.
    pub(in crate::manager) fn advise(
        &self,
        space: &Mutex<Space>,
        address: Address,
        len: u64,
        advice: Advice,
    ) -> Result<()> {
        require_aligned(address)?;
        let pages = address
            .pages(len)
            .ok_or(Error::invalid("the range wraps around"))?;
        let mut punches = Punches::new();
        let outcome = self.enter(space, |context| {
            let mut outcome = Ok(());
            for (pages, region) in context.regions(pages) {
                match region {
                    Some(region) => context.advise(pages, region, advice, &mut punches)?,
                    None => outcome = Err(has_hole()),
                }
            }
            outcome
        });
        let mut punched = Ok(());
        for (file, pages) in punches {
            punched = punched.and_then(|()| self.punch_file(&file, pages));
            self.close_file(file);
        }
        punched.and(outcome)
    }
}

impl Context<'_> {
    fn advise(
        &mut self,
        pages: Pages,
        mut region: Region,
        advice: Advice,
        punches: &mut Punches,
    ) -> Result<()> {
        match advice {
            Advice::DontNeed | Advice::WipeOnFork if region.device.is_some() => {
                return Err(Error::invalid("device memory cannot be discarded"));
            }
            Advice::Remove if region.device.is_some() => {
                return Err(Error::refused(libc::ENODEV, "a device has no holes"));
            }
            Advice::DontNeed => {
                (self.frames).allow_extents(self.space.table.growth_by_hole(&pages))?;
                #[cfg(test)]
                self.unpin_if(Bug::DiscardReleasesPins, &pages);
                self.drop_private_pages(pages);
                return Ok(());
            }
            Advice::Remove => {
                let window = region
                    .file
                    .ok_or(Error::invalid("private memory has no file to punch"))?;
                if !region.shared {
                    return Err(Error::refused(
                        libc::EACCES,
                        "a private mapping cannot change its file",
                    ));
                }
                let file = Arc::clone(&self.space.files[&window.id].0);
                punches.push((file, window.in_file(&pages)));
                return Ok(());
            }
            Advice::WipeOnFork if region.file.is_some() => {
                return Err(Error::invalid(
                    "only private anonymous memory can be wiped on fork",
                ));
            }
            Advice::WipeOnFork => region.wipe_on_fork = true,
            Advice::KeepOnFork => region.wipe_on_fork = false,
            Advice::DontFork => region.dont_fork = true,
            Advice::DoFork => {
                #[cfg(test)]
                self.move_if(Bug::DoForkMovesPages, &pages);
                region.dont_fork = false;
            }
            Advice::HugePage => region.huge = true,
        }
        // Here alone Linux turns ENOMEM into EAGAIN, which `ibv_reg_mr` passes on to its caller.
        let out_of_regions = |_| {
            Error::refused(
                libc::EAGAIN,
                "the limit on regions or on extents is reached",
            )
        };
        self.amend(pages, region).map_err(out_of_regions)
    }
}
