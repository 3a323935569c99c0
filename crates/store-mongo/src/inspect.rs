//! Inspects and resets a checkpoint.

use bson::{DateTime, doc};
use dispatcher_core::{Fault, Progress, ResumeState};

use crate::MongoStore;
use crate::checkpoint::{Stored, begin_epoch, retry, write_state};
use crate::identity::NodeIdentity;
use crate::inspection::Inspection;
use crate::location::Location;
use crate::store::MAX_RACES;
use crate::transfer::{predecessor, transfer};
use crate::{fitness, quarantine_records};

impl MongoStore {
    /// Reads the checkpoint and its lease, and writes nothing.
    pub async fn inspect(&self) -> Result<Inspection, Fault> {
        fitness::verify(&self.location).await?;
        let (location, stored, is_paused) = self.current().await?;
        let (inspection, _) = self.describe(stored.as_ref(), location, false).await?;
        Ok(Inspection { is_paused: is_paused || inspection.is_paused, ..inspection })
    }

    /// Like [`inspect`](Self::inspect), with fewer calls. It does not count the quarantine, and does
    /// not find out whether the feed would accept the checkpoint.
    pub async fn summary(&self) -> Result<Inspection, Fault> {
        let (location, stored, is_paused) = self.current().await?;
        let now = stored.as_ref().map_or_else(DateTime::now, |stored| stored.now);
        let summary = Inspection::summary(stored.as_ref(), location, now);
        Ok(Inspection { is_paused: is_paused || summary.is_paused, ..summary })
    }

    /// The document that holds the feed's position, and whether the store's own document is paused.
    async fn current(&self) -> Result<(&Location, Option<Stored>, bool), Fault> {
        let stored = self.location.read().await?;
        let is_paused = stored.as_ref().is_some_and(|stored| stored.control().is_paused);
        Ok(
            match predecessor((&self.location, stored.as_ref()), self.reader.home.as_ref()).await? {
                Some((home, own)) => (home, Some(own), is_paused),
                None => (&self.location, stored, is_paused),
            },
        )
    }

    /// Replaces the checkpoint, even one that the feed refuses, and returns what it was.
    ///
    /// It fails while a lease is held, and on the checkpoint of another collection. It ends the
    /// epoch, so that no earlier owner can undo it. A paused feed stays paused.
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
            let predecessor =
                predecessor((&self.location, stored.as_ref()), self.reader.home.as_ref()).await?;
            let (location, seen) = match &predecessor {
                Some((home, own)) => (*home, Some(own)),
                None => (&self.location, stored.as_ref()),
            };
            let (old, is_other_source) = self.describe(seen, location, true).await?;
            if let (Err(refusal), true) = (&old.state, is_other_source && !force) {
                return Err(refusal.clone());
            }
            if let Some(owner) = location.owner_of(seen).await? {
                let fix = "run `dispatcherd pause`, or stop every instance that runs this feed, \
                           then run the reset again";
                let why = format!("{owner:?} holds the lease on {location}");
                return Err(Fault::fatal(why).with_fix(fix));
            }
            if let Some((home, own)) = &predecessor {
                transfer((home, own), (&self.location, stored.as_ref())).await?;
                continue;
            }
            state.version.epoch = seen.map_or(0, Stored::epoch).saturating_add(1);
            let feed = self.reader.feed.as_ref();
            let mut stages = vec![doc! { "$unset": ["dispatcherd", "feed"] }];
            stages.extend(begin_epoch(state.version.epoch, feed, bson::Bson::Null));
            stages.extend(write_state(&state)?);
            stages.push(retry());
            stages.extend(old.is_paused.then(|| doc! { "$set": { "dispatcherd.paused": true } }));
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
        location: &Location,
        is_reset: bool,
    ) -> Result<(Inspection, bool), Fault> {
        let (state, now) = match stored {
            Some(stored) => (self.reader.open(stored, location, is_reset).await?, stored.now),
            None => (Ok(None), location.server_time().await?),
        };
        let is_other_source = state.as_ref().is_err_and(|refusal| refusal.is_other_source);
        let inspection = Inspection {
            state: state.map_err(|refusal| refusal.fault),
            quarantined: quarantine_records::count(location).await?,
            ..Inspection::summary(stored, location, now)
        };
        Ok((inspection, is_other_source))
    }
}
