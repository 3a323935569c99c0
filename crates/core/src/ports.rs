//! The traits that adapters implement.
//!
//! Each port is driven by one task, a call at a time. An adapter times its own calls: one that
//! never returns holds that port up until the feed stops.

use std::time::Duration;

use bson::{Bson, RawDocument, RawDocumentBuf};

use crate::{
    AppendLog, Fault, Gap, Message, Numbered, Ownership, Placement, Position, Producer, Record,
    RecordRef, Replay, ResumeState, Scan, Survey,
};

/// Where documents come from.
///
/// Any call may be cancelled. After an error or a cancellation, `read` is not called again until
/// `open` or `open_replay` has succeeded. Either may also be called to read the last entries again.
pub trait Source: Send + 'static {
    /// Returns the source's current position. Anything written after this call returns lies after
    /// that position.
    fn now(&mut self) -> impl Future<Output = Result<Position, Fault>> + Send;

    /// Returns the current position, and describes what a feed that began there would miss. With a
    /// `gap`, that is what was written since the lost position; with `None`, it is everything
    /// stored. Return a fatal fault if the missed documents can never be read.
    ///
    /// With the default implementation, a new feed begins at the current position, and a feed that
    /// has lost its position replays from [`replay_lookback`](crate::Settings::replay_lookback)
    /// before that position.
    fn survey(&mut self, gap: Option<&Gap>) -> impl Future<Output = Result<Survey, Fault>> + Send {
        let _ = gap;
        async { self.now().await.map(Survey::new) }
    }

    /// Prepares to read everything after `from`. If that history is certainly gone, return
    /// [`Fault::position_lost`]. Never skip ahead to a later position.
    fn open(&mut self, from: &Position) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Prepares to read the stored documents that `replay` has yet to send, each stream in order,
    /// followed by [`Entry::End`]. With the default implementation, a feed that loses its position
    /// halts.
    fn open_replay(&mut self, replay: &Replay) -> impl Future<Output = Result<(), Fault>> + Send {
        let _ = replay;
        std::future::ready(Err(Fault::fatal("the feed needs a replay, and its source has none")
            .with_fix("implement Source::open_replay, or delete the checkpoint to start from now")))
    }

    /// Returns the next entries in order, up to about `max_bytes` in total.
    ///
    /// Return [`Entry::Position`] after each document or batch. The feed can save a checkpoint only
    /// at those points.
    ///
    /// If there is nothing new, wait about a second, and then return the current position or an
    /// empty list. A position that does not advance for 30 s is reported as lag, so a source whose
    /// positions advance only with new documents should return the empty list.
    fn read(&mut self, max_bytes: usize) -> impl Future<Output = Result<Vec<Entry>, Fault>> + Send;
}

/// One item of what [`Source::read`] returns.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Entry {
    /// A document to publish.
    Document(RawDocumentBuf),
    /// A point at which the feed can save a checkpoint. [`Source::open`] at this position must give
    /// exactly the entries that follow this one. In a replay, it replaces the
    /// [`boundary`](Replay::boundary).
    Position(Position),
    /// A point at which a replay can save a checkpoint. A replay that resumes here must give all
    /// the entries that follow this one, and may repeat earlier ones.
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
    /// Encodes one document. The same document must always give the same message ids. For a
    /// document that can never be published, return a record whose `messages` is an `Err` with the
    /// reason.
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
    /// Opens a new connection. The feed calls this first, and again after another call has failed
    /// or been cancelled. Messages that have no outcome by then count as not delivered. After a
    /// failed `publish`, the feed collects `outcomes` for a short time before it reconnects.
    fn connect(&mut self) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Waits until `publish` would not have to, as for a free connection. The feed calls it before
    /// each message, and checks its lease afterwards.
    fn ready(&mut self) -> impl Future<Output = Result<(), Fault>> + Send {
        std::future::ready(Ok(()))
    }

    /// Queues a message behind the earlier ones, without waiting for its outcome. No two messages
    /// in flight have the same id. Return [`Fault::poison`] to reject only this message and keep
    /// the connection.
    fn publish(
        &mut self,
        tag: Tag,
        message: &Message,
    ) -> impl Future<Output = Result<(), Fault>> + Send;

    /// Waits until at least one message has an outcome, and returns the outcomes in any order. It
    /// must fail when the connection fails, even if no message is in flight. It must be
    /// cancel-safe: the feed cancels it often, and no outcome may be lost.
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

    /// Describes the receiver if it is an append-only log. The feed then calls `append` in place of
    /// `publish`, and every outcome must be [`Outcome::Confirmed`].
    fn append_log(&self) -> Option<AppendLog> {
        None
    }

    /// Takes the place of `connect` for a log that deduplicates. It returns the producer's last
    /// message in each partition. Where the id is above the known one, it reads the stamp back from
    /// the log; otherwise, or if that message is gone, the stamp is the default.
    fn connect_as(
        &mut self,
        producer: &Producer,
    ) -> impl Future<Output = Result<Vec<Numbered>, Fault>> + Send {
        let _ = producer;
        std::future::ready(Err(Fault::fatal(
            "the publisher's log deduplicates, and it cannot connect under a name",
        )
        .with_fix("implement Publisher::connect_as")))
    }

    /// Queues a message for one partition of a log, and stores its stamp with it. No later message
    /// may be stored if this one is not. The connection must fail, without a confirm, if the log
    /// may have dropped the message because another program has sent a higher id.
    fn append(
        &mut self,
        tag: Tag,
        message: &Message,
        placement: Placement,
    ) -> impl Future<Output = Result<(), Fault>> + Send {
        let _ = placement;
        self.publish(tag, message)
    }

    /// Closes the connection cleanly when the feed stops.
    fn close(&mut self) -> impl Future<Output = ()> + Send {
        std::future::ready(())
    }
}

/// Identifies one attempt to publish a message. A tag is never reused, so a late outcome from an
/// old connection cannot be mistaken for that of a newer attempt.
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

/// Removes delivered documents from an outbox.
pub trait Deleter: Send + 'static {
    /// Deletes the documents with these values of `_id`. `Ok` means that they stay deleted after a
    /// failover. An id that names no document is no error, so a call is safe to repeat.
    fn delete(&mut self, ids: &[Bson]) -> impl Future<Output = Result<(), Fault>> + Send;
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

    /// Takes the feed's lease for `ttl`, unless another instance holds it. After a success the feed
    /// calls `load`.
    fn acquire(&mut self, ttl: Duration) -> impl Future<Output = Result<Ownership, Fault>> + Send {
        let _ = ttl;
        std::future::ready(Ok(Ownership::Sole))
    }

    /// Extends the lease to `ttl` from now, even if it has expired. Return [`Fault::deposed`] if
    /// its epoch has ended, because another instance has taken the lease or the checkpoint was
    /// reset.
    ///
    /// A store that is restored together with the source should also return that fault once a saved
    /// state is gone. The feed then loads the restored state.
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

    /// Stores a reference to a record that can never be published, as durably as `save` would.
    /// Repeating the call must be safe.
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
