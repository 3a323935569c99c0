//! Finds a producer's last message in a stream.

use std::collections::HashMap;

use dispatcher_core::{Fault, Numbered, Stamp};
use rabbitmq_stream_protocol::commands::credit::CreditCommand;
use rabbitmq_stream_protocol::commands::query_publisher_sequence::QueryPublisherRequest;
use rabbitmq_stream_protocol::commands::subscribe::{OffsetSpecification, SubscribeCommand};
use rabbitmq_stream_protocol::commands::unsubscribe::UnSubscribeCommand;
use tokio::time::timeout;

use crate::connection::Connection;
use crate::fault::require_ok;
use crate::frame::{Frame, key};
use crate::message::find_stamp;

/// How far back other programs' messages are searched.
const MAX_SEARCH_BYTES: usize = 256 << 20;
/// The number of offsets before the last chunk that are searched first. It then doubles.
const FIRST_WINDOW: u64 = 256;
const SUBSCRIPTION: u8 = 0;
const CHUNKS_IN_FLIGHT: u16 = 16;

pub(crate) async fn last_id(
    broker: &mut Connection,
    stream: &str,
    name: &str,
) -> Result<u64, Fault> {
    let request = |id| QueryPublisherRequest::new(id, name.to_owned(), stream.to_owned());
    let mut answer = broker.request(request).await?;
    require_ok(answer.u16()?, format_args!("read the last publishing id of {stream:?}"))?;
    answer.u64()
}

/// The last id, with its message's stamp if the id is above `known_id` and the message is found.
pub(crate) async fn last_message(
    broker: &mut Connection,
    stream: &str,
    name: &str,
    known_id: u64,
) -> Result<Numbered, Fault> {
    let id = last_id(broker, stream, name).await?;
    let mut search = Search { broker, stream, name, id, bytes_read: 0, stamp: None };
    if id > known_id {
        search.run().await?;
    }
    Ok(Numbered { id, stamp: search.stamp.unwrap_or_default() })
}

struct Search<'a> {
    broker: &'a mut Connection,
    stream: &'a str,
    name: &'a str,
    id: u64,
    bytes_read: usize,
    stamp: Option<Stamp>,
}

impl Search<'_> {
    async fn run(&mut self) -> Result<(), Fault> {
        let mut searched_from = self.read(OffsetSpecification::Last, 0).await?;
        let mut window = FIRST_WINDOW;
        while let Some(end) = searched_from.filter(|end| *end > 0 && !self.is_over()) {
            let from = OffsetSpecification::Offset(end.saturating_sub(window));
            // The broker starts later than asked where retention has removed the offset.
            searched_from = self.read(from, end).await?.filter(|start| *start < end);
            window = window.saturating_mul(2);
        }
        Ok(())
    }

    /// Searches the chunks from `from` through the first that begins at or after `end`, and gives
    /// the offset of the first one.
    async fn read(&mut self, from: OffsetSpecification, end: u64) -> Result<Option<u64>, Fault> {
        let stream = self.stream;
        let request = |id| {
            let (stream, properties) = (stream.to_owned(), HashMap::new());
            SubscribeCommand::new(id, SUBSCRIPTION, stream, from, CHUNKS_IN_FLIGHT, properties)
        };
        require_ok(self.broker.request(request).await?.u16()?, format_args!("read {stream:?}"))?;
        let mut start = None;
        // A stream whose messages have all expired delivers nothing.
        while let Ok(frame) = timeout(self.broker.node.timeout(), self.next_chunk()).await {
            let offset = self.search(frame?)?;
            start.get_or_insert(offset);
            if offset >= end || self.is_over() {
                break;
            }
            self.broker.queue(CreditCommand::new(SUBSCRIPTION, 1))?;
        }
        self.broker.request(|id| UnSubscribeCommand::new(id, SUBSCRIPTION)).await?;
        Ok(start)
    }

    async fn next_chunk(&mut self) -> Result<Frame, Fault> {
        loop {
            let frame = self.broker.next_frame().await?;
            if frame.key == key::DELIVER {
                return Ok(frame);
            }
        }
    }

    /// Gives the chunk's first offset.
    fn search(&mut self, mut chunk: Frame) -> Result<u64, Fault> {
        // The subscription, version, type, two counts, time and epoch.
        chunk.bytes(1 + 1 + 1 + 2 + 4 + 8 + 8)?;
        let offset = chunk.u64()?;
        let rest = chunk.into_rest();
        self.bytes_read += rest.len();
        self.stamp = find_stamp(&rest, self.name, self.id);
        Ok(offset)
    }

    fn is_over(&self) -> bool {
        self.stamp.is_some() || self.bytes_read >= MAX_SEARCH_BYTES
    }
}
