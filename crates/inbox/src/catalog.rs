//! What MongoDB lists about a collection, and whether the inbox's guarantees hold on it.

use bson::{Bson, Document, doc};
use dispatcher_mongo_link::{error_code, whole_number};
use futures_util::TryStreamExt;
use mongodb::Database;
use mongodb::error::Error as DriverError;

use crate::layout::{Index, Layout};
use crate::{Error, ErrorKind};

pub(crate) const UNAUTHORIZED: i32 = 13;
const NAMESPACE_NOT_FOUND: i32 = 26;
const COMMAND_NOT_SUPPORTED_ON_VIEW: i32 = 166;
const USE_PLAIN_COLLECTION: &str =
    "give the inbox another collection name, and it creates a plain collection";
const END_CLUSTERED_TTL: &str = "set the collection's expireAfterSeconds to \"off\" with collMod";

/// A collection's entries in the catalog. One that does not exist has none.
pub(crate) struct Catalog {
    namespace: String,
    is_view: bool,
    options: Document,
    pub(crate) indexes: Vec<ListedIndex>,
}

/// An entry of `listIndexes`. The driver's type for it would drop the options that it does not know.
pub(crate) struct ListedIndex(pub(crate) Document);

impl Catalog {
    pub(crate) async fn read(database: &Database, name: &str) -> Result<Self, DriverError> {
        let list = async |command| -> Result<Vec<Document>, DriverError> {
            database.run_cursor_command(command).await?.try_collect().await
        };
        let entry = match list(doc! { "listCollections": 1, "filter": { "name": name } }).await {
            // A role on one collection cannot list it. What its options forbid then fails at a write.
            Err(error) if error_code(&error) == Some(UNAUTHORIZED) => None,
            entries => entries?.pop(),
        };
        let options = entry.and_then(|entry| entry.get_document("options").ok().cloned());
        let indexes = list(doc! { "listIndexes": name }).await;
        let indexes_code = indexes.as_ref().err().and_then(error_code);
        let indexes = match indexes_code {
            Some(NAMESPACE_NOT_FOUND | COMMAND_NOT_SUPPORTED_ON_VIEW) => Vec::new(),
            _ => indexes?,
        };
        Ok(Self {
            namespace: format!("{}.{name}", database.name()),
            is_view: indexes_code == Some(COMMAND_NOT_SUPPORTED_ON_VIEW),
            options: options.unwrap_or_default(),
            indexes: indexes.into_iter().map(ListedIndex).collect(),
        })
    }

    /// The index on `_id` has the collection's collation, and reading it needs no further privilege.
    pub(crate) fn has_collation(&self) -> bool {
        self.with_keys(&doc! { "_id": 1 }).any(ListedIndex::has_collation)
    }

    /// An index is known by its keys, because some versions of the Go package choose their own names.
    pub(crate) fn with_keys<'a>(
        &'a self,
        keys: &'a Document,
    ) -> impl Iterator<Item = &'a ListedIndex> {
        self.indexes.iter().filter(|index| index.has_keys(keys))
    }

    /// Refuses a collection that would lose documents, confuse two of them or refuse good ones.
    pub(crate) fn verify(&self, layout: &Layout) -> Result<(), Error> {
        if self.options.contains_key("timeseries") {
            let problem = "is a time series, which takes no write in a transaction";
            return Err(self.unfit(problem, USE_PLAIN_COLLECTION));
        }
        if self.is_view {
            return Err(self.unfit("is a view, which takes no writes", USE_PLAIN_COLLECTION));
        }
        if is_set(&self.options, "capped") {
            let problem = "is capped, so MongoDB deletes its oldest documents";
            return Err(
                self.unfit(problem, "copy its documents to a collection that is not capped")
            );
        }
        // MongoDB 6.0 does not list a clustered collection's TTL with its index.
        if self.options.contains_key("expireAfterSeconds") {
            return Err(self.unfit("has a TTL, which deletes documents in use", END_CLUSTERED_TTL));
        }
        if self.has_collation() && !layout.allows_collation {
            let problem =
                "has a collation, under which two different names or keys can compare as equal";
            let fix = "copy its documents to a collection that is created with no collation";
            return Err(self.unfit(problem, fix));
        }
        if let Some(rule) = self.broken_validation_rule(layout) {
            let fix = "change or remove the validator with collMod";
            return Err(self.unfit(&format!("has a validator that {rule}"), fix));
        }
        for index in &self.indexes {
            self.verify_expiry(index, layout)?;
            self.verify_uniqueness(index, layout)?;
        }
        let mut hinted = layout.required.iter().filter(|wanted| wanted.is_hinted);
        hinted.try_for_each(|wanted| self.verify_hint(wanted))
    }

    pub(crate) fn unfit(&self, problem: &str, fix: &str) -> Error {
        Error::new(ErrorKind::Config, format!("{} {problem}", self.namespace)).with_fix(fix)
    }

    /// Rules on values depend on the application's names and payloads, so only a write can test them.
    fn broken_validation_rule(&self, layout: &Layout) -> Option<String> {
        let is = |option, value| self.options.get_str(option).is_ok_and(|set| set == value);
        if is("validationLevel", "off") || is("validationAction", "warn") {
            return None;
        }
        let validator = self.options.get_document("validator").ok()?;
        let no_schema = Document::new();
        let schema = validator.get_document("$jsonSchema").unwrap_or(&no_schema);
        let by_schema = schema.get_array("required").into_iter().flatten().filter_map(Bson::as_str);
        let by_query = validator.iter().filter(|(_, test)| needs_field(test)).map(|it| &**it.0);
        let is_foreign = |name: &&str| !name.starts_with('$') && !layout.has_field(root(name));
        if let Some(name) = by_schema.chain(by_query).find(is_foreign) {
            return Some(format!("requires the field {name:?}, which the inbox does not write"));
        }
        let is_closed = schema.get("additionalProperties") == Some(&Bson::Boolean(false))
            && !schema.contains_key("patternProperties");
        let allowed = schema.get_document("properties").unwrap_or(&no_schema);
        let name = layout.fields.iter().find(|name| is_closed && !allowed.contains_key(name))?;
        Some(format!("forbids the field {name:?}, which the inbox writes"))
    }

    /// A TTL deletes even while its index is hidden.
    fn verify_expiry(&self, index: &ListedIndex, layout: &Layout) -> Result<(), Error> {
        if index.ttl_seconds().is_none() || !index.fields().any(|name| layout.has_field(name)) {
            return Ok(());
        }
        let with_ttl = layout.required.iter().filter(|wanted| wanted.ttl_seconds.is_some());
        let is_expected = |wanted: &Index| {
            // A TTL on another date is safe if it covers only the documents that are finished.
            let is_only_finished = wanted.filter.is_some() && index.filter() == wanted.filter;
            index.fields().eq(wanted.keys.keys()) || is_only_finished
        };
        if with_ttl.chain(&layout.expiring).any(is_expected) {
            return Ok(());
        }
        let name = index.name();
        let fix = match is_set(&index.0, "clustered") {
            true => END_CLUSTERED_TTL,
            false => "drop that index, and set the expiry with the inbox's `ttl` method instead",
        };
        let problem = format!("has a TTL on the index {name:?}, which deletes documents in use");
        Err(self.unfit(&problem, fix))
    }

    fn verify_uniqueness(&self, index: &ListedIndex, layout: &Layout) -> Result<(), Error> {
        if !is_set(&index.0, "unique") && !is_set(&index.0, "prepareUnique") {
            return Ok(());
        }
        let is_distinct = |name| root(name) == "_id" || layout.distinct_fields.contains(&name);
        let mut ours = layout.required.iter().chain(&layout.expiring);
        let is_harmless = match ours.find(|wanted| index.has_keys(&wanted.keys)) {
            Some(wanted) if wanted.is_unique => index.filter().is_some(),
            Some(wanted) => wanted.keys.contains_key("_id"),
            // What a filter covers cannot be known here.
            None if index.filter().is_some() || index.fields().any(is_distinct) => true,
            None => is_set(&index.0, "sparse") && !index.fields().any(|it| layout.has_field(it)),
        };
        if is_harmless {
            return Ok(());
        }
        let problem = format!(
            "has the unique index {:?}, which would refuse documents that are not duplicates",
            index.name()
        );
        Err(self.unfit(&problem, "drop that index; the inbox creates the ones that it needs"))
    }

    fn verify_hint(&self, wanted: &Index) -> Result<(), Error> {
        let (hidden, visible): (Vec<_>, Vec<_>) =
            self.with_keys(&wanted.keys).partition(|index| is_set(&index.0, "hidden"));
        let unfit = visible.iter().find_map(|index| Some((index.name(), index.defect(wanted)?)));
        if let Some((name, defect)) = unfit {
            let problem =
                format!("has the index {name:?}, which the inbox needs but which {defect}");
            return Err(self.unfit(&problem, "drop that index, and the inbox creates its own"));
        }
        match (&visible[..], hidden.iter().find(|index| index.defect(wanted).is_none())) {
            ([], Some(index)) => {
                let problem =
                    format!("has the index {:?} hidden, and the inbox needs it", index.name());
                Err(self.unfit(&problem, "unhide or drop that index"))
            }
            ([one, other, ..], _) => {
                let (one, other) = (one.name(), other.name());
                let problem = format!(
                    "has the indexes {one:?} and {other:?} with the same keys, so a query cannot \
                     choose one by its keys"
                );
                Err(self.unfit(&problem, "drop or hide one of them"))
            }
            _ => Ok(()),
        }
    }
}

impl ListedIndex {
    pub(crate) fn name(&self) -> &str {
        self.0.get_str("name").unwrap_or_default()
    }

    pub(crate) fn ttl_seconds(&self) -> Option<&Bson> {
        self.0.get("expireAfterSeconds")
    }

    /// Whether it has an entry for every document that `wanted` would have one for. A sparse index
    /// has, because each such document has the first of the keys.
    pub(crate) fn covers(&self, wanted: &Index) -> bool {
        self.filter().is_none_or(|filter| Some(filter) == wanted.filter)
    }

    /// Why it cannot stand in for `wanted`, whose keys it has.
    pub(crate) fn defect(&self, wanted: &Index) -> Option<&'static str> {
        if !self.covers(wanted) {
            Some("has another partialFilterExpression")
        } else if wanted.is_unique && !is_set(&self.0, "unique") {
            Some("is not unique")
        } else if wanted.ttl_seconds.is_some() {
            // Dates expire alike under any collation.
            self.ttl_seconds().is_none().then_some("has no TTL")
        } else {
            self.has_collation().then_some("has a collation")
        }
    }

    /// The filter, with each `{$eq: value}` written as the value.
    fn filter(&self) -> Option<Document> {
        let plain = |(field, test): (&String, &Bson)| {
            let equals = test.as_document().filter(|it| it.len() == 1).and_then(|it| it.get("$eq"));
            (field.clone(), equals.unwrap_or(test).clone())
        };
        let filter = self.0.get_document("partialFilterExpression").ok()?;
        (!filter.is_empty()).then(|| filter.iter().map(plain).collect())
    }

    fn has_collation(&self) -> bool {
        let locale = self.0.get_document("collation").and_then(|it| it.get_str("locale"));
        locale.is_ok_and(|locale| locale != "simple")
    }

    fn fields(&self) -> impl Iterator<Item = &str> {
        self.0.get_document("key").into_iter().flat_map(Document::keys).map(String::as_str)
    }

    fn has_keys(&self, keys: &Document) -> bool {
        let mut directions = self.0.get_document("key").into_iter().flat_map(Document::values);
        self.fields().eq(keys.keys()) && directions.all(|value| whole_number(value) == Some(1))
    }
}

/// Old servers stored an option as it was given, which may be as a number.
fn is_set(options: &Document, name: &str) -> bool {
    let is_true = |value: &Bson| value.as_bool().unwrap_or_else(|| whole_number(value) != Some(0));
    options.get(name).is_some_and(is_true)
}

/// Whether a query's test of one field is sure to fail where that field is missing.
fn needs_field(test: &Bson) -> bool {
    match test {
        Bson::Document(test) => test.contains_key("$type") || is_set(test, "$exists"),
        value => *value != Bson::Null,
    }
}

fn root(path: &str) -> &str {
    path.split('.').next().unwrap_or(path)
}
