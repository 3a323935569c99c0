//! Carries requests for snapshots from a feed's store to its source.

use std::time::{Duration, Instant};

use dispatcher_core::{Entry, Fault, Gap, Position, Replay, Source, Survey};
use tracing::warn;

use crate::adapters::{AnySource, AnyStore};

const INTERVAL: Duration = Duration::from_secs(2);
const INTERVAL_AFTER_FAILURE: Duration = Duration::from_secs(30);

pub(crate) struct WithRequests {
    source: AnySource,
    /// `None` for a feed that has no snapshots.
    store: Option<AnyStore>,
    due_at: Instant,
}

impl WithRequests {
    pub(crate) fn new(source: AnySource, store: Option<AnyStore>) -> Self {
        Self { source, store, due_at: Instant::now() }
    }

    /// A failure does not hold the changes up, since the requests stay where they are.
    async fn poll_requests(&mut self) {
        let Some(store) = self.store.as_mut().filter(|_| Instant::now() >= self.due_at) else {
            return;
        };
        let requests = store.snapshot_requests().await;
        self.due_at =
            Instant::now() + if requests.is_ok() { INTERVAL } else { INTERVAL_AFTER_FAILURE };
        match requests {
            Ok(requests) => self.source.accept_snapshot_requests(&requests),
            Err(fault) => {
                warn!(fix = fault.fix(), "cannot look for requests for snapshots: {fault}")
            }
        }
    }
}

impl Source for WithRequests {
    async fn now(&mut self) -> Result<Position, Fault> {
        self.source.now().await
    }

    async fn survey(&mut self, gap: Option<&Gap>) -> Result<Survey, Fault> {
        self.source.survey(gap).await
    }

    async fn open(&mut self, from: &Position) -> Result<(), Fault> {
        self.due_at = Instant::now();
        self.source.open(from).await
    }

    async fn open_replay(&mut self, replay: &Replay) -> Result<(), Fault> {
        self.source.open_replay(replay).await
    }

    async fn read(&mut self, max_bytes: usize) -> Result<Vec<Entry>, Fault> {
        self.poll_requests().await;
        self.source.read(max_bytes).await
    }
}
