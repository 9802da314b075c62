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

use self::format::File;
use self::shapes::Object;
use super::{Inventory, InventoryError};

/// A cause quotes the file, which may hold anything.
const MAX_QUOTED: usize = 500;
const NOT_RDMA_OUTPUT: &str = "the output of `rdma -j` is not an inventory file; \
    `pinfork query --json` writes one, and the least is {\"devices\": [{\"name\": \"mlx5_0\"}]}";

impl Inventory {
    /// The longest inventory file, in bytes.
    pub const MAX_JSON_LEN: usize = 16 << 20;

    /// Reads an inventory file: UTF-8, or UTF-16 with a byte order mark.
    ///
    /// Only a device's name is required. What is left out is as [`Device::new`](super::Device::new)
    /// makes it.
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
            let cause = format!("the file is a list: {NOT_RDMA_OUTPUT}");
            return Err(InventoryError::new("", cause));
        }
        let mut parser = serde_json::Deserializer::from_str(text);
        let Object::<File>(file) = serde_path_to_error::deserialize(&mut parser)
            .map_err(|error| explain(&error.path().to_string(), error.inner()))?;
        parser.end().map_err(|error| explain("", &error))?;
        read::inventory(file)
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

fn explain(path: &str, error: &serde_json::Error) -> InventoryError {
    let (line, column) = (error.line(), error.column());
    let message = error.to_string();
    let position = format!(" at line {line} column {column}");
    let mut cause = printable(message.strip_suffix(&position).unwrap_or(&message));
    let mut place = format!("line {line}, column {column}");
    if error.is_data() {
        if cause.starts_with("unknown field") {
            match path.rsplit('.').next() {
                Some("copy_on_fork" | "copy-on-fork") => {
                    cause = "no file can set copy-on-fork, which takes evidence; remove it".into();
                }
                Some("ifindex" | "ifname") => cause = format!("unknown field: {NOT_RDMA_OUTPUT}"),
                _ => {}
            }
        }
        if !matches!(path, "" | ".") {
            place = format!("{place}, {}", printable(path));
        }
    } else {
        cause += "; the file must be JSON: straight double quotes, no comments, no trailing commas";
    }
    InventoryError::new(place, cause)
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
