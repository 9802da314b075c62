//! The experiment against subjects that are broken on purpose.

mod broken;
mod faults;
mod first_release;
#[cfg(feature = "manager")]
mod on_the_manager;
mod refusals;
mod toy;

use first_release::{Bug, CAUGHT_FIRST_BY, Model, ONLY_CAUGHT_BY};
use pinfork_mm::{
    Access, Backing, Evidence, Experiment, Feature, Gap, Identity, Outcome, Processes, Report,
    Request, Step, Subject, Verdict, confirm,
};
use toy::Toy;

const ALL_BUT_FORK: &[Feature] = &[
    Feature::Protect,
    Feature::Remap,
    Feature::SharedFiles,
    Feature::PrivateFiles,
    Feature::MemoryLimit,
];

fn briefly(subject: &mut impl Subject) -> Report {
    Experiment::default().brief().run(subject)
}

#[track_caller]
fn evidence(report: &Report) -> Evidence {
    let evidence = report.verdict().evidence().cloned();
    evidence.unwrap_or_else(|| panic!("{}", report.verdict()))
}

fn names(gaps: &[Gap]) -> Vec<&str> {
    gaps.iter().filter_map(Gap::step).map(Step::name).collect()
}

fn refuting_steps(report: &Report) -> Vec<Step> {
    let refuting = report
        .steps()
        .filter(|(_, o)| matches!(o, Outcome::Refuted(_)));
    refuting.map(|(step, _)| step).collect()
}

#[test]
fn a_sound_subject_passes_every_step_whatever_the_seed() {
    for seed in 0..2 {
        let report = Experiment::default().seed(seed).run(&mut Toy::default());
        let mut outcomes = report.steps().map(|(_, outcome)| outcome);
        assert!(outcomes.all(|o| *o == Outcome::Passed), "{report:#?}");
        let evidence = evidence(&report);
        assert!(evidence.stands() && evidence.assumed().is_empty());
    }
}

#[test]
fn the_brief_experiment_runs_every_step_in_few_forks_and_says_so() {
    let mut toy = Toy::default();
    let report = briefly(&mut toy);
    assert!(report.steps().all(|(_, o)| *o == Outcome::Passed));
    assert!(report.verdict().evidence().is_some() && toy.forks < 60);
    assert!(matches!(report.assumed(), [gap] if gap.to_string().contains("brief")));
}

#[test]
fn what_a_kernel_declares_that_it_lacks_is_assumed() {
    let mut toy = Toy::default();
    toy.lacks = ALL_BUT_FORK;
    let evidence = evidence(&briefly(&mut toy));
    assert_eq!(
        names(evidence.assumed()).join(" "),
        "protect split-mapping remap shared-file private-file fork-without-memory"
    );
}

#[test]
fn a_kernel_with_no_fork_earns_evidence() {
    let mut toy = Toy::default();
    toy.lacks = &[Feature::Fork];
    let report = confirm(&mut toy);
    assert!(evidence(&report).stands());
    assert_eq!(report.assumed().len(), report.steps().len() - 1);
}

#[test]
fn a_limit_is_reported_and_hides_no_fault_below_it() {
    let mut toy = Toy::default();
    toy.max_pins = Some(20);
    let evidence = evidence(&briefly(&mut toy));
    assert_eq!(
        evidence.assumed()[0].to_string(),
        "many-pins: the subject has a limit: pinning failed: too many pins"
    );
    toy.fault = Some(faults::Fault::TableOf16Pins);
    assert_eq!(briefly(&mut toy).verdict().name(), "refuted");

    // So few leave too little of the walk.
    (toy.fault, toy.max_pins) = (None, Some(2));
    assert_eq!(confirm(&mut toy).verdict().name(), "unconfirmed");
}

#[test]
fn evidence_names_its_subject_but_never_the_host() {
    let named = |identity| {
        let mut toy = Toy::default();
        (toy.identity, toy.lacks) = (identity, &[Feature::Fork]);
        evidence(&confirm(&mut toy))
    };
    let own = Identity::unique();
    assert_eq!(named(Some(own.clone())).subject(), &own);
    assert_ne!(named(None).subject(), named(None).subject());
    assert_ne!(named(Some(Identity::HOST)).subject(), &Identity::HOST);
}

#[test]
fn each_basic_step_is_alone_among_them_in_catching_some_bug() {
    for (step, bug) in ONLY_CAUGHT_BY {
        let report = confirm(&mut Model::new(Some(bug)));
        let mut refuting = refuting_steps(&report);
        refuting.retain(|&step| !matches!(step, Step::PinsInChildren | Step::ReplacedPages));
        assert_eq!(refuting, [step], "{bug:?}");
        assert!(matches!(report.verdict(), Verdict::Refuted(found) if found.step() == step));
    }
}

#[test]
fn steps_that_share_their_forks_still_catch_their_bugs() {
    for (step, bug) in ONLY_CAUGHT_BY {
        let report = briefly(&mut Model::new(Some(bug)));
        assert!(refuting_steps(&report).contains(&step), "{bug:?}");
    }
    for (_, bug) in CAUGHT_FIRST_BY {
        let report = briefly(&mut Model::new(Some(bug)));
        assert_eq!(report.verdict().name(), "refuted", "{bug:?}");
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
fn a_passing_error_leaves_it_unconfirmed_and_leaks_nothing() {
    // Every call of the short steps, and then ever fewer.
    for call in (1..=190).chain((8..14).map(|power| 1 << power)) {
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
fn huge_pages_that_do_not_exist_are_assumed() {
    let mut model = Model::new(None);
    model.has_huge_pages = false;
    let assumed = evidence(&briefly(&mut model)).assumed().to_vec();
    assert_eq!(
        names(&assumed)[..2],
        ["transparent-huge-page", "hugetlb-page"]
    );
}

#[test]
fn withdrawal_reaches_every_clone_and_no_other_evidence() {
    let evidence = || evidence(&briefly(&mut Toy::default()));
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

impl Processes for Idle {
    type Space = ();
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

    fn lacks(&self, _: Feature) -> bool {
        false
    }
    fn exit(&mut self, (): ()) -> Result<(), String> {
        Ok(())
    }
    fn replace(&mut self, _: &mut (), _: u64, _: usize) -> Result<(), String> {
        Ok(())
    }
    fn request(&mut self, _: &mut (), _: Request<'_>) -> Result<u64, String> {
        Ok(self.address)
    }
}

impl Subject for Idle {
    type Pin = ();

    fn identity(&self) -> Identity {
        Identity::unique()
    }

    fn unpin(&mut self, (): ()) -> Result<(), String> {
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
