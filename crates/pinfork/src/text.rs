//! Keeps text from outside from acting on a terminal or forging a line of a log.

use std::fmt::{self, Display, Write};

/// Displays its content with control characters, line breaks and bidirectional overrides escaped.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Escaped<T>(pub(crate) T);

impl<T: Display> Display for Escaped<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        for c in self.0.to_string().chars() {
            if could_act(c) {
                write!(text, "{}", c.escape_default())?;
            } else {
                text.push(c);
            }
        }
        out.pad(&text)
    }
}

fn could_act(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// The same JSON, with escapes for those characters too that JSON itself allows in a string.
pub(crate) fn escape_in_json(json: &str) -> String {
    let mut text = String::new();
    for c in json.chars() {
        if c > '~' && could_act(c) {
            text += &format!("\\u{:04x}", u32::from(c));
        } else {
            text.push(c);
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::{Escaped, escape_in_json};

    #[test]
    fn escaped_json_means_the_same() {
        let value = serde_json::json!(["né\n\x7f\u{9b}\u{202e}"]);
        let text = escape_in_json(&format!("{value}\n"));
        assert_eq!(text, "[\"né\\n\\u007f\\u009b\\u202e\"]\n");
        assert_eq!(text.parse::<serde_json::Value>().unwrap(), value);
    }

    #[test]
    fn only_what_could_act_is_escaped() {
        let text = Escaped("né \"x\"\n\x1b[2J\u{9b}\u{202e}").to_string();
        assert_eq!(text, r#"né "x"\n\u{1b}[2J\u{9b}\u{202e}"#);
    }
}
