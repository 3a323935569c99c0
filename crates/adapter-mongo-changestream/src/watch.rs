//! What a change stream asks for, and what it publishes for each event.

use bson::{Bson, Document, RawDocument, RawDocumentBuf, doc};
use dispatcher_core::{ClusterTime, CollectionId, Fault, FaultClass, Position, RecordKind};
use dispatcher_mongo_link::{LinkError, MongoLink};
use tracing::warn;

use crate::{invalidations, token};

/// The events that end a collection, and the one that then closes the stream.
const FINAL_EVENTS: [&str; 4] = ["drop", "rename", "dropDatabase", "invalidate"];

#[derive(Debug)]
pub(crate) struct Watch {
    pub(crate) database: String,
    pub(crate) collection: Option<String>,
    pub(crate) excluded: Vec<String>,
    /// Changes are given as whole events, and the other kinds as the inserted documents.
    records: RecordKind,
    /// The time of the last insert, which all the events of its transaction share.
    inserted_at: Option<ClusterTime>,
    /// If it gives invalidations rather than whole events, the pattern of their collections.
    pub(crate) invalidations: Option<String>,
}

impl Watch {
    pub(crate) fn commits(database: &str, collection: &str) -> Self {
        Self { records: RecordKind::Commits, ..Self::changes(database, Some(collection)) }
    }

    pub(crate) fn outbox(database: &str, collection: &str) -> Self {
        Self { records: RecordKind::Outbox, ..Self::changes(database, Some(collection)) }
    }

    pub(crate) fn changes(database: &str, collection: Option<&str>) -> Self {
        Self {
            database: database.to_owned(),
            collection: collection.map(str::to_owned),
            excluded: Vec::new(),
            records: RecordKind::Changes,
            inserted_at: None,
            invalidations: None,
        }
    }

    /// `None` for a whole database.
    pub(crate) fn namespace(&self) -> Option<String> {
        self.collection.as_ref().map(|collection| format!("{}.{collection}", self.database))
    }

    /// The watched collection, or those that the database has now.
    pub(crate) async fn collections(&self, link: &MongoLink) -> Result<Vec<String>, Fault> {
        if let Some(collection) = &self.collection {
            return Ok(vec![collection.clone()]);
        }
        let names = link.collection_names(&self.database).await;
        let mut names = names.map_err(|error| self.needing_privileges(error))?;
        names.retain(|name| !name.starts_with("system.") && !self.excluded.contains(name));
        Ok(names)
    }

    pub(crate) fn needing_privileges(&self, error: LinkError) -> Fault {
        error.needing(&format!("the actions find and changeStream on {self}")).into_read_fault()
    }

    /// What an `aggregate` runs on.
    pub(crate) fn target(&self) -> Bson {
        self.collection.as_deref().map_or(Bson::Int32(1), Bson::from)
    }

    /// An `aggregate` that only opens the cursor.
    pub(crate) fn command(&self, start: Document) -> Document {
        let pipeline = match &self.invalidations {
            Some(pattern) => {
                invalidations::pipeline(start, &self.database, pattern, &self.excluded)
            }
            None => self.pipeline(start),
        };
        doc! { "aggregate": self.target(), "pipeline": pipeline, "cursor": { "batchSize": 0 } }
    }

    fn pipeline(&self, start: Document) -> Vec<Document> {
        let gives_inserts = self.records != RecordKind::Changes;
        let writes: &[&str] =
            if gives_inserts { &["insert"] } else { &["insert", "update", "replace", "delete"] };
        let operations = [writes, &FINAL_EVENTS].concat();
        let mut filter = doc! { "operationType": { "$in": operations } };
        if self.records == RecordKind::Outbox {
            let in_transaction =
                doc! { "operationType": "delete", "txnNumber": { "$exists": true } };
            filter = doc! { "$or": [filter, in_transaction] };
        }
        if !self.excluded.is_empty() {
            filter.insert("ns.coll", doc! { "$nin": &self.excluded });
        }
        let mut pipeline = vec![doc! { "$changeStream": start }, doc! { "$match": filter }];
        if gives_inserts {
            pipeline.push(doc! { "$project": { "operationType": 1, "fullDocument": 1, "to": 1 } });
        }
        pipeline
    }

    /// What to publish for an event, if anything. `position` is the event's, and learns what has
    /// become of an event store or an outbox.
    pub(crate) fn document(
        &mut self,
        event: &RawDocument,
        position: &mut Position,
    ) -> Result<Option<RawDocumentBuf>, Fault> {
        Ok(match event.get_str("operationType").map_err(unreadable)? {
            "invalidate" => None,
            _ if self.records == RecordKind::Changes => Some(event.to_owned()),
            "delete" => {
                position.history.deletes_on_insert |= self.inserted_at == Some(position.time);
                None
            }
            "insert" => {
                self.inserted_at = Some(position.time);
                position.history.collection =
                    token::collection_id(position.as_token().unwrap_or_default());
                Some(event.get_document("fullDocument").map_err(unreadable)?.to_owned())
            }
            "rename" if event.get_document("to").is_ok_and(|to| self.is_named(to)) => {
                position.history.collection = CollectionId::Replaced;
                None
            }
            ending => {
                warn!(
                    "a {ending} affected {self}; the feed goes on with whatever is inserted under that name"
                );
                position.history.collection = CollectionId::Missing;
                None
            }
        })
    }

    fn is_named(&self, namespace: &RawDocument) -> bool {
        namespace.get_str("db").is_ok_and(|name| name == self.database)
            && namespace.get_str("coll").ok() == self.collection.as_deref()
    }
}

/// The server would send the same event at each attempt.
pub(crate) fn unreadable(why: bson::error::Error) -> Fault {
    Fault::from(LinkError::unreadable("read a change event", &why))
        .with_class(FaultClass::Fatal)
        .with_fix("connect to MongoDB 6.0 or later, with no proxy that alters its replies")
        .with_summary("MongoDB sends a change event that cannot be read")
}

impl std::fmt::Display for Watch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.namespace() {
            Some(namespace) => f.write_str(&namespace),
            None => write!(f, "the database {}", self.database),
        }
    }
}
