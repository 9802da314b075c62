//! The mark by which a merged profile says that it has the current format.
//!
//! Nobody can ask Linux what a listener's filter traps, and engines drop fields that they do not
//! know. So the mark leads `listenerMetadata`, which the runtime hands to the agent.

const MARK: &str = "format=3";
const SEPARATOR: char = ';';

/// What follows the mark, if `metadata` has it.
pub(super) fn after_mark(metadata: &str) -> Option<&str> {
    match metadata.strip_prefix(MARK)? {
        "" => Some(""),
        rest => rest.strip_prefix(SEPARATOR),
    }
}

pub(super) fn without_mark(metadata: &str) -> &str {
    after_mark(metadata).unwrap_or(metadata)
}

pub(super) fn with_mark(text: &str) -> String {
    match text {
        "" => MARK.into(),
        _ => format!("{MARK}{SEPARATOR}{text}"),
    }
}
