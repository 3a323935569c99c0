//! Publishes stored commits beside a feed, under the feed's rules and without its checkpoint.

use std::pin::Pin;
use std::time::Duration;

use dispatcher_config::Target;
use dispatcher_core::{
    Encoder, Fault, OnUnroutable, RecordRef, ResumeState, Settings, Source, Start, Status, Store,
};
use dispatcher_mongo_history::HistorySource;
use dispatcher_runtime::{Dispatcher, Handle};
use serde::{Deserialize, Serialize};

use crate::adapters::PublisherCheck;
use crate::feed::Feed;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// A dispatcher that is ready to send what its source gives.
pub(crate) struct Resend {
    dispatcher: Dispatcher,
    pub(crate) counter: Counter,
}

/// Reads the [`Counts`] of a [`Resend`] while it runs.
#[derive(Clone)]
pub(crate) struct Counter {
    handle: Handle,
    holds: bool,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Counts {
    /// Messages that reached a queue.
    pub(crate) published: u64,
    /// Messages that matched no queue, and were dropped.
    pub(crate) unroutable: u64,
    /// Poison records that were passed over.
    pub(crate) poison: u64,
}

pub(crate) enum Ending {
    Finished,
    Halted(Fault),
    /// The caller's `stop` completed, with this reason.
    Interrupted(Fault),
}

impl Feed {
    pub(crate) fn history(&self) -> HistorySource {
        let (link, database, collection) =
            (&self.mongo, &self.keys.database, &self.keys.collection);
        match &self.outbox {
            Some(fields) => HistorySource::outbox(link, database, collection, fields.clone()),
            None => HistorySource::new(link, database, collection),
        }
    }

    /// A feed would wait for its broker for ever, and an operator should be told instead.
    pub(crate) async fn check_target(&self, target: &Target) -> Result<(), Fault> {
        let checked = self.check_publisher(target, PublisherCheck::Target).await;
        checked.map(drop).map_err(|fault| self.named(fault))
    }

    pub(crate) fn prepare_resend(
        &self,
        (source, store, encoder): (impl Source, impl Store, impl Encoder),
        target: &Target,
        mut settings: Settings,
    ) -> Result<Resend, Fault> {
        settings.start = Start::Now;
        let holds = settings.on_unroutable == OnUnroutable::Hold;
        let publisher = self.publisher.for_resending(target);
        let dispatcher = publisher.dispatcher((&self.name, target), source, store, encoder)?;
        let dispatcher = dispatcher.name(&*self.name).settings(settings);
        Ok(Resend { counter: Counter { handle: dispatcher.handle(), holds }, dispatcher })
    }
}

impl Resend {
    /// Runs until the source ends or `stop` completes.
    pub(crate) async fn run(
        self,
        mut stop: Pin<&mut impl Future<Output = Fault>>,
        mut progress: impl FnMut(u64),
    ) -> (Counts, Ending) {
        let Self { dispatcher, counter } = self;
        let mut run = std::pin::pin!(dispatcher.run());
        let mut ticks = tokio::time::interval(PROGRESS_INTERVAL);
        let ending = loop {
            tokio::select! {
                result = &mut run => break result.map_or_else(Ending::Halted, |()| Ending::Finished),
                reason = &mut stop => {
                    counter.handle.stop();
                    // The log has reported any halt on the way out.
                    let _ = run.await;
                    break Ending::Interrupted(reason);
                }
                _ = ticks.tick() => progress(counter.handle.status().published),
            }
        };
        (counter.read(), ending)
    }
}

impl Counter {
    pub(crate) fn read(&self) -> Counts {
        let Status { published, unroutable, quarantined: poison, .. } = self.handle.status();
        // A held message is counted at each attempt, and is never given up.
        let unroutable = if self.holds { 0 } else { unroutable };
        Counts { published: published.saturating_sub(unroutable), unroutable, poison }
    }
}

impl Counts {
    pub(crate) fn plus(self, other: Self) -> Self {
        Self {
            published: self.published.saturating_add(other.published),
            unroutable: self.unroutable.saturating_add(other.unroutable),
            poison: self.poison.saturating_add(other.poison),
        }
    }
}

/// Keeps nothing. The runtime logs and counts each poison record that is passed over.
pub(crate) struct NoStore;

impl Store for NoStore {
    async fn load(&mut self) -> Result<Option<ResumeState>, Fault> {
        Ok(None)
    }

    async fn save(&mut self, _: &ResumeState) -> Result<(), Fault> {
        Ok(())
    }

    async fn quarantine(&mut self, _: &RecordRef, _: &str) -> Result<(), Fault> {
        Ok(())
    }
}
