//! Registers a query, follows its replies and keeps it alive.

use std::ops::ControlFlow;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use amqprs::channel::QueueDeclareArguments;
use bson::Document;
use dispatcher_amqp_link::{ConfirmLink, Connector, Delivery, short};
use dispatcher_core::Fault;
use dispatcher_io::Reconnect;
use dispatcher_query::request::{self, Address};
use dispatcher_query::{Code, Count, Failure, Mode, Query, Step, View};
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout, timeout_at};
use uuid::Uuid;

use crate::Topology;
use crate::amqp::{self, Consumer};
use crate::login::Login;

const DEFAULT_TTL: Duration = Duration::from_secs(5 * 60);
/// How long a request may go unanswered before it is repeated.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// Repeats must not pile up while no service runs.
const REQUEST_LIFETIME_MS: &str = "60000";

/// Watches queries through a broker. Making one opens no connection.
#[derive(Clone, Debug)]
pub struct Client {
    connector: Connector,
    topology: Topology,
    user: Option<String>,
    login: Login,
}

/// A query's whole result: at first, and then each time that it changes. It is also a [`Stream`].
///
/// A reader that falls behind gets the latest item only. An error is an item too, and the stream
/// goes on after it unless the request was [refused](Failure::is_refusal). It also ends when
/// the query is removed. Dropping it lets the query expire.
#[must_use = "a dropped watch stops at once"]
pub struct Watch<T = Vec<Document>> {
    items: BoxStream<'static, Item<T>>,
    /// Gives back its connection, if it has one, when it is stopped.
    task: JoinSet<Option<Connection>>,
    stop: oneshot::Sender<()>,
    client: Client,
    address: Address,
}

/// Why a [`Watch`] has no current result.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The broker cannot be reached, or turned something down.
    #[error(transparent)]
    Broker(#[from] Fault),
    /// The service refused the request, or the query failed.
    #[error(transparent)]
    Query(#[from] Failure),
    /// The service has not answered for 15 seconds.
    #[error("queryd does not answer; check that it runs, with the same exchange names")]
    NoAnswer,
}

type Item<T> = Result<T, Error>;

impl Client {
    /// A client of the default [`Topology`].
    pub fn new(connector: Connector) -> Self {
        Self { connector, topology: Topology::default(), user: None, login: Login::default() }
    }

    /// Uses other exchange names.
    #[must_use]
    pub fn topology(mut self, topology: Topology) -> Self {
        self.topology = topology;
        self
    }

    /// Sends this `user_id` in place of the user who logged in. The broker refuses another user's
    /// name unless the login has the tag `impersonator`.
    #[must_use]
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Registers the query, on a connection of its own and in a task of the current Tokio runtime.
    ///
    /// The query is private to this watch, whoever else uses its name. The watch registers again
    /// after a missed reply or a lost connection, and at a third of the query's `ttl`, which is
    /// five minutes unless the query sets one.
    pub fn watch(&self, query: Query) -> Watch {
        let refusal = (query.mode == Mode::Count).then(|| {
            Failure::new(Code::InvalidRequest, "a count has no documents; call Client::count")
        });
        self.start(query, refusal, |view| view.documents().to_vec())
    }

    /// Like [`Self::watch`], for the number of the query's documents. It sets the mode to
    /// [`Mode::Count`].
    pub fn count(&self, query: Query) -> Watch<Count> {
        self.start(query.mode(Mode::Count), None, |view| view.count().clone())
    }

    fn start<T: Clone + Send + Sync + 'static>(
        &self,
        query: Query,
        refusal: Option<Failure>,
        read: fn(&View) -> T,
    ) -> Watch<T> {
        let mut query = query.number_long();
        query.reply_key.get_or_insert_with(|| Uuid::new_v4().to_string());
        let renewal = (*query.ttl.get_or_insert(DEFAULT_TTL) / 3).min(DEFAULT_TTL * 12);
        let address = Address { name: query.name.clone(), reply_key: query.reply_key.clone() };
        let ((sender, receiver), (stop, stopped)) =
            (watch::channel(Err(Error::NoAnswer)), oneshot::channel());
        let watch_task = WatchTask { client: self.clone(), query, renewal, read, items: sender };
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connection = None;
            tokio::select! {
                () = watch_task.run(refusal, &mut connection) => None,
                _ = stopped => connection,
            }
        });
        let items = stream::unfold(receiver, async |mut receiver| {
            receiver.changed().await.ok()?;
            let item = receiver.borrow_and_update().clone();
            Some((item, receiver))
        });
        Watch { items: items.fuse().boxed(), task, stop, client: self.clone(), address }
    }

    /// Removes every query of this name that belongs to this client's user, and so ends their
    /// watches. It gives the error `not_owner` if another user has a shared query of that name, or
    /// if only other users have queries of that name.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        self.remove_at(&Address { name: name.into(), reply_key: None }, None).await
    }

    async fn remove_at(
        &self,
        address: &Address,
        mut connection: Option<Connection>,
    ) -> Result<(), Error> {
        let mut body = serde_json::json!({ "name": address.name });
        if let Some(key) = &address.reply_key {
            body["reply_key"] = key.as_str().into();
        }
        let body = body.to_string();
        request::address(body.as_bytes())?;
        let mut was_corrected = false;
        loop {
            let is_reused = connection.is_some();
            let mut connection = match connection.take() {
                Some(connection) => connection,
                None => self.open(address.routing_key()).await?,
            };
            let removal =
                connection.remove(&self.topology.remove_exchange, body.clone(), is_reused);
            let outcome = timeout(ANSWER_TIMEOUT, removal).await.unwrap_or(Err(Error::NoAnswer));
            let is_broker_error = matches!(outcome, Err(Error::Broker(_)));
            let is_corrected = is_broker_error && self.correct_login(&connection).await;
            connection.link.link().close().await;
            // A watch's connection may have been lost before the removal began.
            let tries_again = is_broker_error && is_reused || is_corrected && !was_corrected;
            if !tries_again {
                return outcome;
            }
            was_corrected |= is_corrected;
        }
    }

    /// Says whether the broker has closed the connection because of a `user_id` that we chose.
    async fn correct_login(&self, connection: &Connection) -> bool {
        self.user.is_none() && self.login.correct(connection.link.link()).await
    }

    async fn open(&self, routing_key: &str) -> Result<Connection, Fault> {
        self.topology.check()?;
        let user = self.user.as_deref().map(|user| short("user name", user)).transpose();
        let user = user?.map(String::from);
        let link = ConfirmLink::open(&self.connector, "query client", |(), _| {}).await?;
        let queue = QueueDeclareArguments::exclusive_server_named();
        let queue = amqp::declare_queue(link.link(), "declare a queue for replies", queue).await?;
        let bound =
            amqp::bind(link.link(), &queue, &self.topology.reply_exchange, routing_key).await;
        bound.map_err(Fault::from).map_err(|fault| match fault.fix() {
            Some(_) => fault,
            None => fault.with_fix(
                "if the exchange is missing, start queryd on this virtual host, with \
                 the same exchange names; it declares the exchanges",
            ),
        })?;
        let replies = Consumer::start(link.link().clone(), &queue, 8).await?;
        let user = user.or_else(|| self.login.user_id(link.link()));
        Ok(Connection { link, replies, id: queue, user, view: View::default() })
    }
}

impl<T> Watch<T> {
    /// The next item, or `None` at the end. It is cancel-safe.
    pub async fn next(&mut self) -> Option<Result<T, Error>> {
        self.items.next().await
    }

    /// Stops watching, and removes this watch's query. Other watches of the same name go on.
    pub async fn remove(mut self) -> Result<(), Error> {
        let _ = self.stop.send(());
        // On another connection the removal could overtake a registration that is on its way.
        let connection = self.task.join_next().await.and_then(Result::ok).flatten();
        self.client.remove_at(&self.address, connection).await
    }
}

impl<T> Stream for Watch<T> {
    type Item = Result<T, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Item<T>>> {
        self.items.poll_next_unpin(context)
    }
}

impl<T> std::fmt::Debug for Watch<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Watch").field("name", &self.address.name).finish_non_exhaustive()
    }
}

/// One connection, listening for one routing key. Requests go on the same connection as the
/// replies, because a request must be repeated whenever its queue of replies has been lost.
struct Connection {
    link: ConfirmLink<()>,
    replies: Consumer,
    /// The name of the queue of replies. It also marks our requests, since refusals go to all who listen for the key.
    id: String,
    user: Option<String>,
    view: View,
}

impl Connection {
    async fn send(&mut self, exchange: &str, body: String) -> Result<(), Fault> {
        let mut request = amqp::json(exchange, "", body.into(), Some(&self.id));
        request.properties.with_expiration(REQUEST_LIFETIME_MS);
        if let Some(user) = &self.user {
            request.properties.with_user_id(user);
        }
        Ok(self.link.publish(request, ()).await?)
    }

    /// On a connection that `is_reused` after a watch, a refusal is about an earlier registration.
    async fn remove(&mut self, exchange: &str, body: String, is_reused: bool) -> Result<(), Error> {
        self.send(exchange, body).await?;
        loop {
            let reply = self.replies.next().await?;
            match self.take(reply).await {
                Some(Step::Removed) => return Ok(()),
                Some(Step::Failed(failure)) if failure.is_refusal() && !is_reused => Err(failure)?,
                _ => {}
            }
        }
    }

    /// `None` for the refusal of another client's request.
    async fn take(&mut self, reply: Delivery) -> Option<Step> {
        self.replies.ack(reply.tag).await;
        match (self.view.apply(&reply.body), reply.properties.correlation_id()) {
            (Step::Failed(failure), Some(id)) if failure.is_refusal() && *id != self.id => None,
            // It may be about the stored query. Registering again will tell.
            (Step::Failed(failure), None) if failure.is_refusal() => Some(Step::Gap),
            (step, _) => Some(step),
        }
    }
}

struct WatchTask<T> {
    client: Client,
    query: Query,
    renewal: Duration,
    read: fn(&View) -> T,
    items: watch::Sender<Item<T>>,
}

impl<T> WatchTask<T> {
    /// Keeps its connection in `connection`, so that the connection outlives a cancellation.
    async fn run(&self, refusal: Option<Failure>, connection: &mut Option<Connection>) {
        if let Some(failure) = refusal.or(request::address(self.query.to_json().as_bytes()).err()) {
            return self.emit(Err(failure.into()));
        }
        let mut reconnect = Reconnect::default();
        let mut was_corrected = false;
        while let Err(fault) = self.follow(connection, &mut reconnect).await {
            was_corrected = match connection.take() {
                Some(connection) => self.client.correct_login(&connection).await && !was_corrected,
                None => false,
            };
            if !was_corrected {
                self.emit(Err(fault.into()));
                reconnect.wait().await;
            }
        }
    }

    /// Returns `Ok` when the stream is to end.
    async fn follow(
        &self,
        connection: &mut Option<Connection>,
        reconnect: &mut Reconnect,
    ) -> Result<(), Fault> {
        let connection = connection.insert(self.client.open(self.query.routing_key()).await?);
        loop {
            connection.send(&self.client.topology.register_exchange, self.query.to_json()).await?;
            connection.view.registered();
            if self.listen(connection).await?.is_break() {
                connection.link.link().close().await;
                return Ok(());
            }
            reconnect.reset();
            // Deleting the exchange drops the binding, and tells no consumer.
            let (exchange, key) = (&self.client.topology.reply_exchange, self.query.routing_key());
            amqp::bind(connection.link.link(), &connection.id, exchange, key).await?;
        }
    }

    /// Passes replies on, until the query has to be registered again or the stream is to end.
    async fn listen(&self, connection: &mut Connection) -> Result<ControlFlow<()>, Fault> {
        let (sent, mut is_answered) = (Instant::now(), false);
        loop {
            let wait = if is_answered { self.renewal } else { ANSWER_TIMEOUT };
            let Ok(reply) = timeout_at(sent + wait, connection.replies.next()).await else { break };
            match connection.take(reply?).await {
                None => continue,
                // The answer to the request will close the gap.
                Some(Step::Gap) if !is_answered => continue,
                Some(Step::Gap | Step::Expired) => return Ok(ControlFlow::Continue(())),
                Some(Step::Removed) => return Ok(ControlFlow::Break(())),
                Some(Step::Changed) => self.emit(Ok((self.read)(&connection.view))),
                Some(Step::Failed(failure)) => {
                    let is_refusal = failure.is_refusal();
                    self.emit(Err(failure.into()));
                    if is_refusal {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                Some(_) => {}
            }
            is_answered = true;
            if sent.elapsed() >= self.renewal {
                break;
            }
        }
        if !is_answered {
            connection.view = View::default();
            self.emit(Err(Error::NoAnswer));
        }
        Ok(ControlFlow::Continue(()))
    }

    fn emit(&self, item: Item<T>) {
        self.items.send_modify(|latest| *latest = item);
    }
}
