//! The manager against a per-page model, and the model against Linux.

use pinfork_mm::manager::Options;
use pinfork_testkit::fixture;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

use crate::harness::model::Model;
use crate::harness::random::{Code, compare_with_model};
use crate::harness::recording::{Scenario, load};

fn recorded(name: &str) -> impl Iterator<Item = Scenario> + use<> {
    load(&fixture("recordings/pin-scenarios").join(name))
        .into_iter()
        .map(Result::unwrap)
}

fn search(options: &Options, max_shrink_iters: u32) -> Result<(), TestError<(u8, Vec<Code>)>> {
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters,
        ..Config::default()
    };
    TestRunner::new(config).run(
        &(any::<u8>(), vec(any::<Code>(), 0..150)),
        |(setup, codes)| {
            compare_with_model(options.clone(), setup, &codes).map_err(TestCaseError::fail)
        },
    )
}

#[test]
fn any_sequence_of_calls_matches_the_model_and_leaks_nothing() {
    if let Err(difference) = search(&Options::default(), 4096) {
        panic!("{difference}");
    }
}

#[test]
fn the_model_catches_plain_copy_on_write() {
    assert!(matches!(
        search(&Options::default().plain_copy_on_write(), 0),
        Err(TestError::Fail(..))
    ));
}

#[test]
fn the_recordings_catch_plain_copy_on_write() {
    let broken = Options::default().plain_copy_on_write();
    let replay = |name| {
        recorded("scenarios.jsonl")
            .find(|scenario| scenario.name == name)
            .unwrap()
            .replay_on_manager(&broken)
    };
    assert!(
        replay("fork-parent-writes-first")
            .unwrap_err()
            .contains("DmaRead")
    );
    assert_eq!(replay("fork-without-pins"), Ok(()));
}

#[test]
fn the_model_matches_linux() {
    for scenario in recorded("scenarios.jsonl")
        .chain(recorded("random.jsonl"))
        .chain(recorded("huge.jsonl"))
    {
        assert_eq!(scenario.replay(Model::new()), Ok(()));
    }
}

#[test]
fn long_random_recordings_match_the_manager() {
    for scenario in recorded("random.jsonl") {
        assert_eq!(scenario.replay_on_manager(&Options::default()), Ok(()));
    }
}

#[test]
fn recordings_on_huge_pages_match_the_manager() {
    for scenario in recorded("huge.jsonl") {
        assert_eq!(scenario.replay_on_manager(&Options::default()), Ok(()));
    }
    for scenario in recorded("scenarios.jsonl") {
        assert_eq!(
            scenario.replay_on_manager(&Options::default().huge_frames()),
            Ok(())
        );
    }
}
