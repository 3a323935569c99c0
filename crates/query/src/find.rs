//! The part of a query that MongoDB runs.

use bson::{Bson, Document, doc};

/// A collection and its database. `Display` gives its routing key.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Namespace {
    /// The database's name.
    pub database: String,
    /// The collection's name.
    pub collection: String,
}

/// The arguments of a `find`, or of a count.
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
    /// Whether the result is the number of documents.
    pub is_count: bool,
    /// The path of the field for each of whose values a count gives a number.
    pub group_by: Option<String>,
}

impl Find {
    /// The `find` or `aggregate` whose documents make the [`Rows`](crate::Rows) of the result.
    pub fn command(&self) -> Document {
        let (collection, filter) = (&self.namespace.collection, &self.filter);
        if self.is_count {
            let value = self.group_by.as_ref().map(|path| format!("${path}"));
            let pipeline = vec![
                doc! { "$match": filter },
                doc! { "$group": { "_id": value, "count": { "$sum": 1_i64 } } },
                doc! { "$sort": { "_id": 1 } },
            ];
            return doc! { "aggregate": collection, "pipeline": pipeline, "cursor": {} };
        }
        // The ids tell which changes can matter, so they are read even if they are not shown.
        let mut projection = self.projection.clone();
        if self.hides_id() {
            projection.remove("_id");
        }
        // The sort leaves no ties, so that the same data gives the same result.
        let mut sort = self.sort.clone();
        if !sort.contains_key("_id") && !self.is_by_distance() {
            sort.insert("_id", 1);
        }
        let mut command =
            doc! { "find": collection, "filter": filter, "projection": projection, "sort": sort };
        if self.limit > 0 {
            command.insert("limit", i64::from(self.limit));
        }
        command
    }

    /// Equal for queries that always have the same result.
    pub fn fingerprint(&self) -> Vec<u8> {
        [format!("{}\0", self.namespace).into_bytes(), self.identity().unwrap_or_default()].concat()
    }

    /// Whether the collection's indexes decide the result, and not only how fast it is found.
    pub fn depends_on_indexes(&self) -> bool {
        self.uses(&["$text", "$near", "$nearSphere"])
    }

    /// Whether the client cares for the order.
    pub(crate) fn is_ordered(&self) -> bool {
        !self.sort.is_empty() || self.is_by_distance()
    }

    /// Whether the projection leaves `_id` out.
    pub(crate) fn hides_id(&self) -> bool {
        self.projection.get("_id").and_then(includes) == Some(false) && !self.computes_id()
    }

    /// Whether the projection puts something else in the place of `_id`.
    pub(crate) fn computes_id(&self) -> bool {
        let mut fields = self.projection.iter();
        fields.any(|(key, it)| key.starts_with("_id.") || key == "_id" && includes(it).is_none())
    }

    /// Equal for queries that can share a run. Comparing documents would ignore the order of keys.
    pub(crate) fn identity(&self) -> Result<Vec<u8>, bson::error::Error> {
        let parts = [self.filter.to_vec()?, self.projection.to_vec()?, self.sort.to_vec()?];
        let flags = [self.number_long, self.is_count].map(u8::from);
        let group_by = self.group_by.as_deref().unwrap_or_default().as_bytes();
        Ok([&parts.concat()[..], &self.limit.to_be_bytes(), &flags, group_by].concat())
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
