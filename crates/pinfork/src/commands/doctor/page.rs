//! Wrapped lines for a terminal, on which text from outside cannot act.

use std::fmt::Display;

use crate::text::Escaped;

const WIDTH: usize = 80;

#[derive(Default)]
pub(super) struct Page(pub(super) String);

impl Page {
    pub(super) fn heading(&mut self, title: impl Display) {
        self.0.push('\n');
        self.line("", title);
    }

    pub(super) fn row(&mut self, label: &str, text: impl Display) {
        self.line(&format!("  {label:19}"), text);
    }

    pub(super) fn numbered(&mut self, steps: &[String]) {
        for (number, step) in (1..).zip(steps) {
            self.line(&format!("  {number}. "), step);
        }
    }

    /// Adds `lead` and then `text`, escaped, and wrapped to hang under its own start.
    pub(super) fn line(&mut self, lead: &str, text: impl Display) {
        self.0 += lead;
        let (mut column, mut is_quoted) = (lead.len(), false);
        let text = Escaped(text).to_string();
        // A command stays on one line, so that it can be copied.
        let words = text.split(|c| {
            is_quoted ^= c == '`';
            c == ' ' && !is_quoted
        });
        for (index, word) in words.enumerate() {
            let len = word.chars().count();
            if index > 0 && column + 1 + len > WIDTH {
                self.0 += &format!("\n{:1$}", "", lead.len());
                column = lead.len();
            } else if index > 0 {
                self.0.push(' ');
                column += 1;
            }
            self.0 += word;
            column += len;
        }
        self.0.push('\n');
    }
}
