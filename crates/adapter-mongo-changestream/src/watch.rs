//! What a change stream asks for, and what it publishes for each event.

use std::borrow::Cow;

use bson::{Bson, Document, RawDocument, RawDocumentBuf, Timestamp, cstr, doc, rawdoc};
use dispatcher_core::{ClusterTime, CollectionId, Fault, FaultClass, Position, RecordKind};
use dispatcher_mongo_link::{LinkError, MongoLink};
use tracing::warn;

use crate::options::{ChangeOptions, FullDocument, Operation, Patterns};
use crate::{invalidations, token};

/// The events that end a collection, and the one that then closes the stream.
const FINAL_EVENTS: [&str; 4] = ["drop", "rename", "dropDatabase", "invalidate"];

/// What a feed of changes may ask of the server. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Features {
    Basic,
    /// From MongoDB 6.0.
    ExpandedEvents,
    /// From MongoDB 6.0.9.
    SplitEvents,
}

#[derive(Debug)]
pub(crate) struct Watch {
    pub(crate) database: String,
    pub(crate) collection: Option<String>,
    pub(crate) excluded: Vec<String>,
    pub(crate) options: ChangeOptions,
    /// Changes are given as whole events, and the other kinds as the inserted documents.
    pub(crate) records: RecordKind,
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
            options: ChangeOptions::default(),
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
        names.retain(|name| self.includes(name));
        Ok(names)
    }

    pub(crate) fn includes(&self, name: &str) -> bool {
        match &self.collection {
            Some(collection) => collection == name,
            None => self.options.selects(name) && !self.excluded.iter().any(|it| it == name),
        }
    }

    /// The watched collection that an event's `ns` or `to` names, if any.
    pub(crate) fn collection_in<'a>(&self, event: &'a RawDocument, field: &str) -> Option<&'a str> {
        let namespace = event.get_document(field).ok()?;
        let is_ours = namespace.get_str("db").is_ok_and(|name| name == self.database);
        namespace.get_str("coll").ok().filter(|name| is_ours && self.includes(name))
    }

    /// The `ns` of an event that the source itself makes.
    pub(crate) fn event_namespace(&self, collection: Option<&str>) -> RawDocumentBuf {
        let mut namespace = rawdoc! { "db": self.database.as_str() };
        collection.into_iter().for_each(|name| namespace.append(cstr!("coll"), name));
        namespace
    }

    pub(crate) fn needing_privileges(&self, error: LinkError) -> Fault {
        error.needing(&format!("the actions find and changeStream on {self}")).into_read_fault()
    }

    /// What an `aggregate` runs on.
    pub(crate) fn target(&self) -> Bson {
        self.collection.as_deref().map_or(Bson::Int32(1), Bson::from)
    }

    /// An `aggregate` that only opens the cursor.
    pub(crate) fn command(&self, start: Document, features: Features) -> Document {
        let pipeline = match &self.invalidations {
            Some(pattern) => {
                invalidations::pipeline(start, &self.database, pattern, &self.excluded)
            }
            None if self.records == RecordKind::Changes => self.change_pipeline(start, features),
            None => self.insert_pipeline(start),
        };
        self.aggregate(pipeline)
    }

    /// Like `command`, but it applies none of the feed's filters, and gives only each event's time.
    pub(crate) fn times_command(&self, start: Document) -> Document {
        let projection = doc! { "$project": { "clusterTime": 1 } };
        self.aggregate(vec![doc! { "$changeStream": start }, projection])
    }

    fn aggregate(&self, pipeline: Vec<Document>) -> Document {
        doc! { "aggregate": self.target(), "pipeline": pipeline, "cursor": { "batchSize": 0 } }
    }

    fn insert_pipeline(&self, start: Document) -> Vec<Document> {
        let operations = [&["insert"], &FINAL_EVENTS[..]].concat();
        let mut filter = doc! { "operationType": { "$in": operations } };
        if self.records == RecordKind::Outbox {
            let in_transaction =
                doc! { "operationType": "delete", "txnNumber": { "$exists": true } };
            filter = doc! { "$or": [filter, in_transaction] };
        }
        vec![
            doc! { "$changeStream": start },
            doc! { "$match": filter },
            doc! { "$project": { "operationType": 1, "fullDocument": 1, "to": 1, "wallTime": 1 } },
        ]
    }

    fn change_pipeline(&self, mut start: Document, features: Features) -> Vec<Document> {
        let options = &self.options;
        // This adds `disambiguatedPaths` to an update.
        if features >= Features::ExpandedEvents {
            start.insert("showExpandedEvents", true);
        }
        match options.document_source() {
            Some(FullDocument::Lookup) => start.insert("fullDocument", "updateLookup"),
            Some(FullDocument::PostImage) => start.insert("fullDocument", "whenAvailable"),
            None => None,
        };
        if options.before {
            start.insert("fullDocumentBeforeChange", "whenAvailable");
        }
        let operations = options.operations.as_deref().unwrap_or(&Operation::ALL);
        let operations = Vec::from_iter(operations.iter().map(|operation| operation.name()));
        let mut writes = vec![doc! { "operationType": { "$in": operations } }];
        writes.extend(options.filter.as_ref().map(|filter| filter.for_stream()));
        let mut filter =
            doc! { "$or": [{ "$and": writes }, { "operationType": { "$in": &FINAL_EVENTS[..] } }] };
        if let Some(names) = self.name_condition() {
            let is_watched = doc! { "$or": [
                { "ns.coll": &names },
                { "operationType": "rename", "to.coll": &names },
                { "operationType": { "$in": ["dropDatabase", "invalidate"] } },
            ] };
            filter = doc! { "$and": [is_watched, filter] };
        }
        // The server must find the event that it resumes after, even if the settings now hide it.
        // The event is not sent again. With `clusterTime`, the server can filter the oplog itself.
        if let Ok(data) = start.get_document("startAfter").and_then(|token| token.get_str("_data"))
            && let Some(time) =
                ClusterTime::of_resume_token(data).filter(|_| token::is_of_event(data))
        {
            let resumed = doc! { "clusterTime": Timestamp::from(time), "_id._data": data };
            filter = doc! { "$or": [filter, resumed] };
        }
        let split = (features == Features::SplitEvents)
            .then(|| doc! { "$changeStreamSplitLargeEvent": {} });
        [doc! { "$changeStream": start }, doc! { "$match": filter }]
            .into_iter()
            .chain(split)
            .collect()
    }

    /// What the name of a watched collection matches, if a database has others.
    fn name_condition(&self) -> Option<Document> {
        let ChangeOptions { collections, exclude_collections, .. } = &self.options;
        let patterns = exclude_collections.iter().flat_map(Patterns::operands);
        let excluded = Vec::from_iter(self.excluded.iter().map(Bson::from).chain(patterns));
        let mut condition = Document::new();
        if let Some(included) = collections {
            condition.insert("$in", Vec::from_iter(included.operands()));
        }
        if !excluded.is_empty() {
            condition.insert("$nin", excluded);
        }
        (self.collection.is_none() && !condition.is_empty()).then_some(condition)
    }

    /// What to publish for an event, if anything. `position` is the event's, and learns what has
    /// become of an event store or an outbox.
    pub(crate) fn document(
        &mut self,
        event: Cow<'_, RawDocument>,
        position: &mut Position,
    ) -> Result<Option<RawDocumentBuf>, Fault> {
        Ok(match event.get_str("operationType").map_err(unreadable)? {
            "invalidate" => None,
            _ if self.records == RecordKind::Changes => Some(event.into_owned()),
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
            "rename" if self.collection_in(&event, "to").is_some() => {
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
