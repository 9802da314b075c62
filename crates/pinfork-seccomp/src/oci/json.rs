//! A profile as JSON: reading it, saying where it is wrong, and measuring it.

use std::io;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_path_to_error::Segment;

use super::error::ProfileError;
use super::keys::{self, Kind};
use super::unique_keys::UniqueKeys;

/// The longest profile, before a merge and after it.
pub(super) const MAX_BYTES: usize = 4 << 20;

/// The fields of the profile that `bytes` hold.
pub(super) fn parse(bytes: &[u8]) -> Result<Map<String, Value>, ProfileError> {
    if bytes.len() > MAX_BYTES {
        return Err(ProfileError::whole("it is longer than 4 MiB"));
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let line = line_of(&text, text.find('\u{fffd}').unwrap_or(0));
        let why = "this is not UTF-8; save the file as UTF-8";
        return Err(ProfileError::field(&format!("line {line}"), why));
    }
    let document = serde_json::from_str(&text).map_err(|error| explain_syntax(&text, &error))?;
    serde_json::from_str::<UniqueKeys>(&text)
        .map_err(|error| ProfileError::whole(format!("{error}; join the two, or remove one")))?;
    match (path_to_profile(&document), document) {
        (Some(path), _) if !path.is_empty() => Err(ProfileError::whole(format!(
            "it only contains one, as a Kubernetes resource or a container's config.json does; \
             give just its {}",
            path.trim_start_matches('.').escape_debug()
        ))),
        (None, Value::Object(fields)) if fields.contains_key("linux") => Err(ProfileError::whole(
            "it is a container's whole config.json, and has no linux.seccomp",
        )),
        (_, Value::Object(fields)) => Ok(fields),
        _ => Err(ProfileError::whole("it is no JSON object")),
    }
}

fn line_of(text: &str, offset: usize) -> usize {
    text[..offset].split('\n').count()
}

fn explain_syntax(text: &str, error: &serde_json::Error) -> ProfileError {
    let is_comment = |line: &str| {
        ["//", "/*", "#"]
            .iter()
            .any(|start| line.starts_with(start))
    };
    let lines = || text.lines().map(str::trim);
    let starts_as_json = (lines().find(|line| !line.is_empty() && !is_comment(line)))
        .is_none_or(|line| line.starts_with(['{', '[']));
    let has_yaml_key = |key: &str| lines().any(|line| line.starts_with(key));
    let culprit = lines().nth(error.line().saturating_sub(1)).unwrap_or("");
    let why = if !starts_as_json && has_yaml_key("spec:") {
        "this is YAML, and runtimes read JSON; convert its spec to JSON"
    } else if !starts_as_json && has_yaml_key("defaultAction:") {
        "this is YAML, and runtimes read JSON; convert it to JSON"
    } else if is_comment(culprit) || culprit.contains(" //") {
        "JSON has no comments; remove them"
    } else if !starts_as_json {
        "this is not JSON, and a profile is one JSON object; it must begin with {"
    } else {
        return ProfileError::field("broken JSON", error.to_string());
    };
    ProfileError::field(&format!("line {}", error.line()), why)
}

/// Where the first object with a `defaultAction` is, in jq's notation. Empty for `json` itself.
fn path_to_profile(json: &Value) -> Option<String> {
    match json {
        Value::Object(fields) if fields.contains_key("defaultAction") => Some(String::new()),
        Value::Object(fields) => fields
            .iter()
            .find_map(|(key, value)| path_to_profile(value).map(|rest| format!(".{key}{rest}"))),
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| path_to_profile(item).map(|rest| format!("[{index}]{rest}"))),
        _ => None,
    }
}

/// Reads `T` from an object's fields. The error names the field and says how to mend it.
pub(super) fn read<'a, T: Deserialize<'a>>(fields: &'a Map<String, Value>) -> Result<T, String> {
    serde_path_to_error::deserialize(fields).map_err(|error| {
        let cause = error.inner();
        let cure = match error.path().iter().next_back() {
            None => return cause.to_string(),
            Some(Segment::Map { key }) => how_to_write(key),
            Some(_) => "",
        };
        format!("{}: {cause}{cure}", error.path())
    })
}

fn how_to_write(name: &str) -> &'static str {
    let key = keys::all().find(|key| key.name == name);
    match key.map(|key| key.kind) {
        Some(Kind::Number) => {
            "; write a whole decimal number, in digits only and without quotes (jq 1.6 spoils large ones)"
        }
        Some(Kind::Text) => "; write text in quotes",
        Some(Kind::List) => "; write a list in [ ]",
        Some(Kind::Object) => "; write an object in { }",
        Some(Kind::Remark) | None => "",
    }
}

/// The length of `json` as a profile is written, or `None` as soon as that passes `limit`.
pub(super) fn written_len(json: &impl Serialize, limit: usize) -> Option<usize> {
    struct Budget(usize);

    impl io::Write for Budget {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            self.0 = (self.0.checked_sub(bytes.len())).ok_or(io::ErrorKind::FileTooLarge)?;
            Ok(bytes.len())
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    let mut left = Budget(limit);
    serde_json::to_writer_pretty(&mut left, json).ok()?;
    Some(limit - left.0)
}
