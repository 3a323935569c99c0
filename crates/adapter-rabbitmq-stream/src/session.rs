//! The connections of a publisher that is ready to send, with a batch for each partition.

use std::task::{Context, Poll};

use bytes::{BufMut, BytesMut};
use dispatcher_core::{Fault, Numbered, Outcome, Producer, Tag};
use futures_util::future::join_all;
use rabbitmq_stream_protocol::commands::declare_publisher::DeclarePublisherCommand;
use rabbitmq_stream_protocol::commands::query_publisher_sequence::QueryPublisherRequest;

use crate::destination::Partition;
use crate::fault::{self, code, require_ok};
use crate::frame::{Frame, key};
use crate::ledger::Ledger;
use crate::login::Login;
use crate::read_back;

/// A batch is sent at this size, or as soon as the feed has no more messages for now.
const BATCH_BYTES: usize = 128 << 10;
/// The publisher takes no message while the sockets have this much left to take.
const MAX_UNSENT_BYTES: usize = 1 << 20;
/// Size, key, version, publisher and the number of messages.
const FRAME_HEAD: usize = 4 + 2 + 2 + 1 + 4;
/// A message's id and size.
const ENTRY_HEAD: usize = 8 + 4;

pub(crate) struct Session {
    leaders: Vec<Login>,
    /// A writer's index is its publisher id, and the correlation id of its queries.
    writers: Vec<Writer>,
    /// `None` if the broker is not to deduplicate.
    pub(crate) name: Option<String>,
    pub(crate) frame_max: usize,
    outcomes: Vec<(Tag, Outcome)>,
    /// Nothing is sent after a failure, so that no message passes a lost one.
    failure: Option<Fault>,
}

struct Writer {
    stream: String,
    leader: usize,
    batch: BytesMut,
    batch_messages: u32,
    ledger: Ledger,
}

impl Session {
    /// Declares a publisher for each partition. With a `producer`, it gives their last messages.
    pub(crate) async fn start(
        mut leaders: Vec<Login>,
        partitions: Vec<Partition>,
        producer: Option<&Producer>,
    ) -> Result<(Self, Vec<Numbered>), Fault> {
        let name = producer.map(|producer| producer.name.clone());
        let (mut writers, mut last_messages) = (Vec::new(), Vec::new());
        for (index, Partition { stream, leader, .. }) in (0..=u8::MAX).zip(partitions) {
            let found = leaders.iter_mut().enumerate().find(|(_, login)| login.address == leader);
            let (leader, Login { connection, .. }) = found.ok_or_else(|| {
                let (host, port) = &leader;
                Fault::transient(format!(
                    "another node than the stream's leader answers at {host}:{port}"
                ))
                .with_fix("give each node its own stream.advertised_host or stream.advertised_port")
            })?;
            let mut highest_id = None;
            if let Some(Producer { name, known_ids, .. }) = producer {
                let known_id = known_ids.get(usize::from(index)).copied().unwrap_or(0);
                let last = read_back::last_message(connection, &stream, name, known_id).await?;
                highest_id = Some(known_id);
                last_messages.push(last);
            }
            let (batch, ledger) = (BytesMut::new(), Ledger::new(highest_id));
            writers.push(Writer { stream, leader, batch, batch_messages: 0, ledger });
        }
        // A connection that has a publisher is not read during a resource alarm, so these go last.
        for (index, Writer { stream, leader, .. }) in (0..=u8::MAX).zip(&writers) {
            let request =
                |id| DeclarePublisherCommand::new(id, index, name.clone(), stream.clone());
            let mut answer = leaders[*leader].connection.request(request).await?;
            match answer.u16()? {
                code::PRECONDITION_FAILED => return Err(fault::alarm()),
                code => require_ok(code, format_args!("publish to {stream:?}"))?,
            }
        }
        let frame_max = leaders.iter().map(|login| login.frame_max).min().unwrap_or(0);
        let (outcomes, failure) = (Vec::new(), None);
        Ok((Self { leaders, writers, name, frame_max, outcomes, failure }, last_messages))
    }

    /// Adds a message to its partition's batch.
    pub(crate) fn push(
        &mut self,
        (partition, id): (u16, Option<u64>),
        tag: Tag,
        [head, body]: [&[u8]; 2],
    ) -> Result<(), Fault> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let (index, length, limit) =
            (usize::from(partition), head.len() + body.len(), self.frame_max);
        let batched = self.writers.get(index).ok_or_else(fault::not_connected)?.batch.len();
        let alone = FRAME_HEAD + ENTRY_HEAD + length;
        if alone > limit {
            return Err(Fault::poison(format!(
                "its message is {alone} bytes with its headers, and the limit is {limit}"
            ))
            .with_fix("raise stream.frame_max on the broker"));
        }
        if batched + alone > limit.min(BATCH_BYTES) {
            self.send_batch(index)?;
        }
        let writer = &mut self.writers[index];
        writer.batch.put_u64(writer.ledger.sent(id, tag));
        writer.batch.put_u32(length as u32);
        writer.batch_messages += 1;
        writer.batch.put_slice(head);
        writer.batch.put_slice(body);
        Ok(())
    }

    pub(crate) fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        if self.is_full() {
            self.poll_connections(cx);
        }
        match &self.failure {
            Some(failure) => Poll::Ready(Err(failure.clone())),
            None if self.is_full() => Poll::Pending,
            None => Poll::Ready(Ok(())),
        }
    }

    pub(crate) fn poll_outcomes(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Vec<(Tag, Outcome)>, Fault>> {
        if self.failure.is_none() {
            self.failure = (0..self.writers.len()).try_for_each(|it| self.send_batch(it)).err();
        }
        self.poll_connections(cx);
        if !self.outcomes.is_empty() {
            return Poll::Ready(Ok(std::mem::take(&mut self.outcomes)));
        }
        self.failure.clone().map_or(Poll::Pending, |failure| Poll::Ready(Err(failure)))
    }

    pub(crate) async fn close(self) {
        join_all(self.leaders.into_iter().map(Login::close)).await;
    }

    fn is_full(&self) -> bool {
        let unsent = self.leaders.iter().map(|login| login.connection.unsent_bytes());
        unsent.sum::<usize>() > MAX_UNSENT_BYTES
    }

    /// Queues the partition's batch, if it has one, and then any query that is due.
    fn send_batch(&mut self, index: usize) -> Result<(), Fault> {
        let writer = self.writers.get_mut(index).ok_or_else(fault::malformed)?;
        let connection = &mut self.leaders[writer.leader].connection;
        let messages = std::mem::take(&mut writer.batch_messages);
        if messages > 0 {
            let output = connection.output();
            output.put_u32((FRAME_HEAD - size_of::<u32>() + writer.batch.len()) as u32);
            output.put_u16(key::PUBLISH);
            output.put_u16(1);
            output.put_u8(index as u8);
            output.put_u32(messages);
            output.put_slice(&writer.batch);
            writer.batch.clear();
        }
        match &self.name {
            Some(name) if writer.ledger.start_query(messages > 0) => {
                let (name, stream) = (name.clone(), writer.stream.clone());
                connection.queue(QueryPublisherRequest::new(index as u32, name, stream))
            }
            _ => Ok(()),
        }
    }

    fn poll_connections(&mut self, cx: &mut Context<'_>) {
        for leader in 0..self.leaders.len() {
            while self.failure.is_none()
                && let Poll::Ready(frame) = self.leaders[leader].connection.poll_frame(cx)
            {
                self.failure = frame.and_then(|frame| self.receive(frame)).err();
            }
        }
    }

    fn receive(&mut self, mut frame: Frame) -> Result<(), Fault> {
        let index = match frame.key {
            key::PUBLISH_CONFIRM | key::PUBLISH_ERROR => usize::from(frame.u8()?),
            key::PUBLISHER_SEQUENCE => frame.u32()? as usize,
            key::METADATA_UPDATE => {
                let (_code, stream) = (frame.u16()?, frame.text()?);
                return require_ok(code::NOT_AVAILABLE, format_args!("publish to {stream:?}"));
            }
            _ => return Ok(()),
        };
        let Writer { stream, ledger, .. } =
            self.writers.get_mut(index).ok_or_else(fault::malformed)?;
        match frame.key {
            key::PUBLISH_CONFIRM => {
                frame.list(|frame| frame.u64().map(|id| ledger.confirmed(id)))?
            }
            key::PUBLISH_ERROR => {
                let (_errors, _id) = (frame.u32()?, frame.u64()?);
                let refusal = fault::refused(frame.u16()?);
                return Err(refusal.with_context(format_args!("cannot publish to {stream:?}")));
            }
            _ => {
                require_ok(
                    frame.u16()?,
                    format_args!("read the last publishing id of {stream:?}"),
                )?;
                ledger.answered(frame.u64()?)?;
            }
        }
        let stored = std::iter::from_fn(|| ledger.pop_stored());
        self.outcomes.extend(stored.map(|tag| (tag, Outcome::Confirmed)));
        self.send_batch(index)
    }
}
