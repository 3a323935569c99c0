//! The headers that a user adds to every message.

use std::borrow::Cow;

use dispatcher_core::raw::Value;
use dispatcher_core::{Fault, Header, HeaderValue};

use super::poison::MAX_NAME_BYTES;
use super::template::{Template, Values};

/// RabbitMQ reads these headers as further routing keys.
const ROUTING_HEADERS: [&str; 2] = ["CC", "BCC"];
/// The most fields that one subdocument may turn into headers.
const MAX_FIELDS: usize = 1000;

/// Headers from fixed values, from templates, or from the fields of a subdocument.
///
/// ```
/// use dispatcher_runtime::encode::Headers;
///
/// let headers = Headers::new()
///     .template("region", "{/meta/region}".parse()?)?
///     .template("*", "{/headers}".parse()?)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Headers {
    named: Vec<(Cow<'static, str>, Source)>,
    /// Each prefix, and the template that names its subdocument.
    subdocuments: Vec<(String, Template)>,
}

#[derive(Clone, Debug)]
enum Source {
    Fixed(HeaderValue),
    Template(Template),
}

/// Why a header cannot be added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum HeaderError {
    /// The name is empty or too long.
    #[error("a header's name has from 1 to {MAX_NAME_BYTES} bytes")]
    Length,
    /// The name is `CC` or `BCC`.
    #[error("RabbitMQ reads the headers CC and BCC as routing keys")]
    Reserved,
    /// The name ends in `*`, and the template is not a JSON Pointer alone.
    #[error(
        "a name that ends in * takes one JSON Pointer to a subdocument, such as \"{{/headers}}\""
    )]
    NotAPointer,
}

impl Headers {
    /// No headers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a header with a fixed value, in place of any other of that name.
    #[must_use]
    pub fn value(self, name: impl Into<Cow<'static, str>>, value: HeaderValue) -> Self {
        self.with(name.into(), Source::Fixed(value))
    }

    /// Adds a header from a template, in place of any other of that name. It is left out where its
    /// value is empty. A JSON Pointer alone keeps the type of a number or a boolean.
    ///
    /// A name that ends in `*` adds each field of a subdocument, with the rest of the name as a
    /// prefix. Those fields replace no other header.
    pub fn template(mut self, name: &str, template: Template) -> Result<Self, HeaderError> {
        check_name(name)?;
        let Some(prefix) = name.strip_suffix('*') else {
            return Ok(self.with(name.to_owned().into(), Source::Template(template)));
        };
        template.as_pointer().ok_or(HeaderError::NotAPointer)?;
        self.subdocuments.push((prefix.to_owned(), template));
        Ok(self)
    }

    /// Adds all of `other`.
    pub(super) fn merge(self, other: Self) -> Self {
        let mut all =
            other.named.into_iter().fold(self, |all, (name, value)| all.with(name, value));
        all.subdocuments.extend(other.subdocuments);
        all
    }

    /// Adds these headers to those that a message has.
    pub(super) fn apply(
        &self,
        headers: &mut Vec<Header>,
        values: &Values<'_>,
    ) -> Result<(), Fault> {
        for (name, source) in &self.named {
            headers.retain(|(other, _)| other != name);
            let value = match source {
                Source::Fixed(value) => Some(value.clone()),
                Source::Template(template) => template.header_value(values),
            };
            headers.extend(value.map(|value| (name.clone(), value)));
        }
        for (prefix, template) in &self.subdocuments {
            let unfit = |why: &dyn std::fmt::Display| {
                Fault::poison(format!("{template} cannot be sent as headers: {why}"))
                    .with_fix("correct the pointer in feed.headers, or the program that wrote it")
            };
            let fields = match template.as_pointer().and_then(|pointer| values.get(pointer)) {
                None => continue,
                Some(Value::Document(fields)) => fields,
                Some(_) => return Err(unfit(&"it is not a document")),
            };
            for (index, field) in fields.enumerate() {
                let (name, value) = field?;
                let name = format!("{prefix}{}", String::from_utf8_lossy(name));
                check_name(&name).map_err(|why| unfit(&why))?;
                if index == MAX_FIELDS {
                    return Err(unfit(&format_args!("it has over {MAX_FIELDS} fields")));
                }
                let is_set = !matches!(value, Value::Null | Value::Undefined);
                let is_taken = headers.iter().any(|(other, _)| *other == name)
                    || self.named.iter().any(|(other, _)| *other == name);
                if is_set && !is_taken {
                    headers.push((name.into(), value.into()));
                }
            }
        }
        Ok(())
    }

    fn with(mut self, name: Cow<'static, str>, source: Source) -> Self {
        self.named.retain(|(other, _)| *other != name);
        self.named.push((name, source));
        self
    }
}

/// A text header, unless the text is empty.
pub(super) fn text(name: &'static str, text: &str) -> Option<Header> {
    (!text.is_empty()).then(|| (name.into(), HeaderValue::Text(text.into())))
}

fn check_name(name: &str) -> Result<(), HeaderError> {
    if ROUTING_HEADERS.contains(&name) {
        Err(HeaderError::Reserved)
    } else if name.is_empty() || name.len() > MAX_NAME_BYTES {
        Err(HeaderError::Length)
    } else {
        Ok(())
    }
}
