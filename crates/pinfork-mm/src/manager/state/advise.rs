//! `madvise`, as in Linux's `mm/madvise.c`.

use super::layout::{has_hole, require_aligned};
use super::region::Region;
use super::{SpaceId, State};
use crate::manager::address::Pages;
use crate::manager::error::Result;
use crate::manager::{Address, Advice, Error};

impl State {
    /// Skips holes and reports them at the end, but stops at a region that refuses the advice.
    pub(in crate::manager) fn advise(
        &mut self,
        id: SpaceId,
        address: Address,
        len: u64,
        advice: Advice,
    ) -> Result<()> {
        require_aligned(address)?;
        let pages = address
            .pages(len)
            .ok_or(Error::invalid("the range wraps around"))?;
        let mut outcome = Ok(());
        for (pages, region) in self.space(id).regions(pages) {
            match region {
                Some(region) => self.advise_region(id, pages, region, advice)?,
                None => outcome = Err(has_hole()),
            }
        }
        outcome
    }

    fn advise_region(
        &mut self,
        id: SpaceId,
        pages: Pages,
        mut region: Region,
        advice: Advice,
    ) -> Result<()> {
        let mut context = self.space(id);
        match advice {
            Advice::DontNeed | Advice::WipeOnFork if region.device.is_some() => {
                return Err(Error::invalid("device memory cannot be discarded"));
            }
            Advice::Remove if region.device.is_some() => {
                return Err(Error::refused(libc::ENODEV, "a device has no holes"));
            }
            Advice::DontNeed => {
                context
                    .frames
                    .allow_extents(context.space.table.growth_by_hole(&pages))?;
                context.drop_private_pages(pages);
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
                return self.punch_file(window.id, window.in_file(&pages));
            }
            Advice::WipeOnFork if region.file.is_some() => {
                return Err(Error::invalid(
                    "only private anonymous memory can be wiped on fork",
                ));
            }
            Advice::WipeOnFork => region.wipe_on_fork = true,
            Advice::KeepOnFork => region.wipe_on_fork = false,
            Advice::DontFork => region.dont_fork = true,
            Advice::DoFork => region.dont_fork = false,
            Advice::HugePage => region.huge = true,
        }
        // Here alone Linux turns ENOMEM into EAGAIN, which `ibv_reg_mr` passes on to its caller.
        let out_of_regions = |_| {
            Error::refused(
                libc::EAGAIN,
                "the limit on regions or on extents is reached",
            )
        };
        context.amend(pages, region).map_err(out_of_regions)
    }
}
