//! The manual quotes the examples as they are. Their own tests run them.

use std::fs;

use pinfork_testkit::fixture;

const EXAMPLES: [&str; 5] = [
    "../crates/pinfork-sentry/examples/on_our_manager.rs",
    "../crates/pinfork-sentry/examples/on_your_own.rs",
    "../crates/pinfork-sentry/src/evidence.rs",
    "embedders/reverie/src/main.rs",
    "embedders/reverie/src/netlink.rs",
];

#[test]
fn every_piece_of_rust_in_the_manual_is_from_an_example() {
    let read = |path| fs::read_to_string(fixture(path)).unwrap();
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let examples = words(&EXAMPLES.map(read).concat());
    let manual = read("../docs/embedding.md");
    let blocks: Vec<_> = manual
        .split("```")
        .filter_map(|block| block.strip_prefix("rust\n"))
        .collect();
    assert!(blocks.len() >= 2);
    for block in blocks {
        assert!(examples.contains(&words(block)), "{block}");
    }
}
