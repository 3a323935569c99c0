//! Names a field of a stored document.

use std::fmt;
use std::str::FromStr;

use crate::raw::{Fields, Value};

/// A JSON Pointer (RFC 6901), such as `/meta/tenant` or `/lines/0/sku`.
///
/// It is also read from MongoDB's dot notation, such as `meta.tenant`. `/` alone is the whole
/// document.
///
/// ```
/// use dispatcher_core::Pointer;
/// use dispatcher_core::bson::rawdoc;
/// use dispatcher_core::raw::{Fields, Value};
///
/// let pointer: Pointer = "/meta/tenant".parse()?;
/// let document = rawdoc! { "meta": { "tenant": 7 } };
/// assert_eq!(pointer.get(Value::Document(Fields::of(&document))), Some(Value::Int32(7)));
/// # Ok::<(), dispatcher_core::PointerError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Pointer(Vec<String>);

/// Why a text is not a [`Pointer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PointerError {
    /// One of its names is empty.
    #[error("a field's name is empty; write a JSON Pointer, such as /meta/tenant")]
    EmptyName,
    /// A `~` is not followed by `0` or `1`.
    #[error("in a JSON Pointer, ~ is written as ~0, and a / within a name as ~1")]
    BadEscape,
    /// It has no leading `/`, and has a character that suggests another notation.
    #[error("write a JSON Pointer, which starts with / and has no braces, such as /meta/tenant")]
    Ambiguous,
}

impl Pointer {
    /// The top-level field of this name.
    pub fn field(name: &str) -> Self {
        Self(vec![name.to_owned()])
    }

    /// The names of its fields, from the outermost.
    pub fn names(&self) -> &[String] {
        &self.0
    }

    /// The value that it names within `root`. Null counts as missing.
    pub fn get<'a>(&self, root: Value<'a>) -> Option<Value<'a>> {
        self.0.iter().try_fold(root, |value, name| match value {
            Value::Document(fields) | Value::Array(fields) => fields.pick([name])[0],
            _ => None,
        })
    }

    /// The value that it names among a document's fields.
    pub fn get_in<'a>(&self, fields: Fields<'a>) -> Option<Value<'a>> {
        self.get(Value::Document(fields))
    }

    /// The field's path for a MongoDB query. It is `None` if a query would read the path as another
    /// field or as an operator, or if it may name an array's element.
    pub fn query_path(&self) -> Option<String> {
        let is_plain = |name: &String| {
            !name.contains(['.', '\0']) && !name.starts_with('$') && name.parse::<usize>().is_err()
        };
        (!self.0.is_empty() && self.0.iter().all(is_plain)).then(|| self.0.join("."))
    }
}

impl FromStr for Pointer {
    type Err = PointerError;

    fn from_str(text: &str) -> Result<Self, PointerError> {
        let names: Vec<String> = match text.strip_prefix('/') {
            Some("") => Vec::new(),
            Some(path) if path.split('~').skip(1).any(|rest| !rest.starts_with(['0', '1'])) => {
                return Err(PointerError::BadEscape);
            }
            Some(path) => {
                path.split('/').map(|name| name.replace("~1", "/").replace("~0", "~")).collect()
            }
            None if text.contains(['/', '{', '}', '$', '[']) => {
                return Err(PointerError::Ambiguous);
            }
            None => text.split('.').map(str::to_owned).collect(),
        };
        if names.iter().any(String::is_empty) {
            return Err(PointerError::EmptyName);
        }
        Ok(Self(names))
    }
}

impl TryFrom<String> for Pointer {
    type Error = PointerError;

    fn try_from(text: String) -> Result<Self, PointerError> {
        text.parse()
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.0.iter().map(|name| name.replace('~', "~0").replace('/', "~1"));
        write!(f, "/{}", names.collect::<Vec<_>>().join("/"))
    }
}

#[cfg(test)]
mod tests {
    use bson::rawdoc;

    use super::*;

    #[test]
    fn both_notations_find_nested_fields_and_array_elements() {
        let document = rawdoc! { "a": { "b": [5, 6] }, "x/~y": 7, "p.q": 8, "none": null };
        let get = |text: &str| text.parse::<Pointer>().unwrap().get_in(Fields::of(&document));
        assert_eq!([get("/a/b/1"), get("a.b.1")], [Some(Value::Int32(6)); 2]);
        assert_eq!([get("/x~1~0y"), get("/p.q")], [7, 8].map(|n| Some(Value::Int32(n))));
        assert_eq!([get("/a/c"), get("/a/b/1/c"), get("/none")], [None; 3]);
        assert_eq!(get("/"), Some(Value::Document(Fields::of(&document))));
    }

    #[test]
    fn text_that_could_mean_two_things_is_refused() {
        for text in ["", "/a/", "//a", "a..b", "/a~", "/a~2", "a/b", "{/a}", "$.a", "a[0]"] {
            assert!(text.parse::<Pointer>().is_err(), "{text}");
        }
    }

    #[test]
    fn only_plain_names_make_a_query_path() {
        let path = |text: &str| text.parse::<Pointer>().unwrap().query_path();
        assert_eq!(path("/meta/at").as_deref(), Some("meta.at"));
        assert_eq!(["/", "/a.b", "/$where", "/a/0"].map(path), [None, None, None, None]);
    }
}
