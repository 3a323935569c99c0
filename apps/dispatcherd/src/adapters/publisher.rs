//! Where a feed publishes.

#[cfg(feature = "amqp")]
use dispatcher_adapter_amqp::{AmqpPublisher, TargetState};
use dispatcher_core::{Fault, Message, Outcome, Publisher, Tag};
use dispatcher_daemon::Error;

use crate::config::{Destination, ExchangeType, Feed, Setup};

pub(crate) enum AnyPublisher {
    #[cfg(feature = "amqp")]
    Amqp(Box<AmqpPublisher>),
    #[cfg(feature = "stdout")]
    Stdout(Box<dispatcher_adapter_stdout::StdoutPublisher>),
}

/// The feed's own destination, or one that an operator names and that must exist.
pub(crate) enum Target<'a> {
    Feed,
    Exchange(&'a str),
    Queue(&'a str),
}

/// Whether the exchange or the queue is there.
pub(crate) enum Presence {
    Exists,
    /// Its type matters, and the broker does not tell it.
    Unverified,
    /// Its type would halt the feed.
    Unfit(Fault),
    Missing,
    Unknown(Fault),
}

impl AnyPublisher {
    pub(crate) fn new(setup: &Setup, feed: &Feed, target: &Target) -> Result<Self, Error> {
        match (&feed.destination, target) {
            #[cfg(feature = "amqp")]
            (Destination::Exchange(own), _) => {
                let broker = setup.broker.clone()?;
                let publisher = match target {
                    Target::Feed => {
                        let publisher = AmqpPublisher::new(broker, &own.name).declare(own.declare);
                        match own.kind {
                            ExchangeType::Any => publisher,
                            ExchangeType::ByKey => publisher.route_by_key(),
                            ExchangeType::Written(kind) => publisher.exchange_type(kind),
                        }
                    }
                    Target::Exchange(name) => AmqpPublisher::new(broker, *name).declare(false),
                    Target::Queue(name) => AmqpPublisher::to_queue(broker, *name).declare(false),
                };
                let name = format!("dispatcherd {}", feed.name);
                Ok(Self::Amqp(Box::new(publisher.connection_name(name))))
            }
            #[cfg(feature = "stdout")]
            (Destination::Stdout, Target::Feed) => {
                let publisher = dispatcher_adapter_stdout::StdoutPublisher::new();
                Ok(Self::Stdout(Box::new(publisher.feed(&feed.name))))
            }
            #[cfg(feature = "stdout")]
            (Destination::Stdout, _) => {
                Err(Error::usage(format!("the feed {:?} has no broker", feed.name))
                    .with_fix("leave out --to-exchange and --to-queue"))
            }
            #[allow(unreachable_patterns)]
            _ => Err(super::left_out(feed)),
        }
    }

    /// Says who answered and what is there, and changes nothing.
    pub(crate) async fn probe(&self) -> Result<(String, Presence), Fault> {
        match self {
            #[cfg(feature = "amqp")]
            Self::Amqp(publisher) => {
                let probe = publisher.probe().await?;
                let presence = match probe.target {
                    TargetState::Exists => Presence::Exists,
                    TargetState::ExistsUnverified => Presence::Unverified,
                    TargetState::Unfit(why) => Presence::Unfit(why),
                    TargetState::Unknown(why) => Presence::Unknown(why),
                    _ => Presence::Missing,
                };
                Ok((format!("{} at {}", probe.server, probe.peer), presence))
            }
            #[cfg(feature = "stdout")]
            Self::Stdout(_) => Ok(("standard output".to_owned(), Presence::Exists)),
        }
    }
}

macro_rules! delegate {
    ($any:expr, $($call:tt)+) => {
        match $any {
            #[cfg(feature = "amqp")]
            Self::Amqp(publisher) => publisher.$($call)+,
            #[cfg(feature = "stdout")]
            Self::Stdout(publisher) => publisher.$($call)+,
        }
    };
}

impl Publisher for AnyPublisher {
    async fn connect(&mut self) -> Result<(), Fault> {
        delegate!(self, connect().await)
    }

    async fn publish(&mut self, tag: Tag, message: &Message) -> Result<(), Fault> {
        delegate!(self, publish(tag, message).await)
    }

    async fn outcomes(&mut self) -> Result<Vec<(Tag, Outcome)>, Fault> {
        delegate!(self, outcomes().await)
    }

    fn max_message_size(&self) -> Option<usize> {
        delegate!(self, max_message_size())
    }

    fn destination(&self) -> Option<String> {
        delegate!(self, destination())
    }

    async fn close(&mut self) {
        delegate!(self, close().await);
    }
}
