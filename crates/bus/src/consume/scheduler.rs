//! Starts jobs, within the limit on handlers and one at a time for each key.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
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
    prefetch::Reservation,
    session::Session,
};
use crate::lock;

/// The jobs that wait for each ordering key. A key has an entry while one of its jobs runs.
type KeyQueues = Mutex<HashMap<Arc<str>, VecDeque<Job>>>;

/// It outlasts connections, so a key stays taken until a lost connection's handler has ended.
#[derive(Default)]
pub(super) struct Scheduler {
    key_queues: Arc<KeyQueues>,
    jobs: TaskTracker,
    aborting: CancellationToken,
}

impl Scheduler {
    /// Takes a delivery from the route's queue.
    pub(super) async fn receive(
        &self,
        session: &Arc<Session>,
        (delivery, reservation): (Delivery, Reservation),
    ) -> Option<()> {
        let tag = delivery.tag;
        let is_from_bus = session.topology.is_retry_exchange(&delivery.exchange);
        let (received, history) = session.copier.read(delivery);
        if let Some(Marker::Purged(time)) = Marker::read(&received.properties, &history)
            && is_from_bus
        {
            session.change_held(|held| held.purge(time));
            self.jobs.spawn(ack_when_purged(session.clone(), tag));
            return Some(());
        }
        // Noted here and not in the job, so that a purge that follows cannot overtake it.
        let redrive =
            history.position.map(|at| (at, lock(&session.held).on_redrive(at, is_from_bus)));
        let origin = match redrive {
            Some((_, Redrive::Duplicate)) => return session.settle(tag, Settlement::Ack).await,
            Some((position, Redrive::Expected)) => Origin::Redriven(position),
            Some((_, Redrive::Unknown)) | None => Origin::Queue,
        };
        let job = Job::new(session.clone(), (tag, Some(reservation)), received, history, origin);
        self.start(session, job).await;
        Some(())
    }

    /// Starts a job or queues it behind the running job of its key. Waiting here for a slot keeps
    /// the queue's order among the messages that start.
    pub(super) async fn start(&self, session: &Session, job: Job) {
        let key = job.serial_key();
        if let Some(key) = &key {
            match lock(&self.key_queues).entry(key.clone()) {
                Entry::Occupied(mut queue) => return queue.get_mut().push_back(job),
                Entry::Vacant(queue) => queue.insert(VecDeque::new()),
            };
        }
        // If the session ends meanwhile, the job still runs, to end at once and free its key.
        let slot = if job.is_to_be_copied() { None } else { session.slot().await };
        let queues = self.key_queues.clone();
        let work = async move {
            let waiting =
                || key.as_ref().and_then(|key| Some(lock(&queues).get(key)?.len())).unwrap_or(0);
            job.run(slot, waiting).await;
            while let Some(job) = key.as_ref().and_then(|key| next_job(&queues, key)) {
                job.run(None, waiting).await;
            }
        };
        self.jobs.spawn(self.aborting.clone().run_until_cancelled_owned(work));
    }

    /// Drops what a lost connection delivered and has not started. A key stays taken until its
    /// handler has been cancelled, so its messages wait for that when they come again.
    pub(super) fn drop_waiting(&self) {
        lock(&self.key_queues).values_mut().for_each(VecDeque::clear);
    }

    /// Waits for the running jobs, unless `interrupt` comes first.
    pub(super) async fn finish_running(&self, interrupt: impl Future) {
        self.jobs.close();
        tokio::select! {
            () = self.jobs.wait() => {}
            _ = interrupt => {}
        }
        self.jobs.reopen();
    }

    pub(super) async fn drain(&self, limit: Duration) {
        if self.jobs.close() && timeout(limit, self.jobs.wait()).await.is_err() {
            tracing::warn!(handlers = self.jobs.len(), "cancelling handlers that did not finish");
            self.aborting.cancel();
            // An attempt that is still on record when the process ends would count as a crash.
            let _ = timeout(Duration::from_secs(1), self.jobs.wait()).await;
        }
    }
}

/// The key's next job. With none, the key is free again.
fn next_job(queues: &KeyQueues, key: &str) -> Option<Job> {
    let mut queues = lock(queues);
    let next = queues.get_mut(key)?.pop_front();
    if next.is_none() {
        queues.remove(key);
    }
    next
}

/// Until the markers have left the held queue, only this message says that they no longer count.
async fn ack_when_purged(session: Arc<Session>, tag: u64) -> Option<()> {
    while lock(&session.held).is_purging() {
        session.until_ended(sleep(Duration::from_millis(100))).await?;
    }
    session.settle(tag, Settlement::Ack).await
}
