//! Counts, on the broker, how often a process has ended while it handled a message.
//!
//! A count is the number of ready messages in a small queue. Before an attempt, the subscription
//! puts an empty marker there and takes it without an ack. It removes the marker afterwards; if
//! the process ends first, the broker makes the marker ready again.
//!
//! A queue for each message is too slow for all that an ordinary restart redelivers. So those share
//! one marker in `<queue>.crashes`, and get queues of their own only while that one shows a crash.
//!
//! Even then only the first redeliveries of a process do, since a classic queue marks its whole
//! backlog as redelivered after a crash of the broker. A message that has ended a process goes back
//! to the front of its queue, so it is among the first of the next process.

use std::{
    collections::HashSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use amqprs::{
    BasicProperties,
    channel::{BasicAckArguments, QueueDeleteArguments},
};
use dispatcher_amqp_link::Liveness;
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use crate::{
    Error, ErrorKind, Message, Topology, lock, publish::Outbound, route::AdminLink,
    state::BrokerState,
};

/// How long one shared marker is used, which keeps it far from the broker's consumer timeout.
const PERIOD: Duration = Duration::from_secs(30);
/// A broker's alarm stops the markers, and must not stop the consumers that would clear it.
const TIME_LIMIT: Duration = Duration::from_secs(10);
/// How long messages run uncounted after an error.
const PAUSE: Duration = Duration::from_secs(30);

pub(super) struct CrashCounter {
    state: Arc<BrokerState>,
    topology: Topology,
    /// The route's own delivery limit leaves no crash to spare for the shared marker.
    counts_every_message: bool,
    connection: tokio::sync::Mutex<Connection>,
    /// How many [`Count`]s exist.
    open: AtomicUsize,
    /// The queues of attempts that have ended with the process alive.
    to_delete: Mutex<Vec<String>>,
}

/// One message's count. Dropping it says that the attempt has ended with no crash.
pub(super) struct Count {
    counter: Arc<CrashCounter>,
    queue: Option<String>,
    is_marked: bool,
    pub(super) crashes: u32,
}

struct Connection {
    link: AdminLink,
    /// When the shared count was read, and whether it showed a crash.
    period: Option<(Instant, bool)>,
    /// The tag of our shared marker, and the link that it is valid on.
    shared_marker: Option<(u64, Liveness)>,
    /// How many more redeliveries may get a queue of their own.
    own_queues_left: u32,
    /// The queues that have a marker of ours. Identical messages share a queue, and with a marker
    /// each, one crash would count as several.
    marked: HashSet<String>,
    /// A request that failed or was cancelled leaves the link unusable.
    is_in_request: bool,
    paused_until: Instant,
}

impl CrashCounter {
    /// `None` for a route whose messages never come again.
    pub(super) fn new(
        state: &Arc<BrokerState>,
        topology: Topology,
        prefetch: u16,
    ) -> Option<Arc<Self>> {
        if topology.no_ack || topology.is_private() {
            return None;
        }
        let limit = topology.queue_argument("x-delivery-limit").and_then(|limit| limit.as_u64());
        let connection = Connection {
            link: state.binder.admin_link(),
            period: None,
            shared_marker: None,
            // Due retries, or held messages, have a prefetch of their own.
            own_queues_left: 2 * u32::from(prefetch),
            marked: HashSet::new(),
            is_in_request: false,
            paused_until: Instant::now(),
        };
        Some(Arc::new(Self {
            state: state.clone(),
            topology,
            counts_every_message: limit.is_some_and(|limit| limit < 10),
            connection: connection.into(),
            open: AtomicUsize::new(0),
            to_delete: Mutex::default(),
        }))
    }

    /// Reads a redelivered message's count. `None` if the broker does not allow that now.
    pub(super) async fn read(self: &Arc<Self>, message: &Message) -> Option<Count> {
        self.request(async |connection| {
            self.open.fetch_add(1, Relaxed);
            let mut count =
                Count { counter: self.clone(), queue: None, is_marked: false, crashes: 0 };
            if self.counts_every_message
                || self.has_crashed_lately(connection).await? && connection.own_queues_left > 0
            {
                connection.own_queues_left = connection.own_queues_left.saturating_sub(1);
                let queue = self.topology.crash_queue(Some(fingerprint(message)));
                count.crashes = self.declare(connection, &queue).await?;
                count.queue = Some(queue);
            }
            Ok(count)
        })
        .await
    }

    /// Deletes the counts of the attempts that have ended, and lets an idle connection go.
    pub(super) async fn clean_up(&self) {
        self.request(async |connection| {
            if self.open.load(Relaxed) == 0 {
                self.end_period(connection).await?;
            }
            Ok(())
        })
        .await;
    }

    /// As [`Self::clean_up`], also just after an error.
    pub(super) async fn close(&self) {
        self.connection.lock().await.paused_until = Instant::now();
        self.clean_up().await;
    }

    async fn request<T>(
        &self,
        request: impl AsyncFnOnce(&mut Connection) -> Result<T, Error>,
    ) -> Option<T> {
        let connection = &mut *self.connection.lock().await;
        if Instant::now() < connection.paused_until {
            return None;
        }
        if std::mem::replace(&mut connection.is_in_request, true) {
            connection.link = self.state.binder.admin_link();
        }
        let answer = timeout(TIME_LIMIT, async {
            self.delete_ended(connection).await?;
            request(connection).await
        });
        let late = |_| {
            Err(Error::new(
                ErrorKind::Timeout,
                format!("the broker did not answer in {TIME_LIMIT:?}"),
            ))
        };
        match answer.await.unwrap_or_else(late) {
            Ok(answer) => {
                connection.is_in_request = false;
                Some(answer)
            }
            Err(error) => {
                connection.paused_until = Instant::now() + PAUSE;
                let (queue, fix) = (self.topology.crash_queue(None), error.fix());
                tracing::warn!(
                    queue,
                    %error,
                    fix,
                    "crashes are not counted for the next {PAUSE:?}; messages are still handled, \
                     but a message that crashes the process is not detected"
                );
                None
            }
        }
    }

    async fn has_crashed_lately(&self, connection: &mut Connection) -> Result<bool, Error> {
        if let Some((_, has_crashed)) = connection.period.filter(|it| it.0.elapsed() < PERIOD) {
            return Ok(has_crashed);
        }
        self.end_period(connection).await?;
        let queue = self.topology.crash_queue(None);
        let has_crashed = self.declare(connection, &queue).await? > 0;
        if !has_crashed {
            connection.shared_marker = self.mark(connection, &queue).await?;
        }
        connection.period = Some((Instant::now(), has_crashed));
        Ok(has_crashed)
    }

    async fn end_period(&self, connection: &mut Connection) -> Result<(), Error> {
        connection.period = None;
        if let Some((tag, liveness)) = connection.shared_marker.clone() {
            let tag = if liveness.failure().is_none() {
                Some(tag)
            } else {
                // The marker went back with its link, where it would pass for a crash.
                let queue = self.topology.crash_queue(None);
                self.declare(connection, &queue).await?;
                connection.link.get().await?.get(&queue).await?.map(|marker| marker.tag)
            };
            if let Some(tag) = tag {
                let ack = BasicAckArguments::new(tag, false);
                let link = connection.link.get().await?;
                link.call("ack", async move |channel| channel.basic_ack(ack).await).await?;
            }
            connection.shared_marker = None;
        }
        connection.link.close().await;
        Ok(())
    }

    /// Returns the queue's count.
    async fn declare(&self, connection: &mut Connection, queue: &str) -> Result<u32, Error> {
        self.topology.for_crash_queue(queue).declare(&mut connection.link).await?;
        Ok(connection.link.get().await?.find_queue(queue).await?)
    }

    async fn mark(
        &self,
        connection: &mut Connection,
        queue: &str,
    ) -> Result<Option<(u64, Liveness)>, Error> {
        let (exchange, properties) = (self.topology.crash_queue(None), BasicProperties::default());
        let mut marker =
            Outbound::for_route_queue(exchange, queue, Arc::default(), properties, Vec::new());
        // Another copy of the service may have handled an identical message, and deleted the queue.
        marker.message.mandatory = false;
        self.state.publish(marker).await?;
        let link = connection.link.get().await?;
        Ok(link.get(queue).await?.map(|marker| (marker.tag, link.liveness().clone())))
    }

    async fn delete_ended(&self, connection: &mut Connection) -> Result<(), Error> {
        while let Some(queue) = { lock(&self.to_delete).first().cloned() } {
            let (action, delete) = (format!("delete {queue:?}"), QueueDeleteArguments::new(&queue));
            let link = connection.link.get().await?;
            link.call(action, async move |channel| channel.queue_delete(delete).await).await?;
            connection.marked.remove(&queue);
            lock(&self.to_delete).remove(0);
        }
        Ok(())
    }
}

impl Count {
    /// From now on, an end of the process counts against the message.
    pub(super) async fn begin_attempt(&mut self) {
        let Some(queue) = &self.queue else { return };
        self.is_marked = true;
        let counter = &self.counter;
        let mark = async |connection: &mut Connection| {
            if connection.marked.insert(queue.clone()) {
                counter.declare(connection, queue).await?;
                counter.mark(connection, queue).await?;
            }
            Ok(())
        };
        counter.request(mark).await;
    }

    /// Deletes the count before another handler can end the process.
    pub(super) async fn end_attempt(self) {
        let counter = self.is_marked.then(|| self.counter.clone());
        drop(self);
        if let Some(counter) = counter {
            counter.request(async |_| Ok(())).await;
        }
    }

    /// Has the count deleted once this is dropped, so that a redrive starts from none.
    pub(super) fn expire(&mut self) {
        self.is_marked = true;
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        lock(&self.counter.to_delete).extend(self.queue.take().filter(|_| self.is_marked));
        self.counter.open.fetch_sub(1, Relaxed);
    }
}

/// The same for every delivery and every copy of a message, which need not have an id.
fn fingerprint(message: &Message) -> u64 {
    let parts = [message.id().unwrap_or_default(), message.routing_key()].map(str::as_bytes);
    let parts = parts.into_iter().chain([message.body()]);
    parts.fold(Uuid::NAMESPACE_OID, |hash, part| Uuid::new_v5(&hash, part)).as_u64_pair().0
}
