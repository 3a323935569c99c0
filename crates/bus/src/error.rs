//! Why a call on the bus failed.

use std::fmt;

use dispatcher_amqp_link as amqp;
use dispatcher_core::Fault;

/// Any error, as middleware, envelopes and serializers return it.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Why a call on the bus failed. Its text never holds a password.
///
/// `Display` gives the cause alone; the alternate form, `{:#}`, adds the fix on a second line.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    fault: Fault,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A URI, a name or an option cannot be used as given.
    Config,
    /// No connection could be made, or it ended during the call.
    Connection,
    /// The broker took too long. A publish may still arrive.
    Timeout,
    /// The broker turned the request down, as for a missing permission.
    Refused,
    /// The broker did not take the message this time, as when a queue is full. Other queues may
    /// have it.
    Nacked,
    /// A mandatory message matched no queue.
    Unroutable,
    /// The message cannot be serialized or does not fit the protocol or the broker's size limit.
    Invalid,
    /// Producer middleware stopped the message, or consumer middleware could not load its position
    /// in a stream. The error's source is the middleware's.
    Middleware,
    /// A subscription is connected but finishes no message, or keeps retrying an unacked message;
    /// see [`Subscriber::stall_timeout`](crate::Subscriber::stall_timeout). A stream's subscription
    /// also reports this when it has halted at a message that failed for good.
    Stalled,
    /// A [`Stream`](crate::Stream) does not continue from the subscription's offset, because of its
    /// retention, or because it was created again or restored.
    PositionLost,
    /// The [`Broker`](crate::Broker) has been shut down.
    Closed,
}

impl Error {
    /// The class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether the same call may succeed later with nothing changed.
    pub fn is_transient(&self) -> bool {
        matches!(self.kind, ErrorKind::Connection | ErrorKind::Timeout | ErrorKind::Nacked)
    }

    /// What to do about it, where that is known.
    pub fn fix(&self) -> Option<&str> {
        self.fault.fix()
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, fault: Fault::transient(message) }
    }

    pub(crate) fn config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Config, message)
    }

    pub(crate) fn invalid(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, format!("the message cannot be published: {cause}"))
    }

    pub(crate) fn middleware(source: BoxError) -> Self {
        let fault = Fault::transient(format!("middleware stopped the message: {source}"));
        Self { kind: ErrorKind::Middleware, fault: fault.with_source(source) }
    }

    pub(crate) fn position_not_loaded(stream: &str, source: BoxError) -> Self {
        let cause = format!("cannot load the saved position in the stream {stream:?}: {source}");
        Self { kind: ErrorKind::Middleware, fault: Fault::transient(cause).with_source(source) }
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the bus has been shut down")
    }

    pub(crate) fn with_fix(self, fix: &str) -> Self {
        Self { fault: self.fault.with_fix(fix), ..self }
    }
}

impl From<amqp::Error> for Error {
    fn from(error: amqp::Error) -> Self {
        let kind = match error.kind() {
            amqp::ErrorKind::Config => ErrorKind::Config,
            amqp::ErrorKind::Timeout => ErrorKind::Timeout,
            amqp::ErrorKind::Refused(_) => ErrorKind::Refused,
            amqp::ErrorKind::Unpublishable => ErrorKind::Invalid,
            amqp::ErrorKind::Closed => return Self::closed(),
            _ => ErrorKind::Connection,
        };
        Self { kind, fault: error.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.fault.fmt(f)
    }
}

/// Readable, since this is what `main` prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self:#}", self.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.fault.source()
    }
}
