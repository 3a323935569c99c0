//! Commits in the shape that tapeworm stores.

use std::time::{SystemTime, UNIX_EPOCH};

use bson::oid::ObjectId;
use bson::{Bson, DateTime, Document, doc};
use mongodb::options::IndexOptions;
use mongodb::{Collection, Database, IndexModel};
use uuid::{NoContext, Timestamp, Uuid};

/// Creates the collection `name` with tapeworm's four indexes.
pub async fn commits_collection(database: &Database, name: &str) -> Collection<Document> {
    let index = |keys, options| IndexModel::builder().keys(keys).options(options).build();
    let unique = IndexOptions::builder().unique(true).build();
    let indexes = [
        index(doc! { "id": 1 }, unique.clone()),
        index(doc! { "streamId": 1, "commitSequence": 1 }, unique),
        index(doc! { "createDateTime": 1 }, IndexOptions::default()),
        index(doc! { "token": 1 }, IndexOptions::builder().sparse(true).build()),
    ];
    let collection = database.collection(name);
    collection.create_indexes(indexes).await.expect("tapeworm's indexes");
    collection
}

/// Builds one commit.
#[derive(Clone, Debug)]
#[must_use]
pub struct Commit(Document);

impl Commit {
    /// A commit made now, with a new id and one `order.changed` event.
    pub fn new(stream: impl Into<Bson>, sequence: i32) -> Self {
        let event = doc! {
            "id": Uuid::new_v4().to_string(),
            "type": "order.changed",
            "payload": { "total": 19.95 },
            "version": sequence,
        };
        Self(doc! {
            "_id": ObjectId::new(),
            "id": Uuid::new_v4().to_string(),
            "partitionId": "master",
            "streamId": stream.into(),
            "commitSequence": sequence,
            "events": [event],
            "token": bson::Uuid::from(Uuid::now_v7()),
            "isDispatched": false,
            "createDateTime": DateTime::now(),
        })
    }

    /// Dates the token and `createDateTime`, as a writer whose clock showed `time` would.
    pub fn at(self, time: SystemTime) -> Self {
        let since = time.duration_since(UNIX_EPOCH).expect("a time after 1970");
        let token =
            Uuid::new_v7(Timestamp::from_unix(NoContext, since.as_secs(), since.subsec_nanos()));
        self.set("token", bson::Uuid::from(token)).set("createDateTime", DateTime::from(time))
    }

    /// Sets the first event's type.
    pub fn event_type(mut self, name: &str) -> Self {
        self.first_event().insert("type", name);
        self
    }

    /// Sets the first event's payload.
    pub fn payload(mut self, payload: impl Into<Bson>) -> Self {
        self.first_event().insert("payload", payload);
        self
    }

    /// Replaces the payload with text that brings the stored document to `bytes`, if it is smaller.
    pub fn size(self, bytes: usize) -> Self {
        let empty = self.payload(doc! { "text": "" });
        let missing = bytes.saturating_sub(empty.0.to_vec().expect("valid BSON").len());
        empty.payload(doc! { "text": "x".repeat(missing) })
    }

    /// Sets any top-level field, such as `id` or `events`.
    pub fn set(mut self, field: &str, value: impl Into<Bson>) -> Self {
        self.0.insert(field, value);
        self
    }

    /// Leaves out a top-level field. Commits of early tapeworm versions have no `token`.
    pub fn without(mut self, field: &str) -> Self {
        self.0.remove(field);
        self
    }

    /// The document to insert.
    pub fn build(self) -> Document {
        self.0
    }

    fn first_event(&mut self) -> &mut Document {
        let events = self.0.get_array_mut("events").expect("an array of events");
        events.first_mut().and_then(Bson::as_document_mut).expect("an event")
    }
}
