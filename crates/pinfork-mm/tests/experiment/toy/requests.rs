//! The calls that a kernel may lack.

use std::ops::Range;
use std::rc::Rc;

use pinfork_mm::{Access, Request, Sharing, Storer};

use super::faults::Fault;
use super::slips::Fact;
use super::{Kind, PAGE, Page, Toy, address_of, pages};

impl Toy {
    pub(super) fn carry_out(&mut self, id: usize, request: Request<'_>) -> u64 {
        match request {
            Request::Remap { address, len } => {
                return self.remap(id, pages(address, len), len, Fact::WasMoved);
            }
            Request::Grow {
                address,
                len,
                new_len,
            } => return self.remap(id, pages(address, len), new_len, Fact::WasGrown),
            Request::GrowHeap { len } => {
                return address_of(self.add_mapping(id, len / PAGE, Kind::Heap));
            }
            Request::MapFile { contents, sharing } => return self.map_file(id, contents, sharing),
            Request::Protect {
                address,
                len,
                access,
            } => self.protect(id, pages(address, len), Some(access)),
            Request::ProtectNone { address, len } => self.protect(id, pages(address, len), None),
            Request::Unmap { address, len } => self.unmap(id, pages(address, len)),
            Request::Discard { address, len } => self.discard(id, pages(address, len)),
            Request::FreeLazily { address, len } => self.free_lazily(id, pages(address, len)),
            Request::DontFork { address, len } => {
                self.set_inherited(id, pages(address, len), false)
            }
            Request::DoFork { address, len } => self.set_inherited(id, pages(address, len), true),
            Request::MapDevice { .. } => self.process(id).has_device = true,
            Request::Store { address, bytes, by } => self.store_by(id, address, bytes, by),
            Request::LimitMemory { pages } => self.spare = pages,
            Request::StartFork => self.start_fork(id),
            _ => panic!("the toy does not know {request:?}"),
        }
        0
    }

    fn protect(&mut self, id: usize, pages: Range<usize>, access: Option<Access>) {
        for number in pages.clone() {
            let page = self.page(id, number);
            page.access = access;
            page.was_split_off |= page.mapping != pages.start;
            page.past.set(Fact::WasProtected, true);
            page.past.set(Fact::WasInaccessible, access.is_none());
            if self.has(Fault::ProtectMakesCopyOnWrite) {
                self.take_for_shared(id, number);
            }
        }
    }

    /// Has the next store copy the page.
    fn take_for_shared(&mut self, id: usize, number: usize) {
        let page = self.page(id, number);
        page.copy_on_write = true;
        let frame = page.frame;
        self.frames[frame].sharers += 1;
    }

    fn remap(&mut self, id: usize, pages: Range<usize>, new_len: usize, fact: Fact) -> u64 {
        self.note(id, pages.clone(), fact);
        let mapping = self.add_mapping(id, new_len / PAGE, Kind::Plain);
        for (old, new) in pages.zip(mapping..) {
            let page = self.process(id).pages[old].take().unwrap();
            *self.page(id, new) = Page { mapping, ..page };
            if fact == Fact::WasGrown && self.has(Fault::GrowCopies) && page.kind == Kind::Plain {
                self.take_for_shared(id, new);
            }
        }
        address_of(mapping)
    }

    fn unmap(&mut self, id: usize, pages: Range<usize>) {
        for number in pages {
            let page = self.process(id).pages[number].take().unwrap();
            self.drop_page(page, Fault::UnmapFreesPinnedFrames);
        }
    }

    fn discard(&mut self, id: usize, pages: Range<usize>) {
        self.note(id, pages.clone(), Fact::WasDiscarded);
        for number in pages {
            let old = *self.page(id, number);
            if old.kind != Kind::SharedFile {
                self.drop_page(old, Fault::DiscardFreesPinnedFrames);
                let page = self.page(id, number);
                (page.frame, page.copy_on_write) = (page.original, true);
            }
        }
    }

    /// Both are allowed, so it keeps some ranges and drops others at once.
    fn free_lazily(&mut self, id: usize, pages: Range<usize>) {
        self.note(id, pages.clone(), Fact::WasFreedLazily);
        if pages.start.is_multiple_of(3) {
            self.discard(id, pages);
        }
    }

    fn set_inherited(&mut self, id: usize, pages: Range<usize>, is_inherited: bool) {
        self.note(id, pages.clone(), Fact::WasKeptFromChildren);
        pages.for_each(|number| self.page(id, number).is_inherited = is_inherited);
    }

    fn map_file(&mut self, id: usize, contents: &[u8], sharing: Sharing) -> u64 {
        let kind = match sharing {
            Sharing::Shared => Kind::SharedFile,
            _ => Kind::PrivateFile,
        };
        let mapping = self.add_mapping(id, contents.len() / PAGE, kind);
        for (bytes, number) in contents.chunks(PAGE).zip(mapping..) {
            let frame = self.add_frame(Some(Rc::new(bytes.to_vec())));
            let page = self.page(id, number);
            (page.frame, page.original) = (frame, frame);
            page.copy_on_write = kind == Kind::PrivateFile;
        }
        address_of(mapping)
    }

    fn store_by(&mut self, id: usize, address: u64, bytes: &[u8], storer: Storer) {
        let pages = pages(address, bytes.len());
        let (fact, unpins) = match storer {
            Storer::Kernel => (Fact::WasStoredByTheKernel, false),
            Storer::Thread => (Fact::WasStoredByAThread, self.has(Fault::ThreadsExitUnpins)),
            _ => (
                Fact::WasStoredInAVfork,
                self.has(Fault::VforkChildsExitUnpins),
            ),
        };
        self.note(id, pages.clone(), fact);
        let is_kernel = storer == Storer::Kernel;
        if is_kernel && self.has(Fault::KernelStoreCopies) {
            pages.for_each(|number| self.take_for_shared(id, number));
        }
        let unshares = !(is_kernel && self.has(Fault::KernelStoreDoesNotUnshare));
        self.store(id, address, bytes, unshares);
        if unpins {
            for page in self.processes[&id].pages.iter().flatten() {
                self.frames[page.frame].pins = 0;
            }
        }
    }
}
