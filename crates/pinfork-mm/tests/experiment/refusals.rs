//! Refusals that are not the limits of a sound subject, and faults that lie below a limit.

use pinfork_mm::{Access, Backing, Feature, Identity, Outcome, Processes, Request, Step, Subject};

use crate::toy::{PAGE, Pin, Result, Toy};
use crate::{briefly, evidence, names};

/// What a pin of over 100 pages does to a toy kernel.
#[derive(Clone, Copy, PartialEq)]
enum Trouble {
    Refused,
    /// It is refused, and the device reaches nothing but the first 32 pages of a smaller one.
    RefusedAndFaultyBelow,
    /// Every later load fails.
    Crashes,
    /// No later address space can be made.
    GivesOut,
}

struct Troubled {
    toy: Toy,
    trouble: Trouble,
    has_met_it: bool,
}

impl Troubled {
    fn new(trouble: Trouble) -> Self {
        Self {
            toy: Toy::default(),
            trouble,
            has_met_it: false,
        }
    }

    fn fail_after(&self, trouble: Trouble) -> Result {
        match self.has_met_it && self.trouble == trouble {
            true => Err("it is down"),
            false => Ok(()),
        }
    }
}

impl Processes for Troubled {
    type Space = usize;
    type Error = &'static str;

    fn page_size(&self, backing: Backing) -> Option<usize> {
        self.toy.page_size(backing)
    }
    fn new_space(&mut self) -> Result<usize> {
        self.fail_after(Trouble::GivesOut)?;
        self.toy.new_space()
    }
    fn map(&mut self, id: &mut usize, len: usize, backing: Backing) -> Result<u64> {
        self.toy.map(id, len, backing)
    }
    fn read(&mut self, id: &mut usize, address: u64, bytes: &mut [u8]) -> Result {
        self.fail_after(Trouble::Crashes)?;
        self.toy.read(id, address, bytes)
    }
    fn write(&mut self, id: &mut usize, address: u64, bytes: &[u8]) -> Result {
        self.toy.write(id, address, bytes)
    }
    fn fork(&mut self, id: &mut usize) -> Result<usize> {
        self.toy.fork(id)
    }
    fn exit(&mut self, id: usize) -> Result {
        self.toy.exit(id)
    }

    fn lacks(&self, feature: Feature) -> bool {
        self.toy.lacks(feature)
    }

    fn replace(&mut self, id: &mut usize, address: u64, len: usize) -> Result {
        self.toy.replace(id, address, len)
    }
    fn request(&mut self, id: &mut usize, request: Request<'_>) -> Result<u64> {
        self.toy.request(id, request)
    }
}

impl Subject for Troubled {
    type Pin = Pin;

    fn identity(&self) -> Identity {
        Identity::unique()
    }

    fn pin(&mut self, id: &mut usize, address: u64, len: usize, access: Access) -> Result<Pin> {
        if len > 100 * PAGE {
            self.has_met_it = true;
            return Err("it is too large");
        }
        self.toy.pin(id, address, len, access)
    }

    fn device_read(&mut self, pin: &mut Pin, offset: usize, bytes: &mut [u8]) -> Result {
        self.toy.device_read(pin, offset, bytes)
    }

    fn device_write(&mut self, pin: &mut Pin, offset: usize, bytes: &[u8]) -> Result {
        match self.trouble == Trouble::RefusedAndFaultyBelow && offset >= 32 * PAGE {
            true => Ok(()),
            false => self.toy.device_write(pin, offset, bytes),
        }
    }

    fn unpin(&mut self, pin: Pin) -> Result {
        self.toy.unpin(pin)
    }
}

#[test]
fn a_limit_on_the_size_of_a_pin_hides_no_fault_below_it() {
    let sound = briefly(&mut Troubled::new(Trouble::Refused));
    assert_eq!(
        names(evidence(&sound).assumed()),
        ["walk", "large-pins", "races"]
    );
    let faulty = briefly(&mut Troubled::new(Trouble::RefusedAndFaultyBelow));
    assert_eq!(faulty.verdict().name(), "refuted");
}

#[test]
fn a_refusal_hides_no_crash_that_follows_it() {
    let report = briefly(&mut Troubled::new(Trouble::Crashes));
    let outcome = report.steps().find(|(step, _)| *step == Step::LargePins);
    assert!(
        matches!(outcome, Some((_, Outcome::Blocked(_)))),
        "{outcome:?}"
    );
}

#[test]
fn nothing_is_assumed_of_a_subject_that_has_come_to_refuse_everything() {
    let report = briefly(&mut Troubled::new(Trouble::GivesOut));
    assert_eq!(names(report.assumed()), ["walk"]);
    assert!(report.verdict().to_string().contains("gave out"));
}
