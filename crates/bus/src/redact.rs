//! Describes a JSON error without the value that caused it, since reasons go to logs and headers.

use serde::Deserialize;
use serde_json::error::Category;
use serde_path_to_error::{Path, Segment};

/// Parses JSON. An error names the field and what was expected there.
pub(crate) fn from_json<'a, T: Deserialize<'a>>(json: &'a [u8]) -> Result<T, String> {
    serde_json::from_slice(json).map_err(|error| {
        // Tracking the path slows parsing down, so only a failure is parsed again for it.
        let mut again = serde_json::Deserializer::from_slice(json);
        match serde_path_to_error::deserialize::<_, T>(&mut again).err().map(|it| field(it.path()))
        {
            Some(field) if !field.is_empty() => format!("field `{field}`: {}", describe(&error)),
            _ => describe(&error),
        }
    })
}

/// Keeps only those parts of the error's text that come from the Rust type.
pub(crate) fn describe(error: &serde_json::Error) -> String {
    let text = error.to_string();
    if error.classify() != Category::Data {
        return text;
    }
    let position = format!(" at line {} column {}", error.line(), error.column());
    let text = text.strip_suffix(&position).unwrap_or(&text);
    if text.starts_with("missing field `") || text.starts_with("duplicate field `") {
        return text.to_owned();
    }
    let kinds =
        ["invalid type", "invalid value", "invalid length", "unknown variant", "unknown field"];
    let Some(kind) = kinds.into_iter().find(|kind| text.starts_with(kind)) else {
        return "the type's own parser refused the value".to_owned();
    };
    let is_empty_type =
        text.ends_with("there are no variants") || text.ends_with("there are no fields");
    match text.rsplit_once(", expected ").filter(|_| !is_empty_type) {
        Some((_, expected)) => format!("{kind}, expected {expected}"),
        None => kind.to_owned(),
    }
}

/// The keys of a map can be data, so one that does not look like a field's name is shown as `*`.
fn field(path: &Path) -> String {
    let is_name = |key: &str| {
        key.len() <= 32
            && key.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
            && key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
            && key.bytes().filter(u8::is_ascii_digit).count() <= 3
    };
    let segments = path.iter().map(|segment| match segment {
        Segment::Seq { index } => index.to_string(),
        Segment::Map { key: name } | Segment::Enum { variant: name } if is_name(name) => {
            name.clone()
        }
        _ => "*".to_owned(),
    });
    segments.collect::<Vec<_>>().join(".")
}

#[cfg(test)]
mod tests {
    use std::{collections::HashMap, net::IpAddr};

    use super::*;

    #[derive(Debug, Deserialize)]
    enum Kind {
        Debit,
    }

    #[derive(Debug, Deserialize)]
    enum Nothing {}

    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    #[expect(dead_code, reason = "only the errors are of interest")]
    struct Card {
        number: u8,
        kind: Option<Kind>,
        nothing: Option<Nothing>,
        address: Option<IpAddr>,
        limits: Option<HashMap<String, Vec<u8>>>,
    }

    #[test]
    fn an_error_names_the_field_and_the_type_and_never_the_value() {
        for (json, expected) in [
            (r#"{"number":"4000, expected x"}"#, "field `number`: invalid type, expected u8"),
            (r#"{"number":4000}"#, "field `number`: invalid value, expected u8"),
            (r#"{"kind":"4000"}"#, "field `kind`: unknown variant, expected `Debit`"),
            (r#"{"nothing":", expected 4000"}"#, "field `nothing`: unknown variant"),
            (r#"{"address":"4000"}"#, "field `address`: the type's own parser refused the value"),
            (r#"{"limits":{"a@b.c":[1,4000]}}"#, "field `limits.*.1`: invalid value, expected u8"),
            ("{}", "missing field `number`"),
            ("4000", "invalid type, expected struct Card"),
        ] {
            assert_eq!(from_json::<Card>(json.as_bytes()).unwrap_err(), expected);
        }
    }
}
