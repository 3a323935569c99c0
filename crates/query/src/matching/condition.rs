//! The part of a filter that can rule a document out without MongoDB.

use std::ops::Range;

use bson::{Document, RawDocumentBuf};
use dispatcher_core::raw::{Fields, MAX_DEPTH, Value};

use super::key::{Comparable, Key};
use super::values::{DocumentValues, Values};

/// A document with one of these fields is a value, although its names begin with `$`.
const DBREF_FIELDS: [&[u8]; 3] = [b"$ref", b"$id", b"$db"];

/// Each item of `$all` that is tested takes a copy of the path, and a few rule out enough.
const MAX_ALL_ITEMS: usize = 4;

/// Every document that matches the filter meets it, and others may too.
#[derive(Debug)]
pub(super) enum Condition {
    All(Vec<Condition>),
    Any(Vec<Condition>),
    Field(Box<str>, Test),
}

#[derive(Debug)]
pub(super) enum Test {
    /// In order.
    OneOf(Vec<Key>),
    Within(Interval),
}

/// Of an array, one item may meet the lower bound and another the upper.
#[derive(Debug)]
pub(super) struct Interval {
    class: u8,
    lower: Option<Bound>,
    upper: Option<Bound>,
}

#[derive(Debug)]
struct Bound {
    key: Key,
    is_inclusive: bool,
}

impl Condition {
    /// `None` if nothing in the filter rules a document out.
    pub(super) fn of(filter: &Document) -> Option<Self> {
        Self::of_filter(Fields::of(&RawDocumentBuf::try_from(filter).ok()?))
    }

    pub(super) fn may_be_met<'a>(&'a self, document: &mut DocumentValues<'a>) -> bool {
        match self {
            Self::All(parts) => parts.iter().all(|part| part.may_be_met(document)),
            Self::Any(parts) => parts.iter().any(|part| part.may_be_met(document)),
            Self::Field(path, test) => document.at(path).is_none_or(|it| test.may_be_met(it)),
        }
    }

    /// Every test, with its path.
    pub(super) fn tests(&self) -> Vec<(&str, &Test)> {
        match self {
            Self::All(parts) | Self::Any(parts) => parts.iter().flat_map(Self::tests).collect(),
            Self::Field(path, test) => vec![(path, test)],
        }
    }

    fn of_filter(filter: Fields<'_>) -> Option<Self> {
        Self::all(filter.flatten().filter_map(|(name, value)| Self::of_entry(name, value)))
    }

    fn of_entry(name: &[u8], value: Value<'_>) -> Option<Self> {
        let clause = |(_, clause)| match clause {
            Value::Document(filter) => Self::of_filter(filter),
            _ => None,
        };
        match (str::from_utf8(name).ok()?, value) {
            ("$and", Value::Array(clauses)) => Self::all(clauses.flatten().filter_map(clause)),
            ("$or", Value::Array(clauses)) => {
                clauses.flatten().map(clause).collect::<Option<_>>().map(Self::Any)
            }
            (path, _) if !is_plain_path(path) => None,
            (path, _) => Self::all(tests(value).into_iter().map(|it| Self::Field(path.into(), it))),
        }
    }

    fn all(parts: impl Iterator<Item = Self>) -> Option<Self> {
        let mut parts = Vec::from_iter(parts);
        parts.shrink_to_fit();
        if parts.len() > 1 { Some(Self::All(parts)) } else { parts.pop() }
    }
}

impl Test {
    fn one_of<'a>(operands: impl IntoIterator<Item = Value<'a>>) -> Option<Self> {
        let keys = operands.into_iter().map(|value| operand(value).map(|(key, _)| key));
        let mut keys = keys.collect::<Option<Vec<_>>>()?;
        keys.sort_unstable();
        keys.shrink_to_fit();
        Some(Self::OneOf(keys))
    }

    fn may_be_met(&self, values: &Values) -> bool {
        match self {
            Self::OneOf(keys) => {
                let mut lists = [keys, &values.keys];
                lists.sort_by_key(|list| list.len());
                lists[0].iter().any(|key| lists[1].binary_search(key).is_ok())
            }
            Self::Within(Interval { class, lower, upper }) => {
                let keys = values.of_class(*class);
                let touches = |bound: &Bound, key: &Key| {
                    (bound.is_inclusive || values.is_rounded) && *key == bound.key
                };
                keys.first().zip(keys.last()).is_some_and(|(least, most)| {
                    lower.as_ref().is_none_or(|it| *most > it.key || touches(it, most))
                        && upper.as_ref().is_none_or(|it| *least < it.key || touches(it, least))
                })
            }
        }
    }
}

impl Interval {
    /// Holds the [prefix](Key::prefix) of every key in the interval, and is never empty.
    pub(super) fn prefixes(&self) -> Range<u128> {
        let start_of = |class: u8| u128::from(class) << 120;
        let start = self.lower.as_ref().map_or(start_of(self.class), |it| it.key.prefix());
        start..self.upper.as_ref().map_or(start_of(self.class + 1), |it| it.key.prefix() + 1)
    }

    fn of(operator: &[u8], value: Value<'_>) -> Option<Self> {
        let (key, is_exact) = operand(value).filter(|(key, _)| key.has_order())?;
        let (class, is_inclusive) = (key.class(), operator.ends_with(b"e") || !is_exact);
        let bound = Some(Bound { key, is_inclusive });
        match operator {
            b"$gt" | b"$gte" => Some(Self { class, lower: bound, upper: None }),
            b"$lt" | b"$lte" => Some(Self { class, lower: None, upper: bound }),
            _ => None,
        }
    }

    /// Takes the bound of `other` if it is the one that is missing here, and else gives `other` back.
    fn join(&mut self, other: Self) -> Option<Self> {
        let is_interval = match (&self.lower, &self.upper, &other.lower, &other.upper) {
            (Some(lower), None, None, Some(upper)) | (None, Some(upper), Some(lower), None) => {
                self.class == other.class && lower.key <= upper.key
            }
            _ => false,
        };
        if !is_interval {
            return Some(other);
        }
        self.lower = self.lower.take().or(other.lower);
        self.upper = self.upper.take().or(other.upper);
        None
    }
}

/// What a field's value in a filter asks for, as far as that is understood.
fn tests(value: Value<'_>) -> Vec<Test> {
    let Value::Document(operators) = value else { return Vec::from_iter(Test::one_of([value])) };
    if operators.flatten().any(|(name, _)| !name.starts_with(b"$") || DBREF_FIELDS.contains(&name))
    {
        return Vec::new();
    }
    let (mut tests, mut intervals) = (Vec::new(), Vec::<Interval>::new());
    for (operator, value) in operators.flatten() {
        match (operator, value) {
            (b"$eq", _) => tests.extend(Test::one_of([value])),
            (b"$in", Value::Array(items)) => {
                tests.extend(Test::one_of(items.flatten().map(|(_, item)| item)));
            }
            (b"$all", Value::Array(items)) => {
                let each = items.flatten().filter_map(|(_, item)| Test::one_of([item]));
                tests.extend(each.take(MAX_ALL_ITEMS));
            }
            _ => {
                let unjoined = Interval::of(operator, value)
                    .and_then(|new| intervals.iter_mut().try_fold(new, |new, old| old.join(new)));
                intervals.extend(unjoined);
            }
        }
    }
    tests.into_iter().chain(intervals.into_iter().map(Test::Within)).collect()
}

/// The key, and whether it is exact.
fn operand(value: Value<'_>) -> Option<(Key, bool)> {
    match Comparable::of(value) {
        Comparable::Exact(key) => Some((key, true)),
        Comparable::Rounded(key) => Some((key, false)),
        Comparable::Unrelated | Comparable::Unknown => None,
    }
}

fn is_plain_path(path: &str) -> bool {
    !path.starts_with('$')
        && path.split('.').enumerate().all(|(depth, step)| depth < MAX_DEPTH && !step.is_empty())
}
