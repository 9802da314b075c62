//! A sandbox kernel that keeps its memory manager: here a toy whose pages are `Rc`s.

use std::cell::Cell;
use std::rc::Rc;

use pinfork_mm::{Access, Backing, Feature, Identity, Processes, Request, Subject};
use pinfork_provider::{Inventory, Provider};

const PAGE: usize = 64;
type Frame = Rc<[Cell<u8>; PAGE]>;
type Result<T> = std::result::Result<T, &'static str>;

#[derive(Clone)]
struct Page {
    frame: Frame,
    copy_on_write: bool,
    pinned: bool,
}

impl Page {
    fn zeros() -> Self {
        Self {
            frame: Rc::new([0; PAGE].map(Cell::new)),
            copy_on_write: false,
            pinned: false,
        }
    }

    fn unshare(&mut self) -> &mut Self {
        if std::mem::take(&mut self.copy_on_write) {
            self.frame = Rc::new((*self.frame).clone());
        }
        self
    }
}

type Space = Vec<Page>;
/// The frames, and where the pin starts in the first.
type Pin = (Vec<Frame>, usize);

struct Toy {
    identity: Identity,
    copies_pinned_pages: bool,
}

fn index(address: u64) -> usize {
    address.try_into().expect("an address that `map` gave")
}

impl Processes for Toy {
    type Space = Space;
    type Error = &'static str;

    /// Its guests have no `mprotect`, `mremap` or files, and running out of memory ends them.
    fn lacks(&self, feature: Feature) -> bool {
        feature != Feature::Fork
    }

    fn page_size(&self, backing: Backing) -> Option<usize> {
        (backing == Backing::Base).then_some(PAGE)
    }

    fn new_space(&mut self) -> Result<Space> {
        Ok(Vec::new())
    }

    fn map(&mut self, space: &mut Space, len: usize, _: Backing) -> Result<u64> {
        let start = space.len() * PAGE;
        space.resize_with((start + len) / PAGE, Page::zeros);
        Ok(start as u64)
    }

    fn replace(&mut self, space: &mut Space, address: u64, len: usize) -> Result<()> {
        space[index(address) / PAGE..][..len / PAGE].fill_with(Page::zeros);
        Ok(())
    }

    fn read(&mut self, space: &mut Space, address: u64, bytes: &mut [u8]) -> Result<()> {
        for (byte, at) in bytes.iter_mut().zip(index(address)..) {
            *byte = space[at / PAGE].frame[at % PAGE].get();
        }
        Ok(())
    }

    fn write(&mut self, space: &mut Space, address: u64, bytes: &[u8]) -> Result<()> {
        for (&byte, at) in bytes.iter().zip(index(address)..) {
            space[at / PAGE].unshare().frame[at % PAGE].set(byte);
        }
        Ok(())
    }

    fn fork(&mut self, parent: &mut Space) -> Result<Space> {
        let inherit = |page: &mut Page| {
            let mut child = Page {
                copy_on_write: true,
                pinned: false,
                ..page.clone()
            };
            if page.pinned && self.copies_pinned_pages {
                child.unshare();
            } else {
                page.copy_on_write = true;
            }
            child
        };
        Ok(parent.iter_mut().map(inherit).collect())
    }

    fn exit(&mut self, _: Space) -> Result<()> {
        Ok(())
    }

    fn request(&mut self, _: &mut Space, _: Request<'_>) -> Result<u64> {
        Err("no such call")
    }
}

impl Subject for Toy {
    type Pin = Pin;

    fn unpin(&mut self, _: Pin) -> Result<()> {
        Ok(())
    }

    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn pin(&mut self, space: &mut Space, address: u64, len: usize, _: Access) -> Result<Pin> {
        let start = index(address);
        let pages = space[start / PAGE..(start + len).div_ceil(PAGE)].iter_mut();
        let frames = pages.map(|page| {
            page.unshare().pinned = true;
            page.frame.clone()
        });
        Ok((frames.collect(), start % PAGE))
    }

    fn device_read(&mut self, pin: &mut Pin, offset: usize, bytes: &mut [u8]) -> Result<()> {
        for (byte, at) in bytes.iter_mut().zip(pin.1 + offset..) {
            *byte = pin.0[at / PAGE][at % PAGE].get();
        }
        Ok(())
    }

    fn device_write(&mut self, pin: &mut Pin, offset: usize, bytes: &[u8]) -> Result<()> {
        for (&byte, at) in bytes.iter().zip(pin.1 + offset..) {
            pin.0[at / PAGE][at % PAGE].set(byte);
        }
        Ok(())
    }
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    for copies_pinned_pages in [false, true] {
        let mut toy = Toy {
            identity: Identity::unique(),
            copies_pinned_pages,
        };
        // With no list of its own, the provider sends libibverbs to sysfs for the devices.
        let provider = Provider::new(Inventory::unlisted());
        provider.tie_to(&toy.identity)?;
        provider.require_complete_evidence()?;
        let report = pinfork_mm::confirm(&mut toy);
        if let Some(evidence) = report.verdict().evidence() {
            provider.set_evidence(evidence.clone())?;
        }
        println!("{}", report.verdict());
        assert_eq!(provider.copy_on_fork()?.is_on(), copies_pinned_pages);
    }
    Ok(())
}

#[test]
fn runs() {
    main().unwrap();
}
