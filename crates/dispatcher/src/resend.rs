//! Publishes stored commits beside a feed, under the feed's rules and without its checkpoint.

use std::pin::Pin;
use std::time::Duration;

use dispatcher_config::Target;
use dispatcher_core::{
    Encoder, Fault, OnUnroutable, RecordRef, ResumeState, Settings, Start, Status, Store,
};
use dispatcher_mongo_history::HistorySource;

use crate::adapters::PublisherCheck;
use crate::feed::Feed;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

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

    /// Runs until `source` ends or `stop` completes. The status counts as `published` only the
    /// messages that reached a queue.
    pub(crate) async fn resend(
        &self,
        (source, encoder, target): (HistorySource, impl Encoder, &Target),
        mut settings: Settings,
        mut stop: Pin<&mut impl Future<Output = Fault>>,
        mut progress: impl FnMut(u64),
    ) -> Result<(Status, Ending), Fault> {
        settings.start = Start::Now;
        let holds = settings.on_unroutable == OnUnroutable::Hold;
        let dispatcher =
            self.publisher.dispatcher((&self.name, target), source, NoStore, encoder)?;
        let dispatcher = dispatcher.name(&*self.name).settings(settings);
        let handle = dispatcher.handle();
        let mut run = std::pin::pin!(dispatcher.run());
        let mut ticks = tokio::time::interval(PROGRESS_INTERVAL);
        let ending = loop {
            tokio::select! {
                result = &mut run => break result.map_or_else(Ending::Halted, |()| Ending::Finished),
                reason = &mut stop => {
                    handle.stop();
                    // The log has reported any halt on the way out.
                    let _ = run.await;
                    break Ending::Interrupted(reason);
                }
                _ = ticks.tick() => progress(handle.status().published),
            }
        };
        let mut status = handle.status();
        // A held message is counted at each attempt, and is never given up.
        if holds {
            status.unroutable = 0;
        }
        status.published -= status.unroutable.min(status.published);
        Ok((status, ending))
    }
}

/// Keeps nothing. The runtime logs and counts each poison record that is passed over.
struct NoStore;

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
