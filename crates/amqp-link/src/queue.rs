//! Requests about one queue.

use std::time::Duration;

use amqprs::{
    BasicProperties,
    channel::{
        BasicConsumeArguments, BasicGetArguments, BasicQosArguments, ConsumerMessage,
        QueueDeclareArguments,
    },
};
use tokio::{sync::mpsc::UnboundedReceiver, time::Instant};

use crate::{Error, ErrorKind, Link, short};

/// How long RabbitMQ waits for a quorum queue's counts. It then reports both as zero.
const COUNT_TIME: Duration = Duration::from_millis(250);

/// A message as the broker hands it out.
#[derive(Debug)]
pub struct Delivery {
    /// Names it in an ack or a nack on the same link.
    pub tag: u64,
    /// The exchange that it was published to.
    pub exchange: String,
    /// The key that it was published with.
    pub routing_key: String,
    /// Whether the broker has handed it out before.
    pub redelivered: bool,
    /// Its AMQP properties.
    pub properties: BasicProperties,
    /// The payload.
    pub body: Vec<u8>,
}

/// What a queue has at one moment.
#[derive(Clone, Copy, Debug)]
pub struct QueueCounts {
    /// The messages that are ready for delivery.
    pub messages: u32,
    /// The consumers, on any connection.
    pub consumers: u32,
}

impl Link {
    /// The number of ready messages in the queue. A missing queue is `Refused(404)`.
    pub async fn find_queue(&self, name: &str) -> Result<u32, Error> {
        Ok(self.queue_counts(name).await?.messages)
    }

    /// Looks a queue up. A missing queue is `Refused(404)`.
    pub async fn queue_counts(&self, name: &str) -> Result<QueueCounts, Error> {
        let find = QueueDeclareArguments::new(short("queue name", name)?).passive(true).finish();
        let action = format!("find the queue {name:?}");
        let found = self.call(action, async |channel| channel.queue_declare(find).await);
        let (_, messages, consumers) = found.await?.unwrap_or_default();
        Ok(QueueCounts { messages, consumers })
    }

    /// Like [`Link::queue_counts`], but asks again while the counts may be the zeros that RabbitMQ
    /// reports for a slow quorum queue. Only the time that the answer took tells them from real
    /// ones, so the zeros for a queue without a leader, which come at once, are returned.
    pub async fn answered_queue_counts(&self, name: &str) -> Result<QueueCounts, Error> {
        let (deadline, mut round_trip) = (Instant::now() + self.limit, Duration::MAX);
        loop {
            let asked = Instant::now();
            let counts = self.queue_counts(name).await?;
            let took = asked.elapsed();
            if counts.messages > 0 || counts.consumers > 0 || took < COUNT_TIME {
                return Ok(counts);
            }
            // Every answer of a distant broker is late. The margin allows for a varying delay.
            round_trip = round_trip.min(self.shortest_round_trip().await?);
            if took < round_trip + COUNT_TIME / 2 {
                return Ok(counts);
            }
            if Instant::now() >= deadline {
                let cause = format!("the queue {name:?} did not answer in {:?}", self.limit);
                return Err(Error::new(ErrorKind::Timeout, cause)
                    .with_fix("check the load on the node that leads the queue, and its disk"));
            }
        }
    }

    /// Times a request that involves no queue. It has no effect, since [`Link::consume`] sets the
    /// prefetch for each consumer.
    async fn shortest_round_trip(&self) -> Result<Duration, Error> {
        let mut shortest = Duration::MAX;
        for _ in 0..3 {
            let (asked, unlimited) = (Instant::now(), BasicQosArguments::new(0, 0, false));
            self.call("reach the broker", async |channel| channel.basic_qos(unlimited).await)
                .await?;
            shortest = shortest.min(asked.elapsed());
        }
        Ok(shortest)
    }

    /// Takes a queue's first message. Unlike a count, this waits for a quorum queue that is slow.
    pub async fn get(&self, queue: &str) -> Result<Option<Delivery>, Error> {
        let get = BasicGetArguments::new(short("queue name", queue)?);
        let got =
            self.call(format!("read {queue:?}"), async |channel| channel.basic_get(get).await);
        Ok(got.await?.map(|(got, properties, body)| Delivery {
            tag: got.delivery_tag(),
            exchange: got.exchange().clone(),
            routing_key: got.routing_key().clone(),
            redelivered: got.redelivered(),
            properties,
            body,
        }))
    }

    /// Starts a consumer. `prefetch` bounds the receiver, whose items [`Delivery::new`] reads.
    pub async fn consume(
        &self,
        arguments: BasicConsumeArguments,
        prefetch: u16,
    ) -> Result<UnboundedReceiver<ConsumerMessage>, Error> {
        let action = format!("consume from {:?}", short("queue name", &arguments.queue)?);
        let consuming = self.call(action, async move |channel| {
            channel.basic_qos(BasicQosArguments::new(0, prefetch, false)).await?;
            channel.basic_consume_rx(arguments).await
        });
        Ok(consuming.await?.1)
    }
}

impl Delivery {
    /// It is never `None` for a message that amqprs has delivered.
    pub fn new(message: ConsumerMessage) -> Option<Self> {
        let deliver = message.deliver?;
        Some(Self {
            tag: deliver.delivery_tag(),
            exchange: deliver.exchange().clone(),
            routing_key: deliver.routing_key().clone(),
            redelivered: deliver.redelivered(),
            properties: message.basic_properties?,
            body: message.content?,
        })
    }
}
