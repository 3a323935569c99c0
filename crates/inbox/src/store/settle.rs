//! Acking, nacking and extending claims.

use std::collections::HashSet;
use std::time::Duration;

use bson::{Bson, Document, Uuid, doc};
use futures_util::TryStreamExt;
use mongodb::Collection;
use mongodb::options::ReturnDocument;

use super::message::{Fence, fenced};
use super::schema::{self, ACKED, INFLIGHT, by_id};
use super::{Claim, MessageStore};
use crate::access::millis;
use crate::limits::check_batch;
use crate::{Error, SequenceId};

impl MessageStore {
    /// Marks the message as done. Repeating an ack that succeeded is safe.
    pub async fn ack(&self, claim: &Claim) -> Result<(), Error> {
        let mut filter = claim.filter();
        filter.insert("status", doc! { "$in": [INFLIGHT, ACKED] });
        let update = vec![schema::ack()];
        self.update_one("ack a message", claim.id(), filter, update, Error::stale_claim).await
    }

    /// Acks each claim that still holds, and returns the ids of those that do not.
    pub async fn ack_batch(&self, claims: &[Claim]) -> Result<Vec<SequenceId>, Error> {
        check_batch(claims.len())?;
        if claims.is_empty() {
            return Ok(Vec::new());
        }
        let filter = fenced(claims, &[INFLIGHT, ACKED]);
        let ack = self.access.call("ack messages", async |messages| {
            let acked = messages.update_many(filter.clone(), vec![schema::ack()]).hint(by_id());
            if acked.await?.matched_count == claims.len() as u64 {
                return Ok(Vec::new());
            }
            let find = messages.find(filter).hint(by_id()).projection(doc! { "claim": 1 });
            Ok(stale_ids(claims, &find.await?.try_collect::<Vec<_>>().await?))
        });
        ack.await
    }

    /// Counts a failed attempt, and makes the message due again at once, at its old position. At
    /// [`Self::max_attempts`] it is dead instead.
    pub async fn nack(&self, claim: &Claim) -> Result<(), Error> {
        self.nack_after(claim, Duration::ZERO).await
    }

    /// Like [`Self::nack`], but the message is not due until `delay` has passed.
    pub async fn nack_after(&self, claim: &Claim, delay: Duration) -> Result<(), Error> {
        self.check_settings()?;
        let due_at = (!delay.is_zero()).then(|| doc! { "$add": ["$$NOW", millis(delay)] }.into());
        let release = schema::release(self.max_attempts, "its last claim was nacked", due_at);
        self.update_one("nack a message", claim.id(), claim.filter(), release, Error::stale_claim)
            .await
    }

    /// Restarts the visibility timeout, and gives `claim` a new token. Earlier clones of the claim
    /// become stale.
    ///
    /// If this fails or is cancelled, the server may have the new token while `claim` has the old
    /// token. Calling it again repairs that.
    pub async fn extend(&self, claim: &mut Claim) -> Result<(), Error> {
        let token = u128::from_be_bytes(claim.fence.token.bytes()).wrapping_add(1);
        let token = Uuid::from_bytes(token.to_be_bytes());
        // A Go worker's takeover leaves the token, but makes the two times differ.
        let unchanged = doc! { "$eq": ["$inflight_at", "$extended_at"] };
        let extended = doc! { "status": INFLIGHT, "claim": token, "$expr": unchanged };
        let filter = doc! { "_id": claim.id().0, "$or": [claim.filter(), extended] };
        let update =
            doc! { "$set": { "claim": token, "inflight_at": "$$NOW", "extended_at": "$$NOW" } };
        let extend = self.access.call("extend a claim", async |messages| {
            (messages.find_one_and_update(filter, vec![update]))
                .hint(by_id())
                .projection(doc! { "inflight_at": 1 })
                .return_document(ReturnDocument::After)
                .await
        });
        match extend.await?.and_then(|stored| stored.get_datetime("inflight_at").ok().copied()) {
            Some(inflight_at) => claim.fence = Fence { token, inflight_at },
            None => return Err(self.explain_mismatch(claim.id(), Error::stale_claim).await),
        }
        Ok(())
    }

    /// The error for a write that matched nothing: `otherwise`, unless the message is not there.
    pub(super) async fn explain_mismatch(
        &self,
        id: SequenceId,
        otherwise: fn(SequenceId) -> Error,
    ) -> Error {
        let find = self.access.call("look for a message", async |messages| {
            messages.find_one(doc! { "_id": id.0 }).projection(doc! { "_id": 1 }).await
        });
        match find.await {
            Ok(Some(_)) => otherwise(id),
            Ok(None) => Error::unknown_id(id),
            Err(error) => error,
        }
    }

    /// Updates the message `id` if it matches `filter`. If not, see [`Self::explain_mismatch`].
    pub(super) async fn update_one(
        &self,
        action: &str,
        id: SequenceId,
        mut filter: Document,
        update: Vec<Document>,
        otherwise: fn(SequenceId) -> Error,
    ) -> Result<(), Error> {
        filter.insert("_id", id.0);
        let write = async |all: Collection<_>| all.update_one(filter, update).hint(by_id()).await;
        match self.access.call(action, write).await?.matched_count {
            0 => Err(self.explain_mismatch(id, otherwise).await),
            _ => Ok(()),
        }
    }
}

/// The ids of the claims that are not among `found`, whose documents need the field `claim`.
/// A claim that is given twice is stale the second time.
pub(super) fn stale_ids(claims: &[Claim], found: &[Document]) -> Vec<SequenceId> {
    let key = |found: &Document| match (found.get_object_id("_id"), found.get("claim")) {
        (Ok(id), Some(Bson::Binary(token))) => Some((id, token.to_uuid().ok()?)),
        _ => None,
    };
    let mut held: HashSet<_> = found.iter().filter_map(key).collect();
    let stale = claims.iter().filter(|claim| !held.remove(&(claim.id().0, claim.fence.token)));
    stale.map(Claim::id).collect()
}
