//! How a part of a program describes its table.

use serde::de::DeserializeOwned;

/// A struct whose fields are keys of one table.
///
/// A field can be text, a path, a `bool`, a whole number above zero, a `Duration`, a [`Size`](crate::Size),
/// an enum without data, a `Vec` or an `Option` of those, or a type that serde makes from text.
pub trait Keys: DeserializeOwned {
    /// Keys and their defaults, as a user would write them.
    const DEFAULTS: &[(&str, &str)] = &[];
    /// Keys and what they mean, in whole sentences, for the schema and for a generated file.
    const DESCRIPTIONS: &[(&str, &str)] = &[];
}
