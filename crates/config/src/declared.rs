//! Finds the names and types of a struct's keys through its `Deserialize` implementation.
//!
//! Each field is read from a deserializer that only reports what it was asked for. The answer is
//! thus what [`ValueDeserializer`](crate::value) accepts. A derived schema would describe serde's
//! own forms instead, such as a `Duration` as `{secs, nanos}`.

use std::fmt::Display;

use serde::de::value::MapDeserializer;
use serde::de::{self, Deserializer, IntoDeserializer, Visitor};
use serde::forward_to_deserialize_any;
use serde_aux::serde_introspection::serde_introspect;

use crate::keys::Keys;

/// A key that a program accepts. A key from `Layers::allow` has no kind, default or description.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Declared {
    pub(crate) kind: Kind,
    pub(crate) default: Option<&'static str>,
    pub(crate) description: Option<&'static str>,
}

/// How a value is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, thiserror::Error)]
#[error("{self:?}")]
pub(crate) enum Kind {
    #[default]
    Unknown,
    Text,
    /// Text, or a number without quotes.
    Scalar,
    Boolean,
    Count,
    Duration,
    Choice(&'static [&'static str]),
    List,
    /// A table of texts, whose names the user chooses.
    Map,
}

/// The keys of `T`, in the order of its fields.
pub(crate) fn keys_of<T: Keys>() -> impl Iterator<Item = (&'static str, Declared)> {
    serde_introspect::<T>().iter().map(|&key| {
        let find = |pairs: &[(&str, &'static str)]| {
            pairs.iter().find(|(name, _)| *name == key).map(|(_, text)| *text)
        };
        let kind = T::deserialize(MapDeserializer::new([(key, Probe)].into_iter())).err();
        let (default, description) = (find(T::DEFAULTS), find(T::DESCRIPTIONS));
        (key, Declared { kind: kind.unwrap_or_default(), default, description })
    })
}

impl de::Error for Kind {
    fn custom<T: Display>(_: T) -> Self {
        Self::Unknown
    }
}

struct Probe;

impl IntoDeserializer<'_, Kind> for Probe {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! answer {
    ($($method:ident($($argument:ty),*) => $kind:ident,)+) => {$(
        fn $method<V: Visitor<'de>>(self, $(_: $argument,)* _: V) -> Result<V::Value, Kind> {
            Err(Kind::$kind)
        }
    )+};
}

impl<'de> Deserializer<'de> for Probe {
    type Error = Kind;

    answer! {
        deserialize_any() => Text,
        deserialize_bool() => Boolean,
        deserialize_u16() => Count,
        deserialize_u32() => Count,
        deserialize_u64() => Count,
        deserialize_seq() => List,
        deserialize_newtype_struct(&str) => Scalar,
        deserialize_struct(&str, &[&str]) => Duration,
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Kind> {
        visitor.visit_some(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&'static str],
        _: V,
    ) -> Result<V::Value, Kind> {
        Err(Kind::Choice(names))
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 f32 f64 char str string bytes byte_buf unit unit_struct tuple
        tuple_struct map identifier ignored_any
    }
}
