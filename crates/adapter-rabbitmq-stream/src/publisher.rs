//! The [`Publisher`] port for a stream.

use std::future::poll_fn;
use std::num::NonZeroU16;
use std::time::Duration;

use dispatcher_amqp_link::Connector;
use dispatcher_core::{
    AppendLog, Fault, Message, Numbered, Outcome, Placement, Producer, Publisher, Tag,
};

use crate::destination::Destination;
use crate::fault::not_connected;
use crate::leaders;
use crate::login::Login;
use crate::message::Encoder;
use crate::session::Session;

/// The seed with which RabbitMQ's own clients hash a routing key for a super stream.
const MURMUR_SEED: u32 = 104_729;
/// The part of a frame that is kept for a message's id and usual headers.
const HEADER_ALLOWANCE: usize = 4 << 10;

/// Publishes to one stream or super stream, which it declares if it is missing.
///
/// It has one connection to each node that leads a partition. Making one opens no connection.
pub struct StreamPublisher {
    pub(crate) connector: Connector,
    pub(crate) destination: Destination,
    pub(crate) deduplicates: bool,
    pub(crate) connection_name: String,
    encoder: Encoder,
    session: Option<Session>,
}

impl StreamPublisher {
    /// A `connector` with AMQP URIs stands for their hosts and logins at the standard stream port.
    pub fn new(connector: Connector, stream: impl Into<String>) -> Self {
        let name = stream.into();
        Self::to(connector, Destination { name, partitions: None, max_age: None, max_bytes: None })
    }

    /// Makes it a super stream of up to 256 partitions. A record's ordering key chooses the
    /// partition, by the hash that RabbitMQ's own clients use.
    #[must_use]
    pub fn partitions(mut self, count: NonZeroU16) -> Self {
        self.destination.partitions = Some(count);
        self
    }

    /// How long a stream that this publisher declares keeps its messages, in whole seconds.
    #[must_use]
    pub fn max_age(mut self, age: Duration) -> Self {
        self.destination.max_age = Some(age);
        self
    }

    /// How large a stream that this publisher declares may grow, for each partition. It is at least
    /// 50 MB.
    #[must_use]
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.destination.max_bytes = Some(bytes);
        self
    }

    /// Whether the feed publishes under a name, so that nothing is stored twice. It does by default.
    #[must_use]
    pub fn deduplicate(mut self, deduplicates: bool) -> Self {
        self.deduplicates = deduplicates;
        self
    }

    /// The name that the broker's management pages show.
    #[must_use]
    pub fn connection_name(mut self, name: impl Into<String>) -> Self {
        self.connection_name = name.into();
        self
    }

    pub(crate) fn to(connector: Connector, destination: Destination) -> Self {
        Self {
            connector,
            destination,
            deduplicates: true,
            connection_name: "dispatcher".to_owned(),
            encoder: Encoder::default(),
            session: None,
        }
    }

    fn log(&self) -> AppendLog {
        let mut log = AppendLog::new();
        log.deduplicates = self.deduplicates;
        if let Some(partitions) = self.destination.partitions {
            log.partitions = partitions;
            // Reading a slice cannot fail.
            log.hash = |key| murmur3::murmur3_32(&mut key.as_bytes(), MURMUR_SEED).unwrap_or(0);
        }
        log
    }

    async fn open(&mut self, producer: Option<&Producer>) -> Result<Vec<Numbered>, Fault> {
        self.close().await;
        if let Some((_, cause)) = self.destination.flaw() {
            return Err(Fault::config(cause));
        }
        let (nodes, name) = (self.connector.stream_nodes().await, &self.connection_name);
        let mut first = Login::open_any(&nodes, name).await?;
        let partitions = self.destination.ensure(&mut first.connection).await?;
        let leaders = leaders::connect(first, &nodes, &partitions, name).await?;
        let (session, last_messages) = Session::start(leaders, partitions, producer).await?;
        self.session = Some(session);
        Ok(last_messages)
    }

    fn session(&mut self) -> Result<&mut Session, Fault> {
        self.session.as_mut().ok_or_else(not_connected)
    }
}

impl Publisher for StreamPublisher {
    async fn connect(&mut self) -> Result<(), Fault> {
        self.open(None).await.map(drop)
    }

    async fn connect_as(&mut self, producer: &Producer) -> Result<Vec<Numbered>, Fault> {
        self.open(Some(producer)).await
    }

    async fn ready(&mut self) -> Result<(), Fault> {
        let session = self.session()?;
        poll_fn(|cx| session.poll_ready(cx)).await
    }

    async fn publish(&mut self, tag: Tag, message: &Message) -> Result<(), Fault> {
        let partition = self.log().partition_of(&message.id);
        self.append(tag, message, Placement { partition, number: None }).await
    }

    async fn append(
        &mut self,
        tag: Tag,
        message: &Message,
        placement: Placement,
    ) -> Result<(), Fault> {
        let session = self.session.as_mut().ok_or_else(not_connected)?;
        let sequence = session.name.as_deref().zip(placement.number);
        let id = sequence.map(|(_, number)| number.id);
        let head = self.encoder.head(message, sequence)?;
        session.push((placement.partition, id), tag, [head, &message.body])
    }

    async fn outcomes(&mut self) -> Result<Vec<(Tag, Outcome)>, Fault> {
        let session = self.session()?;
        poll_fn(|cx| session.poll_outcomes(cx)).await
    }

    fn append_log(&self) -> Option<AppendLog> {
        Some(self.log())
    }

    fn max_message_size(&self) -> Option<usize> {
        Some(self.session.as_ref()?.frame_max.saturating_sub(HEADER_ALLOWANCE))
    }

    fn destination(&self) -> Option<String> {
        Some(self.destination.to_string())
    }

    async fn close(&mut self) {
        if let Some(session) = self.session.take() {
            session.close().await;
        }
    }
}

impl std::fmt::Debug for StreamPublisher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("StreamPublisher")
            .field("connector", &self.connector)
            .field("destination", &self.destination)
            .finish_non_exhaustive()
    }
}
