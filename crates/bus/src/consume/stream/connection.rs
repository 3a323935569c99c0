//! One connection's messages of a stream, in order and with none missing.

use std::sync::Arc;

use amqprs::channel::{BasicAckArguments, BasicCancelArguments, BasicConsumeArguments};
use dispatcher_amqp_link::{self as amqp, Delivery, Link, set_header};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::cursor::{self, Cursor, Known};
use crate::{
    Connector, Error, ErrorKind, StreamPosition,
    consume::{
        copy::Copier,
        prefetch::{Prefetch, Receiver, Reservation, Window},
    },
    message::Received,
};

/// The name of both the consumer's argument and the header that the broker adds.
const OFFSET: &str = "x-stream-offset";

pub(super) struct Connection {
    stream: String,
    link: Link,
    copier: Copier,
    window: Window,
    /// Cancelled when the next connection needs another prefetch.
    resizing: CancellationToken,
    deliveries: Receiver,
    /// The message that `open` has read, if it is still to be handled.
    first: Option<Entry>,
    /// The handled message that `open` has read again.
    pub(super) resumed_after: Option<StreamPosition>,
    last_offset: Option<u64>,
    /// Retention had not reached this reader when the broker sent the deliveries up to this tag.
    checked_tag: u64,
    unacked: u16,
}

/// A message of the stream.
pub(super) struct Entry {
    pub(super) tag: u64,
    pub(super) position: StreamPosition,
    pub(super) received: Received,
    pub(super) reservation: Reservation,
}

impl Connection {
    /// Starts to consume, and checks that the stream continues from `cursor`.
    pub(super) async fn open(
        connector: &Connector,
        stream: &str,
        cursor: Cursor,
        prefetch: &Arc<Prefetch>,
    ) -> Result<Self, Error> {
        loop {
            let link = connector.open_repairing(&format!("{stream} (reading)")).await?;
            let resizing = CancellationToken::new();
            let window = prefetch.window(resizing.clone());
            let messages = link.consume(arguments(stream, "", cursor)?, window.count).await;
            let mut this = Self {
                stream: stream.to_owned(),
                deliveries: window.meter(messages.map_err(|error| explain(error, stream))?),
                copier: Copier::new(stream, &link),
                link,
                window,
                resizing,
                first: None,
                resumed_after: None,
                last_offset: None,
                checked_tag: 0,
                unacked: 0,
            };
            let Cursor::Known(known) = cursor else { return Ok(this) };
            let found = this.find(known).await;
            if matches!(found, Ok(true)) {
                return Ok(this);
            }
            this.close().await;
            found?;
        }
    }

    /// `None` means that a new connection has to take over, though nothing has failed.
    pub(super) async fn next(&mut self) -> Result<Option<Entry>, Error> {
        if let Some(first) = self.first.take() {
            return Ok(Some(first));
        }
        self.window.grow_if_due();
        let Some(entry) = self.receive().await? else { return Ok(None) };
        let offset = entry.position.offset;
        match self.last_offset.replace(offset) {
            Some(last) if offset <= last => return Ok(None),
            // The broker's own tracking entries take offsets. But it also moves a slow reader past
            // what retention has removed, and only the stream's beginning tells the two apart.
            Some(last) if offset > last + 1 && entry.tag > self.checked_tag => {
                let oldest = self.oldest_offset().await?;
                if oldest > last {
                    return Err(cursor::removed(&self.stream, last, oldest));
                }
            }
            _ => {}
        }
        Ok(Some(entry))
    }

    /// An ack only lets the broker send more, so several messages share one, and `next` is left to
    /// report a failure.
    pub(super) async fn ack(&mut self, tag: u64) {
        self.unacked += 1;
        if self.deliveries.is_empty() || self.unacked >= self.window.count / 2 {
            self.unacked = 0;
            self.send_ack(BasicAckArguments::new(tag, true)).await;
        }
    }

    pub(super) async fn close(self) {
        self.link.close().await;
    }

    /// Reads the first message, which should be `known`. `false` means that the prefetch changed.
    async fn find(&mut self, known: Known) -> Result<bool, Error> {
        let limit = self.link.time_limit();
        let Ok(entry) = timeout(limit, self.receive()).await else {
            // The silence says something about the stream only if the broker answers.
            self.link.find_queue(&self.stream).await?;
            return Err(known.not_delivered(&self.stream, limit));
        };
        let Some(entry) = entry? else { return Ok(false) };
        self.last_offset = Some(entry.position.offset);
        if !known.is(entry.position) {
            let oldest = self.oldest_offset().await?;
            known.check_other(&self.stream, entry.position.offset, oldest)?;
        } else if known.is_handled {
            self.resumed_after = Some(entry.position);
            self.ack(entry.tag).await;
            return Ok(true);
        }
        self.first = Some(entry);
        Ok(true)
    }

    async fn receive(&mut self) -> Result<Option<Entry>, Error> {
        let (delivery, reservation) = tokio::select! {
            biased;
            error = self.link.liveness().ended() => return Err(error.into()),
            () = self.resizing.cancelled() => return Ok(None),
            Some(delivery) = self.deliveries.recv() => delivery,
        };
        let tag = delivery.tag;
        let (position, received) = self.read(delivery)?;
        Ok(Some(Entry { tag, position, received, reservation }))
    }

    fn read(&self, delivery: Delivery) -> Result<(StreamPosition, Received), Error> {
        let (mut received, _) = self.copier.read(delivery);
        let offset = received.properties.headers.get(OFFSET).and_then(|it| it.as_u64());
        let offset = offset.ok_or_else(|| no_offset(&self.stream, &received))?;
        let id = received.properties.message_id.as_deref().unwrap_or_default();
        let position = StreamPosition::of(offset, id, &received.body);
        received.position = Some(position);
        Ok((position, received))
    }

    /// AMQP has no request for it, so a second consumer reads the stream's first message.
    async fn oldest_offset(&mut self) -> Result<u64, Error> {
        let consumer = format!("oldest-after-{}", self.checked_tag);
        let arguments = arguments(&self.stream, &consumer, Cursor::First)?;
        let mut messages = self.link.consume(arguments, 1).await?;
        let message = timeout(self.link.time_limit(), messages.recv()).await;
        let delivery = message.ok().flatten().and_then(Delivery::new).ok_or_else(|| {
            let cause = format!("the stream {:?} did not deliver its first message", self.stream);
            Error::new(ErrorKind::Timeout, cause)
        })?;
        let cancel = BasicCancelArguments::new(&consumer);
        let action = format!("stop a consumer of {:?}", self.stream);
        self.link.call(action, async |channel| channel.basic_cancel(cancel).await).await?;
        self.checked_tag = delivery.tag;
        self.send_ack(BasicAckArguments::new(delivery.tag, false)).await;
        Ok(self.read(delivery)?.0.offset)
    }

    async fn send_ack(&self, ack: BasicAckArguments) {
        tokio::select! {
            biased;
            _ = self.link.liveness().ended() => {}
            _ = self.link.channel().basic_ack(ack) => {}
        }
    }
}

fn arguments(stream: &str, consumer: &str, from: Cursor) -> Result<BasicConsumeArguments, Error> {
    let mut consume = BasicConsumeArguments::new(stream, consumer);
    set_header(&mut consume.arguments, OFFSET, from.argument())?;
    Ok(consume)
}

fn explain(error: amqp::Error, stream: &str) -> Error {
    match error.kind() {
        amqp::ErrorKind::Refused(404) => Error::from(error).with_fix(
            "start the stream's publisher first, or declare the stream; for a super stream, read \
             each partition by its own name, such as NAME-0",
        ),
        amqp::ErrorKind::Refused(406) if error.message().contains(OFFSET) => not_a_stream(stream),
        _ => error.into(),
    }
}

fn no_offset(stream: &str, received: &Received) -> Error {
    if !received.was_repaired {
        return not_a_stream(stream);
    }
    let cause = format!("the offset of the next message of {stream:?} cannot be read");
    Error::new(ErrorKind::Stalled, format!("{cause}, since its headers are nested too deep"))
        .with_fix("start after that message, with `Start::Time`")
}

fn not_a_stream(name: &str) -> Error {
    Error::config(format!("{name:?} is a queue, and not a stream")).with_fix(
        "consume a queue with `start`, or name a stream, whose x-queue-type is \"stream\"",
    )
}
