//! Exactly-once effects for messages that a broker delivers at least once.

use std::time::Duration;

use bson::{Bson, Document, doc};
use dispatcher_mongo_link::MongoLink;

use crate::access::{Access, written};
use crate::indexes::{Layout, partial, ttl_seconds};
use crate::limits::{check_batch, check_consumer, check_name};
use crate::transaction::{self, Attempt, Failure, Work};
use crate::{EffectError, Error, ErrorKind, FORMAT, Transaction};

/// The record of which messages each consumer has applied. Clones are cheap.
///
/// An effect runs in one transaction with the receipt for its message. It may be run several
/// times, and at most one run is committed, so it must do nothing outside that transaction that
/// cannot be repeated.
#[derive(Clone, Debug)]
pub struct Receipts {
    access: Access,
    ttl: Option<Duration>,
}

/// What became of a delivery. Either way it can be acknowledged to the broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome<T> {
    /// The effect is committed, and this is what it returned.
    Applied(T),
    /// The effect was committed for an earlier delivery.
    Duplicate,
}

impl Receipts {
    /// Keeps receipts in `collection`. `link` is a [`MongoLink`] or the driver's `Client`.
    pub fn new(link: impl Into<MongoLink>, database: &str, collection: &str) -> Self {
        Self { access: Access::new(link.into(), database, collection, layout), ttl: None }
    }

    /// Lets MongoDB delete the receipts that this handle writes once they are this old, rather than
    /// keep them for ever. A message that arrives again after that, as in a replay, is applied again.
    #[must_use]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = Some(ttl);
        self
    }

    /// Limits each call, with its effect and its retries. The default is 2 minutes.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.access.timeout = timeout;
        self
    }

    /// Creates the index that expires receipts, as the first use does.
    pub async fn ensure_indexes(&self) -> Result<(), Error> {
        self.access.ensure_indexes().await
    }

    /// Commits `effect` unless `consumer` has already applied the message.
    ///
    /// After an error or a cancellation the effect may or may not be committed, and calling again
    /// is safe. An empty id is [`ErrorKind::MissingMessageId`].
    ///
    /// Ids must be unique across all of the consumer's senders. A second message with the same id
    /// passes for a duplicate.
    pub async fn once<T, F>(
        &self,
        consumer: &str,
        message_id: &str,
        mut effect: impl FnMut(Transaction) -> F,
    ) -> Result<Outcome<T>, Error>
    where
        F: Future<Output = Result<T, EffectError>>,
    {
        self.once_batch(consumer, &[message_id], |transaction, _| effect(transaction)).await
    }

    /// Like [`Self::once`], for several messages in one transaction.
    ///
    /// `effect` gets the positions in `message_ids`, in order, of those that are still to be
    /// applied; of a repeated id, only the first. If there are none it is not run.
    pub async fn once_batch<T, F>(
        &self,
        consumer: &str,
        message_ids: &[impl AsRef<str>],
        effect: impl FnMut(Transaction, Vec<usize>) -> F,
    ) -> Result<Outcome<T>, Error>
    where
        F: Future<Output = Result<T, EffectError>>,
    {
        check_consumer(consumer)?;
        check_batch(message_ids.len())?;
        let expiry = match self.ttl.map(ttl_seconds).transpose()? {
            Some(seconds) => doc! { "$add": ["$$NOW", i64::from(seconds) * 1000] }.into(),
            None => Bson::from("$$REMOVE"),
        };
        let mut upserts = Vec::with_capacity(message_ids.len());
        for id in message_ids {
            upserts.push(upsert(consumer, id.as_ref(), &expiry)?);
        }
        if upserts.is_empty() {
            return Ok(Outcome::Duplicate);
        }
        transaction::run(&self.access, Apply { access: &self.access, upserts, effect }).await
    }
}

/// Each receipt has its own expiry, so one consumer's TTL cannot end another's guarantee.
fn layout() -> Layout {
    let mut expiring =
        partial(doc! { "expires_at": 1 }, doc! { "expires_at": { "$exists": true } });
    expiring.options.get_or_insert_default().expire_after = Some(Duration::ZERO);
    Layout { required: vec![expiring], expiring: None }
}

/// An insert would end the transaction at a duplicate. This leaves an old receipt as it is.
fn upsert(consumer: &str, message_id: &str, expiry: &Bson) -> Result<Document, Error> {
    if message_id.is_empty() {
        let text = "the message has no id, so it cannot be applied exactly once";
        return Err(Error::new(ErrorKind::MissingMessageId, text).with_fix("publish it with one"));
    }
    check_name("message id", message_id)?;
    Ok(doc! {
        "q": { "_id": { "consumer": consumer, "message_id": message_id } },
        "u": [{ "$set": {
            "format": { "$ifNull": ["$format", FORMAT] },
            "applied_at": { "$ifNull": ["$applied_at", "$$NOW"] },
            "expires_at": { "$cond": ["$applied_at", "$expires_at", expiry] },
        } }],
        "upsert": true,
    })
}

struct Apply<'a, E> {
    access: &'a Access,
    upserts: Vec<Document>,
    effect: E,
}

impl<T, F, E> Work for Apply<'_, E>
where
    E: FnMut(Transaction, Vec<usize>) -> F,
    F: Future<Output = Result<T, EffectError>>,
{
    type Output = Outcome<T>;

    async fn attempt(&mut self, attempt: &Attempt) -> Result<Outcome<T>, Failure> {
        let mut transaction = attempt.open()?;
        let session = transaction.session();
        let command = doc! { "update": self.access.name(), "updates": &self.upserts };
        let database = self.access.database(&session.client());
        let reply = written(database.run_command(command).session(session).await?)?;

        let upserted = reply.get_array("upserted").into_iter().flatten();
        let position = |entry: &Bson| entry.as_document()?.get_i32("index").ok()?.try_into().ok();
        let fresh: Vec<usize> = upserted.filter_map(position).collect();
        // The transaction is committed even so. That waits until a majority has the old receipts,
        // without which the broker would be told of an effect that a failover could undo.
        if fresh.is_empty() {
            return Ok(Outcome::Duplicate);
        }
        (self.effect)(transaction, fresh).await.map(Outcome::Applied).map_err(Failure::of_effect)
    }
}
