//! The line of messages that wait for the publishing connection.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, OnceLock, atomic::AtomicBool},
};

use amqprs::BasicProperties;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, oneshot},
    time::Instant,
};

use crate::{Error, ErrorKind, Topology, lock, properties::without_user_id};

/// A call takes its place when it is first polled, which a channel or a semaphore would not
/// promise, and leaves when it is dropped. So the line holds only what callers hold anyway.
#[derive(Default)]
pub(crate) struct Outbox {
    line: Mutex<Line>,
    joined: Notify,
}

#[derive(Default)]
struct Line {
    waiting: BTreeMap<u64, Arc<Request>>,
    places: u64,
    outage: Option<Error>,
    /// A login that the broker did not accept as the `user_id` of a copy.
    refused_user_id: Option<String>,
}

/// A message that is ready for the wire.
#[derive(Clone)]
pub(crate) struct Parcel {
    pub(crate) exchange: String,
    pub(crate) routing_key: String,
    pub(crate) mandatory: bool,
    pub(crate) properties: BasicProperties,
    pub(crate) body: Vec<u8>,
    /// Declared before the first message to this exchange on each connection.
    pub(crate) topology: Arc<Topology>,
    /// Whether `topology` holds the message's queue, so that declaring it again cures a return.
    pub(crate) has_queue: bool,
}

impl Parcel {
    /// A message for the one queue that `key` leads to from a route's retry exchange.
    pub(crate) fn for_route_queue(
        exchange: String,
        key: &str,
        topology: Arc<Topology>,
        properties: BasicProperties,
        body: Vec<u8>,
    ) -> Self {
        let routing_key = key.to_owned();
        Self { exchange, routing_key, mandatory: true, properties, body, topology, has_queue: true }
    }
}

pub(super) struct Request {
    pub(super) parcel: Parcel,
    /// Its topology must have been declared since then.
    pub(super) declared_after: Option<Instant>,
    /// It was in flight when the broker closed the channel over some message.
    pub(super) suspect: AtomicBool,
    /// Held here, so that a message whose caller has given up counts until the broker answers.
    pub(super) shares: OnceLock<OwnedSemaphorePermit>,
    reply: Mutex<Option<oneshot::Sender<Result<(), Error>>>>,
}

struct Place<'a>(&'a Outbox, u64);

impl Outbox {
    /// Why there is no connection.
    pub(crate) fn outage(&self) -> Option<Error> {
        lock(&self.line).outage.clone()
    }

    /// Waits for the broker's answer, through any number of connections.
    pub(crate) async fn send(&self, parcel: Parcel) -> Result<(), Error> {
        let repairable = parcel.has_queue.then(|| Box::new(parcel.clone()));
        match (self.submit(parcel, None).await, repairable) {
            (Err(error), Some(parcel)) if error.kind() == ErrorKind::Unroutable => {
                self.submit(*parcel, Some(Instant::now())).await
            }
            (answer, _) => answer,
        }
    }

    /// Sends a copy, without its `user_id` if the broker knows this connection by another name, as
    /// it does after a change of login or with a token.
    pub(crate) async fn send_copy(&self, parcel: Parcel) -> Result<(), Error> {
        let Some(user_id) = parcel.properties.user_id() else { return self.send(parcel).await };
        if lock(&self.line).refused_user_id.as_ref() != Some(user_id) {
            match self.send(parcel.clone()).await {
                Err(error) if error.to_string().contains("PRECONDITION_FAILED - user_id") => {
                    lock(&self.line).refused_user_id = Some(user_id.clone());
                }
                answer => return answer,
            }
        }
        self.send(Parcel { properties: without_user_id(&parcel.properties)?, ..parcel }).await
    }

    /// The oldest request. It is cancel-safe.
    pub(super) async fn next(&self) -> Arc<Request> {
        loop {
            if let Some((_, request)) = lock(&self.line).waiting.pop_first() {
                return request;
            }
            self.joined.notified().await;
        }
    }

    pub(super) fn set_outage(&self, outage: Option<Error>) {
        lock(&self.line).outage = outage;
    }

    /// Fails every call that waits, and every later one.
    pub(super) fn close(&self) {
        let mut line = lock(&self.line);
        line.outage = Some(Error::closed());
        line.waiting.clear();
    }

    fn submit(
        &self,
        parcel: Parcel,
        declared_after: Option<Instant>,
    ) -> impl Future<Output = Result<(), Error>> {
        let (reply, answer) = oneshot::channel();
        let (suspect, shares, reply) = (false.into(), OnceLock::new(), Mutex::new(Some(reply)));
        let place = self.join(Arc::new(Request { parcel, declared_after, suspect, shares, reply }));
        async move {
            let _place = place;
            // Out of budget, every confirmed call of a joined batch would be polled in vain.
            tokio::task::unconstrained(answer).await.unwrap_or_else(|_| Err(Error::closed()))
        }
    }

    fn join(&self, request: Arc<Request>) -> Place<'_> {
        let mut line = lock(&self.line);
        line.places += 1;
        let place = line.places;
        if line.outage.as_ref().is_none_or(|outage| outage.kind() != ErrorKind::Closed) {
            line.waiting.insert(place, request);
        }
        if line.waiting.len() == 1 {
            self.joined.notify_one();
        }
        Place(self, place)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        lock(&self.0.line).waiting.remove(&self.1);
    }
}

impl Request {
    pub(super) fn answer(&self, answer: Result<(), Error>) {
        if let Some(reply) = lock(&self.reply).take() {
            let _ = reply.send(answer);
        }
    }

    pub(super) fn is_awaited(&self) -> bool {
        lock(&self.reply).as_ref().is_some_and(|reply| !reply.is_closed())
    }
}
