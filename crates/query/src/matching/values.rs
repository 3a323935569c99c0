//! The values that a condition finds at a path of a document.

use std::collections::HashMap;

use bson::RawDocument;
use dispatcher_core::raw::{Fields, Value};

use super::key::{Comparable, Key};

/// A document whose paths are each read once, however many conditions name them.
pub(super) struct DocumentValues<'a> {
    document: &'a RawDocument,
    read: HashMap<&'a str, Option<Values>>,
}

/// At least the values that MongoDB would compare, in order.
#[derive(Default)]
pub(super) struct Values {
    pub(super) keys: Vec<Key>,
    /// Whether a value may lie on either side of its key.
    pub(super) is_rounded: bool,
}

impl<'a> DocumentValues<'a> {
    pub(super) fn new(document: &'a RawDocument) -> Self {
        Self { document, read: HashMap::new() }
    }

    /// `None` if they are not known, so that any condition on the path may be met.
    pub(super) fn at(&mut self, path: &'a str) -> Option<&Values> {
        let read = || {
            let mut values = Values::default();
            values.add_field(Fields::of(self.document), path)?;
            values.keys.sort_unstable();
            values.keys.dedup();
            Some(values)
        };
        self.read.entry(path).or_insert_with(read).as_ref()
    }
}

impl Values {
    /// The keys of one class.
    pub(super) fn of_class(&self, class: u8) -> &[Key] {
        let start = self.keys.partition_point(|key| key.class() < class);
        &self.keys[start..self.keys.partition_point(|key| key.class() <= class)]
    }

    /// Of a repeated name every value counts, since MongoDB's plans differ in which they take.
    fn add_field(&mut self, fields: Fields<'_>, path: &str) -> Option<()> {
        let (name, rest) = path.split_once('.').map_or((path, None), |(a, b)| (a, Some(b)));
        let mut is_missing = true;
        for field in fields {
            let (key, value) = field.ok()?;
            if key == name.as_bytes() {
                is_missing = false;
                self.add_value(value, rest)?;
            }
        }
        self.keys.extend(is_missing.then(Key::null));
        Some(())
    }

    fn add_value(&mut self, value: Value<'_>, rest: Option<&str>) -> Option<()> {
        let Value::Array(items) = value else { return self.add_item(value, rest) };
        // Such a step can name a position as well as a field.
        if rest.is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit())) {
            return None;
        }
        // Whether null matches an empty array depends on the path and on the server's release.
        self.keys.extend(items.as_bytes().is_empty().then(Key::null));
        items.into_iter().try_for_each(|item| self.add_item(item.ok()?.1, rest))
    }

    fn add_item(&mut self, value: Value<'_>, rest: Option<&str>) -> Option<()> {
        match (value, rest) {
            (Value::Array(_), _) => return None,
            (Value::Document(fields), Some(rest)) => self.add_field(fields, rest)?,
            (_, Some(_)) => self.keys.push(Key::null()),
            (_, None) => match Comparable::of(value) {
                Comparable::Exact(key) => self.keys.push(key),
                Comparable::Rounded(key) => {
                    self.is_rounded = true;
                    self.keys.push(key);
                }
                Comparable::Unrelated => {}
                Comparable::Unknown => return None,
            },
        }
        Some(())
    }
}
