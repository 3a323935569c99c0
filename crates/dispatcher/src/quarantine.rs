//! Lists, publishes and drops the commits that a feed has set aside.

use std::pin::Pin;

use dispatcher_config::Target;
use dispatcher_core::{Fault, OnPoison, OnUnroutable};
use dispatcher_store_mongo::{MongoStore, Quarantined};

use crate::adapters::AnyStore;
use crate::feed::Feed;
use crate::resend::{Ending, NoStore};

const PAGE: u32 = 100;

/// What [`Feed::redrive`] did.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
#[must_use = "a redrive that was cut short says so in `error`"]
pub struct Redrive {
    /// The records that were tried, in order, each with its result.
    pub results: Vec<(Quarantined, RedriveResult)>,
    /// Why it ended before the last record, if it did.
    pub error: Option<Fault>,
}

/// What became of one record. Only a published one leaves the quarantine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RedriveResult {
    /// All of its messages reached a queue.
    Published,
    /// The commit no longer exists.
    Missing,
    /// One of its messages matched no queue.
    Unroutable,
    /// It still cannot be published.
    Failed(Fault),
}

impl Feed {
    /// Up to `limit` of the records in quarantine, oldest first.
    pub async fn quarantined(&self, limit: u32) -> Result<Vec<Quarantined>, Fault> {
        let Some(store) = self.mongo_store() else { return Ok(Vec::new()) };
        // The user of a feed that never quarantines need not be allowed that collection.
        if self.settings.on_poison != OnPoison::Quarantine
            && store.inspect().await?.quarantined == 0
        {
            return Ok(Vec::new());
        }
        store.quarantined(0, limit).await.map_err(|fault| self.named(fault))
    }

    /// Takes the record with this commit id or key out of quarantine, without publishing it.
    pub async fn drop_quarantined(&self, id: &str) -> Result<Quarantined, Fault> {
        let store = self.own_quarantine().await?;
        let record = self.find_quarantined(&store, id).await?;
        store.remove_quarantined(&record).await.map(|_| record)
    }

    /// Publishes the record with this commit id or key, or with `None` all, out of their streams'
    /// order. If `stop` completes, it ends early with that fault as its `error`.
    ///
    /// # Errors
    ///
    /// The redrive could not begin.
    pub async fn redrive(
        &self,
        id: Option<&str>,
        stop: impl Future<Output = Fault>,
    ) -> Result<Redrive, Fault> {
        let store = self.own_quarantine().await?;
        self.validate_publisher()?;
        let records = match id {
            Some(id) => vec![self.find_quarantined(&store, id).await?],
            None => every_record(&store).await?,
        };
        self.check_target(&Target::Feed).await?;
        let (mut stop, mut redrive) = (std::pin::pin!(stop), Redrive::default());
        for record in records {
            match self.redrive_one(&store, &record, stop.as_mut()).await {
                Ok(result) => redrive.results.push((record, result)),
                Err(fault) => return Ok(Redrive { error: Some(fault), ..redrive }),
            }
        }
        Ok(redrive)
    }

    async fn redrive_one(
        &self,
        store: &MongoStore,
        record: &Quarantined,
        stop: Pin<&mut impl Future<Output = Fault>>,
    ) -> Result<RedriveResult, Fault> {
        let source = self.history().documents([record.document_id.clone()]);
        if source.count().await? == 0 {
            return Ok(RedriveResult::Missing);
        }
        let mut settings = self.settings.clone();
        (settings.on_poison, settings.on_unroutable) = (OnPoison::Halt, OnUnroutable::Ignore);
        let ports = (source, NoStore, self.new_encoder(None));
        let resend = self.prepare_resend(ports, &Target::Feed, settings)?;
        match resend.run(stop, drop).await {
            (_, Ending::Interrupted(reason)) => Err(reason),
            (_, Ending::Halted(fault)) => Ok(RedriveResult::Failed(fault)),
            (counts, Ending::Finished) if counts.unroutable > 0 => Ok(RedriveResult::Unroutable),
            (_, Ending::Finished) => {
                store.remove_quarantined(record).await.map(|_| RedriveResult::Published)
            }
        }
    }

    async fn find_quarantined(&self, store: &MongoStore, id: &str) -> Result<Quarantined, Fault> {
        store.find_quarantined(id).await?.ok_or_else(|| {
            Fault::fatal(format!("the feed {:?} has no {id:?} in quarantine", self.name))
                .with_fix("take an id or a key from `dispatcherd quarantine list`")
        })
    }

    /// Records are kept by checkpoint key, and only the checkpoint says which feed that key serves.
    async fn own_quarantine(&self) -> Result<Box<MongoStore>, Fault> {
        let store = self.mongo_store().ok_or_else(|| {
            Fault::config("a feed with a checkpoint file has no quarantine").with_fix(
                "such a feed halts at a commit that it cannot publish; `dispatcherd status` \
                 shows the cause",
            )
        })?;
        match store.inspect().await?.state {
            Ok(_) => Ok(store),
            Err(refusal) => Err(self
                .named(refusal)
                .with_fix("use the config of the feed that quarantined the commits")),
        }
    }

    pub(crate) fn mongo_store(&self) -> Option<Box<MongoStore>> {
        match self.new_store() {
            AnyStore::Mongo(store) => Some(store),
            #[cfg(feature = "store-file")]
            AnyStore::File(_) => None,
        }
    }
}

async fn every_record(store: &MongoStore) -> Result<Vec<Quarantined>, Fault> {
    let mut records = Vec::new();
    loop {
        let page = store.quarantined(records.len() as u64, PAGE).await?;
        if page.is_empty() {
            return Ok(records);
        }
        records.extend(page);
    }
}
