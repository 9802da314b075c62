//! The manual quotes the examples as they are. Their own tests run them.

use std::fs;

use pinfork_testkit::fixture;

#[test]
fn every_piece_of_rust_in_the_manual_is_from_an_example() {
    let words = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ");
    let examples = words(concat!(
        include_str!("../examples/on_our_manager.rs"),
        include_str!("../examples/on_your_own.rs")
    ));
    let manual = fs::read_to_string(fixture("../docs/embedding.md")).unwrap();
    let blocks: Vec<_> = manual
        .split("```")
        .filter_map(|block| block.strip_prefix("rust\n"))
        .collect();
    assert!(blocks.len() >= 2);
    for block in blocks {
        assert!(examples.contains(&words(block)), "{block}");
    }
}
