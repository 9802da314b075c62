//! The names of devices and of network interfaces.

use alloc::boxed::Box;
use alloc::string::String;
use core::fmt;
use core::ops::Deref;

use pinfork_nldev::{AttributeId, Writer};

/// Linux allows any bytes in a name. Guests get those, and everyone else gets them as text.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Name {
    text: String,
    /// With the closing NUL.
    payload: Box<[u8]>,
}

impl Name {
    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        Self {
            text: String::from_utf8_lossy(bytes).into(),
            payload: [bytes, b"\0"].concat().into(),
        }
    }

    /// With `?` for each byte that is not UTF-8, since U+FFFD would make it too long to read back.
    #[cfg(feature = "json")]
    pub(crate) fn for_file(&self) -> String {
        let chunks = self.payload[..self.payload.len() - 1].utf8_chunks();
        let piece = |chunk: core::str::Utf8Chunk<'_>| {
            String::from(chunk.valid()) + &"?".repeat(chunk.invalid().len())
        };
        chunks.map(piece).collect()
    }

    pub(crate) fn write(&self, writer: &mut Writer<'_>, id: AttributeId) {
        writer.bytes(id, &self.payload);
    }
}

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self::from_bytes(text.as_bytes())
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}
