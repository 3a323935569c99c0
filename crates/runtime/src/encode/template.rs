//! Text with placeholders, for routing keys and message types.

use std::fmt;
use std::str::FromStr;

use super::poison::MAX_NAME_BYTES;

/// Text in which `{database}`, `{collection}`, `{partitionId}`, `{streamId}`, `{aggregateType}`,
/// `{eventType}` and `{tenant}` stand for a record's values.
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
    #[error("{{{0}}} is not a placeholder; use one of {{{all}}}", all = NAMES.join("}, {"))]
    UnknownPlaceholder(String),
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
}

const NAMES: [&str; 7] =
    ["database", "collection", "partitionId", "streamId", "aggregateType", "eventType", "tenant"];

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
}

impl Template {
    pub(super) fn render(&self, values: &Values<'_>) -> String {
        let values: [&str; NAMES.len()] = [
            values.database,
            values.collection,
            values.partition_id,
            values.stream_id,
            values.aggregate_type,
            values.event_type,
            values.tenant,
        ];
        let parts = self.parts.iter().map(|part| match part {
            Part::Text(text) => text,
            Part::Placeholder(index) => values[*index],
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
                    let index = NAMES.iter().position(|known| *known == name);
                    let index = index.ok_or(TemplateError::UnknownPlaceholder(name))?;
                    template.parts.push(Part::Placeholder(index));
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
        })
    }
}
