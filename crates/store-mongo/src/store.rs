//! The `Store` port: the lease, and saves fenced by it.

use std::time::Duration;

use bson::{Bson, Document, doc};
use dispatcher_core::{Fault, Ownership, RecordRef, ResumeState, Store};
use dispatcher_mongo_link::MongoLink;
use uuid::Uuid;

use crate::access::Place;
use crate::checkpoint::{Feed, Stored, begin_epoch, write_state};

/// A contender that loses a race sees the winner at its next read, so a few tries are plenty.
pub(crate) const RACES: usize = 4;
const LONGEST_LEASE: Duration = Duration::from_secs(365 * 24 * 3600);

/// One feed's checkpoint document, as seen by one instance.
///
/// Only the holder of the lease can save. If the document is deleted under a running feed, as by
/// `dropDatabase`, the store writes its last known state back.
#[derive(Debug)]
pub struct MongoStore {
    pub(crate) place: Place,
    pub(crate) feed: Option<Feed>,
    owner: String,
    /// Unlike `owner`, never shared by two stores.
    instance: String,
    tenure: Option<Tenure>,
    last_epoch: i64,
    last_state: Option<ResumeState>,
}

#[derive(Clone, Copy, Debug)]
struct Tenure {
    epoch: i64,
    ttl: Duration,
}

impl MongoStore {
    /// The document `dispatcher_resume` in the collection `tw_dispatcher_state` of `database`.
    pub fn new(link: impl Into<MongoLink>, database: impl Into<String>) -> Self {
        let place = Place {
            link: link.into(),
            database: database.into(),
            collection: "tw_dispatcher_state".into(),
            key: "dispatcher_resume".into(),
        };
        Self {
            place,
            feed: None,
            owner: format!("{}:{}", host_name(), std::process::id()),
            instance: Uuid::new_v4().to_string(),
            tenure: None,
            last_epoch: 0,
            last_state: None,
        }
    }

    /// The collection that holds the document.
    #[must_use]
    pub fn collection(mut self, name: impl Into<String>) -> Self {
        self.place.collection = name.into();
        self
    }

    /// The document's `_id`. Each feed needs its own.
    #[must_use]
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.place.key = key.into();
        self
    }

    /// What the feed reads and where it publishes. A checkpoint of another feed is then refused.
    #[must_use]
    pub fn feed(mut self, collection: impl Into<String>, exchange: impl Into<String>) -> Self {
        self.feed = Some(Feed { collection: collection.into(), exchange: exchange.into() });
        self
    }

    /// The name under which this instance holds the lease; `host:pid` by default.
    #[must_use]
    pub fn owner(mut self, name: impl Into<String>) -> Self {
        self.owner = name.into();
        self
    }

    pub(crate) fn state_of(&self, stored: &Stored) -> Result<Option<ResumeState>, Fault> {
        stored.state(self.feed.as_ref()).map_err(|refusal| refusal.into_fault(&self.place))
    }

    /// Reads the document, refuses it or remembers what it says.
    async fn look(&mut self) -> Result<Option<Stored>, Fault> {
        let stored = self.place.read().await?;
        if let Some(stored) = &stored {
            self.last_state = self.state_of(stored)?.or(self.last_state.take());
            self.last_epoch = self.last_epoch.max(stored.epoch());
        }
        Ok(stored)
    }

    async fn claim(&self, tenure: Tenure, seen: Option<&Stored>) -> Result<bool, Fault> {
        let lease = doc! {
            "owner": { "$literal": &self.owner },
            "instance": &self.instance,
            "expiresAt": expiry(tenure.ttl),
        };
        let mut stages = begin_epoch(tenure.epoch, self.feed.as_ref(), lease.into());
        if let (None, Some(state)) = (seen, &self.last_state) {
            tracing::warn!("{} was deleted; writing it back", self.place);
            stages.extend(write_state(state)?);
        }
        self.place.swap("take the lease", seen, stages).await
    }

    fn while_held(&self, tenure: Tenure) -> Document {
        doc! { "dispatcherd.epoch": tenure.epoch, "dispatcherd.lease.instance": &self.instance }
    }

    fn tenure(&self) -> Result<Tenure, Fault> {
        self.tenure.ok_or_else(|| self.deposed(None))
    }

    /// After a write that matched nothing: is that because the epoch has ended?
    async fn confirm(&self, tenure: Tenure) -> Result<(), Fault> {
        match self.place.read().await? {
            Some(stored)
                if stored.epoch() == tenure.epoch && stored.instance() == Some(&self.instance) =>
            {
                Ok(())
            }
            Some(stored) => Err(self.deposed(stored.live_lease().map(|(owner, _)| owner))),
            None if self.claim(tenure, None).await? => Ok(()),
            None => Err(self.deposed(None)),
        }
    }

    fn deposed(&self, owner: Option<&str>) -> Fault {
        Fault::deposed(match owner {
            Some(owner) => format!("{owner:?} now holds the lease on {}", self.place),
            None => format!("this instance does not hold the lease on {}", self.place),
        })
    }
}

impl Store for MongoStore {
    async fn load(&mut self) -> Result<Option<ResumeState>, Fault> {
        self.look().await?;
        Ok(self.last_state.clone())
    }

    async fn save(&mut self, state: &ResumeState) -> Result<(), Fault> {
        let tenure = self.tenure()?;
        if state.version.epoch != tenure.epoch {
            return Err(self.deposed(None));
        }
        if self.last_state.as_ref().is_none_or(|last| last.version < state.version) {
            self.last_state = Some(state.clone());
        }
        let mut condition = self.while_held(tenure);
        let superseded = doc! {
            "dispatcherd.state.version.epoch": tenure.epoch,
            "dispatcherd.state.version.revision": { "$gte": state.version.revision },
        };
        condition.insert("$nor", vec![superseded]);
        // A write that matches nothing also waits for a majority, so what superseded it is durable.
        if self.place.update("save the checkpoint", condition, write_state(state)?).await? {
            return Ok(());
        }
        self.confirm(tenure).await
    }

    async fn acquire(&mut self, ttl: Duration) -> Result<Ownership, Fault> {
        for _ in 0..RACES {
            let seen = self.look().await?;
            if let Some(stored) = &seen
                && let Some((owner, _)) = stored.live_lease()
                && stored.instance() != Some(&self.instance)
            {
                return Ok(Ownership::Standby { owner: owner.into() });
            }
            let tenure = Tenure { epoch: self.last_epoch.saturating_add(1), ttl };
            // Noted first, so that `release` can end a lease whose grant was never heard.
            self.tenure = Some(tenure);
            if self.claim(tenure, seen.as_ref()).await? {
                self.last_epoch = tenure.epoch;
                return Ok(Ownership::Leased { epoch: tenure.epoch });
            }
        }
        Err(Fault::transient(format!("{} keeps changing while its lease is free", self.place)))
    }

    async fn renew(&mut self, ttl: Duration) -> Result<(), Fault> {
        let tenure = Tenure { ttl, ..self.tenure()? };
        let extend = vec![doc! { "$set": { "dispatcherd.lease.expiresAt": expiry(ttl) } }];
        if self.place.update("renew the lease", self.while_held(tenure), extend).await? {
            return Ok(());
        }
        self.confirm(tenure).await
    }

    async fn release(&mut self) -> Result<(), Fault> {
        let Some(tenure) = self.tenure else { return Ok(()) };
        let end = doc! { "$set": { "dispatcherd.lease.expiresAt": Bson::Null } };
        self.place.update("release the lease", self.while_held(tenure), end).await.map(drop)
    }

    async fn quarantine(&mut self, record: &RecordRef, reason: &str) -> Result<(), Fault> {
        self.note_quarantined(record, reason).await
    }
}

fn expiry(ttl: Duration) -> Document {
    doc! { "$add": ["$$NOW", ttl.min(LONGEST_LEASE).as_millis() as i64] }
}

fn host_name() -> String {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
    let variable = || ["HOSTNAME", "COMPUTERNAME"].iter().find_map(|name| std::env::var(name).ok());
    kernel.or_else(variable).map_or("unknown".into(), |name| name.trim().into())
}
