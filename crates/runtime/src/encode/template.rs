//! Text with placeholders, for routing keys, message types and headers.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use dispatcher_core::raw::Value;
use dispatcher_core::{HeaderValue, Pointer, PointerError, id};

use super::poison::MAX_NAME_BYTES;

/// Text in which `{database}`, `{collection}`, `{partitionId}`, `{streamId}`, `{aggregateType}`,
/// `{eventType}`, `{tenant}` and `{aggregateId}` stand for a record's values, and a JSON Pointer such as
/// `{/meta/tenant}` stands for a field of its document.
///
/// A value that the record lacks is empty. `{{` and `}}` are literal braces.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Template {
    parts: Vec<Part>,
}

/// Why a text is not a [`Template`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TemplateError {
    /// The name between the braces is not a placeholder.
    #[error("{{{0}}} is not a placeholder; use one of {{{all}}}, or a JSON Pointer such as {{/meta/tenant}}", all = NAMES.join("}, {"))]
    UnknownPlaceholder(String),
    /// The text between the braces starts with `/`, and is not a JSON Pointer.
    #[error("{{{0}}} names no field: {1}")]
    BadPointer(String, PointerError),
    /// A `{` has no `}`. The number is its place, in characters from 1.
    #[error("the {{ at character {0} is never closed; add a }}, or write {{{{ for a literal brace")]
    Unclosed(usize),
    /// A `}` has no `{`. The number is its place, in characters from 1.
    #[error("the }} at character {0} closes nothing; remove it, or write }}}} for a literal brace")]
    Unopened(usize),
    /// The fixed text alone, of this many bytes, is too long for AMQP.
    #[error("the fixed text is {0} bytes long, and the limit is {MAX_NAME_BYTES}; shorten it")]
    TooLong(usize),
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Text(String),
    /// An index into `NAMES`.
    Placeholder(usize),
    Field(Pointer),
}

const NAMES: [&str; 8] = [
    "database",
    "collection",
    "partitionId",
    "streamId",
    "aggregateType",
    "eventType",
    "tenant",
    "aggregateId",
];

/// What the placeholders stand for in one message.
#[derive(Clone, Copy, Default)]
pub(super) struct Values<'a> {
    pub(super) database: &'a str,
    pub(super) collection: &'a str,
    pub(super) partition_id: &'a str,
    pub(super) stream_id: &'a str,
    pub(super) aggregate_type: &'a str,
    pub(super) event_type: &'a str,
    pub(super) tenant: &'a str,
    /// Where a JSON Pointer looks, in order.
    pub(super) documents: [Option<Value<'a>>; 2],
}

impl<'a> Values<'a> {
    pub(super) fn get(&self, field: &Pointer) -> Option<Value<'a>> {
        self.documents.into_iter().flatten().find_map(|document| field.get(document))
    }
}

impl Template {
    /// The pointer, if the template is nothing else.
    pub(super) fn as_pointer(&self) -> Option<&Pointer> {
        if let [Part::Field(pointer)] = &*self.parts { Some(pointer) } else { None }
    }

    /// `None` if the value is empty.
    pub(super) fn header_value(&self, values: &Values<'_>) -> Option<HeaderValue> {
        let value = match self.as_pointer() {
            Some(pointer) => values.get(pointer)?.into(),
            None => HeaderValue::Text(self.render(values)),
        };
        (value != HeaderValue::Text(String::new())).then_some(value)
    }

    pub(super) fn render(&self, values: &Values<'_>) -> String {
        let named: [&str; NAMES.len()] = [
            values.database,
            values.collection,
            values.partition_id,
            values.stream_id,
            values.aggregate_type,
            values.event_type,
            values.tenant,
            values.stream_id,
        ];
        let parts = self.parts.iter().map(|part| match part {
            Part::Text(text) => Cow::from(text),
            Part::Placeholder(index) => named[*index].into(),
            Part::Field(field) => values.get(field).map(id::text).unwrap_or_default(),
        });
        parts.collect()
    }

    fn push(&mut self, literal: char) {
        match self.parts.last_mut() {
            Some(Part::Text(text)) => text.push(literal),
            _ => self.parts.push(Part::Text(literal.into())),
        }
    }
}

impl Part {
    fn placeholder(name: String) -> Result<Self, TemplateError> {
        if name.starts_with('/') {
            return name
                .parse()
                .map(Self::Field)
                .map_err(|why| TemplateError::BadPointer(name, why));
        }
        let index = NAMES.iter().position(|known| *known == name);
        index.map(Self::Placeholder).ok_or(TemplateError::UnknownPlaceholder(name))
    }
}

impl FromStr for Template {
    type Err = TemplateError;

    fn from_str(source: &str) -> Result<Self, TemplateError> {
        let mut template = Self::default();
        let mut chars = source.chars().zip(1..).peekable();
        while let Some((next, place)) = chars.next() {
            match next {
                '{' | '}' if chars.next_if(|&(c, _)| c == next).is_some() => template.push(next),
                '}' => return Err(TemplateError::Unopened(place)),
                '{' => {
                    let mut name = String::new();
                    while let Some((c, _)) = chars.next_if(|(c, _)| !matches!(c, '{' | '}')) {
                        name.push(c);
                    }
                    chars.next_if(|&(c, _)| c == '}').ok_or(TemplateError::Unclosed(place))?;
                    template.parts.push(Part::placeholder(name)?);
                }
                _ => template.push(next),
            }
        }
        match template.render(&Values::default()).len() {
            fixed if fixed > MAX_NAME_BYTES => Err(TemplateError::TooLong(fixed)),
            _ => Ok(template),
        }
    }
}

impl TryFrom<String> for Template {
    type Error = TemplateError;

    fn try_from(source: String) -> Result<Self, TemplateError> {
        source.parse()
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.parts.iter().try_for_each(|part| match part {
            Part::Text(text) => f.write_str(&text.replace('{', "{{").replace('}', "}}")),
            Part::Placeholder(index) => write!(f, "{{{}}}", NAMES[*index]),
            Part::Field(field) => write!(f, "{{{field}}}"),
        })
    }
}
