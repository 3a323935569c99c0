//! The publisher port.

use std::{
    num::NonZeroUsize,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use dispatcher_amqp_link::{
    Confirm, Connector, Error, Link, Permission, Publication, PublishLink, short,
};
use dispatcher_core::{Fault, FaultClass, Message, Outcome, Publisher, Tag};
use lru::LruCache;
use tokio::sync::Notify;

use crate::{
    Probe, TargetState,
    exchange_type::ExchangeType,
    fault,
    properties::{self, CorrelationIds},
    stalled::Stalled,
    target::{self, Target},
};

/// How many names of per-message exchanges are remembered as declared.
const KNOWN_EXCHANGES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// Publishes persistent, mandatory messages on a connection of its own.
pub struct AmqpPublisher {
    connector: Connector,
    target: Target,
    pub(crate) exchange_type: ExchangeType,
    pub(crate) uses_routing_keys: bool,
    declare: bool,
    name: String,
    session: Option<Session>,
    stalled: Stalled,
    /// The broker's limit, if the session before this one ended over a larger message.
    max_message_size: Option<usize>,
    correlation_ids: CorrelationIds,
}

struct Session {
    link: PublishLink<Tag>,
    answers: Arc<Answers>,
    known_exchanges: LruCache<String, ()>,
}

/// Outcomes that have not been collected: at most one for each message in flight.
#[derive(Default)]
struct Answers {
    outcomes: Mutex<Vec<(Tag, Outcome)>>,
    arrived: Notify,
}

impl AmqpPublisher {
    /// Publishes to `exchange`, and declares it if it is missing.
    pub fn new(connector: Connector, exchange: impl Into<String>) -> Self {
        Self::to(connector, Target::Exchange(exchange.into()))
    }

    /// Publishes straight to an existing queue, ignoring each message's key and exchange.
    pub fn to_queue(connector: Connector, queue: impl Into<String>) -> Self {
        Self::to(connector, Target::Queue(queue.into()))
    }

    /// Sets the exchange's type. A missing exchange is declared with this type, and an existing
    /// exchange of another type halts the feed. By default any type will do, and a missing exchange
    /// is declared as `headers`. With an encoder that uses routing keys, the default is
    /// [`route_by_key`](Self::route_by_key).
    #[must_use]
    pub fn exchange_type(mut self, kind: impl Into<String>) -> Self {
        self.exchange_type = ExchangeType::Exactly(kind.into());
        self
    }

    /// For messages with routing keys, in place of [`exchange_type`](Self::exchange_type). A missing
    /// exchange is declared as `topic`, and one that ignores keys halts the feed.
    #[must_use]
    pub fn route_by_key(mut self) -> Self {
        self.exchange_type = ExchangeType::ByKey;
        self
    }

    /// With `false`, no declare of any kind is sent, which suits a user that may only write.
    /// The exchange's type then goes unverified.
    #[must_use]
    pub fn declare(mut self, declare: bool) -> Self {
        self.declare = declare;
        self
    }

    /// The name that the broker's management pages show. The default is `dispatcher`.
    #[must_use]
    pub fn connection_name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// Logs in and looks for the exchange or queue. It changes nothing on the broker.
    pub async fn probe(&self) -> Result<Probe, Fault> {
        self.target.check()?;
        let link = self.connector.open(&self.name).await.map_err(fault::transient)?;
        let target = match self.target.exists(&link).await {
            Ok(true) => match self.verify_type().await {
                Ok(true) => TargetState::Exists,
                Ok(false) => TargetState::ExistsUnverified,
                Err(fault) if fault.class() == FaultClass::Fatal => TargetState::Unfit(fault),
                Err(fault) => TargetState::Unknown(fault),
            },
            Ok(false) => TargetState::Missing,
            Err(error) => TargetState::Unknown(fault::transient(error)),
        };
        link.close().await;
        Ok(Probe { peer: link.peer().to_owned(), server: link.server(), target })
    }

    /// Asks the broker about a permission, on a connection of its own.
    pub(crate) async fn ask<F: Future<Output = Permission>>(
        &self,
        question: impl FnOnce(Link) -> F,
    ) -> Permission {
        self.connector.ask(&self.name, question).await
    }

    fn to(connector: Connector, target: Target) -> Self {
        Self {
            connector,
            target,
            exchange_type: ExchangeType::Any,
            declare: true,
            name: "dispatcher".to_owned(),
            session: None,
            stalled: Stalled::default(),
            max_message_size: None,
            correlation_ids: CorrelationIds::new(),
            uses_routing_keys: false,
        }
    }

    /// Gives the connection if it ended over too large a message.
    fn end_session(&mut self) -> Result<Option<Arc<Link>>, Fault> {
        let mut refused = None;
        self.max_message_size = None;
        if let Some(Session { link, .. }) = self.session.take() {
            let limit = link.link().liveness().failure().and_then(Error::size_limit);
            refused = limit.map(|_| link.link().clone());
            self.stalled.add(link.into_current());
        }
        self.stalled.check_room().map(|()| refused)
    }

    async fn open_session(&self) -> Result<Session, Fault> {
        let answers = Arc::new(Answers::default());
        let sink = answers.clone();
        let report = move |tag, confirm| sink.push(tag, confirm);
        let link = PublishLink::open(&self.connector, &self.name, report).await;
        let link = link.map_err(fault::transient)?;
        Ok(Session { link, answers, known_exchanges: LruCache::sparse(KNOWN_EXCHANGES) })
    }

    /// Being told that the target is missing has ended the last session, so this opens another.
    async fn create_target(&self) -> Result<Session, Fault> {
        let name = match &self.target {
            Target::Exchange(name) => name,
            Target::Queue(name) => {
                return Err(Fault::fatal(format!("the queue {name:?} does not exist"))
                    .with_fix("create it, or check its name and the vhost"));
            }
        };
        let session = self.open_session().await?;
        let exchange = target::durable(name, self.exchange_type.to_declare());
        session.link.link().declare_exchange(exchange).await.map_err(fault::of_declare)?;
        Ok(session)
    }

    /// Says whether the type is known to fit.
    async fn verify_type(&self) -> Result<bool, Fault> {
        match &self.target {
            Target::Exchange(name) if self.declare => {
                self.exchange_type.verify(&self.connector, &self.name, name).await
            }
            Target::Exchange(_) => Ok(self.exchange_type == ExchangeType::Any),
            Target::Queue(_) => Ok(true),
        }
    }
}

impl Publisher for AmqpPublisher {
    fn expect_routing_keys(&mut self) {
        self.uses_routing_keys = true;
        if self.exchange_type == ExchangeType::Any {
            self.exchange_type = ExchangeType::ByKey;
        }
    }

    async fn connect(&mut self) -> Result<(), Fault> {
        self.target.check()?;
        short("exchange type", self.exchange_type.to_declare()).map_err(fault::fatal)?;
        let refused = self.end_session()?;
        let mut session = self.open_session().await?;
        if self.declare
            && !self.target.exists(session.link.link()).await.map_err(fault::transient)?
        {
            session = self.create_target().await?;
        } else {
            self.verify_type().await?;
        }
        self.max_message_size = refused.and_then(|old| old.size_limit_for(session.link.link()));
        self.session = Some(session);
        Ok(())
    }

    async fn publish(&mut self, tag: Tag, message: &Message) -> Result<(), Fault> {
        let session = self.session.as_mut().ok_or_else(not_connected)?;
        let size = message.body.len();
        if let Some(limit) = self.max_message_size.filter(|limit| size > *limit) {
            let cause = format!("the body is {size} bytes long, and the broker allows {limit}");
            return Err(Fault::poison(cause).with_fix("raise the broker's max_message_size"));
        }
        let properties =
            properties::of(message, &mut self.correlation_ids).map_err(fault::of_message)?;
        let (exchange, routing_key) = match (&self.target, &message.exchange) {
            (Target::Queue(queue), _) => ("", &**queue),
            (Target::Exchange(exchange), None) => (&**exchange, &*message.routing_key),
            (Target::Exchange(_), Some(fanout)) => {
                if session.known_exchanges.get(fanout).is_none() {
                    check_fanout(fanout)?;
                    if self.declare {
                        // Boxed, so that this rare step does not swell every call's future.
                        let ensure =
                            target::ensure_exchange(&self.connector, &self.name, fanout, "fanout");
                        Box::pin(ensure).await.map_err(fault::transient)?;
                    }
                    session.known_exchanges.put(fanout.clone(), ());
                }
                (&**fanout, &*message.routing_key)
            }
        };
        let body = message.body.to_vec();
        let (exchange, routing_key) = (exchange.to_owned(), routing_key.to_owned());
        let publication = Publication { exchange, routing_key, mandatory: true, properties, body };
        session.link.publish(publication, tag).await.map_err(fault::of_message)
    }

    async fn outcomes(&mut self) -> Result<Vec<(Tag, Outcome)>, Fault> {
        let Session { link, answers, .. } = self.session.as_mut().ok_or_else(not_connected)?;
        loop {
            // Read first: the confirms that came before a failure must be handed over before it.
            let failure = link.link().liveness().failure();
            let outcomes = std::mem::take(&mut *answers.outcomes());
            if !outcomes.is_empty() {
                return Ok(outcomes);
            }
            if let Some(failure) = failure {
                return Err(fault::transient(failure.clone()));
            }
            tokio::select! {
                biased;
                () = answers.arrived.notified() => {}
                _ = link.ended() => {}
            }
        }
    }

    fn max_message_size(&self) -> Option<usize> {
        self.max_message_size
    }

    fn destination(&self) -> Option<String> {
        Some(match &self.target {
            Target::Exchange(name) => format!("the exchange {name:?}"),
            Target::Queue(name) => format!("the queue {name:?}"),
        })
    }

    async fn close(&mut self) {
        self.stalled = Stalled::default();
        if let Some(session) = self.session.take() {
            session.link.link().close().await;
        }
    }
}

impl Answers {
    fn outcomes(&self) -> MutexGuard<'_, Vec<(Tag, Outcome)>> {
        self.outcomes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, tag: Tag, confirm: Confirm) {
        let outcome = match confirm {
            Confirm::Taken => Outcome::Confirmed,
            Confirm::Refused => Outcome::Refused,
            Confirm::Unroutable => Outcome::Unroutable,
        };
        let mut outcomes = self.outcomes();
        outcomes.push((tag, outcome));
        if outcomes.len() == 1 {
            self.arrived.notify_one();
        }
    }
}

fn check_fanout(name: &str) -> Result<(), Fault> {
    short("exchange name", name).map_err(fault::of_message)?;
    if target::is_usable(name) {
        return Ok(());
    }
    Err(Fault::poison(format!("the exchange name {name:?} is empty or holds a line break")))
}

fn not_connected() -> Fault {
    Fault::transient("there is no connection to the broker")
}

impl std::fmt::Debug for AmqpPublisher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AmqpPublisher")
            .field("connector", &self.connector)
            .field("target", &self.target)
            .finish_non_exhaustive()
    }
}
