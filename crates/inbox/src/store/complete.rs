//! An effect, its ack and its checkpoint in one transaction.

use std::collections::BTreeMap;

use bson::{Document, doc};
use futures_util::TryStreamExt;
use tokio::sync::Mutex;
use tokio::time::sleep;

use super::message::fenced;
use super::schema::{self, INFLIGHT, by_id};
use super::settle::stale_ids;
use super::{Claim, MessageStore};
use crate::checkpoints::higher;
use crate::limits::check_batch;
use crate::transaction::Failure;
use crate::{EffectError, Error, ErrorKind, MAX_BATCH, Transaction, attempts};

impl MessageStore {
    /// Commits the writes of `effect` and the ack together, or neither.
    ///
    /// `effect` may be run several times, and at most one run is committed for a message, so it
    /// must do nothing outside the transaction that cannot be repeated. If it fails, the claim
    /// still holds. After any other error, calling again is safe: a claim that was completed is
    /// stale.
    pub async fn complete<T, F>(
        &self,
        claim: &Claim,
        effect: impl FnMut(Transaction) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, EffectError>>,
    {
        let completed = self.complete_batch(std::slice::from_ref(claim), effect);
        #[cfg(feature = "opentelemetry")]
        let completed = claim.in_trace(completed);
        completed.await
    }

    /// Like [`Self::complete`], for one effect of several messages. If any claim is stale nothing
    /// is committed, and the error names the first. An empty batch is refused.
    pub async fn complete_batch<T, F>(
        &self,
        claims: &[Claim],
        effect: impl FnMut(Transaction) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, EffectError>>,
    {
        check_batch(claims.len())?;
        if claims.is_empty() {
            let text = "the batch is empty, and without a claim nothing stops \
                its effect from being committed twice";
            return Err(Error::new(ErrorKind::BatchSize, text)
                .with_fix("skip the call when `fetch_batch` returns no claims"));
        }
        let checkpoint = (self.checkpoint.clone())
            .map(|(checkpoints, consumer)| (checkpoints.timeout(self.access.timeout), consumer));
        let mut advances = Vec::new();
        if let Some((checkpoints, consumer)) = &checkpoint {
            let mut highest = BTreeMap::new();
            for claim in claims {
                let id = highest.entry(&claim.message().event).or_insert(claim.id());
                *id = claim.id().max(*id);
            }
            for (event, id) in highest {
                advances.push(checkpoints.plan(event, consumer, higher(id)).await?);
            }
        }
        let (advances, effect) = (&advances, &Mutex::new(effect));
        let completed = attempts::run(&self.access, sleep, |handle| async move {
            self.check_claims(handle.open()?, claims).await?;
            let effect = effect.lock().await(handle.open()?);
            let output = handle.run_effect(effect).await?;

            let mut transaction = handle.open()?;
            for advance in advances {
                advance.write(transaction.session()).await?;
            }
            // The ack comes last because it locks the messages: a worker that hangs in its effect
            // must not keep them from expiring.
            let messages = transaction.collection::<Document>(self.access.name());
            let update = vec![schema::ack(), doc! { "$set": { "completed": true } }];
            let ack = messages.update_many(fenced(claims, &[INFLIGHT]), update).hint(by_id());
            if ack.session(transaction.session()).await?.matched_count != claims.len() as u64 {
                return Err(Failure::Final(Error::effect(
                    "it changed a claimed message, which only the store may do",
                )));
            }
            Ok(output)
        });
        let outcome = completed.await;
        match outcome.as_ref().err().and_then(Error::sequence_id) {
            Some(stale) => Err(self.explain_mismatch(stale, Error::stale_claim).await),
            None => outcome,
        }
    }

    /// Reads the transaction's snapshot. A claim that ends later makes the ack a write conflict.
    async fn check_claims(
        &self,
        mut transaction: Transaction,
        claims: &[Claim],
    ) -> Result<(), Failure> {
        let messages = transaction.collection::<Document>(self.access.name());
        let filter = fenced(claims, &[INFLIGHT]);
        let find = messages.find(filter).hint(by_id()).projection(doc! { "claim": 1 });
        let mut cursor =
            find.batch_size(MAX_BATCH as u32 + 1).session(transaction.session()).await?;
        let found: Vec<Document> = cursor.stream(transaction.session()).try_collect().await?;
        match stale_ids(claims, &found).first() {
            Some(&stale) => Err(Failure::Final(Error::stale_claim(stale))),
            None => Ok(()),
        }
    }
}
