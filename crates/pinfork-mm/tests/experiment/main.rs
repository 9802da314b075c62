//! The experiment against subjects that are broken on purpose.

mod broken;
mod classic;
#[cfg(feature = "manager")]
mod on_the_manager;
mod refusals;
mod slips;
mod toy;

use pinfork_mm::{
    Access, Backing, Evidence, Experiment, Feature, Gap, Identity, Outcome, Processes, Report,
    Request, Step, Subject, Verdict, confirm,
};
use toy::Toy;
use toy::faults::Fault;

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

#[test]
fn a_sound_subject_passes_every_step_whatever_the_seed() {
    for seed in 0..2 {
        let mut toy = Toy::default();
        let report = Experiment::default().seed(seed).run(&mut toy);
        println!("the whole experiment made {} forks", toy.forks);
        let mut outcomes = report.steps().map(|(_, outcome)| outcome);
        assert!(outcomes.all(|o| *o == Outcome::Passed), "{report:#?}");
        let evidence = evidence(&report);
        assert!(evidence.stands() && evidence.assumed().is_empty());
    }
}

#[test]
fn the_brief_experiment_runs_all_but_the_walk_and_the_races_in_few_forks_and_says_so() {
    let mut toy = Toy::default();
    let report = briefly(&mut toy);
    println!("{} forks, and {} pins at once", toy.forks, toy.most_pins);
    assert_eq!(names(evidence(&report).assumed()), ["walk", "races"]);
    assert!(matches!(report.assumed(), [_, _, gap] if gap.to_string().contains("brief")));
    assert!(
        toy.forks < 70 && toy.most_pins < 500,
        "{} forks, {} pins",
        toy.forks,
        toy.most_pins
    );
}

#[test]
fn steps_and_features_keep_their_names() {
    let report = briefly(&mut Toy::default());
    let steps: Vec<_> = report.steps().map(|(step, _)| step.name()).collect();
    assert_eq!(
        steps.join(" "),
        "no-fork parent-writes device-writes pin-after-fork read-only-pin \
         read-only-pin-after-fork two-forks partial-pin overlapping-pins scattered-pins \
         child-exits transparent-huge-page hugetlb-page pins-in-children replaced-pages protect \
         split-mapping remap shared-file private-file fork-without-memory pin-shapes \
         crossed-cases walk many-pins large-pins many-forks races"
    );
    let report = briefly(&mut Toy::default().minimal());
    let lacking = "the subject lacks protect, remap, shared-files, private-files, memory-limit, \
        unmap, protect-none, dont-fork, discard, free-lazily, grow, heap, device-mappings, \
        kernel-stores, threads, vfork";
    assert!(
        report
            .assumed()
            .iter()
            .any(|gap| gap.to_string() == lacking)
    );
}

#[test]
fn a_sound_kernel_is_confirmed_whichever_feature_it_lacks() {
    for &feature in Feature::ALL {
        let mut toy = Toy::default();
        toy.lacks = vec![feature];
        assert_eq!(
            briefly(&mut toy).verdict().name(),
            "confirmed",
            "{feature:?}"
        );
    }
}

#[test]
fn what_a_kernel_declares_that_it_lacks_is_assumed() {
    let mut toy = Toy::default().minimal();
    let evidence = evidence(&briefly(&mut toy));
    assert_eq!(
        names(evidence.assumed()).join(" "),
        "protect split-mapping remap shared-file private-file fork-without-memory walk races"
    );
}

#[test]
fn a_kernel_with_no_fork_earns_evidence() {
    let mut toy = Toy::default();
    toy.lacks = vec![Feature::Fork];
    let report = confirm(&mut toy);
    assert!(evidence(&report).stands());
    assert_eq!(report.assumed().len(), report.steps().len() - 1);
}

#[test]
fn a_limit_on_pins_is_reported_and_hides_no_fault_below_it() {
    let limited = |mut toy: Toy, pins| {
        toy.max_pins = Some(pins);
        confirm(&mut toy)
    };
    assert_eq!(
        evidence(&limited(Toy::default(), 500)).assumed()[0].to_string(),
        "many-pins: the subject has a limit: pinning failed: too many pins"
    );
    let faulty = limited(Toy::broken(Fault::TableOf256Mappings), 500);
    assert_eq!(faulty.verdict().name(), "refuted");

    // So few would leave most of the cases untried.
    assert_eq!(limited(Toy::default(), 20).verdict().name(), "unconfirmed");
}

#[test]
fn evidence_names_its_subject_but_never_the_host() {
    let named = |identity| {
        let mut toy = Toy::default();
        (toy.identity, toy.lacks) = (identity, vec![Feature::Fork]);
        evidence(&confirm(&mut toy))
    };
    let own = Identity::unique();
    assert_eq!(named(Some(own.clone())).subject(), &own);
    assert_ne!(named(None).subject(), named(None).subject());
    assert_ne!(named(Some(Identity::HOST)).subject(), &Identity::HOST);
}

#[test]
fn a_passing_error_leaves_it_unconfirmed_and_leaks_nothing() {
    let mut excused = 0;
    // The calls of the short steps, and then ever fewer.
    for call in (1..=280).chain((9..15).map(|power| 1 << power)) {
        let mut toy = Toy::default();
        toy.fail_at = Some(call);
        let report = confirm(&mut toy);
        match report.verdict() {
            Verdict::Unconfirmed(obstacle) => {
                assert!(obstacle.cause().ends_with("failed: the injected failure"));
            }
            // A fork that is short of memory may fail.
            Verdict::Confirmed(_) => excused += 1,
            verdict => panic!("call {call}: {verdict}"),
        }
        assert_eq!((toy.live_pins, toy.live_spaces()), (0, 0), "call {call}");
    }
    assert!(excused <= 3, "{excused}");
}

#[test]
fn a_refutation_outranks_an_earlier_error() {
    let mut toy = Toy::broken(Fault::PinIsAFlag);
    toy.fail_at = Some(1);
    assert_eq!(confirm(&mut toy).verdict().name(), "refuted");
}

#[test]
fn huge_pages_that_do_not_exist_are_assumed() {
    let mut toy = Toy::default();
    toy.lacks_huge_pages = true;
    let assumed = evidence(&briefly(&mut toy)).assumed().to_vec();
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

#[test]
fn results_cross_threads() {
    fn is_shared<T: Clone + Send + Sync + 'static>() {}
    is_shared::<(Evidence, Report, Verdict)>();
}
