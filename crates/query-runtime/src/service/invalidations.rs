//! The messages of the embedded feed. They say what has changed, and hold none of the data.

use bson::{Bson, RawDocument};
use dispatcher_core::{Message, Record, RecordRef};
use dispatcher_runtime::encode::Encoder;
use serde_json::json;
use uuid::Uuid;

/// Encodes the events of `ChangeStreamSource::invalidations` for one database.
pub(super) struct Invalidations {
    pub(super) database: String,
}

impl Encoder for Invalidations {
    fn encode(&mut self, event: &RawDocument) -> Record {
        let id = Uuid::new_v5(&Uuid::NAMESPACE_URL, event.as_bytes()).to_string();
        let op = event.get_str("operationType").unwrap_or("resync");
        let mut body = json!({ "op": op, "database": self.database });
        if let Ok(time) = event.get_timestamp("clusterTime") {
            body["clusterTime"] = Bson::from(time).into_relaxed_extjson();
        }
        // With no list of paths, an update counts as a change to any field.
        if let Some(paths) = texts(event, "paths") {
            body["paths"] = paths.into();
        }
        let messages = match texts(event, "collections").unwrap_or_default().as_slice() {
            [] if matches!(op, "resync" | "dropDatabase") => {
                vec![message(&id, self.database.clone(), &body)]
            }
            collections => Vec::from_iter(collections.iter().filter_map(|collection| {
                body["collection"] = (*collection).into();
                let key = format!("{}.{collection}", self.database);
                // No query can have a namespace that is too long for a routing key.
                (key.len() <= 255).then(|| message(&id, key, &body))
            })),
        };
        // Their order does not matter, so each has an ordering key of its own.
        Record::new(RecordRef::new(&id, &id, Bson::Null), Ok(messages))
    }
}

fn message(id: &str, routing_key: String, body: &serde_json::Value) -> Message {
    let mut message = Message::new(id, body.to_string().into_bytes());
    message.routing_key = routing_key;
    message
}

/// `None` unless the field is an array of readable strings.
fn texts<'a>(event: &'a RawDocument, field: &str) -> Option<Vec<&'a str>> {
    event.get_array(field).ok()?.into_iter().map(|item| item.ok()?.as_str()).collect()
}
