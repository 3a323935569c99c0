//! The publisher port.

use std::{num::NonZeroUsize, sync::Arc};

use dispatcher_amqp_link::{
    Connector, CorrelationIds, Error, Link, Permission, Publication, short,
};
use dispatcher_core::{Fault, FaultClass, Message, Outcome, Publisher, Tag};
use lru::LruCache;

use crate::{
    Probe, TargetState,
    attachment::Attachment,
    exchange_type::ExchangeType,
    fault,
    pool::{Member, Pool},
    properties,
    session::Session,
    stalled::Stalled,
    target::{self, Target},
};

/// How many names of per-message exchanges are remembered as declared.
const KNOWN_EXCHANGES: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// Publishes persistent, mandatory messages on a connection of its own. Those that are built from
/// one [`AmqpConfig`](crate::AmqpConfig) share connections once 16 of them run.
pub struct AmqpPublisher {
    pool: Arc<Pool>,
    target: Target,
    pub(crate) exchange_type: ExchangeType,
    pub(crate) uses_routing_keys: bool,
    declare: bool,
    name: String,
    attachment: Option<Attachment>,
    member: Option<Member>,
    /// The URI at which the target was verified.
    peer: String,
    known_exchanges: LruCache<String, ()>,
    stalled: Stalled,
    /// The broker's limit, if the session before this one ended over a larger message.
    max_message_size: Option<usize>,
    correlation_ids: CorrelationIds,
}

impl AmqpPublisher {
    /// Publishes to `exchange`, and declares it if it is missing.
    pub fn new(connector: Connector, exchange: impl Into<String>) -> Self {
        Self::to(Pool::new(connector), Target::Exchange(exchange.into()))
    }

    /// Publishes straight to an existing queue, ignoring each message's key and exchange.
    pub fn to_queue(connector: Connector, queue: impl Into<String>) -> Self {
        Self::to(Pool::new(connector), Target::Queue(queue.into()))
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
        let link = self.pool.connector().open(&self.name).await.map_err(fault::transient)?;
        let target = match self.target.exists(&link).await {
            Ok(true) => match self.verify_type(None).await {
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
        self.pool.connector().ask(&self.name, question).await
    }

    pub(crate) fn to(pool: Arc<Pool>, target: Target) -> Self {
        Self {
            pool,
            target,
            exchange_type: ExchangeType::Any,
            declare: true,
            name: "dispatcher".to_owned(),
            attachment: None,
            member: None,
            peer: String::new(),
            known_exchanges: LruCache::sparse(KNOWN_EXCHANGES),
            stalled: Stalled::default(),
            max_message_size: None,
            correlation_ids: CorrelationIds::default(),
            uses_routing_keys: false,
        }
    }

    /// Gives the connection if it ended over too large a message.
    fn end_session(&mut self) -> Result<Option<Arc<Link>>, Fault> {
        let mut refused = None;
        self.max_message_size = None;
        if let Some(session) = self.attachment.take().and_then(Attachment::end) {
            let limit = session.link().liveness().failure().and_then(Error::size_limit);
            refused = limit.map(|_| session.link().clone());
            self.stalled.add(session.publishing.into_current());
        }
        self.stalled.check_room().map(|()| refused)
    }

    async fn open_session(&self, shares: bool) -> Result<Session, Fault> {
        match shares {
            true => self.pool.take().await,
            false => Session::open(self.pool.connector(), &self.name).await,
        }
    }

    /// Makes sure that the target exists and fits. That may end a shared connection.
    async fn prepare(&mut self, mut session: Session, shares: bool) -> Result<Session, Fault> {
        if self.declare && !self.target.exists(session.link()).await.map_err(fault::transient)? {
            drop(session);
            session = self.create_target(shares).await?;
        } else {
            self.verify_type(shares.then_some(&**session.link())).await?;
        }
        self.peer = session.link().peer().to_owned();
        self.known_exchanges.clear();
        Ok(session)
    }

    async fn attach(&mut self) -> Result<(), Fault> {
        let refused = self.end_session()?;
        self.member.get_or_insert_with(|| self.pool.join());
        let sharing = match self.pool.is_shared() {
            true => Some((self.pool.monitor().await?, self.pool.turn_to_verify().await?)),
            false => None,
        };
        let session = self.open_session(sharing.is_some()).await?;
        let session = self.prepare(session, sharing.is_some()).await?;
        self.max_message_size = refused.and_then(|old| old.size_limit_for(session.link()));
        self.attachment = Some(match sharing {
            Some((monitor, _turn)) => {
                self.pool.give_back(session);
                Attachment::shared(self.pool.clone(), monitor)
            }
            None => Attachment::own(session),
        });
        Ok(())
    }

    fn attachment(&mut self) -> Result<&mut Attachment, Fault> {
        self.attachment.as_mut().ok_or_else(fault::not_connected)
    }

    async fn ensure_fanout(&self, name: &str) -> Result<(), Fault> {
        let _turn = self.pool.turn_to_open().await?;
        let ensure = target::ensure_exchange(self.pool.connector(), &self.name, name, "fanout");
        ensure.await.map_err(fault::transient)
    }

    /// Being told that the target is missing has ended the last session, so this opens another.
    async fn create_target(&self, shares: bool) -> Result<Session, Fault> {
        let name = match &self.target {
            Target::Exchange(name) => name,
            Target::Queue(name) => {
                return Err(Fault::fatal(format!("the queue {name:?} does not exist"))
                    .with_fix("create it, or check its name and the vhost"));
            }
        };
        let session = self.open_session(shares).await?;
        let exchange = target::durable(name, self.exchange_type.to_declare());
        session.link().declare_exchange(exchange).await.map_err(fault::of_declare)?;
        Ok(session)
    }

    /// Says whether the type is known to fit.
    async fn verify_type(&self, spare: Option<&Link>) -> Result<bool, Fault> {
        match &self.target {
            Target::Exchange(name) if self.declare => {
                self.exchange_type.verify(self.pool.connector(), &self.name, spare, name).await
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
        // Boxed, so that an idle feed does not keep the memory of this step.
        Box::pin(self.attach()).await
    }

    async fn ready(&mut self) -> Result<(), Fault> {
        if !self.attachment()?.needs_session()? {
            return Ok(());
        }
        let turn = self.pool.turn_to_publish().await?;
        let mut session = self.pool.take().await?;
        // What was declared and learnt may not hold for another broker, vhost or user.
        if session.link().peer() != self.peer {
            self.max_message_size = None;
            session = Box::pin(self.prepare(session, true)).await?;
            if !session.is_alive() {
                session = self.pool.take().await?;
            }
        }
        self.attachment()?.lend(session, turn);
        Ok(())
    }

    async fn publish(&mut self, tag: Tag, message: &Message) -> Result<(), Fault> {
        self.ready().await?;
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
                if self.known_exchanges.get(fanout).is_none() {
                    check_fanout(fanout)?;
                    if self.declare {
                        // Boxed, so that this rare step does not swell every call's future.
                        Box::pin(self.ensure_fanout(fanout)).await?;
                    }
                    self.known_exchanges.put(fanout.clone(), ());
                }
                (&**fanout, &*message.routing_key)
            }
        };
        let body = message.body.to_vec();
        let (exchange, routing_key) = (exchange.to_owned(), routing_key.to_owned());
        let publication = Publication { exchange, routing_key, mandatory: true, properties, body };
        self.attachment()?.publish(publication, tag).await
    }

    async fn outcomes(&mut self) -> Result<Vec<(Tag, Outcome)>, Fault> {
        self.attachment()?.outcomes().await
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
        if let Some(session) = self.attachment.take().and_then(Attachment::end) {
            session.link().close().await;
        }
        if let Some(member) = self.member.take() {
            member.leave().await;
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

impl std::fmt::Debug for AmqpPublisher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("AmqpPublisher")
            .field("connector", self.pool.connector())
            .field("target", &self.target)
            .finish_non_exhaustive()
    }
}
