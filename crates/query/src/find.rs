//! The part of a query that MongoDB runs.

use bson::{Bson, Document};

/// A collection and its database. `Display` gives its routing key.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Namespace {
    /// The database's name.
    pub database: String,
    /// The collection's name.
    pub collection: String,
}

/// The arguments of a `find`.
#[derive(Clone, Debug, Default)]
pub struct Find {
    /// The collection to read.
    pub namespace: Namespace,
    /// Empty for all documents.
    pub filter: Document,
    /// Empty for all fields.
    pub projection: Document,
    /// Empty if the client needs no order.
    pub sort: Document,
    /// Zero is no limit.
    pub limit: u32,
    /// Whether small 64-bit integers too are written as `$numberLong`.
    pub number_long: bool,
}

impl Find {
    /// The sort to run with. It leaves no ties, so that the same data gives the same result.
    pub fn total_sort(&self) -> Document {
        let mut sort = self.sort.clone();
        if !sort.contains_key("_id") && !self.is_by_distance() {
            sort.insert("_id", 1);
        }
        sort
    }

    /// Whether both always have the same result.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.namespace == other.namespace && self.identity().ok() == other.identity().ok()
    }

    /// Whether the collection's indexes decide the result, and not only how fast it is found.
    pub fn depends_on_indexes(&self) -> bool {
        self.uses(&["$text", "$near", "$nearSphere"])
    }

    /// Whether the client cares for the order.
    pub(crate) fn is_ordered(&self) -> bool {
        !self.sort.is_empty() || self.is_by_distance()
    }

    /// Equal for queries that can share a run. Comparing documents would ignore the order of keys.
    pub(crate) fn identity(&self) -> Result<Vec<u8>, bson::error::Error> {
        let parts = [self.filter.to_vec()?, self.projection.to_vec()?, self.sort.to_vec()?];
        Ok([parts.concat(), self.limit.to_be_bytes().into(), vec![self.number_long.into()]]
            .concat())
    }

    /// `$near` orders the results itself, and a sort would replace that order.
    fn is_by_distance(&self) -> bool {
        self.sort.is_empty() && self.uses(&["$near", "$nearSphere"])
    }

    fn uses(&self, operators: &[&str]) -> bool {
        search(&self.filter, &mut |key, _| operators.contains(&key).then_some(())).is_some()
    }
}

impl std::fmt::Display for Namespace {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.database, self.collection)
    }
}

/// The first answer of `visit` to a key and its value, at any depth. Array items have no key.
pub(crate) fn search<T>(
    document: &Document,
    visit: &mut impl FnMut(&str, &Bson) -> Option<T>,
) -> Option<T> {
    document.iter().find_map(|(key, value)| search_value(key, value, visit))
}

pub(crate) fn search_value<T>(
    key: &str,
    value: &Bson,
    visit: &mut impl FnMut(&str, &Bson) -> Option<T>,
) -> Option<T> {
    visit(key, value).or_else(|| match value {
        Bson::Document(document) => search(document, visit),
        Bson::Array(items) => items.iter().find_map(|item| search_value("", item, visit)),
        _ => None,
    })
}

/// A number of any type but a decimal.
pub(crate) fn number(value: &Bson) -> Option<f64> {
    match value {
        Bson::Int32(number) => Some((*number).into()),
        Bson::Int64(number) => Some(*number as f64),
        Bson::Double(number) => Some(*number),
        _ => None,
    }
}

/// Whether a value of a projection includes its field, unless it is an expression.
pub(crate) fn includes(value: &Bson) -> Option<bool> {
    value.as_bool().or(number(value).map(|number| number != 0.0))
}
