//! The keys and the checks of `publisher = "amqp"`.

use std::sync::Arc;

use dispatcher_amqp_link::Connector;
use dispatcher_config::{Finding, Keys, Layers, PublisherConfig, Section, Target, Verdict};
use dispatcher_core::{Fault, Settings};
use serde::Deserialize;

use crate::{
    AmqpPublisher, TargetState,
    check::{FeedCheck, Routing, require_write},
    pool::Pool,
    target,
};

/// A feed's exchange, and the broker that has it.
///
/// Its clones, and the configs that were read with it as `earlier`, share connections to the broker.
#[derive(Clone, Debug)]
pub struct AmqpConfig {
    keys: ExchangeKeys,
    routing: Routing,
    /// The commands that only read MongoDB work without a broker's address.
    broker: Result<Arc<Pool>, Fault>,
}

#[derive(Clone, Debug, Deserialize)]
struct ExchangeKeys {
    exchange: String,
    exchange_type: Option<Kind>,
    declare_exchange: bool,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Headers,
    Topic,
    Direct,
    Fanout,
}

impl Keys for ExchangeKeys {
    const DEFAULTS: &[(&str, &str)] = &[("declare_exchange", "true")];
    const DESCRIPTIONS: &[(&str, &str)] = &[
        ("exchange", "The RabbitMQ exchange to publish to. Consumers bind their queues to it."),
        (
            "exchange_type",
            "The type that the exchange must have. Unset, a missing exchange is declared as topic if the feed has routing keys, and otherwise as headers.",
        ),
        ("declare_exchange", "Whether to declare the exchange, which also verifies its type."),
    ];
}

impl AmqpConfig {
    /// For sending the messages of a feed that has no exchange of its own to an exchange or a queue
    /// that a command names.
    pub fn without_exchange(broker: Result<Connector, Fault>) -> Self {
        let keys =
            ExchangeKeys { exchange: String::new(), exchange_type: None, declare_exchange: false };
        Self { keys, routing: Routing::default(), broker: broker.map(Pool::new) }
    }
}

impl PublisherConfig for AmqpConfig {
    type Publisher = AmqpPublisher;

    fn declare(layers: Layers) -> Layers {
        Connector::declare(layers).table::<ExchangeKeys>("feed")
    }

    fn read(feed: &Section, earlier: Option<&Self>) -> Result<Self, Fault> {
        let keys: ExchangeKeys = feed.read()?;
        if keys.exchange.len() > 255 {
            return Err(feed.invalid("exchange", "an exchange's name has at most 255 bytes"));
        }
        let broker = earlier.map(|earlier| earlier.broker.clone());
        Ok(Self {
            keys,
            routing: feed.read()?,
            broker: broker.unwrap_or_else(|| Connector::from_config(feed.config()).map(Pool::new)),
        })
    }

    fn destination(&self) -> &str {
        &self.keys.exchange
    }

    fn build(&self, feed: &str, target: &Target) -> Result<AmqpPublisher, Fault> {
        let (pool, keys) = (self.broker.clone()?, &self.keys);
        let to = |target| AmqpPublisher::to(pool, target);
        let publisher = match target {
            Target::Feed => {
                let exchange = target::Target::Exchange(keys.exchange.clone());
                let publisher = to(exchange).declare(keys.declare_exchange);
                let kind = keys.exchange_type.map(|kind| format!("{kind:?}").to_lowercase());
                kind.into_iter().fold(publisher, AmqpPublisher::exchange_type)
            }
            Target::Exchange(name) => to(target::Target::Exchange(name.clone())).declare(false),
            Target::Queue(name) => to(target::Target::Queue(name.clone())).declare(false),
        };
        Ok(publisher.connection_name(format!("dispatcherd {feed}")))
    }

    async fn check_server(&self, publisher: AmqpPublisher) -> Option<Finding> {
        Some(match publisher.probe().await {
            Ok(probe) => {
                Finding::new(Verdict::Ok, "rabbitmq", format!("{} at {}", probe.server, probe.peer))
            }
            Err(fault) => Finding::of_fault(Verdict::Fail, "rabbitmq", &fault),
        })
    }

    async fn check_feed(&self, publisher: AmqpPublisher, settings: &Settings) -> Option<Finding> {
        let feed = FeedCheck {
            publisher: &publisher,
            exchange: &self.keys.exchange,
            may_declare: self.keys.declare_exchange,
            routing: &self.routing,
        };
        Some(feed.run(settings).await)
    }

    async fn check_target(&self, publisher: AmqpPublisher, target: &Target) -> Result<(), Fault> {
        let (kind, name) = match (publisher.probe().await?.target, target) {
            (TargetState::Unfit(why), _) => return Err(why),
            (TargetState::Missing, Target::Exchange(name)) => ("exchange", name),
            (TargetState::Missing, Target::Queue(name)) => ("queue", name),
            (TargetState::Missing, _) if !self.keys.declare_exchange => {
                ("exchange", &self.keys.exchange)
            }
            (_, Target::Queue(_)) => return require_write(&publisher, "").await,
            _ if self.routing.has_exchange_for_each_type() => return Ok(()),
            (_, Target::Exchange(name)) => return require_write(&publisher, name).await,
            (_, Target::Feed) => return require_write(&publisher, &self.keys.exchange).await,
        };
        Err(Fault::fatal(format!("the {kind} {name:?} does not exist"))
            .with_fix("create it, or check its name and the vhost"))
    }
}
