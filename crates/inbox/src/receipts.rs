//! Exactly-once effects for messages that a broker delivers at least once.

use std::time::Duration;

use bson::{Bson, doc};
use dispatcher_mongo_link::MongoLink;
use tokio::sync::Mutex;
use tokio::time::sleep;

use crate::access::Access;
use crate::fingerprint::Fingerprint;
use crate::indexes::ttl_seconds;
use crate::layout::{Index, Layout};
use crate::limits::{check_batch, check_consumer};
use crate::receipt::{self, Receipt};
use crate::transaction::{Failure, TransactionHandle};
use crate::{EffectError, Error, Transaction, attempts};

/// The record of which messages each consumer has applied. Clones are cheap.
///
/// An effect runs in one transaction with the receipt for its message. It may be run several
/// times, and at most one run is committed, so it must do nothing outside that transaction that
/// cannot be repeated.
#[derive(Clone, Debug)]
pub struct Receipts {
    pub(crate) access: Access,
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

    /// Verifies the collection and creates the index that expires receipts, as the first use does.
    pub async fn ensure_indexes(&self) -> Result<(), Error> {
        self.access.ensure_indexes().await
    }

    /// Waits, for up to 3 s, until this handle and its clones have no transaction open. The
    /// transaction of a cancelled call is ended in the background, so call this before the process
    /// exits. Otherwise its documents can stay locked for a minute.
    pub async fn wait_for_transactions(&self) {
        self.access.wait_for_transactions().await;
    }

    /// Commits `effect` unless `consumer` has already applied the message.
    ///
    /// After an error or a cancellation the effect may or may not be committed, and calling again
    /// is safe. An empty id is [`MissingMessageId`](crate::ErrorKind::MissingMessageId).
    ///
    /// `message_id` is the key of the effect, and is all that this call knows of the message. For
    /// ids that a sender chooses, use [`Self::once_checked`] or the middleware.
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

    /// Like [`Self::once`], and fails with [`IdReused`](crate::ErrorKind::IdReused) if the id was
    /// applied with other `content`. The receipt keeps only a hash.
    pub async fn once_checked<T, F>(
        &self,
        consumer: &str,
        message_id: &str,
        content: impl AsRef<[u8]>,
        mut effect: impl FnMut(Transaction) -> F,
    ) -> Result<Outcome<T>, Error>
    where
        F: Future<Output = Result<T, EffectError>>,
    {
        let mut fingerprint = Fingerprint::default();
        fingerprint.add("content", content);
        check_consumer(consumer)?;
        let mut receipt = Receipt::new(consumer, message_id)?;
        receipt.fingerprint = Some(&fingerprint);
        self.apply(&[receipt], sleep, |transaction, _| effect(transaction)).await
    }

    /// Like [`Self::once`], for several messages in one transaction.
    ///
    /// `effect` gets the positions in `message_ids`, in order, of those that are still to be
    /// applied; of a repeated id, only the first. If there are none it is not run.
    pub async fn once_batch<T, F>(
        &self,
        consumer: &str,
        message_ids: &[impl AsRef<str>],
        mut effect: impl FnMut(Transaction, Vec<usize>) -> F,
    ) -> Result<Outcome<T>, Error>
    where
        F: Future<Output = Result<T, EffectError>>,
    {
        check_consumer(consumer)?;
        check_batch(message_ids.len())?;
        let receipts = message_ids.iter().map(|id| Receipt::new(consumer, id.as_ref()));
        let receipts = receipts.collect::<Result<Vec<_>, _>>()?;
        self.apply(&receipts, sleep, |transaction, due| effect(transaction, due.messages)).await
    }

    pub(crate) async fn apply<T, F, W: Future<Output = ()>>(
        &self,
        receipts: &[Receipt<'_>],
        wait_for_lock: impl Fn(Duration) -> W,
        effect: impl FnMut(Transaction, Due) -> F,
    ) -> Result<Outcome<T>, Error>
    where
        F: Future<Output = Result<T, EffectError>>,
    {
        let expiry = self.expiry()?;
        if receipts.is_empty() {
            return Ok(Outcome::Duplicate);
        }
        let (expiry, effect) = (&expiry, &Mutex::new(effect));
        let work = |handle| self.apply_in(handle, receipts, expiry, effect);
        attempts::run(&self.access, wait_for_lock, work).await
    }

    /// The expression for a new receipt's `expires_at`.
    pub(crate) fn expiry(&self) -> Result<Bson, Error> {
        Ok(match self.ttl.map(ttl_seconds).transpose()? {
            Some(seconds) => doc! { "$add": ["$$NOW", i64::from(seconds) * 1000] }.into(),
            None => Bson::from("$$REMOVE"),
        })
    }

    /// Writes the receipts and runs the effect in one attempt's transaction.
    pub(crate) async fn apply_in<T, F: Future<Output = Result<T, EffectError>>>(
        &self,
        handle: TransactionHandle,
        receipts: &[Receipt<'_>],
        expiry: &Bson,
        effect: &Mutex<impl FnMut(Transaction, Due) -> F>,
    ) -> Result<Outcome<T>, Failure> {
        let mut transaction = handle.open()?;
        let due = self.record(receipts.to_vec(), expiry, &mut transaction).await?;
        // The transaction is committed even so. That waits until a majority has the old
        // receipts, without which the broker would be told of an effect that a failover could undo.
        if due.messages.is_empty() && due.events.is_empty() {
            return Ok(Outcome::Duplicate);
        }
        let effect = effect.lock().await(transaction, due);
        handle.run_effect(effect).await.map(Outcome::Applied)
    }

    /// Writes the receipts that are missing.
    async fn record(
        &self,
        mut receipts: Vec<Receipt<'_>>,
        expiry: &Bson,
        transaction: &mut Transaction,
    ) -> Result<Due, Failure> {
        let (access, mut due) = (&self.access, Due::default());
        if access.has_collation() {
            // One at a time, since two ids of the batch can compete for one key.
            for (position, one) in receipts.chunks_mut(1).enumerate() {
                one[0].choose_key(access, transaction).await?;
                let written = receipt::write(one, expiry, access, transaction).await?;
                due.messages.extend(written.iter().map(|_| position));
            }
        } else {
            due.messages = receipt::write(&receipts, expiry, access, transaction).await?;
        }
        if let ([receipt], []) = (&receipts[..], &due.messages[..]) {
            due.events = receipt.check_duplicate(access, transaction).await?;
        }
        Ok(due)
    }
}

/// Each receipt has its own expiry, so one consumer's TTL cannot end another's guarantee.
fn layout() -> Layout {
    let expiring =
        Index::partial(doc! { "expires_at": 1 }, doc! { "expires_at": { "$exists": true } });
    Layout {
        required: vec![Index { ttl_seconds: Some(0), ..expiring }],
        expiring: None,
        fields: &["_id", "format", "applied_at"],
        optional_fields: &["expires_at", "fingerprint", "passed_over"],
        distinct_fields: &[],
        allows_collation: true,
        allows_sharding: true,
    }
}

/// What an effect still has to apply.
#[derive(Default)]
pub(crate) struct Due {
    /// The positions of the messages that had no receipt.
    messages: Vec<usize>,
    /// For a commit that has a receipt, the events that have been given a handler since.
    pub(crate) events: Vec<usize>,
}
