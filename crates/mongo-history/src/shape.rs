//! Tells an event store from an outbox by its documents.

use bson::{RawDocument, RawDocumentBuf, doc};
use dispatcher_core::raw::Fields;
use dispatcher_core::{Fault, OutboxFields};
use dispatcher_mongo_link::{Cursor, LinkError, MongoLink};

use crate::catalog::Catalog;

/// What a collection holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Shape {
    /// No documents.
    Empty,
    /// Documents of no known kind.
    Other,
    /// Outbox documents of the default shape.
    Outbox,
    /// tapeworm's commits.
    Commits,
}

impl Shape {
    /// Judges by the first and the last document, which needs no index and no scan.
    pub async fn read(
        link: &MongoLink,
        database: &str,
        collection: &str,
    ) -> Result<Self, LinkError> {
        let mut shape = Self::Empty;
        for direction in [1, -1] {
            let document = first_stored(link, (database, collection), direction).await?;
            shape = document.as_deref().map_or(shape, Self::of).max(shape);
        }
        Ok(shape)
    }

    pub(crate) fn of(document: &RawDocument) -> Self {
        let (fields, outbox) = (Fields::of(document), OutboxFields::default());
        let [stream, sequence, events, aggregate_type] =
            fields.pick(["streamId", "commitSequence", "events", "aggregatetype"]);
        if stream.and(sequence).and(events).is_some() {
            Self::Commits
        } else if outbox.body.get_in(fields).and(aggregate_type.or(outbox.key_of(fields))).is_some()
        {
            Self::Outbox
        } else {
            Self::Other
        }
    }

    pub(crate) fn is_foreign(self) -> bool {
        matches!(self, Self::Other | Self::Outbox)
    }
}

/// The document that a collection has stored last.
pub async fn newest_document(
    link: &MongoLink,
    database: &str,
    collection: &str,
) -> Result<Option<RawDocumentBuf>, LinkError> {
    first_stored(link, (database, collection), -1).await
}

async fn first_stored(
    link: &MongoLink,
    (database, collection): (&str, &str),
    direction: i32,
) -> Result<Option<RawDocumentBuf>, LinkError> {
    let find = doc! {
        "find": collection, "sort": { "$natural": direction }, "limit": 1, "singleBatch": true,
    };
    let mut cursor = Cursor::new(link, database, format!("read {database}.{collection}"));
    Ok(cursor.open(find).await?.to_vec().pop())
}

/// The inner fault says that the collection is no event store, and the outer one why that is not
/// known.
pub(crate) async fn require_commits(catalog: &Catalog) -> Result<Result<(), Fault>, Fault> {
    let shape = Shape::read(&catalog.link, &catalog.database, &catalog.name).await;
    let is_foreign = shape.map_err(|error| catalog.needing_find(error))?.is_foreign();
    Ok(if is_foreign { Err(not_commits(catalog)) } else { Ok(()) })
}

pub(crate) fn not_commits(catalog: &Catalog) -> Fault {
    Fault::fatal(format!(
        "{catalog} holds documents that are not commits: they lack streamId, commitSequence or events"
    ))
    .with_fix(
        "set publish = \"outbox\" if each document is an event to publish, or publish = \"changes\" \
         to publish the collection's inserts, updates and deletes",
    )
    .with_summary("its collection holds documents that are not commits")
}
