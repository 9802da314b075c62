//! What runtimes skip without a word, although its author meant something by it. A denial that is
//! mistyped denies nothing.

use std::collections::HashSet;

use serde_json::{Map, Value};

use super::error::ProfileError;
use super::keys::{self, Key};

/// A file can have any number of them, and the first few are enough to go on with.
const MAX_TYPOS: usize = 20;

/// One sentence for each, which names its place.
pub(super) fn find(profile: &Map<String, Value>) -> Vec<String> {
    let mut typos = Typos::default();
    typos.check_keys("", profile, keys::PROFILE);
    let rules = profile.get("syscalls").and_then(Value::as_array);
    for (index, rule) in rules.into_iter().flatten().enumerate() {
        typos.check_names(index, rule);
        typos.check_numbers(index, rule);
    }
    typos.found
}

#[derive(Default)]
struct Typos<'a> {
    found: Vec<String>,
    /// A merge repeats a rule's keys in each of its pieces, so each is reported once.
    unknown_keys: HashSet<&'a str>,
}

impl<'a> Typos<'a> {
    fn add(&mut self, typo: &ProfileError) {
        if self.found.len() < MAX_TYPOS {
            self.found.push(typo.to_string());
        }
    }

    /// `place` is the path of `object`, with a dot after it unless it is the whole profile.
    fn check_keys(&mut self, place: &str, object: &'a Map<String, Value>, known: &[Key]) {
        for (name, value) in object {
            let path = || format!("{place}{}", name.escape_debug());
            match (known.iter().find(|key| key.name == name), value) {
                (None, _) if self.unknown_keys.insert(name) => {
                    self.add(&ProfileError::field(&path(), why_unknown(name, known)));
                }
                (Some(key), Value::Object(inner)) if !key.inner.is_empty() => {
                    self.check_keys(&format!("{}.", path()), inner, key.inner);
                }
                (Some(key), Value::Array(items)) if !key.inner.is_empty() => {
                    for (index, item) in items.iter().enumerate() {
                        if let Value::Object(inner) = item {
                            self.check_keys(&format!("{}[{index}].", path()), inner, key.inner);
                        }
                    }
                }
                _ => {}
            }
        }
    }

    fn check_numbers(&mut self, index: usize, rule: &Value) {
        let conditions = rule["args"].as_array().into_iter().flatten();
        for (position, condition) in conditions.enumerate() {
            for key in ["index", "value"] {
                if condition[key].is_null() {
                    let place = format!("syscalls[{index}].args[{position}].{key}");
                    let why = "it is missing or null, which runtimes read as 0; write the number";
                    self.add(&ProfileError::field(&place, why));
                }
            }
        }
    }

    fn check_names(&mut self, index: usize, rule: &Value) {
        let listed = rule["names"].as_array().into_iter().flatten();
        let names = listed.chain([&rule["name"]]).filter_map(Value::as_str);
        let names: Vec<&str> = names.filter(|name| !name.is_empty()).collect();
        let is_plain = |c: char| matches!(c, 'a'..='z' | '0'..='9' | '_');
        if names.is_empty() {
            let why = "it names no call, so it does nothing; list its calls in \"names\"";
            self.add(&ProfileError::rule(index, &[], why));
        } else if let Some(name) = names.iter().find(|name| !name.chars().all(is_plain)) {
            let why = "no call has this name, so runtimes ignore it; correct it in the base";
            self.add(&ProfileError::rule(index, &[(*name).to_owned()], why));
        }
    }
}

fn why_unknown(name: &str, known: &[Key]) -> String {
    const MAX_EDITS: usize = 3;
    let names = known.iter().map(|key| key.name);
    let nearest = names
        .filter(|known| known.len().abs_diff(name.len()) <= MAX_EDITS)
        .map(|known| (strsim::damerau_levenshtein(known, name), known))
        .filter(|&(edits, known)| edits <= MAX_EDITS.min(known.len() / 2))
        .min();
    let cure = match nearest {
        Some((_, known)) => format!("did you mean {known:?}?"),
        None => "if it should have an effect, correct its name or its place".into(),
    };
    format!("runtimes know no such key here, and ignore it; {cure}")
}
