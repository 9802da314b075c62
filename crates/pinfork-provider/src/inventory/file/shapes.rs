//! JSON's containers, read more strictly than serde reads them.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::marker::PhantomData;

use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A struct that must be written as an object. serde would also fill it from an array, in order.
#[derive(Default, Serialize)]
pub(super) struct Object<T>(pub(super) T);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Object<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Expect<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Expect<T> {
            type Value = T;
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object, in braces")
            }
            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
                T::deserialize(MapAccessDeserializer::new(map))
            }
        }
        deserializer.deserialize_map(Expect(PhantomData)).map(Self)
    }
}

/// Of all devices together. A port takes three bytes of a file, and hundreds of memory.
const MAX_ALL_PORTS: usize = 1 << 20;

/// What a [`List`] holds.
pub(super) trait Item {
    fn ports(&self) -> usize {
        0
    }
}

impl<T> Item for Table<T> {}

/// An array of objects, which is refused as soon as it has more than `MAX`.
#[derive(Serialize)]
pub(super) struct List<T, const MAX: usize>(pub(super) Vec<T>);

impl<'de, T: Deserialize<'de> + Item, const MAX: usize> Deserialize<'de> for List<T, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Expect<T>(usize, PhantomData<T>);
        impl<'de, T: Deserialize<'de> + Item> Visitor<'de> for Expect<T> {
            type Value = Vec<T>;
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a list of objects, as in [{...}, {...}]")
            }
            fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Vec<T>, A::Error> {
                let (mut items, mut ports) = (Vec::new(), 0);
                while let Some(Object::<T>(item)) = seq.next_element()? {
                    ports += item.ports();
                    if ports > MAX_ALL_PORTS {
                        return Err(Error::custom(format_args!(
                            "too many ports: the limit is {MAX_ALL_PORTS} in all"
                        )));
                    }
                    if items.len() == self.0 {
                        let max = self.0;
                        return Err(Error::custom(format_args!("too many: the limit is {max}")));
                    }
                    items.push(item);
                }
                Ok(items)
            }
        }
        deserializer
            .deserialize_seq(Expect(MAX, PhantomData))
            .map(Self)
    }
}

/// An object whose keys are data. It keeps their order, and refuses a duplicate.
pub(super) struct Table<T>(pub(super) Vec<(String, T)>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Table<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const MAX: usize = crate::inventory::check::MAX_COUNTERS;
        struct Expect<T>(PhantomData<T>);
        impl<'de, T: Deserialize<'de>> Visitor<'de> for Expect<T> {
            type Value = Vec<(String, T)>;
            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object, in braces")
            }
            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
                let mut entries: Self::Value = Vec::new();
                let mut seen = alloc::collections::BTreeSet::new();
                while let Some(key) = map.next_key::<String>()? {
                    if !seen.insert(key.clone()) {
                        return Err(Error::custom(format_args!("duplicate field `{key}`")));
                    }
                    if entries.len() == MAX {
                        return Err(Error::custom(format_args!("too many: the limit is {MAX}")));
                    }
                    entries.push((key, map.next_value()?));
                }
                Ok(entries)
            }
        }
        deserializer.deserialize_map(Expect(PhantomData)).map(Self)
    }
}

impl<T: Serialize> Serialize for Table<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

/// A field for which `null` says "has none", and leaving it out says "as usual".
#[derive(Default)]
pub(super) enum Nullable<T> {
    #[default]
    Usual,
    Given(Option<T>),
}

impl<T> Nullable<T> {
    pub(super) fn is_usual(&self) -> bool {
        matches!(self, Self::Usual)
    }

    pub(super) fn given(&self) -> Option<T>
    where
        T: Copy,
    {
        match self {
            Self::Usual => None,
            Self::Given(given) => *given,
        }
    }

    pub(super) fn or(self, usual: Option<T>) -> Option<T> {
        match self {
            Self::Usual => usual,
            Self::Given(given) => given,
        }
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for Nullable<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Option::deserialize(deserializer).map(Self::Given)
    }
}

impl<T: Serialize> Serialize for Nullable<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Usual => serializer.serialize_none(),
            Self::Given(given) => given.serialize(serializer),
        }
    }
}
