//! The `Store` port: the lease, and saves fenced by it.

use std::time::Duration;

use bson::{DateTime, Document, doc};
use dispatcher_core::{Fault, Halt, Ownership, RecordRef, ResumeState, Store, Version};
use dispatcher_mongo_link::MongoLink;
use uuid::Uuid;

use crate::adoption::Reader;
use crate::checkpoint::{
    Stored, begin_epoch, end_lease, expiry, owner_name, write_identity, write_state,
};
use crate::fitness;
use crate::identity::{Feed, NodeIdentity};
use crate::instance::Instance;
use crate::location::Location;
use crate::transfer::{predecessor, transfer};

/// A contender that loses a race sees the winner at its next read, so a few tries are plenty.
pub(crate) const MAX_RACES: usize = 4;

/// One feed's checkpoint document, as seen by one instance.
///
/// Only the holder of the lease can save. If the document is deleted under a running feed, as by
/// `dropDatabase`, the store writes its last known state back. If the document goes back to an
/// earlier state, as when the server is restored from a backup, the lease has ended.
#[derive(Debug)]
pub struct MongoStore {
    pub(crate) location: Location,
    pub(crate) reader: Reader,
    owner: String,
    /// Unlike `owner`, never shared by two stores of one checkpoint.
    instance: String,
    /// The instance whose lease stands for this feed's.
    pub(crate) shared: Option<Instance>,
    held: Option<HeldLease>,
    is_verified: bool,
    last_epoch: i64,
    last_state: Option<ResumeState>,
    /// The newest save that a majority has acknowledged.
    durable: Option<Version>,
    last_identity: Option<NodeIdentity>,
}

#[derive(Clone, Copy, Debug)]
struct HeldLease {
    epoch: i64,
    ttl: Duration,
}

impl MongoStore {
    /// The document `dispatcher_resume` in the collection `tw_dispatcher_state` of `database`.
    pub fn new(link: impl Into<MongoLink>, database: impl Into<String>) -> Self {
        let location = Location {
            link: link.into(),
            database: database.into(),
            collection: "tw_dispatcher_state".into(),
            key: "dispatcher_resume".into(),
        };
        Self {
            location,
            reader: Reader::default(),
            owner: owner_name(),
            shared: None,
            instance: Uuid::new_v4().to_string(),
            held: None,
            is_verified: false,
            last_epoch: 0,
            last_state: None,
            durable: None,
            last_identity: None,
        }
    }

    /// The collection that holds the document.
    #[must_use]
    pub fn collection(mut self, name: impl Into<String>) -> Self {
        self.location.collection = name.into();
        self
    }

    /// The document's `_id`. Each feed needs its own.
    #[must_use]
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.location.key = key.into();
        self
    }

    /// What the feed reads and where it publishes. A checkpoint of another feed is then refused.
    #[must_use]
    pub fn feed(mut self, collection: impl Into<String>, exchange: impl Into<String>) -> Self {
        self.reader.feed = Some(Feed { collection: collection.into(), exchange: exchange.into() });
        self
    }

    /// The name under which this instance holds the lease; `host:pid` by default.
    #[must_use]
    pub fn owner(mut self, name: impl Into<String>) -> Self {
        self.owner = name.into();
        self
    }

    /// The update stage that lets the Node tool take the document over, if it could run this feed.
    pub(crate) fn identity_stage(&self, stored: Option<&NodeIdentity>) -> Option<Document> {
        let home = self.reader.home.as_ref().unwrap_or(&self.location);
        Some(write_identity(&self.reader.node_identity(&home.database, stored)?))
    }

    /// Moves the checkpoint to the central state, unless an instance without that state holds its lease.
    async fn take_over(&self) -> Result<Option<Ownership>, Fault> {
        for _ in 0..MAX_RACES {
            let central = self.location.read().await?;
            if central.as_ref().is_some_and(|central| central.control().is_paused) {
                return Ok(Some(Ownership::Paused));
            }
            let Some((home, own)) =
                predecessor((&self.location, central.as_ref()), self.reader.home.as_ref()).await?
            else {
                return Ok(None);
            };
            self.reader.open(&own, home, false).await?.map_err(|refusal| refusal.fault)?;
            if let Some(owner) = home.owner_of(Some(&own)).await? {
                return Ok(Some(Ownership::Standby { owner }));
            }
            if transfer((home, &own), (&self.location, central.as_ref())).await? {
                return Ok(None);
            }
        }
        Err(Fault::transient(format!("{} keeps changing while it is taken over", self.location)))
    }

    /// Reads the document, and remembers its state and epoch unless it is refused.
    async fn refresh(&mut self) -> Result<Option<Stored>, Fault> {
        let stored = self.location.read().await?;
        if let Some(stored) = &stored {
            let state = self.reader.open(stored, &self.location, false).await?;
            self.last_state = state.map_err(|refusal| refusal.fault)?.or(self.last_state.take());
            self.last_identity = NodeIdentity::read(&stored.document).and_then(Result::ok);
            self.last_epoch = self.last_epoch.max(stored.epoch());
        }
        Ok(stored)
    }

    async fn claim(&self, held: HeldLease, seen: Option<&Stored>) -> Result<bool, Fault> {
        let mut lease = doc! { "owner": { "$literal": &self.owner }, "instance": &self.instance };
        match self.shared {
            Some(_) => lease.insert("shared", true),
            None => lease.insert("expiresAt", expiry(held.ttl)),
        };
        let mut stages = begin_epoch(held.epoch, self.reader.feed.as_ref(), lease.into());
        if seen.is_none() {
            stages.extend(self.identity_stage(self.last_identity.as_ref()));
        }
        if let (None, Some(state)) = (seen, &self.last_state) {
            tracing::warn!("{} was deleted; writing it back", self.location);
            stages.extend(write_state(state)?);
        }
        self.location.compare_and_swap("take the lease", seen, stages).await
    }

    fn while_held(&self, held: HeldLease) -> Document {
        let mut condition =
            doc! { "dispatcherd.epoch": held.epoch, "dispatcherd.lease.instance": &self.instance };
        if let Some(durable) = self.durable_in(held) {
            condition.insert("dispatcherd.state.version.epoch", durable.epoch);
            let revision = doc! { "$gte": durable.revision };
            condition.insert("dispatcherd.state.version.revision", revision);
        }
        condition
    }

    fn durable_in(&self, held: HeldLease) -> Option<Version> {
        self.durable.filter(|version| version.epoch == held.epoch)
    }

    fn held(&self) -> Result<HeldLease, Fault> {
        self.held.ok_or_else(|| self.deposed(None))
    }

    /// Finds out whether a write matched nothing because the epoch has ended. `saved` is the version
    /// that the document must have reached for the write to count as done.
    async fn check_still_held(&self, held: HeldLease, saved: Option<Version>) -> Result<(), Fault> {
        match self.location.read().await? {
            Some(stored)
                if stored.epoch() == held.epoch && stored.instance() == Some(&self.instance) =>
            {
                let version = stored.state().ok().flatten().map(|state| state.version);
                if version < self.durable_in(held) {
                    Err(Fault::deposed(format!(
                        "{} has gone back to an earlier state, as after a restore from a backup; \
                         the feed loads it again",
                        self.location
                    )))
                } else if version < saved {
                    Err(Fault::transient(format!(
                        "{} does not hold the state that was just saved",
                        self.location
                    )))
                } else {
                    Ok(())
                }
            }
            Some(stored) => Err(self.deposed(stored.live_lease().map(|(owner, _)| owner))),
            None if self.claim(held, None).await? => Ok(()),
            None => Err(self.deposed(None)),
        }
    }

    fn deposed(&self, owner: Option<&str>) -> Fault {
        Fault::deposed(match owner {
            Some(owner) => format!("{owner:?} now holds the lease on {}", self.location),
            None => format!("this instance does not hold the lease on {}", self.location),
        })
    }
}

impl Store for MongoStore {
    async fn load(&mut self) -> Result<Option<ResumeState>, Fault> {
        self.refresh().await?;
        Ok(self.last_state.clone())
    }

    async fn save(&mut self, state: &ResumeState) -> Result<(), Fault> {
        let held = self.held()?;
        if state.version.epoch != held.epoch {
            return Err(self.deposed(None));
        }
        if self.last_state.as_ref().is_none_or(|last| last.version < state.version) {
            self.last_state = Some(state.clone());
        }
        let mut condition = self.while_held(held);
        let superseded = doc! {
            "dispatcherd.state.version.epoch": held.epoch,
            "dispatcherd.state.version.revision": { "$gte": state.version.revision },
        };
        condition.insert("$nor", vec![superseded]);
        let mut stages = write_state(state)?;
        stages.extend(self.identity_stage(self.last_identity.as_ref()));
        // A write that matches nothing also waits for a majority, so what superseded it is durable.
        if !self.location.update("save the checkpoint", condition, stages).await? {
            self.check_still_held(held, Some(state.version)).await?;
        }
        self.durable = self.durable.max(Some(state.version));
        Ok(())
    }

    async fn acquire(&mut self, ttl: Duration) -> Result<Ownership, Fault> {
        if !self.is_verified {
            // The lease comes before the source opens, and nothing may be written to a wrong server.
            let Location { link, database, .. } = &self.location;
            link.require_mongodb().await?;
            link.require_database(database).await?;
            fitness::verify(&self.location).await?;
            self.is_verified = true;
        }
        if let Some(instance) = &self.shared {
            self.instance = instance.held_for(ttl).await?;
        }
        if self.reader.home.is_some()
            && let Some(refusal) = Box::pin(self.take_over()).await?
        {
            return Ok(refusal);
        }
        for _ in 0..MAX_RACES {
            let seen = self.refresh().await?;
            if let Some(stored) = &seen {
                if stored.control().is_paused {
                    return Ok(Ownership::Paused);
                } else if stored.moved_to().is_some() {
                    break;
                } else if stored.instance() != Some(&self.instance)
                    && let Some(owner) = self.location.owner_of(Some(stored)).await?
                {
                    return Ok(Ownership::Standby { owner });
                } else if let Some(owner) = stored.successor().filter(|it| *it != self.owner) {
                    return Ok(Ownership::Standby { owner: owner.to_owned() });
                }
            }
            let held = HeldLease { epoch: self.last_epoch.saturating_add(1), ttl };
            // Set first, so that `release` can end a lease that was granted with no reply.
            self.held = Some(held);
            if self.claim(held, seen.as_ref()).await? {
                self.last_epoch = held.epoch;
                return Ok(Ownership::Leased { epoch: held.epoch });
            }
        }
        Err(Fault::transient(format!("{} keeps changing while its lease is free", self.location)))
    }

    async fn renew(&mut self, ttl: Duration) -> Result<(), Fault> {
        let held = HeldLease { ttl, ..self.held()? };
        if let Some(instance) = &self.shared {
            let is_held = instance.held_for(ttl).await? == self.instance;
            return if is_held { Ok(()) } else { Err(self.deposed(None)) };
        }
        let extend = vec![doc! { "$set": { "dispatcherd.lease.expiresAt": expiry(ttl) } }];
        if self.location.update("renew the lease", self.while_held(held), extend).await? {
            return Ok(());
        }
        self.check_still_held(held, None).await
    }

    async fn release(&mut self) -> Result<(), Fault> {
        let Some(held) = self.held else { return Ok(()) };
        self.location
            .update("release the lease", self.while_held(held), end_lease())
            .await
            .map(drop)
    }

    async fn record_halt(&mut self, fault: &Fault) -> Result<(), Fault> {
        let Halt { reason, fix, at, .. } = Halt::new(fault, DateTime::now());
        let halt =
            doc! { "$set": { "dispatcherd.halt": { "reason": reason, "fix": fix, "at": at } } };
        self.location.update("record the halt", self.while_held(self.held()?), halt).await.map(drop)
    }

    async fn quarantine(&mut self, record: &RecordRef, reason: &str) -> Result<(), Fault> {
        self.add_quarantined(record, reason).await
    }
}
