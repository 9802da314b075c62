//! Owned, typed messages, for clients.
//!
//! Decoding loses nothing but padding and a ragged tail: an attribute that is unknown, or that
//! does not have its usual form, is kept as bytes and encodes as it came.

use alloc::string::String;
use alloc::vec::Vec;

use crate::writer::NLA_F_NESTED;
use crate::{AttributeId, AttributeView, Attributes, Command, MessageView, Type, Writer};

/// Linux nests four deep. What lies deeper than this is kept as bytes, which bounds the stack.
const MAX_DEPTH: usize = 16;

/// An nldev request or reply, without its header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    command: Command,
    attributes: Vec<Attribute>,
}

/// An attribute and its value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attribute {
    /// With its flag bits, since Linux marks some nests and not others.
    raw_type: u16,
    value: Value,
}

/// What an attribute holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value {
    /// An unsigned byte.
    U8(u8),
    /// An unsigned 32-bit integer.
    U32(u32),
    /// An unsigned 64-bit integer.
    U64(u64),
    /// A signed 32-bit integer.
    S32(i32),
    /// A signed 64-bit integer.
    S64(i64),
    /// Text, without its NUL.
    String(String),
    /// Further attributes.
    Nest(Vec<Attribute>),
    /// The payload of an attribute that is binary, unknown or not in its usual form.
    Bytes(Vec<u8>),
}

fn find(attributes: &[Attribute], id: AttributeId) -> Option<&Value> {
    let found = attributes.iter().rfind(|attribute| attribute.id() == id);
    found.map(Attribute::value)
}

impl Message {
    /// A message with no attributes.
    pub const fn new(command: Command) -> Self {
        Self {
            command,
            attributes: Vec::new(),
        }
    }

    /// With one more attribute.
    #[must_use]
    pub fn with(mut self, id: AttributeId, value: Value) -> Self {
        self.attributes.push(Attribute::new(id, value));
        self
    }

    /// Decodes a message, unless it is not nldev's, as an error or the end of a dump is not.
    pub fn decode(message: MessageView<'_>) -> Option<Self> {
        Some(Self::from_parts(
            message.header().command()?,
            message.attributes(),
        ))
    }

    pub(crate) fn from_parts(command: Command, attributes: Attributes<'_>) -> Self {
        Self {
            command,
            attributes: attributes.map(|view| Attribute::decode(view, 0)).collect(),
        }
    }

    /// Appends its attributes, as inside [`Writer::message`].
    pub fn encode(&self, writer: &mut Writer<'_>) {
        self.attributes
            .iter()
            .for_each(|attribute| attribute.encode(writer));
    }

    /// Its command.
    pub const fn command(&self) -> Command {
        self.command
    }

    /// Its attributes, in order.
    pub fn attributes(&self) -> &[Attribute] {
        &self.attributes
    }

    /// The value of the attribute `id`. Of several the last counts, as in Linux.
    pub fn get(&self, id: AttributeId) -> Option<&Value> {
        find(&self.attributes, id)
    }
}

impl Attribute {
    /// An attribute. A nest is marked `NLA_F_NESTED`, as requests must have it.
    pub fn new(id: AttributeId, value: Value) -> Self {
        let mark = if matches!(value, Value::Nest(_)) {
            NLA_F_NESTED
        } else {
            0
        };
        Self {
            raw_type: id.number() | mark,
            value,
        }
    }

    /// Which attribute it is.
    pub const fn id(&self) -> AttributeId {
        AttributeId::new(self.raw_type)
    }

    /// What it holds.
    pub const fn value(&self) -> &Value {
        &self.value
    }

    fn decode(view: AttributeView<'_>, depth: usize) -> Self {
        let payload = view.payload();
        let typed = match view.id().policy().value_type() {
            Type::U8 => exactly(payload, u8::from_ne_bytes).map(Value::U8),
            Type::U32 => exactly(payload, u32::from_ne_bytes).map(Value::U32),
            Type::U64 => exactly(payload, u64::from_ne_bytes).map(Value::U64),
            Type::S32 => exactly(payload, i32::from_ne_bytes).map(Value::S32),
            Type::S64 => exactly(payload, i64::from_ne_bytes).map(Value::S64),
            Type::String => (view.as_str().filter(|text| text.len() + 1 == payload.len()))
                .map(|text| Value::String(text.into())),
            Type::Nest if depth < MAX_DEPTH && is_tidy(payload) => {
                let inner = view.nested().map(|inner| Self::decode(inner, depth + 1));
                Some(Value::Nest(inner.collect()))
            }
            Type::Nest | Type::Bytes => None,
        };
        let value = typed.unwrap_or_else(|| Value::Bytes(payload.into()));
        Self {
            raw_type: view.raw_type,
            value,
        }
    }

    fn encode(&self, writer: &mut Writer<'_>) {
        let raw_type = self.raw_type;
        match &self.value {
            Value::U8(number) => writer.put_bytes(raw_type, &number.to_ne_bytes()),
            Value::U32(number) => writer.put_bytes(raw_type, &number.to_ne_bytes()),
            Value::U64(number) => writer.put_bytes(raw_type, &number.to_ne_bytes()),
            Value::S32(number) => writer.put_bytes(raw_type, &number.to_ne_bytes()),
            Value::S64(number) => writer.put_bytes(raw_type, &number.to_ne_bytes()),
            Value::String(text) => writer.put_string(raw_type, text),
            Value::Bytes(bytes) => writer.put_bytes(raw_type, bytes),
            Value::Nest(inner) => {
                writer.put(raw_type, |writer| {
                    inner.iter().for_each(|each| each.encode(writer))
                });
            }
        }
    }
}

/// An integer whose payload has just its length.
fn exactly<const N: usize, T>(payload: &[u8], decode: fn([u8; N]) -> T) -> Option<T> {
    payload.try_into().ok().map(decode)
}

/// Whether a nest's payload is whole attributes and nothing else.
fn is_tidy(payload: &[u8]) -> bool {
    let mut attributes = Attributes::new(payload);
    attributes.by_ref().for_each(drop);
    attributes.remainder().is_empty() && payload.len().is_multiple_of(4)
}

impl Value {
    /// The number, if this is an unsigned integer of any width.
    pub fn as_u64(&self) -> Option<u64> {
        match *self {
            Self::U8(number) => Some(number.into()),
            Self::U32(number) => Some(number.into()),
            Self::U64(number) => Some(number),
            _ => None,
        }
    }

    /// The text, if this is a string.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }

    /// The attributes in it: none unless this is a nest.
    pub fn nested(&self) -> &[Attribute] {
        match self {
            Self::Nest(inner) => inner,
            _ => &[],
        }
    }

    /// The value of the attribute `id` in this nest.
    pub fn get(&self, id: AttributeId) -> Option<&Self> {
        find(self.nested(), id)
    }
}
