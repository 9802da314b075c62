//! `listenerMetadata`, by which a profile narrows the view of its containers.

use std::str::FromStr;

use anyhow::{Context, ensure};

/// Nothing, or `only=NAME,...`.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Metadata {
    only: Option<Vec<String>>,
}

impl Metadata {
    /// The names that may be seen, if it narrows the view at all.
    pub(super) fn only(&self) -> Option<&[String]> {
        self.only.as_deref()
    }
}

impl FromStr for Metadata {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let wrong = || {
            format!(
                "listenerMetadata is {text:.80?}, and must be only=NAME,... after any mark of the format"
            )
        };
        let (key, names) = text.split_once('=').with_context(wrong)?;
        // The semicolon is kept back for further settings.
        ensure!(key.trim() == "only" && !names.contains(['=', ';']), wrong());
        let names = names.split(',').map(str::trim).filter(|n| !n.is_empty());
        Ok(Self {
            only: Some(names.map(String::from).collect()),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Metadata;

    #[test]
    fn metadata_lists_what_may_be_seen() {
        let only = |text: &str| Some(text.parse::<Metadata>().unwrap().only()?.join("+"));
        assert_eq!(only(""), None);
        assert_eq!(only("only=a,c").unwrap(), "a+c");
        assert_eq!(only(" only = a , c,\r\n").unwrap(), "a+c");
        assert_eq!(only("only=").unwrap(), "");
    }

    #[test]
    fn metadata_in_another_form_is_an_error() {
        for text in ["a", "devices=a", "only=a;also=b", "only=a only=b"] {
            assert!(text.parse::<Metadata>().is_err(), "{text}");
        }
    }
}
