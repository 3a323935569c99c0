//! Each consumer's position in each event's messages.

use std::cmp::Reverse;
use std::time::{Duration, SystemTime};

use bson::{Bson, Document, doc};
use dispatcher_mongo_link::{MongoLink, whole_number};
use futures_util::TryStreamExt;
use mongodb::ClientSession;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::access::Access;
use crate::layout::{Index, Layout};
use crate::limits::{check_consumer, check_event, check_payload};
use crate::transaction::Failure;
use crate::{Error, ErrorKind, FORMAT, SequenceId};

/// A string for each pair of an event and a consumer. Clones are cheap.
///
/// It records progress only: what a [`MessageStore`](crate::MessageStore) hands out never depends
/// on it.
#[derive(Clone, Debug)]
pub struct Checkpoints {
    access: Access,
}

/// One consumer's position.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The event's name.
    pub event: String,
    /// The consumer's name.
    pub consumer: String,
    /// What was saved.
    pub value: String,
    /// When it was last saved or advanced.
    pub updated_at: SystemTime,
}

impl Checkpoints {
    /// Keeps checkpoints in `collection`. `link` is a [`MongoLink`] or the driver's `Client`.
    pub fn new(link: impl Into<MongoLink>, database: &str, collection: &str) -> Self {
        Self { access: Access::new(link.into(), database, collection, layout) }
    }

    /// Lets MongoDB delete a checkpoint that has not been written for this long. It is set on the
    /// collection, and so covers every consumer in it.
    #[must_use]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.access.set_ttl(ttl);
        self
    }

    /// Limits each call. The default is 2 minutes.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.access.timeout = timeout;
        self
    }

    /// Verifies the collection, creates missing indexes and sets or changes the TTL, as the first
    /// use does, but with an hour to do it in.
    pub async fn ensure_indexes(&self) -> Result<(), Error> {
        self.access.ensure_indexes().await
    }

    /// Keeps the collection's documents for ever, until a handle with a TTL sets one again.
    pub async fn remove_ttl(&self) -> Result<(), Error> {
        self.access.remove_ttl().await
    }

    /// The saved value, if there is one.
    pub async fn load(&self, event: &str, consumer: &str) -> Result<Option<String>, Error> {
        let found = self.find(CheckpointKey::new(event, consumer)?).await?;
        found.map(|document| Ok(read(&document)?.value)).transpose()
    }

    /// Saves any value, even an older one.
    pub async fn save(&self, event: &str, consumer: &str, value: &str) -> Result<(), Error> {
        check_payload(value.len())?;
        self.write(event, consumer, doc! { "$literal": value }).await
    }

    /// Saves `id`, unless the checkpoint is a higher sequence id already.
    pub async fn advance(&self, event: &str, consumer: &str, id: SequenceId) -> Result<(), Error> {
        self.write(event, consumer, higher(id)).await
    }

    /// Deletes one checkpoint, and says whether there was one.
    pub async fn delete(&self, event: &str, consumer: &str) -> Result<bool, Error> {
        Ok(self.delete_all(CheckpointKey::new(event, consumer)?.filter()).await? > 0)
    }

    /// Deletes every consumer's checkpoint for `event`, and says how many there were.
    pub async fn delete_event(&self, event: &str) -> Result<u64, Error> {
        check_event(event)?;
        self.delete_all(doc! { "event_name": event }).await
    }

    /// The checkpoints of one event or of all, sorted by event and consumer.
    pub async fn list(&self, event: Option<&str>) -> Result<Vec<Checkpoint>, Error> {
        event.map(check_event).transpose()?;
        let filter = event.map(|event| doc! { "event_name": event }).unwrap_or_default();
        let list = self.access.maintain("list checkpoints", async |collection| {
            collection.find(filter).await?.map_ok(|it| read(&it)).try_collect::<Vec<_>>().await
        });
        let mut all = list.await?.into_iter().collect::<Result<Vec<_>, _>>()?;
        // Of a pair's documents the latest comes first, and is kept.
        all.sort_by_cached_key(|it| {
            (it.event.clone(), it.consumer.clone(), Reverse(it.updated_at))
        });
        all.dedup_by(|one, other| one.event == other.event && one.consumer == other.consumer);
        Ok(all)
    }

    /// The Go package may have added a document of its own for the pair, so the latest counts.
    async fn find(&self, pair: CheckpointKey<'_>) -> Result<Option<Document>, Error> {
        let find = self.access.call("load a checkpoint", async |collection| {
            collection.find_one(pair.filter()).sort(doc! { "updated_at": -1 }).await
        });
        find.await
    }

    /// Prepares the write of `value`, which is an expression over the stored document.
    pub(crate) async fn plan(
        &self,
        event: &str,
        consumer: &str,
        value: Document,
    ) -> Result<Upsert<'_>, Error> {
        let pair = CheckpointKey::new(event, consumer)?;
        self.access.prepare().await?;
        let filter = if pair.is_ambiguous() {
            // A document in the old form is written in place, where its first writer still looks.
            let id = self.find(pair).await?.and_then(|mut found| found.remove("_id"));
            let id = id.unwrap_or_else(|| pair.escaped_key().into());
            doc! { "_id": id, "event_name": event, "consumer_id": consumer }
        } else {
            doc! { "_id": pair.joined_key() }
        };
        let fields = doc! {
            "event_name": { "$literal": event },
            "consumer_id": { "$literal": consumer },
            "checkpoint": value,
            "updated_at": "$$NOW",
            "format": FORMAT,
        };
        let (newer, merged) =
            (doc! { "$gt": ["$format", FORMAT] }, doc! { "$mergeObjects": ["$$ROOT", fields] });
        let update = doc! { "$replaceWith": { "$cond": [newer, "$$ROOT", merged] } };
        Ok(Upsert { access: &self.access, filter, update })
    }

    async fn write(&self, event: &str, consumer: &str, value: Document) -> Result<(), Error> {
        let Upsert { filter, update, .. } = self.plan(event, consumer, value).await?;
        let write = self.access.call("save a checkpoint", async |collection| {
            let write = collection.find_one_and_update(filter, vec![update]).upsert(true);
            write.projection(doc! { "format": 1 }).await
        });
        check_format(write.await?.as_ref())
    }

    async fn delete_all(&self, filter: Document) -> Result<u64, Error> {
        let delete = async |all: mongodb::Collection<_>| all.delete_many(filter).await;
        Ok(self.access.call("delete checkpoints", delete).await?.deleted_count)
    }
}

/// The upsert of one checkpoint.
pub(crate) struct Upsert<'a> {
    access: &'a Access,
    filter: Document,
    update: Document,
}

impl Upsert<'_> {
    pub(crate) async fn write(&self, session: &mut ClientSession) -> Result<(), Failure> {
        let collection = self.access.collection(&session.client());
        let write = collection.find_one_and_update(self.filter.clone(), vec![self.update.clone()]);
        let before = write.upsert(true).projection(doc! { "format": 1 }).session(session).await?;
        check_format(before.as_ref()).map_err(Failure::Final)
    }
}

#[derive(Clone, Copy)]
struct CheckpointKey<'a> {
    event: &'a str,
    consumer: &'a str,
}

impl<'a> CheckpointKey<'a> {
    fn new(event: &'a str, consumer: &'a str) -> Result<Self, Error> {
        check_event(event)?;
        check_consumer(consumer)?;
        Ok(Self { event, consumer })
    }

    fn is_ambiguous(self) -> bool {
        self.event.contains(':') || self.consumer.contains(':')
    }

    fn joined_key(self) -> String {
        format!("{}:{}", self.event, self.consumer)
    }

    /// It has no colon, so it is no pair's joined key.
    fn escaped_key(self) -> String {
        let escape = |name| utf8_percent_encode(name, NON_ALPHANUMERIC);
        format!("{}/{}", escape(self.event), escape(self.consumer))
    }

    fn filter(self) -> Document {
        let keys = [self.joined_key(), self.escaped_key()].map(Bson::from).to_vec();
        doc! { "_id": { "$in": keys }, "event_name": self.event, "consumer_id": self.consumer }
    }
}

fn layout() -> Layout {
    Layout {
        required: vec![Index::new(doc! { "event_name": 1 }), Index::new(doc! { "consumer_id": 1 })],
        expiring: Some(Index::new(doc! { "updated_at": 1 })),
        fields: &["_id", "event_name", "consumer_id", "checkpoint", "updated_at", "format"],
        optional_fields: &[],
        distinct_fields: &["consumer_id"],
        allows_collation: false,
        allows_sharding: true,
    }
}

/// The higher of `id` and the stored value, where that is a sequence id.
pub(crate) fn higher(id: SequenceId) -> Document {
    let stored = doc! { "$convert": { "input": "$checkpoint", "to": "objectId", "onError": null } };
    doc! { "$toString": { "$max": [stored, id.0] } }
}

fn check_format(stored: Option<&Document>) -> Result<(), Error> {
    let format = stored.and_then(|it| it.get("format")).unwrap_or(&Bson::Null);
    if *format == Bson::Null || whole_number(format) == Some(FORMAT.into()) {
        return Ok(());
    }
    let text = format!("a checkpoint has format {format}, and this release reads format {FORMAT}");
    let fix = "run the release that wrote it, or delete the checkpoint";
    Err(Error::new(ErrorKind::NewerFormat, text).with_fix(fix))
}

fn read(document: &Document) -> Result<Checkpoint, Error> {
    check_format(Some(document))?;
    let text = |key| document.get_str(key).unwrap_or_default().to_owned();
    Ok(Checkpoint {
        event: text("event_name"),
        consumer: text("consumer_id"),
        value: text("checkpoint"),
        updated_at: crate::access::time(document.get_datetime("updated_at").ok().copied()),
    })
}
