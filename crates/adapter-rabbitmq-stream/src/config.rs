//! The keys of `publisher = "stream"`.

use std::num::NonZeroU16;
use std::time::Duration;

use dispatcher_amqp_link::Connector;
use dispatcher_config::{Finding, Keys, Layers, PublisherConfig, Section, Size, Target, Verdict};
use dispatcher_core::{Fault, Settings};
use serde::Deserialize;

use crate::StreamPublisher;
use crate::destination::Destination;

/// A feed's stream, and the broker that has it.
#[derive(Clone, Debug)]
pub struct StreamConfig {
    destination: Destination,
    deduplicates: bool,
    deletes: bool,
    /// The commands that only read MongoDB work without a broker's address.
    connector: Result<Connector, Fault>,
    amqp: Result<Connector, Fault>,
}

impl StreamConfig {
    /// The config's broker for AMQP, through which a command reaches an exchange or a queue.
    pub fn amqp(&self) -> Result<Connector, Fault> {
        self.amqp.clone()
    }
}

#[derive(Deserialize)]
struct StreamKeys {
    stream: String,
    partitions: Option<NonZeroU16>,
    stream_max_age: Option<Duration>,
    stream_max_bytes: Option<Size>,
    deduplicate: Option<bool>,
}

/// The feed itself declares and validates this key.
#[derive(Deserialize)]
struct Cleanup {
    after_delivery: Option<String>,
}

impl Keys for Cleanup {}

impl Keys for StreamKeys {
    const DESCRIPTIONS: &[(&str, &str)] = &[
        (
            "stream",
            "The RabbitMQ stream to publish to, with publisher = \"stream\". It is declared if it is missing.",
        ),
        (
            "partitions",
            "Makes the stream a super stream of this many partitions, from 1 to 256. The ordering key chooses the partition.",
        ),
        (
            "stream_max_age",
            "How long a stream that the feed declares keeps its messages. Unset, it keeps them for ever.",
        ),
        (
            "stream_max_bytes",
            "How large a stream that the feed declares may grow, for each partition. It is at least 50MB. Unset, it has no limit.",
        ),
        (
            "deduplicate",
            "Whether the feed keeps repeats out of its stream. Unset, it does. A stream can do that for 255 feeds at most.",
        ),
    ];
}

impl PublisherConfig for StreamConfig {
    type Publisher = StreamPublisher;

    fn declare(layers: Layers) -> Layers {
        Connector::declare_for_streams(layers).table::<StreamKeys>("feed")
    }

    fn read(feed: &Section, earlier: Option<&Self>) -> Result<Self, Fault> {
        let keys: StreamKeys = feed.read()?;
        let destination = Destination {
            name: keys.stream,
            partitions: keys.partitions,
            max_age: keys.stream_max_age,
            max_bytes: keys.stream_max_bytes.map(|Size(bytes)| bytes.get() as u64),
        };
        if let Some((key, cause)) = destination.flaw() {
            return Err(feed.invalid(key, cause));
        }
        let (connector, amqp) = match earlier {
            Some(earlier) => (earlier.connector.clone(), earlier.amqp()),
            None => {
                let amqp = Connector::from_config(feed.config());
                let own = Connector::for_streams(feed.config()).transpose();
                (own.unwrap_or_else(|| amqp.clone()), amqp)
            }
        };
        let Cleanup { after_delivery } = feed.read()?;
        let deletes = after_delivery.is_some_and(|it| it.trim().eq_ignore_ascii_case("delete"));
        Ok(Self {
            destination,
            deletes,
            deduplicates: keys.deduplicate.unwrap_or(true),
            connector,
            amqp,
        })
    }

    fn destination(&self) -> &str {
        &self.destination.name
    }

    fn for_resending(&self) -> Self {
        Self { deduplicates: false, ..self.clone() }
    }

    fn build(&self, feed: &str, target: &Target) -> Result<StreamPublisher, Fault> {
        if *target != Target::Feed {
            return Err(Fault::config("an exchange or a queue needs the Cargo feature `amqp`")
                .with_fix("leave out --to-exchange and --to-queue"));
        }
        let publisher = StreamPublisher::to(self.connector.clone()?, self.destination.clone());
        Ok(publisher.deduplicate(self.deduplicates).connection_name(format!("dispatcherd {feed}")))
    }

    async fn check_server(&self, publisher: StreamPublisher) -> Option<Finding> {
        Some(match publisher.describe_server().await {
            Ok(server) => Finding::new(Verdict::Ok, "rabbitmq", server),
            Err(fault) => Finding::of_fault(Verdict::Fail, "rabbitmq", &fault),
        })
    }

    async fn check_feed(&self, publisher: StreamPublisher, _: &Settings) -> Option<Finding> {
        Some(match publisher.inspect().await {
            Ok(inspection) => inspection.into_finding(self.deletes),
            Err(fault) => Finding::of_fault(Verdict::Fail, "stream", &fault),
        })
    }

    async fn check_target(&self, publisher: StreamPublisher, _: &Target) -> Result<(), Fault> {
        publisher.inspect().await.map(drop)
    }
}
