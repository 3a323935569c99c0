//! What a change stream asks for, and what it makes of each event.

use bson::{Bson, Document, RawDocumentBuf, doc};
use dispatcher_mongo_link::LinkError;
use tracing::warn;

/// The events that end a collection, and the one that then closes the stream.
const ENDINGS: [&str; 4] = ["drop", "rename", "dropDatabase", "invalidate"];

#[derive(Debug)]
pub(crate) struct Watch {
    pub(crate) database: String,
    pub(crate) collection: Option<String>,
    pub(crate) excluded: Vec<String>,
    /// Whether it gives inserted documents, rather than whole events.
    commits: bool,
}

impl Watch {
    pub(crate) fn commits(database: &str, collection: &str) -> Self {
        Self { commits: true, ..Self::changes(database, Some(collection)) }
    }

    pub(crate) fn changes(database: &str, collection: Option<&str>) -> Self {
        Self {
            database: database.to_owned(),
            collection: collection.map(str::to_owned),
            excluded: Vec::new(),
            commits: false,
        }
    }

    /// `None` for a whole database.
    pub(crate) fn namespace(&self) -> Option<String> {
        self.collection.as_ref().map(|collection| format!("{}.{collection}", self.database))
    }

    /// An `aggregate` that only opens the cursor.
    pub(crate) fn command(&self, start: Document) -> Document {
        let writes: &[&str] =
            if self.commits { &["insert"] } else { &["insert", "update", "replace", "delete"] };
        let operations = [writes, &ENDINGS].concat();
        let mut filter = doc! { "operationType": { "$in": operations } };
        if !self.excluded.is_empty() {
            filter.insert("ns.coll", doc! { "$nin": &self.excluded });
        }
        let mut pipeline = vec![doc! { "$changeStream": start }, doc! { "$match": filter }];
        if self.commits {
            pipeline.push(doc! { "$project": { "operationType": 1, "fullDocument": 1 } });
        }
        let target = self.collection.as_deref().map_or(Bson::Int32(1), Bson::from);
        doc! { "aggregate": target, "pipeline": pipeline, "cursor": { "batchSize": 0 } }
    }

    /// What to publish for an event, if anything.
    pub(crate) fn document(
        &self,
        event: RawDocumentBuf,
    ) -> Result<Option<RawDocumentBuf>, LinkError> {
        let unreadable = |why| LinkError::unreadable("read a change event", &why);
        Ok(match event.get_str("operationType").map_err(unreadable)? {
            "invalidate" => None,
            _ if !self.commits => Some(event),
            "insert" => Some(event.get_document("fullDocument").map_err(unreadable)?.to_owned()),
            ending => {
                warn!(
                    "a {ending} affected {self}; the feed goes on with whatever is inserted under that name"
                );
                None
            }
        })
    }
}

impl std::fmt::Display for Watch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.namespace() {
            Some(namespace) => f.write_str(&namespace),
            None => write!(f, "the database {}", self.database),
        }
    }
}
