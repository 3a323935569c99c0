//! Pauses, retries, handovers and reports, which are kept in the checkpoint's document.

use std::time::Duration;

use bson::{Document, doc};
use dispatcher_core::{Control, Fault, Report};

use crate::checkpoint::{FORMAT, Stored, expiry, owner_name, retry};
use crate::store::MAX_RACES;
use crate::{MongoStore, fitness};

/// An owner notices a request within 2 s, and waits up to 4 s for its confirms.
const HANDOVER_TIME: Duration = Duration::from_secs(10);

impl MongoStore {
    /// What operators have asked of the feed.
    pub async fn control(&self) -> Result<Control, Fault> {
        Ok(self.location.read().await?.as_ref().map(Stored::control).unwrap_or_default())
    }

    /// Keeps every instance from taking the lease. The owner stops once it has read the
    /// [`control`](Self::control).
    pub async fn pause(&self) -> Result<(), Fault> {
        self.command("pause the feed", vec![doc! { "$set": { "dispatcherd.paused": true } }]).await
    }

    /// Ends a pause, and does what [`retry`](Self::retry) does.
    pub async fn resume(&self) -> Result<(), Fault> {
        self.command(
            "resume the feed",
            vec![doc! { "$set": { "dispatcherd.paused": false } }, retry()],
        )
        .await
    }

    /// Asks each instance on which the feed has halted to start it again.
    pub async fn retry(&self) -> Result<(), Fault> {
        self.command("retry the feed", vec![retry()]).await
    }

    /// Asks `owner` to stop the feed cleanly, and reserves the next lease for this process for 10 s.
    /// It does nothing if the feed has another owner, or is reserved already.
    pub async fn request_handover(&self, owner: &str) -> Result<(), Fault> {
        let unreserved = doc! {
            "dispatcherd.lease.owner": owner,
            "$expr": { "$lte": ["$dispatcherd.handover.until", "$$NOW"] },
        };
        let handover = doc! { "to": { "$literal": owner_name() }, "until": expiry(HANDOVER_TIME) };
        let change = vec![doc! { "$set": { "dispatcherd.handover": handover } }];
        self.location.update("ask for the lease", unreserved, change).await.map(drop)
    }

    /// Stores how the feed is doing, if this process took the lease last.
    pub async fn report(&self, report: &Report) -> Result<(), Fault> {
        let report = bson::serialize_to_bson(report)
            .map_err(|error| Fault::fatal(format!("cannot encode the report: {error}")))?;
        let owned = doc! { "dispatcherd.lease.owner": owner_name() };
        let change = doc! { "$set": { "dispatcherd.report": report } };
        self.location.update("report on the feed", owned, change).await.map(drop)
    }

    async fn command(&self, verb: &str, mut stages: Vec<Document>) -> Result<(), Fault> {
        self.location.link.require_mongodb().await?;
        fitness::verify(&self.location).await?;
        // A release that knows no pause refuses this format.
        stages.push(doc! { "$set": { "dispatcherd.format": FORMAT } });
        for _ in 0..MAX_RACES {
            let Some(stored) = self.location.read().await? else {
                match self.location.compare_and_swap(verb, None, stages.clone()).await? {
                    true => return Ok(()),
                    false => continue,
                }
            };
            // It may be another feed's, or no checkpoint at all.
            let state = self.reader.open(&stored, &self.location, false).await?;
            state.map_err(|refusal| refusal.fault)?;
            if self.location.update(verb, doc! {}, stages.clone()).await? {
                return Ok(());
            }
        }
        Err(Fault::transient(format!("{} keeps changing", self.location))
            .with_fix("run the command again"))
    }
}
