//! Keeps text from outside from acting on a terminal or forging a line of a log.

use std::fmt::{self, Display, Write};

/// Displays its content with control characters, line breaks and bidirectional overrides escaped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Escaped<T>(pub(crate) T);

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        for c in self.0.to_string().chars() {
            if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                write!(text, "{}", c.escape_default())?;
            } else {
                text.push(c);
            }
        }
        out.pad(&text)
    }
}

#[cfg(test)]
mod tests {
    use super::Escaped;

    #[test]
    fn only_what_could_act_is_escaped() {
        let text = Escaped("né \"x\"\n\x1b[2J\u{9b}\u{202e}").to_string();
        assert_eq!(text, r#"né "x"\n\u{1b}[2J\u{9b}\u{202e}"#);
    }
}
