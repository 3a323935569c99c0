//! Registers a query, follows its replies and keeps it alive.

use std::ops::ControlFlow;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use amqprs::channel::QueueDeclareArguments;
use bson::Document;
use dispatcher_amqp_link::{ConfirmLink, Connector, short};
use dispatcher_core::{Backoff, Fault};
use dispatcher_query::{Failure, Query, Step, View, request};
use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::Topology;
use crate::amqp::{self, Consumer, fault};

const DEFAULT_TTL: Duration = Duration::from_secs(5 * 60);
/// How long a request may go unanswered before it is repeated.
const PATIENCE: Duration = Duration::from_secs(15);
/// Repeats must not pile up while no service runs.
const REQUEST_LIFETIME_MS: &str = "60000";

/// Watches queries through a broker. Making one opens no connection.
#[derive(Clone, Debug)]
pub struct Client {
    connector: Connector,
    topology: Topology,
    user: Option<String>,
}

/// A query's whole result: at first, and then each time that it changes. It is also a [`Stream`].
///
/// A reader that falls behind gets the latest item only. An error is an item too, and the stream
/// goes on after it unless the request was [refused](Failure::is_refusal). It also ends when
/// a client removes the query. Dropping it lets the query expire.
#[must_use = "a dropped watch stops at once"]
pub struct Watch {
    items: BoxStream<'static, Item>,
    task: JoinSet<()>,
    client: Client,
    name: String,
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

type Item = Result<Vec<Document>, Error>;

impl Client {
    /// A client of the default [`Topology`].
    pub fn new(connector: Connector) -> Self {
        Self { connector, topology: Topology::default(), user: None }
    }

    /// Uses other exchange names.
    #[must_use]
    pub fn topology(mut self, topology: Topology) -> Self {
        self.topology = topology;
        self
    }

    /// Claims its queries for `user`, so that no other can replace or remove them. The broker
    /// checks that it is the user who logged in.
    #[must_use]
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.user = Some(user.into());
        self
    }

    /// Registers the query, on a connection of its own and in a task of the current Tokio runtime.
    ///
    /// It registers again after a missed reply or a lost connection, and at a third of the query's
    /// `ttl`, which is five minutes unless the query sets one.
    pub fn watch(&self, mut query: Query) -> Watch {
        let renewal = (*query.ttl.get_or_insert(DEFAULT_TTL) / 3).min(DEFAULT_TTL * 12);
        let (sender, receiver) = watch::channel(Ok(Vec::new()));
        let (client, name) = (self.clone(), query.name.clone());
        let mut task = JoinSet::new();
        task.spawn(Follower { client: client.clone(), query, renewal, items: sender }.run());
        let items = stream::unfold(receiver, async |mut receiver| {
            receiver.changed().await.ok()?;
            let item = receiver.borrow_and_update().clone();
            Some((item, receiver))
        });
        Watch { items: items.fuse().boxed(), task, client, name }
    }

    /// Removes the query of this name, if there is one, for all who watch it.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        let body = serde_json::json!({ "name": name }).to_string();
        let mut line = self.open(&request::name(body.as_bytes())?).await?;
        line.send(&self.topology.remove_exchange, body).await?;
        let answer = async {
            loop {
                let reply = line.replies.next().await?;
                match line.take(reply).await {
                    Some(Step::Removed) => return Ok(()),
                    Some(Step::Failed(failure)) if failure.is_refusal() => Err(failure)?,
                    _ => {}
                }
            }
        };
        let outcome = timeout(PATIENCE, answer).await.unwrap_or(Err(Error::NoAnswer));
        line.link.link().close().await;
        outcome
    }

    async fn open(&self, name: &str) -> Result<Line, Fault> {
        self.topology.check()?;
        let user = self.user.as_deref().map(|user| short("user name", user)).transpose();
        let user = user.map_err(fault)?.map(String::from);
        let link = ConfirmLink::open(&self.connector, "query client", |(), _| {});
        let link = link.await.map_err(fault)?;
        let declared = link.link().call("declare a queue for replies", async |channel| {
            channel.queue_declare(QueueDeclareArguments::exclusive_server_named()).await
        });
        let (queue, ..) = declared.await.map_err(fault)?.unwrap_or_default();
        let bound = amqp::bind(link.link(), &queue, &self.topology.reply_exchange, name).await;
        bound.map_err(|fault| match fault.fix() {
            Some(_) => fault,
            None => fault.with_fix("start queryd, which declares the exchanges"),
        })?;
        let replies = Consumer::start(link.link().clone(), &queue, 8).await?;
        Ok(Line { link, replies, id: queue, user, view: View::default() })
    }
}

impl Watch {
    /// The next item, or `None` at the end. It is cancel-safe.
    pub async fn next(&mut self) -> Option<Result<Vec<Document>, Error>> {
        self.items.next().await
    }

    /// Stops watching, and removes the query for all who watch it.
    pub async fn remove(mut self) -> Result<(), Error> {
        self.task.shutdown().await;
        self.client.remove(&self.name).await
    }
}

impl Stream for Watch {
    type Item = Result<Vec<Document>, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Item>> {
        self.items.poll_next_unpin(context)
    }
}

impl std::fmt::Debug for Watch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Watch").field("name", &self.name).finish_non_exhaustive()
    }
}

/// One connection, listening for one name.
struct Line {
    link: ConfirmLink<()>,
    replies: Consumer,
    /// Marks our requests, since refusals go to all who listen for the name.
    id: String,
    user: Option<String>,
    view: View,
}

impl Line {
    async fn send(&mut self, exchange: &str, body: String) -> Result<(), Fault> {
        let mut request = amqp::json(exchange, "", body.into());
        request.properties.with_correlation_id(&self.id).with_expiration(REQUEST_LIFETIME_MS);
        if let Some(user) = &self.user {
            request.properties.with_user_id(user);
        }
        self.link.publish(request, ()).await.map_err(fault)
    }

    /// `None` for the refusal of another client's request.
    async fn take(&mut self, reply: amqp::Delivery) -> Option<Step> {
        self.replies.ack(reply.tag).await;
        match (self.view.apply(&reply.body), reply.properties.correlation_id()) {
            (Step::Failed(failure), Some(id)) if failure.is_refusal() && *id != self.id => None,
            // It may be about the stored query. Registering again will tell.
            (Step::Failed(failure), None) if failure.is_refusal() => Some(Step::Gap),
            (step, _) => Some(step),
        }
    }
}

struct Follower {
    client: Client,
    query: Query,
    renewal: Duration,
    items: watch::Sender<Item>,
}

impl Follower {
    async fn run(self) {
        if let Err(failure) = request::name(self.query.to_json().as_bytes()) {
            return self.give(Err(failure.into()));
        }
        let (first, longest) = (Duration::from_millis(200), Duration::from_secs(5));
        let mut backoff = Backoff::new(first, longest, fastrand::u64(..));
        while let Err(fault) = self.follow(&mut backoff).await {
            self.give(Err(fault.into()));
            sleep(backoff.next_wait()).await;
        }
    }

    /// Returns `Ok` when the stream is to end.
    async fn follow(&self, backoff: &mut Backoff) -> Result<(), Fault> {
        let mut line = self.client.open(&self.query.name).await?;
        loop {
            line.send(&self.client.topology.register_exchange, self.query.to_json()).await?;
            line.view.registered();
            if self.listen(&mut line).await?.is_break() {
                line.link.link().close().await;
                return Ok(());
            }
            backoff.reset();
        }
    }

    /// Passes replies on, until the query has to be registered again or the stream is to end.
    async fn listen(&self, line: &mut Line) -> Result<ControlFlow<()>, Fault> {
        let (sent, mut is_answered) = (Instant::now(), false);
        loop {
            let wait = if is_answered { self.renewal } else { PATIENCE };
            let Ok(reply) = timeout_at(sent + wait, line.replies.next()).await else { break };
            match line.take(reply?).await {
                None => continue,
                // The answer to the request will close the gap.
                Some(Step::Gap) if !is_answered => continue,
                Some(Step::Gap | Step::Expired) => return Ok(ControlFlow::Continue(())),
                Some(Step::Removed) => return Ok(ControlFlow::Break(())),
                Some(Step::Changed) => self.give(Ok(line.view.documents().to_vec())),
                Some(Step::Failed(failure)) => {
                    let is_refusal = failure.is_refusal();
                    self.give(Err(failure.into()));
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
            line.view = View::default();
            self.give(Err(Error::NoAnswer));
        }
        Ok(ControlFlow::Continue(()))
    }

    fn give(&self, item: Item) {
        self.items.send_modify(|latest| *latest = item);
    }
}
