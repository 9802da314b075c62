//! Single values, in the spellings that people copy from sysfs and from the RDMA tools.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::inventory::numbers::{Named, UNKNOWN, same_name};

/// Any JSON value that is no container.
#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Scalar {
    Bool(bool),
    Number(u64),
    Text(String),
}

pub(super) struct ExpectScalar(pub(super) &'static str);

impl Visitor<'_> for ExpectScalar {
    type Value = Scalar;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Scalar, E> {
        Ok(Scalar::Bool(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Scalar, E> {
        Ok(Scalar::Number(value))
    }

    /// Some programs write every number as `1.0`. A large one has lost digits, and is refused.
    #[expect(
        clippy::cast_possible_truncation,
        reason = "it is checked to be whole and small"
    )]
    fn visit_f64<E: Error>(self, value: f64) -> Result<Scalar, E> {
        if f64::from(value as u32) == value {
            return Ok(Scalar::Number(value as u64));
        }
        Err(E::invalid_value(serde::de::Unexpected::Float(value), &self))
    }

    fn visit_str<E>(self, text: &str) -> Result<Scalar, E> {
        Ok(Scalar::Text(text.trim().into()))
    }
}

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ExpectScalar("a whole number or text"))
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(f),
            Self::Number(value) => value.fmt(f),
            Self::Text(text) => write!(f, "{:?}", &text[..text.floor_char_boundary(80)]),
        }
    }
}

impl Scalar {
    /// A number, also in quotes and in hexadecimal.
    pub(super) fn number<T: TryFrom<u64>>(&self) -> Result<T, String> {
        let number = match self {
            Self::Number(number) => Some(*number),
            Self::Text(text) => match strip_hex_prefix(text) {
                Some(digits) => hexadecimal(digits),
                None => text.parse().ok(),
            },
            Self::Bool(_) => None,
        };
        let number = number.ok_or_else(|| format!("{self} is no whole number from 0 up"))?;
        let bits = 8 * size_of::<T>();
        T::try_from(number).map_err(|_| format!("{self} does not fit in {bits} bits"))
    }

    pub(super) fn switch(&self) -> Result<bool, String> {
        let is = |words: [&str; 4]| match self {
            Self::Text(text) => words.iter().any(|word| word.eq_ignore_ascii_case(text)),
            _ => false,
        };
        match self {
            Self::Bool(on) => Ok(*on),
            Self::Number(number @ 0..=1) => Ok(*number == 1),
            _ if is(["1", "true", "on", "yes"]) => Ok(true),
            _ if is(["0", "false", "off", "no"]) => Ok(false),
            _ => Err(format!("{self} is neither true nor false")),
        }
    }
}

fn strip_hex_prefix(text: &str) -> Option<&str> {
    text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"))
}

fn hexadecimal(digits: &str) -> Option<u64> {
    let is_plain = digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    u64::from_str_radix(digits, 16).ok().filter(|_| is_plain)
}

/// Reads a scalar and converts it, with `expected` as what to say of a container.
fn convert<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    expected: &'static str,
    convert: impl FnOnce(Scalar) -> Result<T, String>,
) -> Result<T, D::Error> {
    convert(deserializer.deserialize_any(ExpectScalar(expected))?).map_err(Error::custom)
}

#[derive(Clone, Copy, Serialize)]
pub(super) struct Number<T>(pub(super) T);

impl<'de, T: TryFrom<u64>> Deserialize<'de> for Number<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        convert(deserializer, "a whole number from 0 up", |scalar| {
            scalar.number().map(Self)
        })
    }
}

/// Text without the white space around it.
#[derive(Serialize)]
pub(super) struct Text(pub(super) String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(|text| Self(text.trim().into()))
    }
}

/// Written as 0 or 1, as nldev has it.
pub(super) struct Switch(pub(super) bool);

impl<'de> Deserialize<'de> for Switch {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        convert(deserializer, "true or false", |scalar| {
            scalar.switch().map(Self)
        })
    }
}

impl Serialize for Switch {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u8(self.0.into())
    }
}

/// A switch that also goes by the words of `rdma system`.
#[derive(Serialize)]
pub(super) struct NetnsMode(pub(super) Switch);

impl<'de> Deserialize<'de> for NetnsMode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let shared = convert(
            deserializer,
            "shared or exclusive",
            |scalar| match &scalar {
                Scalar::Text(text) if text.eq_ignore_ascii_case("shared") => Ok(true),
                Scalar::Text(text) if text.eq_ignore_ascii_case("exclusive") => Ok(false),
                _ => (scalar.switch())
                    .map_err(|_| format!("{scalar} is neither shared nor exclusive")),
            },
        )?;
        Ok(Self(Switch(shared)))
    }
}

/// 64 bits, written in hexadecimal, since many programs would round them as a JSON number.
#[derive(Clone, Copy)]
pub(super) struct Bits(pub(super) u64);

impl Serialize for Bits {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:#018x}", self.0))
    }
}

/// A GUID or a subnet prefix. As text it is always hexadecimal.
#[derive(Clone, Copy, Serialize)]
pub(super) struct Guid(pub(super) Bits);

impl<'de> Deserialize<'de> for Guid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const EXPECTED: &str = "a GUID, as in \"0002:c903:0001:0203\" or \"0x0002c90300010203\"";
        convert(deserializer, EXPECTED, |scalar| {
            let guid = match &scalar {
                Scalar::Number(number) => Some(*number),
                Scalar::Text(text) => guid(text),
                Scalar::Bool(_) => None,
            };
            guid.map(|guid| Self(Bits(guid)))
                .ok_or_else(|| format!("{scalar} is not {EXPECTED}"))
        })
    }
}

/// sysfs writes four groups, `ibv_devices` one, `ibstat` one after `0x`, and `ip link` eight.
fn guid(text: &str) -> Option<u64> {
    if let Some(digits) = strip_hex_prefix(text) {
        return hexadecimal(digits);
    }
    let groups: Vec<&str> = text.split([':', '-']).take(9).collect();
    let is_whole = groups.iter().all(|group| group.len() * groups.len() == 16);
    hexadecimal(&groups.concat()).filter(|_| is_whole)
}

pub(super) fn by_name<T: Named>(name: &str, scalar: &Scalar) -> Result<T, String> {
    T::named(name).ok_or_else(|| {
        let known: Vec<&str> = T::NAMES.iter().map(|(_, names)| names[0]).collect();
        format!("{scalar} is unknown, expected one of {}", known.join(", "))
    })
}

/// What `rdma`, sysfs, `ibstat` and `ibv_devinfo` print for a number that they have no word for.
const NO_WORD: [&str; 5] = [
    UNKNOWN,
    "<unknown>",
    "???",
    "invalid state",
    "invalid physical state",
];

/// The name in `4: ACTIVE` or `PORT_ACTIVE (4)`, and the number if there is one.
fn split_number(text: &str) -> (&str, Option<u8>) {
    let in_front = text.split_once(':').map(|(number, name)| (name, number));
    let parts = in_front.or_else(|| text.strip_suffix(')')?.split_once('('));
    match parts.map(|(name, number)| (name, number.trim().parse())) {
        Some((name, Ok(number))) => (name.trim(), Some(number)),
        _ => (text, None),
    }
}

/// A state or a type: `4`, `"active"`, sysfs's `"4: ACTIVE"` or `ibv_devinfo`'s `"PORT_ACTIVE (4)"`.
#[derive(Clone, Copy)]
pub(super) struct Word<T>(pub(super) T);

impl<'de, T: Named + From<u8> + PartialEq> Deserialize<'de> for Word<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        convert(deserializer, "a name or a number", |scalar| {
            let text = match &scalar {
                Scalar::Text(text) if text.parse::<u64>().is_err() => text,
                _ => return scalar.number::<u8>().map(|number| Self(number.into())),
            };
            let (name, number) = split_number(text);
            if !NO_WORD.iter().any(|word| same_name(word, name)) {
                let value = by_name(name, &scalar)?;
                if number.is_some_and(|number| T::from(number) != value) {
                    return Err(format!("the number and the name in {scalar} disagree"));
                }
                return Ok(Self(value));
            }
            let is_unnamed = |&number: &u8| T::NAMES.iter().all(|named| named.0 != number.into());
            let number = number.or_else(|| (0..u8::MAX).find(is_unnamed));
            Ok(Self(number.unwrap_or(u8::MAX).into()))
        })
    }
}

impl<T: Copy + Into<u8>> Serialize for Word<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u8(self.0.into())
    }
}
