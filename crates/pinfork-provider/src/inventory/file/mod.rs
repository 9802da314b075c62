//! The inventory file: JSON, format version 1.

mod format;
mod objects;
mod protocol;
mod read;
mod scalars;
mod shapes;
mod words;
mod write;

use alloc::borrow::Cow;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use serde_path_to_error::{Path, Segment};

use self::format::File;
use self::shapes::Object;
use super::{Inventory, InventoryError};

/// A cause quotes the file, which may hold anything.
const MAX_QUOTED: usize = 500;
/// A file of thousands of devices can repeat one mistake in each.
const MAX_WARNINGS: usize = 10;
const HOW_TO_GET_ONE: &str =
    r#"`pinfork query --json` writes one, and the least is {"devices": [{"name": "mlx5_0"}]}"#;
const MUST_BE_JSON: &str =
    "the file must be JSON: straight double quotes, no comments, no trailing commas";

impl Inventory {
    /// The longest inventory file, in bytes.
    pub const MAX_JSON_LEN: usize = 16 << 20;

    /// Reads an inventory file: UTF-8, or UTF-16 with a byte order mark.
    ///
    /// Only a device's name is required. What is left out is as [`Device::new`](super::Device::new)
    /// makes it. What is taken as it stands but may be a mistake, such as a port whose fields
    /// suggest two protocols, is logged as a warning.
    ///
    /// ```
    /// # use pinfork_provider::Inventory;
    /// let inventory = Inventory::from_json(br#"{"devices": [{"name": "mlx5_0"}]}"#)?;
    /// assert_eq!(inventory.devices()[0].uverbs().unwrap().name(), "uverbs0");
    /// # Ok::<(), pinfork_provider::InventoryError>(())
    /// ```
    pub fn from_json(json: &[u8]) -> Result<Self, InventoryError> {
        if json.len() > Self::MAX_JSON_LEN {
            let cause = format!("the file is larger than {} MiB", Self::MAX_JSON_LEN >> 20);
            return Err(InventoryError::new("", cause));
        }
        let text = decode(json)?;
        // A tool that adds a mark to text that has one leaves a second.
        let text = text.trim_start_matches('\u{feff}');
        if text.trim().is_empty() {
            let cause = r#"the file is empty; the least that it needs is {"devices": []}"#;
            return Err(InventoryError::new("", cause));
        }
        if text.trim_start().starts_with('[') {
            let cause = format!("the file is a list: {}", not_rdma_output());
            return Err(InventoryError::new("", cause));
        }
        // A comment gets the parser's answer.
        if !text.trim_start().starts_with(['{', '/', '#']) {
            let cause = format!(
                "the file does not begin with \"{{\", and what ibv_devinfo, ibstat and rdma print \
                 is not an inventory file; {HOW_TO_GET_ONE}"
            );
            return Err(InventoryError::new("", cause));
        }
        let mut parser = serde_json::Deserializer::from_str(text);
        let Object::<File>(file) = serde_path_to_error::deserialize(&mut parser)
            .map_err(|error| explain(error.path(), error.inner()))?;
        parser.end().map_err(|error| not_json(&error))?;
        let mut doubts = Vec::new();
        let inventory = read::inventory(file, &mut doubts)?;
        for doubt in doubts.iter().take(MAX_WARNINGS) {
            tracing::warn!("in the inventory file, {doubt}");
        }
        if doubts.len() > MAX_WARNINGS {
            let more = doubts.len() - MAX_WARNINGS;
            tracing::warn!("the inventory file has {more} more such doubtful places");
        }
        Ok(inventory)
    }

    /// Writes an inventory file, with every fact spelled out.
    ///
    /// Of the resources it keeps the counts, and the kernel's own queue pairs, completion queues
    /// and protection domains.
    pub fn to_json(&self) -> String {
        // Only a key that is no string, or a failing writer, could fail this.
        serde_json::to_string_pretty(&write::file(self)).unwrap_or_default() + "\n"
    }
}

/// The text without its byte order mark. Windows PowerShell redirects output as UTF-16.
fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, InventoryError> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let before = text.split(char::REPLACEMENT_CHARACTER).next();
        let line = before.unwrap_or_default().split('\n').count();
        let cause = format!("this is not {}; save the file as UTF-8", encoding.name());
        return Err(InventoryError::new(format!("line {line}"), cause));
    }
    Ok(text)
}

fn not_rdma_output() -> String {
    format!("the output of `rdma -j` is not an inventory file; {HOW_TO_GET_ONE}")
}

fn not_json(error: &serde_json::Error) -> InventoryError {
    InventoryError::new("", format!("{error}; {MUST_BE_JSON}"))
}

fn explain(path: &Path, error: &serde_json::Error) -> InventoryError {
    if !error.is_data() {
        return not_json(error);
    }
    // The format has none of these fields, so the error can only be that one is unknown.
    let cause = match field_at(path) {
        Some("copy_on_fork" | "copy-on-fork") => {
            "no file can set copy-on-fork, which takes evidence; remove it".into()
        }
        Some("ifindex" | "ifname") => format!("unknown field: {}", not_rdma_output()),
        _ => printable(&error.to_string()),
    };
    match path.iter().next() {
        Some(_) => InventoryError::new(printable(&path.to_string()), cause),
        None => InventoryError::new("", cause),
    }
}

/// The key at the end of `path`, unless it is a name that the file chooses, as a counter's is.
fn field_at(path: &Path) -> Option<&str> {
    let mut segments = path.iter().rev();
    let Segment::Map { key } = segments.next()? else {
        return None;
    };
    match segments.next() {
        Some(Segment::Map { key: holder }) if holder != "system" => None,
        _ => Some(key),
    }
}

fn printable(text: &str) -> String {
    let mut printable = String::new();
    for c in text.chars() {
        match c {
            _ if printable.len() >= MAX_QUOTED => return printable + "...",
            '"' | '\'' | '\\' => printable.push(c),
            _ => printable.extend(c.escape_debug()),
        }
    }
    printable
}
