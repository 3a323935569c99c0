//! Reads one value for serde.
//!
//! The `config` crate's own deserializer guesses: it would read `1.5` as 2, `on` as true, and the
//! number `0x10` as the name "16".

use std::fmt::Display;
use std::num::NonZeroUsize;
use std::time::Duration;

use config::{Value, ValueKind};
use serde::de::value::SeqDeserializer;
use serde::de::{self, Deserializer, IntoDeserializer, Visitor};
use serde::{Deserialize, forward_to_deserialize_any};

use crate::tree::{fold, is_blank, text};

/// Far beyond any use, and small enough to add to any clock without overflow.
const LONGEST_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// A number of bytes above zero, such as `16MiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "Scalar")]
pub struct Size(pub NonZeroUsize);

/// A value's text, whether or not it is in quotes.
#[derive(Debug, Deserialize)]
pub struct Scalar(pub String);

impl TryFrom<Scalar> for Size {
    type Error = &'static str;

    fn try_from(Scalar(text): Scalar) -> Result<Self, Self::Error> {
        let size = text.replace(is_blank, " ").parse::<bytesize::ByteSize>().ok();
        let bytes = size.and_then(|size| isize::try_from(size.as_u64()).ok());
        let bytes = bytes.and_then(|bytes| NonZeroUsize::new(bytes.unsigned_abs()));
        bytes.map(Self).ok_or("it must be a size above zero, such as \"16MiB\" or 65536")
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error("{0} is not set")]
    Missing(&'static str),
    #[error("{0}")]
    Invalid(String),
}

impl de::Error for Error {
    fn custom<T: Display>(cause: T) -> Self {
        Self::Invalid(cause.to_string())
    }

    fn missing_field(key: &'static str) -> Self {
        Self::Missing(key)
    }

    /// serde's own message would repeat the value, which may be a password.
    fn invalid_type(_: de::Unexpected, wanted: &dyn de::Expected) -> Self {
        expected(wanted)
    }
}

fn expected(what: impl Display) -> Error {
    Error::Invalid(format!("it must be {what}"))
}

pub(crate) struct ValueDeserializer<'a>(pub(crate) &'a Value);

impl ValueDeserializer<'_> {
    fn scalar(&self) -> Result<String, Error> {
        match self.0.kind {
            ValueKind::Array(_) => Err(expected("one value, not a list")),
            _ => Ok(text(self.0)),
        }
    }
}

impl IntoDeserializer<'_, Error> for ValueDeserializer<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for ValueDeserializer<'_> {
    type Error = Error;

    /// TOML reads `1_000` and `0x3e8` as the same number, so a name without quotes is refused.
    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0.kind {
            ValueKind::String(_) => visitor.visit_string(text(self.0)),
            _ => Err(expected("text in quotes")),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_bool(
            self.scalar()?.to_lowercase().parse().map_err(|_| expected("true or false"))?,
        )
    }

    /// Every number in the config is a limit, for which zero has no use.
    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let number = self.scalar()?.parse().ok().filter(|number| *number > 0);
        visitor.visit_u64(
            number.ok_or_else(|| expected("a whole number above zero, with no separators"))?,
        )
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_u64(visitor)
    }

    fn deserialize_u16<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_u64(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self.scalar()?.into_deserializer())
    }

    /// A single value is a list of one.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let items = match &self.0.kind {
            ValueKind::Array(items) => items,
            _ => std::slice::from_ref(self.0),
        };
        visitor.visit_seq(SeqDeserializer::new(items.iter().map(ValueDeserializer)))
    }

    /// The only struct that is written as one value is `Duration`.
    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        // In lower case "5M" is five minutes, where the parser would read five months.
        let parsed =
            humantime::parse_duration(&self.scalar()?.to_lowercase().replace(is_blank, " "));
        let Some(duration) = parsed.ok().filter(|duration| *duration <= LONGEST_DURATION) else {
            return Err(expected("a duration with its unit, such as \"250ms\", \"6s\" or \"5m\""));
        };
        visitor
            .visit_seq(vec![duration.as_secs(), duration.subsec_nanos().into()].into_deserializer())
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let given = fold(&self.scalar()?);
        match names.iter().find(|name| fold(name) == given) {
            Some(name) => visitor.visit_enum(name.into_deserializer()),
            None => Err(expected(format_args!("one of {}", names.join(", ")))),
        }
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 f32 f64 char str string bytes byte_buf unit unit_struct tuple
        tuple_struct map identifier ignored_any
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read<T: for<'de> Deserialize<'de>>(value: impl Into<Value>) -> Option<T> {
        T::deserialize(ValueDeserializer(&value.into())).ok()
    }

    #[test]
    fn units_are_read_in_any_case() {
        assert_eq!(read("5M"), Some(Duration::from_secs(300)));
        assert_eq!(read("250 MS"), Some(Duration::from_millis(250)));
        assert_eq!(read("16 mib").map(|Size(size)| size.get()), Some(16 << 20));
        assert_eq!(read(65536).map(|Size(size)| size.get()), Some(65536));
    }

    #[test]
    fn values_that_need_a_guess_or_would_overflow_are_refused() {
        for text in ["250", "1,5s", "-1s", "999999999999years"] {
            assert_eq!(read::<Duration>(text), None, "{text}");
        }
        for text in ["0", "-1", "1,5MiB", "99999999999PiB"] {
            assert_eq!(read::<Size>(text), None, "{text}");
        }
        for text in ["yes", "on", "1"] {
            assert_eq!(read::<bool>(text), None, "{text}");
        }
        assert_eq!(read::<NonZeroUsize>(1.0), None);
        assert_eq!(read::<String>(7), None);
        assert_eq!(read::<NonZeroUsize>(vec![5]), None);
        assert_eq!(read::<Duration>(vec!["5s"]), None);
    }
}
