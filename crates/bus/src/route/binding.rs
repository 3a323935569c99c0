//! Which of an exchange's messages reach a queue.

use serde_json::{Map, Value};

/// Which of an exchange's messages a queue gets. A string is a routing pattern, such as `order.*`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Binding {
    pub(super) key: String,
    pub(super) arguments: Map<String, Value>,
}

impl Binding {
    /// Every message of a topic, fanout or headers exchange.
    pub fn all() -> Self {
        "#".into()
    }

    /// The messages of a headers exchange that have all of these headers.
    pub fn all_headers<K: Into<String>, V: Into<Value>>(
        headers: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        Self::headers("all", headers)
    }

    /// The messages of a headers exchange that have any of these headers.
    pub fn any_header<K: Into<String>, V: Into<Value>>(
        headers: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        Self::headers("any", headers)
    }

    fn headers<K: Into<String>, V: Into<Value>>(
        rule: &str,
        headers: impl IntoIterator<Item = (K, V)>,
    ) -> Self {
        let mut arguments = Map::from_iter([("x-match".to_owned(), rule.into())]);
        arguments.extend(headers.into_iter().map(|(name, value)| (name.into(), value.into())));
        // With the plain rule, RabbitMQ ignores the headers that start with `x-`.
        if arguments.keys().skip(1).any(|name| name.starts_with("x-")) {
            arguments.insert("x-match".to_owned(), format!("{rule}-with-x").into());
        }
        Self { key: String::new(), arguments }
    }

    /// The binding that version 0.1.0 made in its place. It lets other messages through, and stays
    /// on the broker until it is removed.
    pub(super) fn ignoring_x_headers(&self) -> Option<Self> {
        let rule = self.arguments.get("x-match")?.as_str()?.strip_suffix("-with-x")?;
        let mut binding = self.clone();
        binding.arguments.insert("x-match".to_owned(), rule.into());
        Some(binding)
    }
}

impl From<String> for Binding {
    fn from(key: String) -> Self {
        Self { key, arguments: Map::new() }
    }
}

impl From<&str> for Binding {
    fn from(key: &str) -> Self {
        key.to_owned().into()
    }
}

/// A binding with both of its ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Bind {
    pub(crate) source: String,
    pub(crate) target: Target,
    pub(crate) binding: Binding,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Queue(String),
    Exchange(String),
}
