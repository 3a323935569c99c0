//! Which stream to read, and from where.

use std::{collections::BTreeSet, time::SystemTime};

/// A RabbitMQ stream to read with [`Subscriber::start_stream`](crate::Subscriber::start_stream). A
/// name converts into it.
///
/// ```no_run
/// use std::time::{Duration, SystemTime};
/// use dispatcher_bus::{Message, Start, Stream, Subscriber, Tapeworm};
/// use serde_json::Value;
///
/// # async fn example(broker: dispatcher_bus::Broker) -> Result<(), dispatcher_bus::Error> {
/// let an_hour_ago = SystemTime::now() - Duration::from_secs(3600);
/// let subscription = Subscriber::new()
///     .envelope(Tapeworm)
///     .on("order.placed", async |event: Value, message: Message| {
///         println!("{event} at offset {:?}", message.stream_offset());
///         Ok(())
///     })
///     .start_stream(&broker, Stream::new("shop.commits").start(Start::Time(an_hour_ago)))
///     .await?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Stream {
    pub(super) name: String,
    pub(super) start: Start,
    pub(super) skipped: BTreeSet<u64>,
}

/// Where to begin in a [`Stream`], unless middleware such as the inbox's has saved a position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// With the oldest message that the stream still has.
    #[default]
    First,
    /// With the messages that the broker stored from this time on. Some earlier ones may come too,
    /// because the broker takes whole seconds and starts with a whole batch.
    Time(SystemTime),
    /// After the message with this [offset](crate::Message::stream_offset).
    After(u64),
}

impl Stream {
    /// A stream that exists, or one partition of a super stream, such as `orders-0`.
    pub fn new(name: impl Into<String>) -> Self {
        Self { name: name.into(), start: Start::First, skipped: BTreeSet::new() }
    }

    /// Where to begin. The default is [`Start::First`].
    pub fn start(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Gives up the message at this offset, which can never be handled. Call it once for each.
    pub fn skip(mut self, offset: u64) -> Self {
        self.skipped.insert(offset);
        self
    }
}

impl From<&str> for Stream {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl From<String> for Stream {
    fn from(name: String) -> Self {
        Self::new(name)
    }
}
