//! Values as they were written, and the types that they are read as.

use std::num::NonZeroUsize;
use std::time::Duration;

use config::ValueKind;

use super::file::is_blank;
use crate::mask;

/// A type that a config value can be read as.
pub trait FromConfig: Sized {
    /// Ends the sentence "it must be …".
    const EXPECTED: &'static str;
    /// Whether a file must quote the value. TOML reads `1_000` and `1e3` as the same number, so a
    /// name written without quotes cannot be had back.
    const QUOTED: bool = false;

    /// Reads text that has no white space around it.
    fn from_config(text: &str) -> Option<Self>;
}

/// A number of bytes above zero, such as `16MiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size(pub NonZeroUsize);

impl FromConfig for String {
    const EXPECTED: &'static str = "text in quotes";
    const QUOTED: bool = true;

    fn from_config(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }
}

impl FromConfig for bool {
    const EXPECTED: &'static str = "true or false";

    fn from_config(text: &str) -> Option<Self> {
        match text.to_lowercase().as_str() {
            "true" | "yes" | "on" | "1" => Some(true),
            "false" | "no" | "off" | "0" => Some(false),
            _ => None,
        }
    }
}

impl FromConfig for NonZeroUsize {
    const EXPECTED: &'static str = "a whole number above zero, with no separators";

    fn from_config(text: &str) -> Option<Self> {
        text.parse().ok()
    }
}

impl FromConfig for Duration {
    const EXPECTED: &'static str = "a duration with its unit, such as \"250ms\", \"6s\" or \"5m\"";

    fn from_config(text: &str) -> Option<Self> {
        // Far beyond any use, and small enough to add to any clock without overflow.
        const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);
        // In lower case "5M" is five minutes, where the parser would read five months.
        let text = text.to_lowercase().replace(is_blank, " ");
        humantime::parse_duration(&text).ok().filter(|duration| *duration <= LONGEST)
    }
}

impl FromConfig for Size {
    const EXPECTED: &'static str = "a size above zero, such as \"16MiB\" or 65536";

    fn from_config(text: &str) -> Option<Self> {
        let size: bytesize::ByteSize = text.replace(is_blank, " ").parse().ok()?;
        let bytes = isize::try_from(size.as_u64()).ok()?;
        NonZeroUsize::new(bytes.unsigned_abs()).map(Self)
    }
}

pub(super) enum Value {
    Text(String),
    /// A number or a boolean.
    Unquoted(String),
    List(Vec<Value>),
}

impl Value {
    pub(super) fn text(text: &str) -> Self {
        Self::Text(text.trim_matches(is_blank).to_owned())
    }

    pub(super) fn read<T: FromConfig>(&self) -> Option<T> {
        match self {
            Self::Text(text) => T::from_config(text),
            Self::Unquoted(text) if !T::QUOTED => T::from_config(text),
            Self::Unquoted(_) | Self::List(_) => None,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        match self {
            Self::Text(text) | Self::Unquoted(text) => text.is_empty(),
            Self::List(items) => items.is_empty(),
        }
    }

    pub(super) fn masked(&self) -> String {
        match self {
            Self::Text(text) | Self::Unquoted(text) => mask(text),
            Self::List(items) => items.iter().map(Self::masked).collect::<Vec<_>>().join(", "),
        }
    }
}

impl From<ValueKind> for Value {
    fn from(kind: ValueKind) -> Self {
        match kind {
            ValueKind::String(text) => Self::text(&text),
            ValueKind::Array(items) => {
                Self::List(items.into_iter().map(|item| item.kind.into()).collect())
            }
            ValueKind::Table(_) => Self::Unquoted("{…}".to_owned()),
            // `1.000` may mean a thousand, so it must not pass as the whole number 1.
            ValueKind::Float(number) => Self::Unquoted(format!("{number:?}")),
            other => Self::Unquoted(other.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn units_are_read_in_any_case() {
        assert_eq!(Duration::from_config("5M"), Some(Duration::from_secs(300)));
        assert_eq!(Duration::from_config("250 MS"), Some(Duration::from_millis(250)));
        assert_eq!(Size::from_config("16 mib").map(|size| size.0.get()), Some(16 << 20));
    }

    #[test]
    fn values_that_need_a_guess_or_would_overflow_are_refused() {
        for text in ["250", "1,5s", "-1s", "999999999999years"] {
            assert_eq!(Duration::from_config(text), None, "{text}");
        }
        for text in ["0", "-1", "1,5MiB", "99999999999PiB"] {
            assert_eq!(Size::from_config(text), None, "{text}");
        }
        assert_eq!(Value::from(ValueKind::Float(1.0)).read::<NonZeroUsize>(), None);
        assert_eq!(Value::from(ValueKind::I64(7)).read::<String>(), None);
    }
}
