//! The embedded change feeds: one `Dispatcher` for each database that a query watches.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dispatcher_adapter_mongo_changestream::ChangeStreamSource;
use dispatcher_core::{Fault, Phase, Progress, RecordKind, Settings, Source, Start};
use dispatcher_io::Reconnect;
use dispatcher_runtime::Dispatcher;
use dispatcher_store_mongo::MongoStore;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::embedded::{EnginePublisher, EventEncoder};
use super::engine::SharedEngine;
use super::setup::Setup;

/// Each takes a change stream, and with it a connection.
pub(super) const MAX_DATABASES: usize = 100;

pub(super) struct Feeds {
    setup: Arc<Setup>,
    engine: Arc<SharedEngine>,
    running: Mutex<Running>,
}

#[derive(Default)]
struct Running {
    feeds: HashMap<String, (CancellationToken, watch::Receiver<Readiness>)>,
    tasks: JoinSet<()>,
}

/// Whether reads may go ahead; `None` while the feed starts.
type Readiness = Option<Result<(), Fault>>;

/// Where a feed begins. No query needs the past, but a checkpoint cannot be reset while the
/// instance before this one may still hold its lease.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Begin {
    AtCheckpoint,
    Now,
}

impl Feeds {
    pub(super) fn new(setup: &Arc<Setup>, engine: &Arc<SharedEngine>) -> Self {
        Self { setup: setup.clone(), engine: engine.clone(), running: Mutex::default() }
    }

    pub(super) fn start(&self, database: &str, begin: Begin) {
        let (stop, (readiness, watcher)) = (CancellationToken::new(), watch::channel(None));
        let mut running = self.running();
        while running.tasks.try_join_next().is_some() {}
        running.feeds.insert(database.into(), (stop.clone(), watcher));
        let (setup, engine) = (self.setup.clone(), self.engine.clone());
        let feed = Feed { setup, engine, database: database.into(), readiness, stop };
        running.tasks.spawn(feed.run(begin));
    }

    pub(super) fn stop(&self, database: &str) {
        if let Some((stop, _)) = self.running().feeds.remove(database) {
            stop.cancel();
            self.setup.handle.state().feeds.remove(database);
        }
    }

    pub(super) async fn stop_all(&self) {
        let Running { feeds, mut tasks } = std::mem::take(&mut *self.running());
        feeds.values().for_each(|(stop, _)| stop.cancel());
        self.setup.handle.state().feeds.clear();
        while tasks.join_next().await.is_some() {}
    }

    /// Waits until every later change to the database is sure to reach the engine.
    pub(super) async fn ready(&self, database: &str) -> Result<(), Fault> {
        let readiness = self.running().feeds.get(database).map(|(_, readiness)| readiness.clone());
        let Some(mut readiness) = readiness else { return Ok(()) };
        // A feed ends only when its last query has.
        let known = readiness.wait_for(Option::is_some).await.ok();
        known.and_then(|readiness| readiness.clone()).unwrap_or(Ok(()))
    }

    fn running(&self) -> MutexGuard<'_, Running> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Feed {
    setup: Arc<Setup>,
    engine: Arc<SharedEngine>,
    database: String,
    readiness: watch::Sender<Readiness>,
    stop: CancellationToken,
}

impl Feed {
    /// A feed that halts, as on a change too large for MongoDB to report, begins again from the present.
    async fn run(self, mut begin: Begin) {
        let mut reconnect = Reconnect::new(Duration::from_secs(30));
        let mut has_halted = false;
        while let Err(fault) = self.attempt(begin, has_halted).await {
            if *self.readiness.borrow() == Some(Ok(())) {
                reconnect.reset();
                self.readiness.send_replace(None);
            } else if begin == Begin::Now && self.readiness.send_replace(Some(Err(fault))).is_none()
            {
                self.resync();
            }
            (begin, has_halted) = (Begin::Now, true);
            if self.stop.run_until_cancelled(reconnect.wait()).await.is_none() {
                return;
            }
        }
    }

    async fn attempt(&self, begin: Begin, has_halted: bool) -> Result<(), Fault> {
        let skip = async {
            // Where this fails, the feed catches up from its checkpoint, or meets the same fault.
            if let (Begin::Now, Ok(now)) = (begin, self.source().now().await) {
                let _ = self.store().reset(Progress::Live(now)).await;
            }
        };
        self.stop.run_until_cancelled(skip).await;
        let dispatcher = self.dispatcher();
        let handle = dispatcher.handle();
        match self.setup.handle.state() {
            // Asked under the lock, so that a feed which was stopped is never listed again.
            _ if self.stop.is_cancelled() => return Ok(()),
            mut state => state.feeds.insert(self.database.clone(), handle.clone()),
        };
        let control = async {
            if self.stop.run_until_cancelled(handle.wait_for(Phase::Live)).await == Some(Ok(())) {
                self.readiness.send_replace(Some(Ok(())));
                if has_halted {
                    self.resync();
                }
            }
            self.stop.cancelled().await;
            handle.stop();
            std::future::pending().await
        };
        tokio::select! {
            result = dispatcher.run() => result,
            never = control => never,
        }
    }

    fn resync(&self) {
        self.engine.update(|engine, now| engine.resync(&self.database, now));
    }

    fn dispatcher(&self) -> Dispatcher {
        let publisher = EnginePublisher {
            database: self.database.clone(),
            engine: self.engine.clone(),
            handle: self.setup.handle.clone(),
            confirmed: Vec::new(),
        };
        let mut settings = Settings::default();
        // A query reads its first result itself.
        settings.start = Start::Now;
        settings.records = RecordKind::Changes;
        settings.lease_ttl = self.setup.lease_ttl;
        Dispatcher::new(self.source(), publisher, self.store(), EventEncoder::default())
            .name(&self.database)
            .settings(settings)
    }

    fn source(&self) -> ChangeStreamSource {
        let allowed = self.setup.policy.collections_regex(&self.database);
        let source = ChangeStreamSource::invalidations(&self.setup.mongo, &self.database, &allowed);
        let own = self.setup.registry.namespaces().into_iter();
        own.filter(|namespace| namespace.database == self.database)
            .fold(source, |source, namespace| source.exclude(&namespace.collection))
    }

    fn store(&self) -> MongoStore {
        self.setup.registry.store(&self.setup.mongo, &format!("feed:{}", self.database))
    }
}
