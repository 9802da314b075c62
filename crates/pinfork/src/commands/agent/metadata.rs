//! `listenerMetadata`, by which a profile narrows the view of its containers.

use std::str::FromStr;

use anyhow::{Context, ensure};

/// Nothing, or `only=NAME,...`.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Metadata {
    only: Option<Vec<String>>,
}

impl Metadata {
    pub(super) fn allows(&self, device: &str) -> bool {
        (self.only.as_ref()).is_none_or(|names| names.iter().any(|name| name == device))
    }
}

impl FromStr for Metadata {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let wrong = || format!("listenerMetadata is {text:.80?}, and must be only=NAME,...");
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
    fn it_lists_what_may_be_seen() {
        let allowed = |text: &str| -> Vec<&str> {
            let metadata: Metadata = text.parse().unwrap();
            (["a", "b", "c"]
                .into_iter()
                .filter(|name| metadata.allows(name)))
            .collect()
        };
        assert_eq!(allowed(""), ["a", "b", "c"]);
        assert_eq!(allowed("only=a,c"), ["a", "c"]);
        assert_eq!(allowed(" only = a , c,\r\n"), ["a", "c"]);
        assert_eq!(allowed("only="), [""; 0]);
    }

    #[test]
    fn anything_else_is_an_error() {
        for text in ["a", "devices=a", "only=a;also=b", "only=a only=b"] {
            assert!(text.parse::<Metadata>().is_err(), "{text}");
        }
    }
}
