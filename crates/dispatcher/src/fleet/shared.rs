//! What the loops of a running instance share.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dispatcher_core::ClusterTime;
use dispatcher_mongo_link::WriteWatcher;
use tokio::sync::Notify;

use super::probe::Probe;
use super::slots::{Changes, Slots};
use crate::adapters::WatchMode;
use crate::feed::Feed;
use crate::feeds::Feeds;

pub(super) struct Shared {
    config: Mutex<Arc<Feeds>>,
    slots: Mutex<Slots>,
    watcher: Mutex<WriteWatcher>,
    pub(super) probe: Probe,
    /// Tells the task that starts and stops feeds to look at the slots.
    pub(super) changed: Notify,
}

impl Shared {
    pub(super) fn new(config: &Feeds) -> Self {
        let slots = Slots { is_starting: config.context.state.is_some(), ..Slots::default() };
        Self {
            config: Mutex::new(Arc::new(config.clone())),
            slots: Mutex::new(slots),
            watcher: Mutex::new(WriteWatcher::new(&config.mongo)),
            probe: Probe::default(),
            changed: Notify::new(),
        }
    }

    pub(super) fn config(&self) -> Arc<Feeds> {
        Arc::clone(&lock(&self.config))
    }

    pub(super) fn set_config(&self, config: Feeds) {
        *lock(&self.config) = Arc::new(config);
    }

    /// Notify `changed` after a change to what should run.
    pub(super) fn slots(&self) -> MutexGuard<'_, Slots> {
        lock(&self.slots)
    }

    pub(super) fn set_feeds(&self, feeds: &[Feed], is_reload: bool) -> Changes {
        let changes =
            self.slots().set_feeds(feeds, self.config().context.state.is_none(), is_reload);
        if is_reload {
            let Changes { added, removed, restarted } = changes;
            tracing::info!(added, removed, restarted, "reloaded the config");
        }
        self.changed.notify_one();
        changes
    }

    /// Lets the idle ones among `feeds` share one change stream, which begins at `from` if it is new.
    pub(super) fn watch_writes(&self, feeds: &[Feed], from: Option<ClusterTime>) {
        let streams = feeds.iter().filter(|feed| feed.keys.watch_mode == WatchMode::ChangeStream);
        let scope =
            |feed: &Feed| (feed.keys.database.clone(), feed.one_collection().map(str::to_owned));
        lock(&self.watcher).watch(&BTreeSet::from_iter(streams.map(scope)), from);
    }

    /// Ends the shared change stream, which a `Fleet` would otherwise keep open.
    pub(super) fn stop_watching(&self) {
        *lock(&self.watcher) = WriteWatcher::new(&self.config().mongo);
    }

    /// What keeps this instance from doing its work, whatever single feeds do.
    pub(super) async fn problems(&self) -> Vec<&'static str> {
        let (has_working_feed, lacks_state) = {
            let slots = self.slots();
            if slots.is_stopping {
                return vec!["it is stopping"];
            }
            (slots.has_working_feed(), slots.is_starting || slots.fault.is_some())
        };
        let mut problems = self.probe.problems(&self.config(), has_working_feed).await;
        problems.extend(lacks_state.then_some("it cannot read the central state"));
        problems
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
