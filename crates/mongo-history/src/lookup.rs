//! Finds stored commits or outbox documents by an id that an operator has typed.

use bson::{RawDocument, RawDocumentBuf, doc};
use dispatcher_core::raw::Fields;
use dispatcher_core::{Fault, OutboxFields, Pointer, StreamId, id};
use dispatcher_mongo_link::codes::MAX_TIME_EXPIRED;
use dispatcher_mongo_link::{Cursor, MongoLink};

use crate::catalog::Catalog;

/// Without an index, the server reads the collection for no longer than this.
const QUERY_MILLIS: i32 = 5000;
/// An id names one document, unless no unique index enforces that.
const MAX_MATCHES: usize = 16;

/// Finds documents by the id that their messages carry, or else by their `_id`.
///
/// An id is text. It finds a string, a number, an ObjectId or a UUID that is shown as that text, and
/// is never read as a query.
#[derive(Clone, Debug)]
pub struct IdLookup {
    catalog: Catalog,
    /// The fields to try, in order.
    fields: Vec<Pointer>,
    read_concern: &'static str,
}

impl IdLookup {
    /// For a collection of commits.
    pub fn new(link: &MongoLink, database: &str, collection: &str) -> Self {
        Self::by(Catalog::new(link.clone(), database, collection), Pointer::field("id"))
    }

    /// For an outbox.
    pub fn outbox(
        link: &MongoLink,
        database: &str,
        collection: &str,
        fields: &OutboxFields,
    ) -> Self {
        Self::by(Catalog::of_outbox(link.clone(), database, collection), fields.id.clone())
    }

    /// Finds only what a majority of the replica set has stored.
    #[must_use]
    pub fn majority(self) -> Self {
        Self { read_concern: "majority", ..self }
    }

    /// The stored documents that have this id.
    ///
    /// # Errors
    ///
    /// The server failed or took over 5 s, or more than 16 documents have the id.
    pub async fn find(&self, id: &str) -> Result<Vec<RawDocumentBuf>, Fault> {
        for field in &self.fields {
            let mut found = self.query(field, id).await?;
            // The server also matches an array that holds the id, and text under a collation.
            found.retain(|document| shows(field, document, id));
            if !found.is_empty() {
                return Ok(found);
            }
        }
        Ok(Vec::new())
    }

    /// Whether `document` has this id.
    pub fn matches(&self, document: &RawDocument, id: &str) -> bool {
        self.fields.iter().any(|field| shows(field, document, id))
    }

    fn by(catalog: Catalog, field: Pointer) -> Self {
        let mut fields = vec![field, Pointer::field("_id")];
        fields.dedup();
        Self { catalog, fields, read_concern: "local" }
    }

    async fn query(&self, field: &Pointer, id: &str) -> Result<Vec<RawDocumentBuf>, Fault> {
        let catalog @ Catalog { link, database, name, noun } = &self.catalog;
        let path = field.query_path().ok_or_else(|| {
            Fault::fatal(format!("MongoDB cannot search {catalog} by the field {field}")).with_fix(
                "set outbox.id to a field outside any array, whose name has no dot and no leading $",
            )
        })?;
        let find = doc! {
            "find": name,
            "filter": { &path: { "$in": StreamId::values_of(id) } },
            "limit": MAX_MATCHES as i32 + 1,
            "maxTimeMS": QUERY_MILLIS,
            "readConcern": { "level": self.read_concern },
        };
        let find = RawDocumentBuf::try_from(&find)
            .map_err(|error| Fault::fatal(format!("cannot search {catalog}: {error}")))?;
        match Cursor::new(link, database, format!("search {catalog}")).read_all(find).await {
            Ok(found) if found.len() > MAX_MATCHES => Err(Fault::fatal(format!(
                "more than {MAX_MATCHES} {noun}s of {catalog} have the {path} {id:?}"
            ))
            .with_fix(format!("give the _id of the {noun} instead"))),
            Ok(found) => Ok(found),
            Err(error) if error.code() == Some(MAX_TIME_EXPIRED) => Err(Fault::fatal(format!(
                "the search of {catalog} by {path} took over {} s",
                QUERY_MILLIS / 1000
            ))
            .with_fix(format!("create an index on {path}, if there is none"))),
            Err(error) => Err(catalog.needing_find(error)),
        }
    }
}

fn shows(field: &Pointer, document: &RawDocument, text: &str) -> bool {
    field.get_in(Fields::of(document)).is_some_and(|value| id::text(value) == text)
}
