//! Each consumer's offset in each RabbitMQ stream, saved in the transaction of a message's effect.

use std::sync::{Mutex, MutexGuard, PoisonError};

use bson::{Bson, Document, doc};
use dispatcher_bus::StreamPosition;
use dispatcher_mongo_link::whole_number;

use crate::access::Access;
use crate::layout::{Index, Layout};
use crate::limits::{check_consumer, check_name};
use crate::transaction::Failure;
use crate::{Error, ErrorKind, Receipts, Transaction};

const FORMAT: i32 = 1;

impl Receipts {
    /// The offset of the last message of `stream` that the middleware has finished for `consumer`.
    pub async fn offset(&self, consumer: &str, stream: &str) -> Result<Option<u64>, Error> {
        Ok(Offset::new(self, consumer, stream)?.load().await?.map(|position| position.offset))
    }

    /// Deletes the saved offset, and says whether there was one. Stop every instance first. At its
    /// next start, the consumer begins at its `Start`, and passes over the messages that still have
    /// receipts.
    pub async fn forget_offset(&self, consumer: &str, stream: &str) -> Result<bool, Error> {
        let Offset { access, filter } = Offset::new(self, consumer, stream)?;
        let delete = access.call("delete an offset", async |all| all.delete_one(filter).await);
        Ok(delete.await?.deleted_count > 0)
    }
}

/// The stream that one subscription reads, if it reads one.
#[derive(Default)]
pub(crate) struct Tracker(Mutex<Option<Step>>);

/// A clone of the middleware serves another subscription.
impl Clone for Tracker {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// What a subscription knows of the saved offset before its next message.
#[derive(Clone)]
pub(crate) struct Step {
    offset: Offset,
    /// The highest offset that the subscription has seen committed.
    pub(crate) committed: Option<u64>,
}

/// What an attempt to save a message's offset found.
pub(crate) enum Advance {
    /// The message is the next one, and its offset is written.
    Next,
    /// Another instance has finished the messages up to this offset, which include this one.
    Passed(u64),
    /// Messages between the saved offset and this message may have no effect yet.
    Gap,
}

impl Tracker {
    pub(crate) async fn load(
        &self,
        receipts: &Receipts,
        consumer: &str,
        stream: &str,
    ) -> Result<Option<StreamPosition>, Error> {
        let offset = Offset::new(receipts, consumer, stream)?;
        let position = offset.load().await?;
        let mut step = self.lock();
        // A message does not name its stream, so it would be judged by the other stream's offset.
        if step.as_ref().is_some_and(|step| step.offset.filter != offset.filter) {
            let cause = format!("the middleware for {stream:?} already serves another stream");
            return Err(Error::new(ErrorKind::Config, cause)
                .with_fix("give each subscription its own clone of the middleware"));
        }
        *step = Some(Step { offset, committed: position.map(|it| it.offset) });
        Ok(position)
    }

    pub(crate) fn step(&self) -> Option<Step> {
        self.lock().clone()
    }

    pub(crate) fn note_committed(&self, offset: u64) {
        if let Some(step) = &mut *self.lock() {
            step.committed = Some(offset);
        }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Step>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Step {
    /// Every instance writes this one document first, so their transactions take turns. After
    /// [`Advance::Gap`] the transaction must not be committed.
    pub(crate) async fn advance(
        &self,
        to: StreamPosition,
        transaction: &mut Transaction,
    ) -> Result<Advance, Failure> {
        let Offset { access, filter } = &self.offset;
        let (offset, digest) = (to.offset.cast_signed(), to.digest.cast_signed());
        let fields =
            doc! { "format": FORMAT, "offset": offset, "digest": digest, "updated_at": "$$NOW" };
        let (is_passed, merged) =
            (doc! { "$gte": ["$offset", offset] }, doc! { "$mergeObjects": ["$$ROOT", fields] });
        let update = doc! { "$replaceWith": { "$cond": [is_passed, "$$ROOT", merged] } };
        let session = transaction.session();
        let offsets = access.collection(&session.client());
        let write = offsets.find_one_and_update(filter.clone(), vec![update]).upsert(true);
        let before = write.session(session).await?;
        let before = before.as_ref().map(read).transpose().map_err(Failure::Final)?;
        Ok(match (before.map(|it| it.offset), self.committed) {
            (Some(saved), _) if saved >= to.offset => Advance::Passed(saved),
            // Another instance began at an earlier message.
            (Some(_), None) => Advance::Gap,
            // MongoDB was restored, or the offset was deleted.
            (saved, committed) if saved < committed => Advance::Gap,
            _ => Advance::Next,
        })
    }
}

/// The document of one consumer and one stream.
#[derive(Clone)]
struct Offset {
    access: Access,
    filter: Document,
}

impl Offset {
    fn new(receipts: &Receipts, consumer: &str, stream: &str) -> Result<Self, Error> {
        check_consumer(consumer)?;
        check_name("stream name", stream)?;
        let Access { link, database, timeout, .. } = &receipts.access;
        let name = format!("{}_offsets", receipts.access.name());
        let mut access = Access::new(link.clone(), database, &name, layout);
        access.timeout = *timeout;
        Ok(Self { access, filter: doc! { "_id": { "consumer": consumer, "stream": stream } } })
    }

    async fn load(&self) -> Result<Option<StreamPosition>, Error> {
        let filter = self.filter.clone();
        let find = self.access.call("load an offset", async |all| all.find_one(filter).await);
        find.await?.as_ref().map(read).transpose()
    }
}

/// The index also creates the collection, which a transaction over several shards cannot do.
fn layout() -> Layout {
    Layout {
        required: vec![Index::new(doc! { "_id.stream": 1 })],
        expiring: None,
        fields: &["_id", "format", "offset", "digest", "updated_at"],
        optional_fields: &[],
        distinct_fields: &[],
        allows_collation: false,
        allows_sharding: true,
    }
}

fn read(document: &Document) -> Result<StreamPosition, Error> {
    let number = |field| document.get(field).and_then(whole_number);
    if number("format") != Some(FORMAT.into()) {
        let format = document.get("format").unwrap_or(&Bson::Null);
        let text = format!("an offset has format {format}, and this release reads format {FORMAT}");
        let fix = "run the release that wrote it, or call `Receipts::forget_offset`";
        return Err(Error::new(ErrorKind::NewerFormat, text).with_fix(fix));
    }
    let offset = number("offset").and_then(|offset| u64::try_from(offset).ok());
    let (offset, digest) = offset.zip(number("digest")).ok_or_else(|| {
        Error::new(ErrorKind::Config, "a saved offset lacks a valid `offset` or `digest`")
            .with_fix("call `Receipts::forget_offset`")
    })?;
    Ok(StreamPosition::new(offset, digest.cast_unsigned()))
}
