//! Files whose pages are frames, as on tmpfs, and the address spaces that map them.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Bound;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::access::{read_pieces, write_pieces};
use super::frames::Frames;
use super::original::Original;
use super::plots::Plots;
use super::region::FileId;
use super::supply::{Grant, Need, Purpose};
use super::table::{EVERYTHING, Piece, Table};
use super::{SpaceId, State};
use crate::manager::address::{Pages, moved_to};
use crate::manager::error::Result;
use crate::manager::sync::{Mutex, MutexGuard, lock};
use crate::manager::{Error, Limit, PAGE_SIZE};

/// Linux's `MAX_LFS_FILESIZE`: no byte of a file is past this.
pub(super) const MAX_FILE_LEN: u64 = i64::MAX as u64;

/// Its handle and its mappers each have it in an `Arc`, and give that to [`State::close_file`].
#[derive(Debug)]
pub(in crate::manager) struct File {
    pub(super) id: FileId,
    /// Held throughout a read, a write, a resize or a punch, as Linux's inode lock is. A frame that
    /// leaves the table is freed only under it, once every mapper has been visited.
    call: Mutex<()>,
    inode: Mutex<Inode>,
    /// What its holes hold, if not zeros. Such a file gets no new holes.
    original: Option<Original>,
}

#[derive(Debug)]
pub(super) struct Inode {
    pub(super) table: Table,
    /// In bytes. No page that lies wholly past this has a frame.
    pub(super) len: u64,
    pub(super) mappers: BTreeSet<SpaceId>,
    plots: Plots,
}

impl File {
    pub(super) fn inode(&self) -> MutexGuard<'_, Inode> {
        lock(&self.inode)
    }

    pub(in crate::manager) fn number(&self) -> u64 {
        self.id.0
    }

    pub(in crate::manager) fn len(&self) -> u64 {
        self.inode().len
    }

    /// What a hole from `page` on holds, if not zeros.
    pub(super) fn original(&self, page: u64) -> Option<Original> {
        self.original.as_ref().map(|original| original.ahead(page))
    }

    /// Reads what its holes hold into those `pieces` of `bytes`, which are its bytes from `offset`.
    pub(super) fn read_holes(
        &self,
        pieces: impl Iterator<Item = Piece>,
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<()> {
        let Some(original) = &self.original else {
            return Ok(());
        };
        for Piece { buffer, .. } in pieces.filter(|piece| piece.offset.is_none()) {
            (original.read(offset.wrapping_add(buffer.start as u64), &mut bytes[buffer]))
                .map_err(Error::host("read a file of the host's"))?;
        }
        Ok(())
    }

    fn allow_new_holes(&self) -> Result<()> {
        match self.original {
            Some(_) => Err(Error::refused(
                libc::EPERM,
                "a copy of a host's file cannot lose pages",
            )),
            None => Ok(()),
        }
    }

    /// Adds the need for the hole at `pages` to `needs`.
    pub(super) fn need(&self, frames: &Frames, pages: Pages, needs: &mut Vec<Need>) {
        let mut inode = self.inode();
        let all = 0..pages.end.max(inode.len.div_ceil(PAGE_SIZE));
        let need = Need {
            file: Some(self.id),
            original: self.original(pages.start),
            pages,
            ..Need::default()
        };
        inode.plots.place(frames, need, &all, needs);
    }

    /// Enters a grant, except where another mapper was quicker or the file was cut meanwhile.
    pub(super) fn enter(&self, frames: &Frames, grant: &Grant) {
        let (mut inode, wanted, mut spare) = (self.inode(), &grant.need.pages, Vec::new());
        let end = (inode.len.div_ceil(PAGE_SIZE)).clamp(wanted.start, wanted.end);
        let granted = |pages: &Pages| moved_to(grant.frame + (pages.start - wanted.start), pages);
        for (pages, frame) in inode.table.walk(wanted.start..end).collect::<Vec<_>>() {
            match frame {
                Some(_) => spare.push(granted(&pages)),
                None => inode.table.set(pages.clone(), Some(granted(&pages).start)),
            }
        }
        drop(inode);
        spare.push(granted(&(end..wanted.end)));
        frames.release(spare);
    }

    fn pieces(&self, offset: u64, len: usize) -> impl Iterator<Item = Piece> + Clone + use<> {
        let pieces: Vec<_> = self.inode().table.pieces(offset, len).collect();
        pieces.into_iter()
    }
}

fn too_long() -> Error {
    Error::refused(libc::EFBIG, "no file can be that long")
}

impl State {
    pub(super) fn new_file_id(&self) -> FileId {
        FileId(self.next_file.fetch_add(1, Relaxed))
    }

    pub(in crate::manager) fn create_file(&self, len: u64) -> Result<Arc<File>> {
        self.add_file(len, None)
    }

    pub(in crate::manager) fn create_copy(&self, file: fs::File) -> Result<Arc<File>> {
        let metadata = file.metadata().map_err(Error::host("examine a file"))?;
        if !metadata.is_file() {
            return Err(Error::refused(
                libc::ENODEV,
                "only a regular file can be mapped",
            ));
        }
        let readable = rustix::io::pread(&file, &mut [0; 0], 0).is_ok();
        if !readable {
            return Err(Error::refused(
                libc::EACCES,
                "the file is not open for reading",
            ));
        }
        self.add_file(metadata.len(), Some(Original::new(file, metadata.len())))
    }

    fn add_file(&self, len: u64, original: Option<Original>) -> Result<Arc<File>> {
        self.take(Limit::Files, 1)?;
        let inode = Inode {
            table: Table::new(&self.frames.tally),
            len,
            mappers: BTreeSet::new(),
            plots: Plots::default(),
        };
        Ok(Arc::new(File {
            id: self.new_file_id(),
            call: Mutex::new(()),
            inode: Mutex::new(inode),
            original,
        }))
    }

    /// The last to close a file frees its frames.
    pub(in crate::manager) fn close_file(&self, file: Arc<File>) {
        if let Some(file) = Arc::into_inner(file) {
            let frames = file.inode().table.take(EVERYTHING);
            self.frames.release(frames);
            self.give_back(Limit::Files, 1);
        }
    }

    pub(in crate::manager) fn read_file(
        &self,
        file: &File,
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<usize> {
        let _call = lock(&file.call);
        let left = usize::try_from(file.len().saturating_sub(offset)).unwrap_or(usize::MAX);
        let len = bytes.len().min(left);
        if len > 0 {
            let pieces = file.pieces(offset, len);
            read_pieces(&self.frames.memory, pieces.clone(), bytes)?;
            file.read_holes(pieces, offset, bytes)?;
        }
        Ok(len)
    }

    pub(in crate::manager) fn write_file(
        &self,
        file: &File,
        offset: u64,
        bytes: &[u8],
    ) -> Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let end = offset
            .checked_add(bytes.len() as u64)
            .filter(|&end| end <= MAX_FILE_LEN);
        let end = end.ok_or_else(too_long)?;
        let _call = lock(&file.call);
        let pages = offset / PAGE_SIZE..end.div_ceil(PAGE_SIZE);
        let (runs, mut needs) = (
            file.inode().table.walk(pages).collect::<Vec<_>>(),
            Vec::new(),
        );
        for (pages, _) in runs.into_iter().filter(|(_, frame)| frame.is_none()) {
            file.need(&self.frames, pages, &mut needs);
        }
        // Unlike a store, this call can tell the guest that it failed.
        self.frames.allow_extents(needs.len())?;
        let grants = self.frames.supply(needs, Purpose::Access)?;
        let len = file.len().max(end);
        file.inode().len = len;
        for grant in &grants {
            file.enter(&self.frames, grant);
        }
        write_pieces(&self.frames.memory, file.pieces(offset, bytes.len()), bytes)
    }

    /// Linux's `shmem_setattr`. Private copies of the pages that are cut off go too.
    pub(in crate::manager) fn resize_file(&self, file: &File, len: u64) -> Result<()> {
        if len > MAX_FILE_LEN {
            return Err(too_long());
        }
        let _call = lock(&file.call);
        if len > file.len() {
            file.inode().len = len;
            return Ok(());
        }
        file.allow_new_holes()?;
        // The last page stays, with any pin on it, and loses its tail in place.
        let zeros: Vec<u8> = (len..len.next_multiple_of(PAGE_SIZE)).map(|_| 0).collect();
        write_pieces(&self.frames.memory, file.pieces(len, zeros.len()), &zeros)?;
        file.inode().len = len;
        self.evict(file, len.div_ceil(PAGE_SIZE)..EVERYTHING.end, true)
    }

    pub(super) fn punch_file(&self, file: &File, pages: Pages) -> Result<()> {
        file.allow_new_holes()?;
        let _call = lock(&file.call);
        let growth = file.inode().table.growth_by_hole(&pages);
        self.frames.allow_extents(growth)?;
        self.evict(file, pages, false)
    }

    /// Takes `gone` from the file and from all who map it. A pin keeps the frames that it has.
    ///
    /// Mappers are visited one at a time, oldest first. So a child that is forked meanwhile, by a
    /// parent that has yet to be visited, is visited too.
    fn evict(&self, file: &File, gone: Pages, even_copies: bool) -> Result<()> {
        let frames = file.inode().table.take(gone.clone());
        let next = |after| {
            file.inode()
                .mappers
                .range((after, Bound::Unbounded))
                .next()
                .copied()
        };
        let mut after = Bound::Unbounded;
        while let Some(id) = next(after) {
            after = Bound::Excluded(id);
            let Some(space) = self.space(id) else {
                continue;
            };
            // If its platform has panicked, it may still show the frames, and they are never freed.
            self.enter(&space, |mapper| {
                for pages in mapper.space.regions.showing(file.id, &gone) {
                    match even_copies {
                        true => mapper.drop_private_pages(pages),
                        false => mapper.space.cache.unmap(pages),
                    }
                }
                Ok(())
            })?;
        }
        self.frames.release(frames);
        Ok(())
    }
}
