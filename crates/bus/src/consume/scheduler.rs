//! Starts jobs, within the limit on handlers and one at a time for each key.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use dispatcher_amqp_link::Delivery;
use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    acks::Settlement,
    copy::Marker,
    held::Redrive,
    job::{Job, Origin},
    key_queues::KeyQueues,
    session::Session,
};
use crate::lock;

/// It outlasts connections, so a key stays taken until a lost connection's handler has ended.
pub(super) struct Scheduler {
    key_queues: Arc<Mutex<KeyQueues<Job>>>,
    jobs: TaskTracker,
    aborting: CancellationToken,
}

impl Scheduler {
    pub(super) fn new() -> Self {
        let key_queues = Arc::new(Mutex::new(KeyQueues::new()));
        Self { key_queues, jobs: TaskTracker::new(), aborting: CancellationToken::new() }
    }

    /// Takes a delivery from the route's queue.
    pub(super) async fn receive(&self, session: &Arc<Session>, delivery: Delivery) -> Option<()> {
        let Delivery { tag, exchange, routing_key, redelivered, properties, body } = delivery;
        let (mut received, history) =
            session.copier.read((&exchange, &routing_key), &properties, body);
        let is_from_bus = || exchange == session.topology.retry_exchange();
        if let Some(Marker::Purged(time)) = Marker::read(&received.properties, &history)
            && is_from_bus()
        {
            session.change_held(|held| held.purge(time));
            self.jobs.spawn(ack_when_purged(session.clone(), tag));
            return Some(());
        }
        // Noted here and not in the job, so that a purge that follows cannot overtake it.
        let redrive =
            history.position.map(|at| (at, lock(&session.held).on_redrive(at, is_from_bus())));
        let origin = match redrive {
            Some((_, Redrive::Duplicate)) => return session.settle(tag, Settlement::Ack).await,
            Some((position, Redrive::Expected)) => Origin::Redriven(position),
            Some((_, Redrive::Unknown)) | None => Origin::Queue,
        };
        received.redelivered = redelivered;
        let job = Job::new(session.clone(), tag, properties, (received, history), origin);
        self.start(session, job).await
    }

    /// Starts a job or queues it behind the running job of its key. Waiting here for a slot keeps the queue's order
    /// among the messages that start.
    pub(super) async fn start(&self, session: &Session, mut job: Job) -> Option<()> {
        let key = job.serial_key();
        if let Some(key) = &key {
            job = lock(&self.key_queues).enter(key.clone(), job)?;
        }
        // If the session ends meanwhile, the job still runs, to end at once and free its key.
        let slot = if job.is_to_be_copied() { None } else { session.slot().await };
        let key_queue = key.map(|key| (key, self.key_queues.clone()));
        let work = async move {
            let waiting =
                || key_queue.as_ref().map_or(0, |(key, key_queues)| lock(key_queues).waiting(key));
            job.run(slot, waiting).await;
            while let Some(job) =
                key_queue.as_ref().and_then(|(key, key_queues)| lock(key_queues).next(key))
            {
                job.run(None, waiting).await;
            }
        };
        self.jobs.spawn(self.aborting.clone().run_until_cancelled_owned(work));
        Some(())
    }

    /// Drops what a lost connection delivered and has not started.
    pub(super) fn drop_waiting(&self) {
        lock(&self.key_queues).drop_waiting();
    }

    pub(super) async fn drain(&self, limit: Duration) {
        if self.jobs.close() && timeout(limit, self.jobs.wait()).await.is_err() {
            tracing::warn!(handlers = self.jobs.len(), "cancelling handlers that did not finish");
            self.aborting.cancel();
        }
    }
}

/// Until the markers have left the held queue, only this message says that they are void.
async fn ack_when_purged(session: Arc<Session>, tag: u64) -> Option<()> {
    while lock(&session.held).is_purging() {
        session.until_ended(sleep(Duration::from_millis(100))).await?;
    }
    session.settle(tag, Settlement::Ack).await
}
