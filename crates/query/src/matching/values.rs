//! The values that a condition finds at a path of a document.

use std::collections::HashMap;

use bson::RawDocument;
use dispatcher_core::raw::{Fields, Value};

use super::key::{Comparable, Key};

/// How many fields and items of one document are visited, over all paths. It bounds the time that
/// many paths through a long array take. The paths that are left count as unknown.
const MAX_VISITS: usize = 200_000;

/// A document whose paths are each read once, however many conditions name them.
pub(super) struct DocumentValues<'a> {
    document: &'a RawDocument,
    read: HashMap<&'a str, Option<Values>>,
    visits_left: usize,
}

/// At least the values that MongoDB would compare, in order.
#[derive(Default)]
pub(super) struct Values {
    pub(super) keys: Vec<Key>,
    /// Whether a value may lie on either side of its key.
    pub(super) is_rounded: bool,
}

/// Follows one path. Each step gives `None` where the values cannot be known.
struct Walk<'a> {
    values: Values,
    has_null: bool,
    visits_left: &'a mut usize,
}

impl<'a> DocumentValues<'a> {
    pub(super) fn new(document: &'a RawDocument) -> Self {
        Self { document, read: HashMap::new(), visits_left: MAX_VISITS }
    }

    /// `None` if they are not known, so that any condition on the path may be met.
    pub(super) fn at(&mut self, path: &'a str) -> Option<&Values> {
        let read = || {
            let visits_left = &mut self.visits_left;
            let mut walk = Walk { values: Values::default(), has_null: false, visits_left };
            walk.field(Fields::of(self.document), path)?;
            let mut values = walk.values;
            values.keys.extend(walk.has_null.then(Key::null));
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
}

impl Walk<'_> {
    /// Of a repeated name every value counts, since MongoDB's plans differ in which they take.
    fn field(&mut self, fields: Fields<'_>, path: &str) -> Option<()> {
        let (name, rest) = path.split_once('.').map_or((path, None), |(a, b)| (a, Some(b)));
        let mut is_missing = true;
        for field in fields {
            self.visit()?;
            let (key, value) = field.ok()?;
            if key == name.as_bytes() {
                is_missing = false;
                self.value(value, rest)?;
            }
        }
        self.has_null |= is_missing;
        Some(())
    }

    fn value(&mut self, value: Value<'_>, rest: Option<&str>) -> Option<()> {
        let Value::Array(items) = value else { return self.item(value, rest) };
        // Such a step can name a position as well as a field.
        if rest.is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit())) {
            return None;
        }
        // Whether null matches an empty array depends on the path and on the server's release.
        self.has_null |= items.as_bytes().is_empty();
        for item in items {
            self.visit()?;
            self.item(item.ok()?.1, rest)?;
        }
        Some(())
    }

    fn item(&mut self, value: Value<'_>, rest: Option<&str>) -> Option<()> {
        match (value, rest) {
            (Value::Array(_), _) => return None,
            (Value::Document(fields), Some(rest)) => self.field(fields, rest)?,
            (_, Some(_)) => self.has_null = true,
            (_, None) => match Comparable::of(value) {
                Comparable::Exact(key) => self.values.keys.push(key),
                Comparable::Rounded(key) => {
                    self.values.is_rounded = true;
                    self.values.keys.push(key);
                }
                Comparable::Unrelated => {}
                Comparable::Unknown => return None,
            },
        }
        Some(())
    }

    fn visit(&mut self) -> Option<()> {
        *self.visits_left = self.visits_left.checked_sub(1)?;
        Some(())
    }
}
