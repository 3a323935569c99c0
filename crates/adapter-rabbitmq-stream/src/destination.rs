//! The stream or super stream that a publisher writes to: declaring it, and finding its partitions.

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::time::Duration;

use dispatcher_core::Fault;
use rabbitmq_stream_protocol::commands::create_stream::CreateStreamCommand;
use rabbitmq_stream_protocol::commands::create_super_stream::CreateSuperStreamCommand;
use rabbitmq_stream_protocol::commands::metadata::MetadataCommand;
use rabbitmq_stream_protocol::commands::superstream_partitions::SuperStreamPartitionsRequest;

use crate::connection::Connection;
use crate::fault::{self, code, require_ok};
use crate::frame::Frame;
use crate::login::Address;

/// A connection tells its publishers apart by one byte.
pub(crate) const MAX_PARTITIONS: u16 = 256;
const MAX_NAME_BYTES: usize = 200;
/// The broker names a directory after the vhost and the stream. If that name is too long for the
/// file system, the broker tries again without end, and fills its log.
const MAX_NAME_AND_VHOST_BYTES: usize = 230;
/// Retention removes whole segments, which have this size unless the stream says otherwise. With a
/// limit below two segments, it would remove the newest messages too.
const DEFAULT_SEGMENT_BYTES: u64 = 500_000_000;
const SEGMENTS_IN_LIMIT: u64 = 10;
/// A segment can exceed its size by all the messages in flight.
const LEAST_MAX_BYTES: u64 = 50_000_000;

#[derive(Clone, Debug)]
pub(crate) struct Destination {
    pub(crate) name: String,
    /// `None` for a plain stream.
    pub(crate) partitions: Option<NonZeroU16>,
    pub(crate) max_age: Option<Duration>,
    pub(crate) max_bytes: Option<u64>,
}

/// A stream, and the node that takes its writes.
pub(crate) struct Partition {
    pub(crate) stream: String,
    pub(crate) leader: Address,
    pub(crate) has_replicas: bool,
}

impl Destination {
    /// The config key whose value the broker would refuse or silently change, and why.
    pub(crate) fn flaw(&self) -> Option<(&'static str, String)> {
        let name = &self.name;
        Some(if name.is_empty() || name.len() > MAX_NAME_BYTES {
            ("stream", format!("a stream's name has from 1 to {MAX_NAME_BYTES} bytes"))
        } else if name.starts_with("amq.") || name.contains(char::is_control) {
            (
                "stream",
                "a stream's name cannot start with `amq.` or hold a control character".into(),
            )
        } else if self.partitions.is_some_and(|count| count.get() > MAX_PARTITIONS) {
            ("partitions", format!("a super stream has at most {MAX_PARTITIONS} partitions"))
        } else if self.max_age.is_some_and(|age| age.as_secs() == 0) {
            ("stream_max_age", "a stream keeps its messages for at least 1 s".into())
        } else if self.max_bytes.is_some_and(|bytes| bytes < LEAST_MAX_BYTES) {
            let cause = "a limit below 50MB could remove messages as soon as they are stored";
            ("stream_max_bytes", cause.into())
        } else {
            return None;
        })
    }

    /// Its partitions in order, after declaring it if it is missing.
    pub(crate) async fn ensure(&self, broker: &mut Connection) -> Result<Vec<Partition>, Fault> {
        if let Some(partitions) = self.find(broker).await? {
            return Ok(partitions);
        }
        self.declare(broker).await?;
        self.find(broker).await?.ok_or_else(|| {
            Fault::transient(format!("cannot declare {self}: its name is taken"))
                .with_fix("choose a name that no queue or exchange of another kind has")
        })
    }

    /// Its partitions in order, or `None` if it is missing.
    pub(crate) async fn find(
        &self,
        broker: &mut Connection,
    ) -> Result<Option<Vec<Partition>>, Fault> {
        let name = &self.name;
        let Some(count) = self.partitions else {
            let found = locate(broker, vec![name.clone()]).await?;
            if found.is_none() && self.list_partitions(broker).await?.contains(&format!("{name}-0"))
            {
                return Err(Fault::transient(format!("{name:?} is a super stream"))
                    .with_fix("set partitions to the number that it has"));
            }
            return Ok(found);
        };
        let streams = self.list_partitions(broker).await?;
        if streams.is_empty() {
            Ok(None)
        } else if streams.len() == usize::from(count.get()) {
            locate(broker, streams).await
        } else {
            let found = streams.len();
            let fix = format!(
                "if a partition was deleted, delete the whole super stream, and run `dispatcherd \
                 checkpoint reset --to beginning` to fill a new one; if it never had {count}, set \
                 partitions = {found}"
            );
            Err(Fault::transient(format!("{self} has {found} partitions, and not {count}"))
                .with_fix(fix)
                .with_summary("its super stream has another number of partitions"))
        }
    }

    /// Fails if the name is too long to be declared in this vhost.
    pub(crate) fn check_length(&self, vhost: &str) -> Result<(), Fault> {
        if self.name.len() + vhost.len() > MAX_NAME_AND_VHOST_BYTES {
            return Err(Fault::fatal(format!(
                "cannot declare {self}: its name and its vhost may have \
                 {MAX_NAME_AND_VHOST_BYTES} bytes together"
            ))
            .with_fix("choose a shorter name"));
        }
        Ok(())
    }

    async fn list_partitions(&self, broker: &mut Connection) -> Result<Vec<String>, Fault> {
        let request = |id| SuperStreamPartitionsRequest::new(id, self.name.clone());
        let mut answer = broker.request(request).await?;
        match answer.u16()? {
            code::NO_STREAM => return Ok(Vec::new()),
            code => require_ok(code, format_args!("list the partitions of {self}"))?,
        }
        answer.list(Frame::text)
    }

    async fn declare(&self, broker: &mut Connection) -> Result<(), Fault> {
        self.check_length(broker.node.vhost())?;
        let segment = self.max_bytes.map(|bytes| bytes / SEGMENTS_IN_LIMIT);
        let segment = segment.filter(|bytes| *bytes < DEFAULT_SEGMENT_BYTES);
        let retention = [
            segment.map(|bytes| ("stream-max-segment-size-bytes".to_owned(), bytes.to_string())),
            self.max_age.map(|age| ("max-age".to_owned(), format!("{}s", age.as_secs()))),
            self.max_bytes.map(|bytes| ("max-length-bytes".to_owned(), bytes.to_string())),
        ];
        let (name, arguments) = (self.name.clone(), retention.into_iter().flatten().collect());
        let mut answer = match self.partitions {
            None => broker.request(|id| CreateStreamCommand::new(id, name, arguments)).await?,
            Some(count) => {
                let keys = Vec::from_iter((0..count.get()).map(|index| index.to_string()));
                let streams = keys.iter().map(|key| format!("{name}-{key}")).collect();
                let request =
                    |id| CreateSuperStreamCommand::new(id, name, streams, keys, arguments);
                broker.request(request).await?
            }
        };
        match answer.u16()? {
            code::STREAM_EXISTS => Ok(()),
            code => require_ok(code, format_args!("declare {self}")),
        }
    }
}

impl std::fmt::Display for Destination {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kind = if self.partitions.is_some() { "super stream" } else { "stream" };
        write!(f, "the {kind} {:?}", self.name)
    }
}

/// The leader of each stream, or `None` if one of them is missing.
async fn locate(
    broker: &mut Connection,
    streams: Vec<String>,
) -> Result<Option<Vec<Partition>>, Fault> {
    let mut answer = broker.request(|id| MetadataCommand::new(id, streams.clone())).await?;
    let nodes: HashMap<u16, Address> = answer.list(|frame| {
        let (reference, host, port) = (frame.u16()?, frame.text()?, frame.u32()?);
        Ok((reference, (host, u16::try_from(port).map_err(|_| fault::malformed())?)))
    })?;
    let states: HashMap<String, (u16, u16, bool)> = answer.list(|frame| {
        let (stream, code, leader) = (frame.text()?, frame.u16()?, frame.u16()?);
        let replicas: Vec<u16> = frame.list(Frame::u16)?;
        Ok((stream, (code, leader, !replicas.is_empty())))
    })?;
    let partition = |stream: String| match states.get(&stream).ok_or_else(fault::malformed)? {
        (code::NO_STREAM, ..) => Ok(None),
        (code::OK, leader, has_replicas) if let Some(leader) = nodes.get(leader) => {
            Ok(Some(Partition { stream, leader: leader.clone(), has_replicas: *has_replicas }))
        }
        _ => Err(fault::refused(code::NOT_AVAILABLE)
            .with_context(format_args!("cannot find the leader of {stream:?}"))),
    };
    streams.into_iter().map(partition).collect()
}
