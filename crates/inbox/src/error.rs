//! Why a call failed.

use std::fmt;

use dispatcher_core::{Fault, FaultClass};
use dispatcher_mongo_link::LinkError;

use crate::SequenceId;

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call failed. Its text never holds a password.
///
/// `Display` gives the cause alone; the alternate form, `{:#}`, adds the fix on a second line.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    pub(crate) fault: Fault,
    id: Option<SequenceId>,
    /// The effect's own error, which the middleware takes back.
    pub(crate) effect_error: Option<BoxError>,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A name or a key is empty.
    EmptyName,
    /// A name, a key or a message id is over [`MAX_NAME_BYTES`](crate::MAX_NAME_BYTES).
    NameTooLong,
    /// A payload is over [`MAX_PAYLOAD_BYTES`](crate::MAX_PAYLOAD_BYTES).
    PayloadTooLarge,
    /// A batch is over [`MAX_BATCH`](crate::MAX_BATCH), or `complete_batch` was given no claims.
    BatchSize,
    /// A setting is out of its range, or the inbox cannot use the collection or one of its indexes.
    Config,
    /// A text is not a [`SequenceId`].
    MalformedId,
    /// No message has the id.
    UnknownId,
    /// The claim has ended. Nothing was changed.
    StaleClaim,
    /// Only a dead message can be revived.
    NotDead,
    /// A delivery with no id cannot be told from its duplicates.
    MissingMessageId,
    /// The id has a receipt for a different message. Nothing was applied.
    IdReused,
    /// A later release wrote the document, which is left as it is.
    NewerFormat,
    /// The server has neither transactions nor change streams.
    Standalone,
    /// The caller's effect failed, and its writes were undone. The error's source is the effect's.
    Effect,
    /// The caller's effect did not finish in time, though MongoDB answers. Call again only if the
    /// effect may be faster next time.
    EffectTimeout,
    /// The server keeps ending the transaction, though the effect reports no failure.
    Aborted,
    /// MongoDB refused the call, and only an operator can fix that.
    Refused,
    /// MongoDB did not answer, or could not serve the call this time, as during a failover. A write
    /// may still have been made.
    Transient,
}

/// What an effect fails with. `?` makes one from any error, and `.into()` from a string too.
///
/// The transaction is run again after a write conflict only if the driver's error is the one
/// given, or is among its sources.
// An alias for the box would keep the compiler from proving that an effect can be spawned.
#[derive(Debug)]
pub struct EffectError(pub(crate) BoxError);

impl Error {
    /// The class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What to do about it, where that is known.
    pub fn fix(&self) -> Option<&str> {
        self.fault.fix()
    }

    /// The id of the message that an `UnknownId`, `NotDead` or `StaleClaim` error is about.
    pub fn sequence_id(&self) -> Option<SequenceId> {
        self.id
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, ..Self::database(Fault::fatal(message)) }
    }

    pub(crate) fn with_fix(self, fix: &str) -> Self {
        Self { fault: self.fault.with_fix(fix), ..self }
    }

    pub(crate) fn stale_claim(id: SequenceId) -> Self {
        let text = format!(
            "the claim on message {id} is stale: it has expired, or was settled or extended"
        );
        let fix = "drop this claim and fetch again; if the work outlasts the \
            visibility timeout, raise that timeout or call `extend`";
        Self { id: Some(id), ..Self::new(ErrorKind::StaleClaim, text).with_fix(fix) }
    }

    pub(crate) fn unknown_id(id: SequenceId) -> Self {
        let text = format!("there is no message {id}; it was never appended here, or was purged");
        Self { id: Some(id), ..Self::new(ErrorKind::UnknownId, text) }
    }

    pub(crate) fn not_dead(id: SequenceId) -> Self {
        let text = format!("message {id} is not dead, so it cannot be revived");
        Self { id: Some(id), ..Self::new(ErrorKind::NotDead, text) }
    }

    pub(crate) fn effect(error: impl Into<BoxError>) -> Self {
        let error = error.into();
        // The driver's own text has the server's whole reply, in hexadecimal.
        let text = match error.downcast_ref() {
            Some(error) => format!("the effect failed: {}", LinkError::new("", error).cause()),
            None => format!("the effect failed: {error}"),
        };
        Self { effect_error: Some(error), ..Self::new(ErrorKind::Effect, text) }
    }

    pub(crate) fn database(fault: impl Into<Fault>) -> Self {
        let fault = fault.into();
        let kind = match fault.class() {
            FaultClass::Transient => ErrorKind::Transient,
            _ => ErrorKind::Refused,
        };
        Self { kind, fault, id: None, effect_error: None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fault.fmt(f)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.effect_error.as_deref().map_or_else(|| self.fault.source(), |error| Some(error))
    }
}

impl<E: Into<BoxError>> From<E> for EffectError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}
