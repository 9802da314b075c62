//! The inventory file: JSON, format version 1.

mod format;
mod objects;
mod read;
mod scalars;
mod shapes;
mod write;

use alloc::borrow::Cow;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use self::format::File;
use self::shapes::Object;
use super::{Inventory, InventoryError};

/// A cause quotes the file, which may hold anything.
const MAX_QUOTED: usize = 500;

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
        if text.trim().is_empty() {
            let cause = r#"the file is empty; the least that it needs is {"devices": []}"#;
            return Err(InventoryError::new("", cause));
        }
        let mut parser = serde_json::Deserializer::from_str(&text);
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
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        let text = String::from_utf16(&units).ok().filter(|_| odd.is_empty());
        let cause = "the file starts as UTF-16 but is not; save it as UTF-8";
        text.map(Cow::Owned)
            .ok_or_else(|| InventoryError::new("", cause))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        _ => match str::from_utf8(bytes) {
            Ok(text) => Ok(text.trim_start_matches('\u{feff}').into()),
            Err(error) => {
                let line = bytes[..error.valid_up_to()]
                    .split(|&byte| byte == b'\n')
                    .count();
                let cause = "this is not UTF-8; save the file as UTF-8";
                Err(InventoryError::new(format!("line {line}"), cause))
            }
        },
    }
}

fn explain(path: &str, error: &serde_json::Error) -> InventoryError {
    let (line, column) = (error.line(), error.column());
    let message = error.to_string();
    let position = format!(" at line {line} column {column}");
    let mut cause = printable(message.strip_suffix(&position).unwrap_or(&message));
    let mut place = format!("line {line}, column {column}");
    if error.is_data() {
        if path.ends_with("copy_on_fork") && cause.starts_with("unknown field") {
            cause = "no file can set copy-on-fork, which takes evidence; remove it".into();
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
