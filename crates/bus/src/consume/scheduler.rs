//! Starts jobs, within the limit on handlers and one at a time for each key.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::timeout;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    acks::Settlement,
    copy::Marker,
    job::Job,
    lanes::Lanes,
    session::{Delivery, Session},
};
use crate::lock;

/// It outlasts connections, so a key stays taken while a lost connection's handler still runs.
pub(super) struct Scheduler {
    lanes: Arc<Mutex<Lanes<Job>>>,
    jobs: TaskTracker,
    aborting: CancellationToken,
}

impl Scheduler {
    pub(super) fn new() -> Self {
        let lanes = Arc::new(Mutex::new(Lanes::new()));
        Self { lanes, jobs: TaskTracker::new(), aborting: CancellationToken::new() }
    }

    /// Takes a delivery from the route's queue.
    pub(super) async fn receive(&self, session: &Arc<Session>, delivery: Delivery) -> Option<()> {
        let Delivery { tag, exchange, routing_key, redelivered, properties, body } = delivery;
        let (mut received, history) =
            session.copier.read((&exchange, &routing_key), &properties, body);
        if let Some(Marker::Purged(time)) = Marker::read(&received.properties, &history)
            && exchange == session.topology.retry_exchange()
        {
            session.change_held(|held| held.purge(time));
            return session.settle(tag, Settlement::Ack).await;
        }
        received.redelivered = redelivered;
        self.start(session, Job::new(session.clone(), tag, properties, (received, history), None))
            .await
    }

    /// Starts a job or lines it up behind its key. Waiting here for a slot keeps the queue's order
    /// among the messages that start.
    pub(super) async fn start(&self, session: &Session, mut job: Job) -> Option<()> {
        let key = job.key();
        if let Some(key) = &key {
            job = lock(&self.lanes).enter(key.clone(), job)?;
        }
        // With none the session is over, and the job ends at once and frees its key.
        let slot = if job.needs_renewal() { None } else { session.slot().await };
        let lane = key.map(|key| (key, self.lanes.clone()));
        let work = async move {
            job.run(slot).await;
            while let Some(job) = lane.as_ref().and_then(|(key, lanes)| lock(lanes).next(key)) {
                job.run(None).await;
            }
        };
        self.jobs.spawn(self.aborting.clone().run_until_cancelled_owned(work));
        Some(())
    }

    /// Drops what a lost connection delivered and has not started.
    pub(super) fn drop_waiting(&self) {
        lock(&self.lanes).drop_waiting();
    }

    pub(super) async fn drain(&self, limit: Duration) {
        if self.jobs.close() && timeout(limit, self.jobs.wait()).await.is_err() {
            tracing::warn!(handlers = self.jobs.len(), "cancelling handlers that did not finish");
            self.aborting.cancel();
        }
    }
}
