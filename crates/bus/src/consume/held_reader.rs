//! Reads the held queue: starts the messages that may run, and moves the others to its back.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use dispatcher_amqp_link::{self as amqp, Delivery, Link};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    acks::Settlement,
    attach,
    copy::Marker,
    held::{Position, Step},
    job::{Job, Origin},
    options::ConsumeOptions,
    prefetch::{Receiver, Reservation},
    scheduler::Scheduler,
    session::{Session, Stored},
};
use crate::{Error, lock, publish::Outbound, route::HELD};

/// Prefetched messages that cannot run go to the back this often, so that the broker's
/// `consumer_timeout` is never reached.
const ROTATION_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct HeldReader {
    session: Arc<Session>,
    deliveries: Receiver,
    /// The queue's first message, until the index is built. Without one the queue was empty.
    first: Option<Delivery>,
    /// The position of our end marker, while the index is being built.
    loading_until: Option<Position>,
    /// How many deliveries in a row have gone to the back.
    kept_in_a_row: usize,
    /// Since when the index has expected a delivery that has not come.
    expecting_since: Instant,
    /// The sequence numbers of the messages that came redelivered, which their copies do not show.
    redelivered: HashSet<u64>,
}

type Batch = Vec<(Delivery, Option<Reservation>)>;

impl HeldReader {
    pub(super) async fn open(
        session: Arc<Session>,
        link: &Link,
        consuming: &ConsumeOptions,
    ) -> Result<Self, amqp::Error> {
        let queue = session.topology.held_queue();
        let first = link.get(&queue).await?;
        let deliveries = attach::consume(link, &queue, consuming, &session.window).await?;
        let (loading_until, kept_in_a_row, expecting_since) = (None, 0, Instant::now());
        let redelivered = HashSet::new();
        Ok(Self {
            session,
            deliveries,
            first,
            loading_until,
            kept_in_a_row,
            expecting_since,
            redelivered,
        })
    }

    /// Builds the index, by reading the whole queue once.
    pub(super) async fn load(&mut self, scheduler: &Scheduler) -> Result<(), String> {
        let Some(first) = self.first.take() else { return Ok(()) };
        let session = self.session.clone();
        let unique = uuid::Uuid::new_v4().to_string();
        let end = lock(&session.held).next_position(&unique, SystemTime::now());
        self.loading_until = Some(end);
        let read_all = async {
            session.store_marker(Marker::End(end)).await?;
            self.process(scheduler, vec![(first, None)]).await?;
            while self.loading_until.is_some() {
                let batch = timeout(ROTATION_INTERVAL, self.receive()).await.ok()??;
                self.process(scheduler, batch).await?;
            }
            Some(())
        };
        read_all.await.ok_or_else(|| {
            format!("cannot read the held queue {:?} to its end", session.topology.held_queue())
        })
    }

    /// Runs until the session is over, or until the queue no longer has what the index expects.
    pub(super) async fn run(&mut self, scheduler: &Scheduler) -> Option<String> {
        let session = self.session.clone();
        let mut next_rotation = Instant::now() + ROTATION_INTERVAL;
        loop {
            let has_work = lock(&session.held).has_work();
            let next = async {
                tokio::select! {
                    biased;
                    () = sleep_until(next_rotation) => None,
                    batch = self.receive(), if has_work => Some(batch),
                    () = session.held_changed.notified() => Some(Some(Vec::new())),
                }
            };
            let batch = match session.until_ended(next).await? {
                Some(batch) => batch?,
                None => {
                    next_rotation = Instant::now() + ROTATION_INTERVAL;
                    if let Err(error) = self.check_progress() {
                        return Some(error);
                    }
                    if self.deliveries.is_empty() { Vec::new() } else { self.receive().await? }
                }
            };
            self.process(scheduler, batch).await?;
        }
    }

    /// Waits for a delivery, and takes all that have arrived. It is cancel-safe.
    async fn receive(&mut self) -> Option<Batch> {
        let mut batch = Vec::new();
        let count = self.deliveries.recv_many(&mut batch, usize::MAX).await;
        (count > 0).then(|| batch.into_iter().map(|(it, bytes)| (it, Some(bytes))).collect())
    }

    async fn process(&mut self, scheduler: &Scheduler, batch: Batch) -> Option<()> {
        let session = self.session.clone();
        let (mut jobs, mut kept) = (Vec::new(), Vec::new());
        for (delivery, reservation) in batch {
            let (tag, is_redelivered) = (delivery.tag, delivery.redelivered);
            // Most redeliveries here were only prefetched, and no handler has seen them.
            let (received, history) =
                session.copier.read(Delivery { redelivered: false, ..delivery });
            let marker = Marker::read(&received.properties, &history);
            let step = self.step(marker, history.position);
            match step {
                Step::Keep => self.kept_in_a_row += 1,
                _ => self.note_progress(),
            }
            let sequence = history.position.filter(|_| marker.is_none()).map(|it| it.sequence);
            match step {
                Step::Discard => session.settle(tag, Settlement::Ack).await?,
                Step::Keep => {
                    let copy = match marker {
                        Some(marker) => session.copier.write_marker(marker),
                        None => session.copier.write(&received, &history),
                    };
                    self.redelivered.extend(sequence.filter(|_| is_redelivered));
                    let copy = copy.map(|it| session.outbound(HELD, it, received.body));
                    kept.push((tag, copy, reservation));
                }
                Step::Run | Step::RunAsNew => {
                    let position = history.position.filter(|_| step == Step::Run);
                    let origin = position.map_or(Origin::Queue, Origin::Held);
                    let was_redelivered = sequence.is_some_and(|it| self.redelivered.remove(&it));
                    let job =
                        Job::new(session.clone(), (tag, reservation), received, history, origin);
                    jobs.push(job.may_have_run(is_redelivered || was_redelivered));
                }
            }
        }
        let move_back = async |(tag, copy, _reservation): (u64, Result<Outbound, Error>, _)| {
            (session.store(copy).await? == Stored::Confirmed).then_some(())?;
            session.settle(tag, Settlement::Ack).await
        };
        session.until_ended(join_all(kept.into_iter().map(move_back))).await?;
        // Messages near the delivery limit are copied first, since a handler may end the process.
        session.until_ended(session.republishing.wait()).await?;
        for job in jobs {
            scheduler.start(&session, job).await;
        }
        Some(())
    }

    fn step(&mut self, marker: Option<Marker>, position: Option<Position>) -> Step {
        let mut held = lock(&self.session.held);
        let (position, failed_at) = match (marker, position) {
            (Some(Marker::Failed(position, time)), _) => (position, Some(time)),
            (Some(Marker::End(end)), _) => {
                self.loading_until.take_if(|ours| *ours == end);
                return Step::Discard;
            }
            (Some(Marker::Purged(_)), _) => return Step::Discard,
            (None, Some(position)) => (position, None),
            (None, None) if self.loading_until.is_some() => return Step::Keep,
            (None, None) => return Step::RunAsNew,
        };
        if self.loading_until.is_some() {
            held.load(position, failed_at)
        } else if failed_at.is_some() {
            held.on_marker(position)
        } else {
            held.on_message(position)
        }
    }

    fn note_progress(&mut self) {
        (self.kept_in_a_row, self.expecting_since) = (0, Instant::now());
    }

    /// Reminds the operator of held keys, and notices when someone has taken their messages.
    fn check_progress(&mut self) -> Result<(), String> {
        let (queue, held) = (self.session.topology.held_queue(), lock(&self.session.held));
        let ((keys, messages), is_expecting) = (held.size(), held.is_expecting());
        drop(held);
        if keys > 0 {
            let fix = "if the earlier messages are in the failure queue, \
                redrive or purge them with `FailedMessages`";
            tracing::warn!(
                queue,
                keys,
                messages,
                fix,
                "messages are held until earlier messages with the same ordering key are done"
            );
        }
        if !is_expecting {
            self.note_progress();
        }
        let has_read_all = self.kept_in_a_row == 0 || self.kept_in_a_row > 2 * messages;
        match has_read_all && self.expecting_since.elapsed() > 2 * ROTATION_INTERVAL {
            true => Err(format!(
                "messages are missing from {queue:?}; check whether \
                 another program or a policy removes them"
            )),
            false => Ok(()),
        }
    }
}
