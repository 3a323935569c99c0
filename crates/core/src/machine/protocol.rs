//! The facts that go into the machine and the actions that come out.

use std::sync::Arc;
use std::time::Duration;

use bson::Bson;

use crate::{
    Beginning, Encoder, Entry, Event, Fault, Message, Numbered, Outcome, Ownership, Placement,
    Position, Record, RecordRef, Replay, ResumeState, Scan, Survey, Tag, Uptime,
};

/// Pairs a request with its reply. It is never reused, so a late reply changes nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Call(u64);

impl Call {
    pub(super) fn advance(&mut self) -> Self {
        self.0 += 1;
        *self
    }
}

/// Something that happened outside.
#[derive(Debug)]
pub enum Fact {
    /// Only time has passed.
    Tick,
    /// The source answered.
    Source(Call, Result<SourceReply, Fault>),
    /// The store answered.
    Store(Call, Result<StoreReply, Fault>),
    /// The deleter answered.
    Deleted(Call, Result<(), Fault>),
    /// The link is up; or it failed, at any later time.
    Link(Call, Result<Receiver, Fault>),
    /// The receiver answered for these messages.
    Outcomes(Vec<(Tag, Outcome)>),
    /// The publisher found this message to be poison.
    Rejected(Tag, Fault),
    /// What the feed may use of a memory budget that it shares.
    Memory(Allowance),
    /// The task of a port has failed and cannot be restarted.
    Broken(Fault),
    /// The feed is asked to stop.
    Stop,
}

/// One feed's part of a shared memory budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allowance {
    /// The feed reads ahead only while it holds fewer bytes than this.
    pub bytes: usize,
    /// A read's size is known only afterwards. One that brings more bytes than this is dropped, and
    /// is repeated once this has risen. See
    /// [`Machine::waits_for_memory`](super::Machine::waits_for_memory).
    pub largest_read: usize,
    /// Whether another feed waits for memory.
    pub others_wait: bool,
}

impl Allowance {
    /// For a feed that shares no budget.
    pub const UNLIMITED: Self =
        Self { bytes: usize::MAX, largest_read: usize::MAX, others_wait: false };
}

/// What a publisher knows of the other end of its link.
#[derive(Debug, Default)]
pub struct Receiver {
    /// The largest body that it takes.
    pub size_limit: Option<usize>,
    /// Where messages go.
    pub destination: Option<String>,
    /// For a log that deduplicates, the producer's last message in each partition.
    pub last_messages: Vec<Numbered>,
}

/// Something to do outside.
#[derive(Debug)]
pub enum Action {
    /// Call the source, cancelling any earlier call.
    Source(Call, SourceRequest),
    /// Call the store, cancelling any earlier call.
    Store(Call, StoreRequest),
    /// Delete the documents with these values of `_id`, cancelling any earlier call. Only a
    /// [`deleting`](super::Machine::deleting) machine asks for this.
    Delete(Call, Vec<Bson>),
    /// Make a new link, dropping any earlier one.
    Connect(Call),
    /// Publish on the present link.
    Publish(Publish),
    /// Tell the listeners.
    Report(Event),
    /// The feed has ended, cleanly or with a halt.
    Exit(Result<(), Fault>),
}

/// One attempt to publish a message.
#[derive(Debug)]
pub struct Publish {
    /// Names the attempt.
    pub tag: Tag,
    /// What to publish.
    pub message: Arc<Message>,
    /// Where it goes, for an [`appending`](super::Machine::appending) machine.
    pub placement: Option<Placement>,
    /// When the lease ends. A process can be paused while the attempt waits in a queue. If the
    /// message is still unsent at this time, do not send it, and report the link as failed.
    pub before: Uptime,
}

/// A call of the [`Source`](crate::Source) port.
#[derive(Clone, Debug)]
pub enum SourceRequest {
    /// `now` or `survey`, as [`Beginning::survey`] chooses.
    Survey(Beginning),
    /// `open`.
    Open(Position),
    /// `open_replay`.
    OpenReplay(Replay),
    /// `read`, with its size in bytes.
    Read(usize),
}

/// The answer to a [`SourceRequest`].
#[derive(Debug)]
pub enum SourceReply {
    /// The present position, and what lies before it.
    Surveyed(Survey),
    /// It is open, live or for a replay.
    Opened,
    /// What it read.
    Read(Vec<Item>),
}

/// An [`Entry`] after encoding.
#[derive(Debug)]
pub enum Item {
    /// An encoded document.
    Record(Record),
    /// A place in the live history.
    Position(Position),
    /// A place in a replay.
    Scanned(Scan),
    /// Nothing follows.
    End,
}

impl Item {
    /// Encodes a document, and passes any other entry on.
    pub fn new(entry: Entry, encoder: &mut impl Encoder) -> Self {
        match entry {
            Entry::Document(document) => Self::Record(encoder.encode(&document)),
            Entry::Position(position) => Self::Position(position),
            Entry::Scanned(scan) => Self::Scanned(scan),
            Entry::End => Self::End,
        }
    }
}

/// A call of the [`Store`](crate::Store) port.
#[derive(Clone, Debug)]
pub enum StoreRequest {
    /// `acquire`.
    Acquire(Duration),
    /// `load`.
    Load,
    /// `renew`.
    Renew(Duration),
    /// `save`.
    Save(ResumeState),
    /// `quarantine`, with the reason.
    Quarantine(RecordRef, String),
    /// `record_halt`.
    RecordHalt(Fault),
    /// `release`.
    Release,
}

/// The answer to a [`StoreRequest`].
#[derive(Debug)]
pub enum StoreReply {
    /// Who owns the feed.
    Acquired(Ownership),
    /// The checkpoint.
    Loaded(Option<Box<ResumeState>>),
    /// Any other request succeeded.
    Done,
}
