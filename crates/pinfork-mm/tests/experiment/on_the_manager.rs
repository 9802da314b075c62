//! pinfork's manager, on platforms that keep their contract and on some that do not.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use pinfork_mm::manager::{
    Address, AddressSpace, Cpu, Fault, Limit, Manager, Options, PAGE_SIZE, Platform, Protection,
};
use pinfork_mm::{Experiment, Gap, Report, Step};

/// For each page, its place among the frames and its protection.
#[derive(Clone)]
struct Tables {
    entries: Arc<Mutex<BTreeMap<u64, (u64, Protection)>>>,
    ignores: &'static str,
}

fn pages(range: &Range<Address>) -> Range<u64> {
    range.start.get() / PAGE_SIZE..range.end.get() / PAGE_SIZE
}

impl Platform for Tables {
    fn map(&mut self, range: Range<Address>, offset: u64, with: Protection) -> io::Result<()> {
        let entries = (0..).map(|page| (offset + page * PAGE_SIZE, with));
        (self.entries.lock().unwrap()).extend(pages(&range).zip(entries));
        Ok(())
    }

    fn unmap(&mut self, range: Range<Address>) -> io::Result<()> {
        let mut entries = self.entries.lock().unwrap();
        (entries.extract_if(pages(&range), |_, _| self.ignores != "unmap")).for_each(drop);
        Ok(())
    }

    fn clear(&mut self) {
        self.entries.lock().unwrap().clear();
    }

    fn protect(&mut self, range: Range<Address>, protection: Protection) -> io::Result<()> {
        if self.ignores != "protect" {
            let mut entries = self.entries.lock().unwrap();
            (entries.range_mut(pages(&range))).for_each(|(_, entry)| entry.1 = protection);
        }
        Ok(())
    }
}

struct Core<'a> {
    tables: Tables,
    frames: &'a File,
}

impl Core<'_> {
    /// Calls `transfer` with each page's place among the frames, and its part of the bytes.
    fn access(
        &self,
        space: &AddressSpace,
        (start, len): (Address, usize),
        (fault, needed): (Fault, Protection),
        mut transfer: impl FnMut(u64, Range<usize>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < len {
            let at = start.get() + done as u64;
            let entry = (self.tables.entries.lock().unwrap().get(&(at / PAGE_SIZE))).copied();
            let Some((offset, _)) = entry.filter(|(_, allowed)| allowed.contains(needed)) else {
                space.fault(Address::new(at), fault)?;
                continue;
            };
            let room = usize::try_from(PAGE_SIZE - at % PAGE_SIZE).unwrap();
            transfer(offset + at % PAGE_SIZE, done..len.min(done + room))?;
            done += room;
        }
        Ok(())
    }
}

impl Cpu for Core<'_> {
    type Platform = Tables;

    fn platform(&self) -> Tables {
        self.tables.clone()
    }

    fn load(&mut self, space: &AddressSpace, at: Address, bytes: &mut [u8]) -> io::Result<()> {
        let kind = (Fault::Read, Protection::READ);
        self.access(space, (at, bytes.len()), kind, |offset, part| {
            self.frames.read_exact_at(&mut bytes[part], offset)
        })
    }

    fn store(&mut self, space: &AddressSpace, at: Address, bytes: &[u8]) -> io::Result<()> {
        let kind = (Fault::Write, Protection::WRITE);
        self.access(space, (at, bytes.len()), kind, |offset, part| {
            self.frames.write_all_at(&bytes[part], offset)
        })
    }
}

fn briefly(manager: &Manager) -> Report {
    run(&Experiment::default().brief(), "nothing", manager)
}

fn on_a_platform_that_ignores(ignores: &'static str, manager: &Manager) -> Report {
    run(&Experiment::default(), ignores, manager)
}

fn run(experiment: &Experiment, ignores: &'static str, manager: &Manager) -> Report {
    let frames = &File::from(manager.frames().unwrap().try_clone_to_owned().unwrap());
    experiment.run(&mut manager.subject(|| {
        let entries = Arc::default();
        let tables = Tables { entries, ignores };
        Ok(Core { tables, frames })
    }))
}

#[test]
fn a_sound_platform_earns_evidence_that_names_the_manager() {
    let [manager, other] = [(); 2].map(|()| Manager::new(Options::default()).unwrap());
    let report = on_a_platform_that_ignores("nothing", &manager);
    let evidence = report.verdict().evidence().expect("a confirmation");
    assert_eq!(crate::names(evidence.assumed()), ["hugetlb-page"]);
    assert_eq!(evidence.subject(), manager.clone().identity());
    assert_ne!(evidence.subject(), other.identity());
}

#[test]
fn a_platform_that_ignores_protect_or_unmap_is_refuted() {
    for ignores in ["protect", "unmap"] {
        let manager = Manager::new(Options::default()).unwrap();
        let report = on_a_platform_that_ignores(ignores, &manager);
        assert_eq!(report.verdict().name(), "refuted", "{ignores}");
    }
}

#[test]
fn the_experiment_leaves_no_frame_behind_and_refutes_plain_copy_on_write() {
    let manager = Manager::new(Options::default()).unwrap();
    assert_eq!(briefly(&manager).verdict().name(), "confirmed");
    assert_eq!(manager.counters().unwrap().allocated_bytes(), 0);
    let broken = Manager::new(Options::default().plain_copy_on_write()).unwrap();
    assert_eq!(briefly(&broken).verdict().name(), "refuted");
}

#[test]
fn a_manager_that_is_too_small_for_the_experiment_is_never_refuted() {
    let limited = |limit, value| Options::default().limit(limit, value);
    let small = Options::default().addresses(Address::new(1 << 20)..Address::new(2 << 20));
    let mut all = vec![
        small,
        limited(Limit::Files, 0),
        limited(Limit::HostMappings, 0),
    ];
    all.extend([3, 5].map(|spaces| limited(Limit::AddressSpaces, spaces)));
    all.extend([2, 100].map(|pins| limited(Limit::Pins, pins)));
    all.extend([1, 4, 100].map(|regions| limited(Limit::Regions, regions)));
    all.extend([24, 40, 100].map(|extents| limited(Limit::Extents, extents)));
    all.extend([64, 100, 1024, 4096].map(|kib| limited(Limit::Memory, kib << 10)));
    for options in all {
        let report = briefly(&Manager::new(options.clone()).unwrap());
        let verdict = report.verdict();
        assert_ne!(verdict.name(), "refuted", "{options:?}: {verdict}");
    }
}

#[test]
fn a_manager_that_is_full_for_a_moment_is_not_taken_to_lack_huge_pages() {
    let manager = Manager::new(Options::default().limit(Limit::AddressSpaces, 3)).unwrap();
    let _guests = [(); 3].map(|()| manager.address_space(()).unwrap());
    let report = briefly(&manager);
    let mut assumed = report.assumed().iter().map(Gap::step);
    assert!(!assumed.any(|step| step == Some(Step::TransparentHugePage)));
}
