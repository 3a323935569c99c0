//! What a client asks for.

use std::time::Duration;

use bson::{Bson, Document, doc};

use crate::{Find, Namespace};

/// A named MongoDB query.
#[derive(Clone, Debug)]
#[must_use]
#[non_exhaustive]
pub struct Query {
    /// The name that its replies carry.
    pub name: String,
    /// The secret that makes it private; see [`Self::reply_key()`].
    pub reply_key: Option<String>,
    /// What MongoDB runs.
    pub find: Find,
    /// What is sent when the result changes.
    pub mode: Mode,
    /// How long after its last registration it expires.
    pub ttl: Option<Duration>,
}

/// What is sent when a result changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// The whole result.
    #[default]
    Results,
    /// The difference from the result before. The documents must keep their `_id`.
    Diff,
    /// The number of documents. The query can have no projection, sort or limit.
    Count,
}

impl Mode {
    /// Its name in a request.
    pub fn name(self) -> &'static str {
        match self {
            Self::Results => "results",
            Self::Diff => "diff",
            Self::Count => "count",
        }
    }
}

impl Query {
    /// All of a collection's documents, until the query is removed.
    pub fn new(
        name: impl Into<String>,
        database: impl Into<String>,
        collection: impl Into<String>,
    ) -> Self {
        let namespace = Namespace { database: database.into(), collection: collection.into() };
        let find = Find { namespace, ..Find::default() };
        Self { name: name.into(), reply_key: None, find, mode: Mode::default(), ttl: None }
    }

    /// Keeps the documents that match a `find` filter.
    pub fn filter(mut self, filter: Document) -> Self {
        self.find.filter = filter;
        self
    }

    /// Chooses the fields. With a list of fields to include, updates to others cost nothing.
    pub fn projection(mut self, projection: Document) -> Self {
        self.find.projection = projection;
        self
    }

    /// Orders the documents. `_id` breaks ties.
    pub fn sort(mut self, sort: Document) -> Self {
        self.find.sort = sort;
        self
    }

    /// Keeps the first so many documents. Zero is no limit.
    pub fn limit(mut self, limit: u32) -> Self {
        self.find.limit = limit;
        self
    }

    /// Chooses between whole results, differences and a count.
    pub fn mode(mut self, mode: Mode) -> Self {
        (self.mode, self.find.is_count) = (mode, mode == Mode::Count);
        self
    }

    /// Makes the query a count that also gives a number for each value of a field.
    pub fn group_by(mut self, path: impl Into<String>) -> Self {
        self.find.group_by = Some(path.into());
        self.mode(Mode::Count)
    }

    /// Lets the query expire this long after it was last registered. The least is a second.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// Makes the query private. Its replies are routed by this random secret of 32 to 255 bytes,
    /// and whoever has the secret owns the query. A `Client` makes one for each watch by itself.
    pub fn reply_key(mut self, key: impl Into<String>) -> Self {
        self.reply_key = Some(key.into());
        self
    }

    /// Keeps the type of every 64-bit integer in the results. Otherwise a small one is read as a
    /// 32-bit integer. A `Client` does this for each watch by itself.
    pub fn number_long(mut self) -> Self {
        self.find.number_long = true;
        self
    }

    /// The routing key of its replies: its reply key, or else its name.
    pub fn routing_key(&self) -> &str {
        self.reply_key.as_ref().unwrap_or(&self.name)
    }

    /// The body of the request that registers it.
    pub fn to_json(&self) -> String {
        let Find { namespace, filter, projection, sort, limit, number_long, group_by, .. } =
            &self.find;
        let mut request = doc! {
            "name": &self.name,
            "database": &namespace.database,
            "collection": &namespace.collection,
            "query": filter,
        };
        let optional = [
            ("projection", (!projection.is_empty()).then(|| projection.into())),
            ("sort", (!sort.is_empty()).then(|| sort.into())),
            ("limit", (*limit > 0).then(|| Bson::Int64((*limit).into()))),
            ("mode", (self.mode != Mode::Results).then(|| self.mode.name().into())),
            ("group_by", group_by.as_ref().map(Into::into)),
            ("reply_key", self.reply_key.as_ref().map(Into::into)),
            ("number_long", number_long.then(|| true.into())),
            ("ttl", self.ttl.map(|ttl| humantime::format_duration(ttl).to_string().into())),
        ];
        request.extend(optional.into_iter().filter_map(|(key, value)| Some((key.into(), value?))));
        Bson::from(request).into_relaxed_extjson().to_string()
    }
}
