//! The keys and the checks of `publisher = "amqp"`.

use dispatcher_amqp_link::Connector;
use dispatcher_config::{Finding, Keys, Layers, PublisherConfig, Section, Target, Verdict};
use dispatcher_core::{Fault, OnUnroutable, Settings};
use serde::Deserialize;

use crate::{AmqpPublisher, TargetState};

/// A feed's exchange, and the broker that has it.
#[derive(Debug)]
pub struct AmqpConfig {
    keys: ExchangeKeys,
    /// The commands that only read MongoDB work without a broker's address.
    broker: Result<Connector, Fault>,
}

#[derive(Debug, Deserialize)]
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
        Ok(Self { keys, broker: broker.unwrap_or_else(|| Connector::from_config(feed.config())) })
    }

    fn destination(&self) -> &str {
        &self.keys.exchange
    }

    fn build(&self, feed: &str, target: &Target) -> Result<AmqpPublisher, Fault> {
        let (broker, keys) = (self.broker.clone()?, &self.keys);
        let publisher = match target {
            Target::Feed => {
                let publisher =
                    AmqpPublisher::new(broker, &keys.exchange).declare(keys.declare_exchange);
                let kind = keys.exchange_type.map(|kind| format!("{kind:?}").to_lowercase());
                kind.into_iter().fold(publisher, AmqpPublisher::exchange_type)
            }
            Target::Exchange(name) => AmqpPublisher::new(broker, name).declare(false),
            Target::Queue(name) => AmqpPublisher::to_queue(broker, name).declare(false),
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
        let (name, kind) = (&self.keys.exchange, publisher.exchange_type.to_declare());
        let finding =
            |verdict, state: &str| Finding::new(verdict, "exchange", format!("{name:?} {state}"));
        let state = publisher.probe().await.map(|probe| probe.target);
        Some(match (state, self.keys.declare_exchange) {
            (Ok(TargetState::Exists), _) => finding(Verdict::Ok, "exists"),
            (Ok(TargetState::ExistsUnverified), _) => finding(Verdict::Warn, "exists, and its type cannot be verified")
                .with_fix(format!("make sure that it is {kind}, or give the user configure on it and leave declare_exchange on")),
            (Ok(TargetState::Missing), true) => finding(Verdict::Warn, &format!("will be declared as {kind}, with no queue"))
                .with_fix(match settings.on_unroutable {
                    OnUnroutable::Hold => "bind a queue to it; the feed holds its messages until then",
                    _ => "declare it and bind a queue first, or early messages reach nobody",
                }),
            (Ok(TargetState::Missing), false) => finding(Verdict::Fail, "is missing").with_fix("create it, or set declare_exchange = true"),
            (Ok(TargetState::Unknown(why)), false) => Finding::of_fault(Verdict::Skip, "exchange", &why),
            (Ok(TargetState::Unknown(why) | TargetState::Unfit(why)) | Err(why), _) => Finding::of_fault(Verdict::Fail, "exchange", &why),
        })
    }

    async fn check_target(&self, publisher: AmqpPublisher, target: &Target) -> Result<(), Fault> {
        let (kind, name) = match (publisher.probe().await?.target, target) {
            (TargetState::Unfit(why), _) => return Err(why),
            (TargetState::Missing, Target::Exchange(name)) => ("exchange", name),
            (TargetState::Missing, Target::Queue(name)) => ("queue", name),
            (TargetState::Missing, _) if !self.keys.declare_exchange => {
                ("exchange", &self.keys.exchange)
            }
            _ => return Ok(()),
        };
        Err(Fault::fatal(format!("the {kind} {name:?} does not exist"))
            .with_fix("create it, or check its name and the vhost"))
    }
}
