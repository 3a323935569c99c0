//! Adding messages.

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, Document, doc};
use dispatcher_core::Fault;
use dispatcher_mongo_link::error_code;

use super::MessageStore;
use super::schema::{PENDING, by_dedup_key};
use crate::limits::{check_event, check_name, check_payload};
use crate::{Error, FORMAT, SequenceId};

const DUPLICATE_KEY: i32 = 11000;

/// What [`MessageStore::append_unique`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Appended {
    /// The id of the message that has the key.
    pub id: SequenceId,
    /// Whether that message was there already, so that nothing was stored.
    pub duplicate: bool,
}

impl MessageStore {
    /// Stores a message. After an error it may still have been stored; where a second copy would
    /// do harm, use [`Self::append_unique`].
    pub async fn append(&self, event: &str, data: &[u8]) -> Result<SequenceId, Error> {
        let update = vec![doc! { "$set": new_fields(event, data)? }];
        // An upsert that can match nothing is an insert whose id and time the server chooses.
        let append = self.access.call("append a message", async |messages| {
            messages.update_one(doc! { "_id": { "$in": [] } }, update).upsert(true).await
        });
        sequence_id(append.await?.upserted_id.as_ref())
    }

    /// Stores a message, unless `event` has one with this key in any status. Repeating it is safe.
    pub async fn append_unique(
        &self,
        event: &str,
        key: &str,
        data: &[u8],
    ) -> Result<Appended, Error> {
        check_name("deduplication key", key)?;
        let new = doc! { "$mergeObjects": ["$$ROOT", new_fields(event, data)?] };
        let exists = doc! { "$ifNull": ["$status", false] };
        let update = vec![doc! { "$replaceWith": { "$cond": [exists, "$$ROOT", new] } }];
        let filter = doc! { "event_name": event, "dedup_key": key };
        let append = self.access.call("append a message", async |messages| {
            loop {
                let upsert = messages.update_one(filter.clone(), update.clone()).upsert(true);
                // The hint makes this fail if the index that keeps keys unique is missing.
                match upsert.hint(mongodb::options::Hint::Keys(by_dedup_key())).await {
                    Ok(result) if result.upserted_id.is_some() => {
                        return Ok((result.upserted_id, false));
                    }
                    Ok(_) => {}
                    // The next attempt waits until a majority has the other writer's message.
                    Err(error) if lost_race(&error) => continue,
                    Err(error) => return Err(error),
                }
                let found = messages.find_one(filter.clone()).projection(doc! { "_id": 1 }).await?;
                if let Some(mut found) = found {
                    return Ok((found.remove("_id"), true));
                }
            }
        });
        let (id, duplicate) = append.await?;
        Ok(Appended { id: sequence_id(id.as_ref())?, duplicate })
    }
}

fn new_fields(event: &str, data: &[u8]) -> Result<Document, Error> {
    check_event(event)?;
    check_payload(data.len())?;
    let fields = doc! {
        "event_name": { "$literal": event },
        "data": Binary { subtype: BinarySubtype::Generic, bytes: data.to_vec() },
        "status": PENDING,
        "timestamp": "$$NOW",
        "retry_count": 0,
        "format": FORMAT,
    };
    #[cfg(feature = "opentelemetry")]
    let fields = {
        let trace = dispatcher_trace::TraceContext::current().into_fields();
        let trace = trace.map(|(name, value)| (name.into(), doc! { "$literal": value }.into()));
        fields.into_iter().chain(trace).collect()
    };
    Ok(fields)
}

/// A clash on an index of the user's own would never go away.
fn lost_race(error: &mongodb::error::Error) -> bool {
    error_code(error) == Some(DUPLICATE_KEY) && error.kind.to_string().contains("dedup_key")
}

fn sequence_id(id: Option<&Bson>) -> Result<SequenceId, Error> {
    let foreign = || Error::database(Fault::fatal("the stored message's _id is not an ObjectId"));
    id.and_then(Bson::as_object_id).map(SequenceId).ok_or_else(foreign)
}
