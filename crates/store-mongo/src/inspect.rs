//! What an operator can see of a checkpoint, and do to it.

use bson::{DateTime, doc};
use dispatcher_core::{Fault, Progress, ResumeState};

use crate::MongoStore;
use crate::checkpoint::{Stored, begin_epoch, write_state};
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
    /// The server's clock.
    pub server_time: DateTime,
    /// How many records are in quarantine; 0 for a user who may not read them.
    pub quarantined: u64,
}

impl MongoStore {
    /// Reads the checkpoint and its lease, and writes nothing.
    pub async fn inspect(&self) -> Result<Inspection, Fault> {
        self.describe(self.location.read().await?.as_ref()).await
    }

    /// Replaces the checkpoint, even one that feeds refuse, and returns what it was.
    ///
    /// It fails while a lease is held. It ends the epoch, so that no earlier owner can undo it.
    pub async fn reset(&self, progress: Progress) -> Result<Inspection, Fault> {
        let mut state = ResumeState::new(progress);
        for _ in 0..MAX_RACES {
            let stored = self.location.read().await?;
            let seen = stored.as_ref();
            let old = self.describe(seen).await?;
            if let Some(owner) = &old.owner {
                let fix = "stop every instance that runs this feed, then reset it";
                let why = format!("{owner:?} holds the lease on {}", self.location);
                return Err(Fault::fatal(why).with_fix(fix));
            }
            state.version.epoch = seen.map_or(0, Stored::epoch).saturating_add(1);
            let mut stages = vec![doc! { "$unset": "dispatcherd" }];
            stages.extend(begin_epoch(state.version.epoch, self.feed.as_ref(), bson::Bson::Null));
            stages.extend(write_state(&state)?);
            if self.location.compare_and_swap("reset the checkpoint", seen, stages).await? {
                return Ok(old);
            }
        }
        Err(Fault::transient(format!("{} keeps changing", self.location)))
    }

    async fn describe(&self, stored: Option<&Stored>) -> Result<Inspection, Fault> {
        let lease = stored.and_then(Stored::live_lease);
        Ok(Inspection {
            state: stored.map_or(Ok(None), |stored| self.state_of(stored)),
            owner: lease.map(|(owner, _)| owner.into()),
            lease_expires_at: lease.map(|(_, expiry)| expiry),
            updated_at: stored.and_then(|s| s.document.get_datetime("updatedAt").ok().copied()),
            server_time: match stored {
                Some(stored) => stored.now,
                None => self.location.server_time().await?,
            },
            quarantined: self.count_quarantined().await?,
        })
    }
}
