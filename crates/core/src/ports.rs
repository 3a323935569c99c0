//! The four traits that adapters implement.
//!
//! Each port is driven by one task, a call at a time. An adapter times its own calls: one that
//! never returns holds that port up until the feed stops.

use std::time::Duration;

use bson::{RawDocument, RawDocumentBuf};

use crate::{
    Fault, Gap, Message, Ownership, Position, Record, RecordRef, Replay, ResumeState, Scan, Survey,
};

/// Where documents come from.
///
/// Any call may be cancelled. After an error or a cancellation, `read` is not called again until
/// `open` or `open_replay` has succeeded. Either may also be called to read the last entries again.
pub trait Source: Send + 'static {
    /// The present position: whatever is written after this returns comes after it.
    fn now(&mut self) -> impl Future<Output = Result<Position, Fault>> + Send;

    /// The present position, and what a feed that began there would miss: with no `gap`, all that
    /// is stored. A fatal fault says that the gap can never be filled.
    ///
    /// Without this, a new feed begins at the present, and a lost position is replayed from
    /// [`replay_lookback`](crate::Settings::replay_lookback) before it.
    fn survey(&mut self, gap: Option<&Gap>) -> impl Future<Output = Result<Survey, Fault>> + Send {
        let _ = gap;
        async { self.now().await.map(Survey::new) }
    }

    /// Prepares to read all that follows `from`, or proves that it cannot with
    /// [`Fault::position_lost`]. It never skips ahead.
    fn open(&mut self, from: &Position) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Prepares to read the stored documents that `replay` has yet to send, each stream in order, and
    /// then [`Entry::End`]. A source without this halts its feed when a position is lost.
    fn open_replay(&mut self, replay: &Replay) -> impl Future<Output = Result<(), Fault>> + Send {
        let _ = replay;
        std::future::ready(Err(Fault::fatal("the feed needs a replay, and its source has none")
            .with_fix("implement Source::open_replay, or delete the checkpoint to start from now")))
    }

    /// The next entries, in order, adding up to about `max_bytes` at most. With nothing to give it
    /// waits, about a second, and then returns its idle position or no entry. An idle position that
    /// stands still for 30 s counts as lag, so a source whose history has no clock returns none.
    fn read(&mut self, max_bytes: usize) -> impl Future<Output = Result<Vec<Entry>, Fault>> + Send;
}

/// One step of a [`Source`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Entry {
    /// A document to publish.
    Document(RawDocumentBuf),
    /// Opening here gives exactly what follows this entry.
    Position(Position),
    /// Continuing the replay from here gives at least what follows this entry.
    Scanned(Scan),
    /// Nothing follows. A replay then goes live; a live feed finishes its work and stops.
    End,
}

/// Makes the messages for one document.
///
/// ```
/// use dispatcher_core::bson::{RawDocument, rawdoc};
/// use dispatcher_core::{Commit, Encoder, Message, Record};
///
/// /// Publishes each commit as BSON.
/// struct AsStored;
///
/// impl Encoder for AsStored {
///     fn encode(&mut self, document: &RawDocument) -> Record {
///         let commit = Commit::read(document);
///         let mut message = Message::new(commit.id(), document.as_bytes().to_vec());
///         message.content_type = "application/bson".into();
///         commit.to_record(Ok(vec![message]))
///     }
/// }
///
/// let record = AsStored.encode(&rawdoc! { "id": "c1", "streamId": "order-17" });
/// assert_eq!(record.reference.ordering_key.as_deref(), Some("order-17"));
/// ```
pub trait Encoder: Send + 'static {
    /// The same document always gives the same ids. One that can never be published gives a
    /// record whose `messages` is the reason.
    fn encode(&mut self, document: &RawDocument) -> Record;

    /// Whether its messages are meant to be routed by their keys. See
    /// [`Publisher::expect_routing_keys`].
    fn uses_routing_keys(&self) -> bool {
        false
    }
}

impl<E: Encoder + ?Sized> Encoder for Box<E> {
    fn encode(&mut self, document: &RawDocument) -> Record {
        (**self).encode(document)
    }

    fn uses_routing_keys(&self) -> bool {
        (**self).uses_routing_keys()
    }
}

/// Where messages go.
pub trait Publisher: Send + 'static {
    /// Makes a new link. It is called first, and again after any error or cancellation of another
    /// call; messages that had no outcome by then count as not delivered. After a failed `publish`,
    /// `outcomes` is first asked for a moment longer.
    fn connect(&mut self) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Queues a message behind the earlier ones, without waiting for its outcome. No two messages
    /// in flight have the same id. [`Fault::poison`] refuses this message and keeps the link.
    fn publish(
        &mut self,
        tag: Tag,
        message: &Message,
    ) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Waits for at least one outcome, in any order, or for the link to fail, even when nothing is
    /// in flight. Unlike the other calls it is cancelled often, and must lose nothing by that.
    fn outcomes(&mut self) -> impl Future<Output = Result<Vec<(Tag, Outcome)>, Fault>> + Send;

    /// Called before `connect` if the encoder uses routing keys. The publisher should then refuse a
    /// destination that ignores them, since that would give every consumer every message.
    fn expect_routing_keys(&mut self) {}

    /// The largest body that the receiver takes, once known. It is asked after each `connect`.
    fn max_message_size(&self) -> Option<usize> {
        None
    }

    /// Names where messages go, such as `the exchange "orders"`, for the report of one that
    /// matches no queue. It is asked after each `connect`.
    fn destination(&self) -> Option<String> {
        None
    }

    /// Ends the link politely when the feed stops.
    fn close(&mut self) -> impl Future<Output = ()> + Send {
        std::future::ready(())
    }
}

/// Names one attempt to publish. It is never reused, so a late outcome settles nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag(pub u64);

/// What became of a published message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The receiver has taken responsibility for it.
    Confirmed,
    /// It was not taken this time, as by a full queue.
    Refused,
    /// It was taken, and matched no queue.
    Unroutable,
}

/// Where a feed's checkpoint is kept.
///
/// A plain store needs only `load` and `save`; it then has one owner and no quarantine.
pub trait Store: Send + 'static {
    /// The last saved state, or `None` for a new feed. An unreadable state is a fatal error.
    fn load(&mut self) -> impl Future<Output = Result<Option<ResumeState>, Fault>> + Send;

    /// `Ok` means that the state survives a failover. After an error or a cancellation the write
    /// may still land; repeating it is safe, and it never replaces a higher
    /// [`Version`](crate::Version). A state of an epoch that has ended gets [`Fault::deposed`].
    fn save(&mut self, state: &ResumeState) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Takes the feed for `ttl`, unless another instance holds it. `load` follows a success.
    fn acquire(&mut self, ttl: Duration) -> impl Future<Output = Result<Ownership, Fault>> + Send {
        let _ = ttl;
        std::future::ready(Ok(Ownership::Sole))
    }

    /// Extends the lease to `ttl` from now, even an expired one, as long as its epoch has not
    /// ended; otherwise [`Fault::deposed`]. A store that is restored together with the source
    /// should also end the epoch once a saved state is gone: the feed then treats its position as lost.
    fn renew(&mut self, ttl: Duration) -> impl Future<Output = Result<(), Fault>> + Send {
        let _ = ttl;
        std::future::ready(Ok(()))
    }

    /// Ends the lease early, if this instance still holds it.
    fn release(&mut self) -> impl Future<Output = Result<(), Fault>> + Send {
        std::future::ready(Ok(()))
    }

    /// Keeps the fault that has halted the feed, so that operators can read it from any machine.
    /// It is called once, before `release`. The store forgets it when the feed next starts.
    fn record_halt(&mut self, fault: &Fault) -> impl Future<Output = Result<(), Fault>> + Send {
        let _ = fault;
        std::future::ready(Ok(()))
    }

    /// Notes a poison record as durably as `save` would. Repeating it is safe.
    fn quarantine(
        &mut self,
        record: &RecordRef,
        reason: &str,
    ) -> impl Future<Output = Result<(), Fault>> + Send {
        let _ = record;
        std::future::ready(Err(Fault::fatal(format!(
            "this store has no quarantine for a poison record: {reason}"
        ))
        .with_fix("use a store that has one, or remove the cause")))
    }
}
