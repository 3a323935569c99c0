//! What an operator can see of a checkpoint, and do to it.

use bson::{DateTime, doc};
use dispatcher_core::{Fault, Halt, Progress, ResumeState};

use crate::MongoStore;
use crate::checkpoint::{Stored, begin_epoch, write_state};
use crate::fitness;
use crate::identity::NodeIdentity;
use crate::store::MAX_RACES;

/// A checkpoint at one moment.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Inspection {
    /// What a feed would load, or why it would refuse the document.
    pub state: Result<Option<ResumeState>, Fault>,
    /// Who holds a lease that has not ended.
    pub owner: Option<String>,
    /// When that lease ends unless it is renewed, by the server's clock.
    pub lease_expires_at: Option<DateTime>,
    /// When the position was last saved.
    pub updated_at: Option<DateTime>,
    /// Why the feed halted, unless it has started again since.
    pub halt: Option<Halt>,
    /// The server's clock.
    pub server_time: DateTime,
    /// How many records are in quarantine; 0 for a user who may not read them.
    pub quarantined: u64,
}

impl MongoStore {
    /// Reads the checkpoint and its lease, and writes nothing.
    pub async fn inspect(&self) -> Result<Inspection, Fault> {
        fitness::verify(&self.location).await?;
        Ok(self.describe(self.location.read().await?.as_ref(), false).await?.0)
    }

    /// Replaces the checkpoint, even one that the feed refuses, and returns what it was.
    ///
    /// It fails while a lease is held, and on the checkpoint of another collection. It ends the
    /// epoch, so that no earlier owner can undo it.
    pub async fn reset(&self, progress: Progress) -> Result<Inspection, Fault> {
        self.replace(progress, false).await
    }

    /// Like [`reset`](Self::reset), but it also replaces the checkpoint of another collection.
    pub async fn force_reset(&self, progress: Progress) -> Result<Inspection, Fault> {
        self.replace(progress, true).await
    }

    async fn replace(&self, progress: Progress, force: bool) -> Result<Inspection, Fault> {
        fitness::verify(&self.location).await?;
        let mut state = ResumeState::new(progress);
        for _ in 0..MAX_RACES {
            let stored = self.location.read().await?;
            let seen = stored.as_ref();
            let (old, is_other_source) = self.describe(seen, true).await?;
            if let (Err(refusal), true) = (&old.state, is_other_source && !force) {
                return Err(refusal.clone());
            }
            if let Some(owner) = &old.owner {
                let fix = "stop every instance that runs this feed, then run the reset again";
                let why = format!("{owner:?} holds the lease on {}", self.location);
                return Err(Fault::fatal(why).with_fix(fix));
            }
            state.version.epoch = seen.map_or(0, Stored::epoch).saturating_add(1);
            let feed = self.reader.feed.as_ref();
            let mut stages = vec![doc! { "$unset": ["dispatcherd", "feed"] }];
            stages.extend(begin_epoch(state.version.epoch, feed, bson::Bson::Null));
            stages.extend(write_state(&state)?);
            let identity = seen.and_then(|seen| NodeIdentity::read(&seen.document)?.ok());
            stages.extend(self.identity_stage(identity.as_ref().filter(|_| !is_other_source)));
            if self.location.compare_and_swap("reset the checkpoint", seen, stages).await? {
                return Ok(old);
            }
        }
        Err(Fault::transient(format!("{} keeps changing", self.location))
            .with_fix("stop every program that writes this checkpoint, then run the reset again"))
    }

    /// It also says whether the checkpoint is the position in another source.
    async fn describe(
        &self,
        stored: Option<&Stored>,
        is_reset: bool,
    ) -> Result<(Inspection, bool), Fault> {
        let (state, server_time) = match stored {
            Some(stored) => (self.reader.open(stored, &self.location, is_reset).await?, stored.now),
            None => (Ok(None), self.location.server_time().await?),
        };
        let is_other_source = state.as_ref().is_err_and(|refusal| refusal.is_other_source);
        let lease = stored.and_then(Stored::live_lease);
        let saved = stored.filter(|_| !matches!(state, Ok(None)));
        let inspection = Inspection {
            state: state.map_err(|refusal| refusal.fault),
            owner: lease.map(|(owner, _)| owner.into()),
            lease_expires_at: lease.map(|(_, expiry)| expiry),
            updated_at: saved.and_then(|s| s.document.get_datetime("updatedAt").ok().copied()),
            halt: stored.and_then(Stored::halt),
            server_time,
            quarantined: self.count_quarantined().await?,
        };
        Ok((inspection, is_other_source))
    }
}
