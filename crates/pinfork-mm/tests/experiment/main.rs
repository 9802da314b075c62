//! The experiment against subjects that are broken on purpose.

mod model;

use model::{Bug, CAUGHT_FIRST_BY, Model, ONLY_CAUGHT_BY};
use pinfork_mm::{Access, Backing, Outcome, Report, Step, Subject, Verdict, confirm};

fn refuting_steps(report: &Report) -> Vec<Step> {
    let refuting = report
        .steps()
        .filter(|(_, o)| matches!(o, Outcome::Refuted(_)));
    refuting.map(|(step, _)| step).collect()
}

#[test]
fn a_sound_subject_passes_every_step_and_is_not_the_host() {
    let report = confirm(&mut Model::new(None));
    assert!(
        report
            .steps()
            .all(|(_, outcome)| *outcome == Outcome::Passed),
        "{report:#?}"
    );
    let evidence = report.verdict().evidence().unwrap();
    assert!(evidence.stands() && !evidence.is_about_host());
}

#[test]
fn each_step_is_alone_in_catching_some_bug() {
    for (step, bug) in ONLY_CAUGHT_BY {
        let report = confirm(&mut Model::new(Some(bug)));
        assert_eq!(refuting_steps(&report), [step], "{bug:?}");
        assert!(matches!(report.verdict(), Verdict::Refuted(found) if found.step() == step));
    }
    for (step, _) in confirm(&mut Model::new(None)).steps() {
        assert!(
            ONLY_CAUGHT_BY.iter().any(|(s, _)| *s == step),
            "{step:?} has no bug"
        );
    }
}

#[test]
fn the_classic_bugs_are_refuted_by_the_step_made_for_them() {
    for (step, bug) in CAUGHT_FIRST_BY {
        let report = confirm(&mut Model::new(Some(bug)));
        assert_eq!(refuting_steps(&report).first(), Some(&step), "{bug:?}");
        assert!(report.verdict().evidence().is_none());
    }
}

#[test]
fn a_refutation_shows_the_bytes_that_differed() {
    let report = confirm(&mut Model::new(Some(Bug::ForkGivesTheChildZeros)));
    let Verdict::Refuted(refutation) = report.verdict() else {
        panic!("{report:#?}");
    };
    assert_eq!((refutation.offset(), refutation.found()), (0, &[0; 8][..]));
    assert_eq!(refutation.expected(), [17, 18, 19, 20, 21, 22, 23, 24]);
    assert_eq!(
        report.verdict().to_string(),
        "refuted: in step parent-writes, after the parent's store, a child's load gave \
         0000000000000000 at offset 0 instead of 1112131415161718"
    );
}

#[test]
fn an_error_in_any_call_leaves_it_unconfirmed_and_leaks_nothing() {
    let mut sound = Model::new(None);
    assert!(confirm(&mut sound).verdict().evidence().is_some());
    for call in 1..=sound.calls {
        let mut model = Model::new(None);
        model.fail_at = Some(call);
        let report = confirm(&mut model);
        let Verdict::Unconfirmed(obstacle) = report.verdict() else {
            panic!("call {call}: {report:#?}");
        };
        assert!(obstacle.cause().ends_with("failed: the injected failure"));
        assert_eq!(
            (model.live_pins, model.live_spaces()),
            (0, 0),
            "call {call}"
        );
    }
}

#[test]
fn a_refutation_outranks_an_earlier_error() {
    let mut model = Model::new(Some(Bug::PinIsAFlag));
    model.fail_at = Some(1);
    assert_eq!(confirm(&mut model).verdict().name(), "refuted");
}

#[test]
fn only_huge_pages_that_do_not_exist_are_skipped() {
    let mut model = Model::new(None);
    model.has_huge_pages = false;
    let report = confirm(&mut model);
    let skipped = report
        .steps()
        .filter(|(_, o)| matches!(o, Outcome::Skipped(_)));
    assert!((skipped.map(|(step, _)| step)).eq([Step::TransparentHugePage, Step::HugetlbPage]));
    assert!(report.verdict().evidence().is_some());
}

#[test]
fn withdrawal_reaches_every_clone_and_no_other_evidence() {
    let evidence = || {
        confirm(&mut Model::new(None))
            .verdict()
            .evidence()
            .cloned()
            .unwrap()
    };
    let (first, other) = (evidence(), evidence());
    let clone = first.clone();
    std::thread::spawn(move || clone.withdraw()).join().unwrap();
    assert!(!first.stands() && other.stands());
}

/// Says yes to everything and does nothing.
struct Idle {
    page_size: Option<usize>,
    address: u64,
}

impl Subject for Idle {
    type Space = ();
    type Pin = ();
    type Error = String;

    fn page_size(&self, _: Backing) -> Option<usize> {
        self.page_size
    }
    fn new_space(&mut self) -> Result<(), String> {
        Ok(())
    }
    fn map(&mut self, _: &mut (), _: usize, _: Backing) -> Result<u64, String> {
        Ok(self.address)
    }
    fn read(&mut self, _: &mut (), _: u64, _: &mut [u8]) -> Result<(), String> {
        Ok(())
    }
    fn write(&mut self, _: &mut (), _: u64, _: &[u8]) -> Result<(), String> {
        Ok(())
    }
    fn fork(&mut self, _: &mut ()) -> Result<(), String> {
        Ok(())
    }
    fn pin(&mut self, _: &mut (), _: u64, _: usize, _: Access) -> Result<(), String> {
        Ok(())
    }
    fn device_read(&mut self, _: &mut (), _: usize, _: &mut [u8]) -> Result<(), String> {
        Ok(())
    }
    fn device_write(&mut self, _: &mut (), _: usize, _: &[u8]) -> Result<(), String> {
        Ok(())
    }
}

#[test]
fn a_subject_that_does_nothing_or_talks_nonsense_is_never_confirmed() {
    for (page_size, address, verdict) in [
        (Some(4096), 0, "refuted"),
        (None, 0, "unconfirmed"),
        (Some(0), 0, "unconfirmed"),
        (Some(4000), 0, "unconfirmed"),
        (Some(1 << (usize::BITS - 1)), 0, "unconfirmed"),
        (Some(4096), 1, "unconfirmed"),
        (Some(4096), u64::MAX - 4095, "unconfirmed"),
    ] {
        let report = confirm(&mut Idle { page_size, address });
        assert_eq!(
            report.verdict().name(),
            verdict,
            "{page_size:?} at {address}"
        );
        assert!(
            report
                .steps()
                .all(|(_, outcome)| *outcome != Outcome::Passed)
        );
    }
}
