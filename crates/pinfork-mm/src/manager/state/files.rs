//! Files whose pages are frames, as on tmpfs, and the address spaces that map them.

use std::collections::BTreeMap;
use std::ops::Index;

use super::access::{read_pieces, write_pieces};
use super::frames::Frames;
use super::layout::MAX_FILE_LEN;
use super::supply::{Need, Purpose};
use super::table::{EVERYTHING, Table};
use super::{FileId, SpaceId, State};
use crate::manager::address::{Pages, intersection};
use crate::manager::error::Result;
use crate::manager::{Error, Limit, PAGE_SIZE};

#[derive(Debug)]
pub(super) struct File {
    pub(super) table: Table,
    /// In bytes. No page that lies wholly past this has a frame.
    pub(super) len: u64,
    /// How many of each address space's pages show it. Pages, unlike regions, never split or merge.
    mappers: BTreeMap<SpaceId, u64>,
    has_handle: bool,
}

/// Every file that has a handle or is mapped.
#[derive(Debug, Default)]
pub(super) struct Files {
    files: BTreeMap<FileId, File>,
    next: u64,
}

const LIVE: &str = "a file lives as long as its handle and its mappings";

impl Files {
    /// What [`add`](Self::add) will return.
    pub(super) fn next_id(&self) -> FileId {
        FileId(self.next)
    }

    pub(super) fn new_id(&mut self) -> FileId {
        self.next += 1;
        FileId(self.next - 1)
    }

    pub(super) fn add(&mut self, frames: &Frames, len: u64, has_handle: bool) -> Result<FileId> {
        frames.options.allow(Limit::Files, self.files.len(), 1)?;
        let (id, table) = (self.next_id(), Table::new(&frames.tally));
        self.next += 1;
        self.files.insert(
            id,
            File {
                table,
                len,
                mappers: BTreeMap::new(),
                has_handle,
            },
        );
        Ok(id)
    }

    pub(super) fn get_mut(&mut self, id: FileId) -> &mut File {
        self.files.get_mut(&id).expect(LIVE)
    }

    pub(super) fn add_mapper(&mut self, id: FileId, space: SpaceId, pages: u64) {
        *self.get_mut(id).mappers.entry(space).or_default() += pages;
    }

    pub(super) fn remove_mapper(
        &mut self,
        frames: &mut Frames,
        id: FileId,
        space: SpaceId,
        pages: u64,
    ) {
        let mappers = &mut self.get_mut(id).mappers;
        let left = mappers.remove(&space).expect(LIVE) - pages;
        if left > 0 {
            mappers.insert(space, left);
        }
        self.remove_if_unused(frames, id);
    }

    fn remove_if_unused(&mut self, frames: &mut Frames, id: FileId) {
        let file = self.get_mut(id);
        if !file.has_handle && file.mappers.is_empty() {
            frames.clear(&mut file.table, EVERYTHING);
            self.files.remove(&id);
        }
    }
}

impl Index<FileId> for Files {
    type Output = File;

    fn index(&self, id: FileId) -> &File {
        self.files.get(&id).expect(LIVE)
    }
}

fn too_long() -> Error {
    Error::refused(libc::EFBIG, "no file can be that long")
}

impl State {
    pub(in crate::manager) fn create_file(&mut self) -> Result<FileId> {
        self.files.add(&self.frames, 0, true)
    }

    pub(in crate::manager) fn close_file(&mut self, id: FileId) {
        self.files.get_mut(id).has_handle = false;
        self.files.remove_if_unused(&mut self.frames, id);
    }

    pub(in crate::manager) fn file_len(&self, id: FileId) -> u64 {
        self.files[id].len
    }

    pub(in crate::manager) fn read_file(
        &self,
        id: FileId,
        offset: u64,
        bytes: &mut [u8],
    ) -> Result<usize> {
        let file = &self.files[id];
        let len = bytes
            .len()
            .min(usize::try_from(file.len.saturating_sub(offset)).unwrap_or(usize::MAX));
        if len > 0 {
            read_pieces(&self.frames.memory, file.table.pieces(offset, len), bytes)?;
        }
        Ok(len)
    }

    pub(in crate::manager) fn write_file(
        &mut self,
        id: FileId,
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
        let file = self.files.get_mut(id);
        let holes = file.table.walk(offset / PAGE_SIZE..end.div_ceil(PAGE_SIZE));
        let holes = holes.filter(|(_, frame)| frame.is_none());
        let needs = holes.map(|(pages, _)| Need {
            file: Some(id),
            pages,
            source: None,
        });
        for grant in self.frames.supply(needs.collect(), 0, Purpose::Access)? {
            file.table.set(grant.need.pages, Some(grant.frame));
        }
        file.len = file.len.max(end);
        write_pieces(
            &self.frames.memory,
            file.table.pieces(offset, bytes.len()),
            bytes,
        )
    }

    /// Linux's `shmem_setattr`. Private copies of the pages that are cut off go too.
    pub(in crate::manager) fn resize_file(&mut self, id: FileId, len: u64) -> Result<()> {
        if len > MAX_FILE_LEN {
            return Err(too_long());
        }
        let file = &self.files[id];
        if len <= file.len {
            // The last page stays, with any pin on it, and loses its tail in place.
            let zeros: Vec<u8> = (len..len.next_multiple_of(PAGE_SIZE)).map(|_| 0).collect();
            write_pieces(
                &self.frames.memory,
                file.table.pieces(len, zeros.len()),
                &zeros,
            )?;
            self.evict(id, len.div_ceil(PAGE_SIZE)..EVERYTHING.end, true);
        }
        self.files.get_mut(id).len = len;
        Ok(())
    }

    pub(super) fn punch_file(&mut self, id: FileId, pages: Pages) -> Result<()> {
        self.frames
            .allow_extents(self.files[id].table.growth_by_hole(&pages))?;
        self.evict(id, pages, false);
        Ok(())
    }

    /// Takes `gone` from the file and from all who map it. A pin keeps the frames that it has.
    fn evict(&mut self, id: FileId, gone: Pages, even_copies: bool) {
        let mappers: Vec<_> = self.files[id].mappers.keys().copied().collect();
        for mapper in mappers {
            let mut context = self.space(mapper);
            for (pages, region) in context.regions(EVERYTHING) {
                let Some(window) = region
                    .and_then(|region| region.file)
                    .filter(|window| window.id == id)
                else {
                    continue;
                };
                let shown = intersection(&window.in_file(&pages), &gone);
                match (shown.is_empty(), even_copies) {
                    (true, _) => {}
                    (false, true) => context.drop_private_pages(window.in_space(&shown)),
                    (false, false) => context.space.cache.unmap(window.in_space(&shown)),
                }
            }
        }
        self.frames.clear(&mut self.files.get_mut(id).table, gone);
    }
}
