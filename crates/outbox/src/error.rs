//! Why an event was not added.

use std::fmt;

use mongodb::error::Error as DriverError;

/// Why [`Outbox::emit`](crate::Outbox::emit) failed. The text of a refusal has the cause and the fix.
///
/// `?` converts it to the driver's error, to the inbox's `EffectError` and to the bus's `Failure`.
/// Each keeps the driver's labels, so a transaction still runs again after a write conflict.
#[derive(Clone, Debug)]
pub struct Error(Cause);

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The event could not be published as it was given. Nothing was sent to MongoDB.
    InvalidEvent,
    /// The session has no open transaction. Nothing was sent to MongoDB.
    NoTransaction,
    /// The insert failed. The error's source is the driver's error.
    Database,
}

#[derive(Clone, Debug)]
enum Cause {
    Refused(ErrorKind, String),
    Driver(DriverError),
}

impl Error {
    /// The class.
    pub fn kind(&self) -> ErrorKind {
        match self.0 {
            Cause::Refused(kind, _) => kind,
            Cause::Driver(_) => ErrorKind::Database,
        }
    }

    pub(crate) fn invalid(cause: impl fmt::Display, fix: &str) -> Self {
        Self(Cause::Refused(ErrorKind::InvalidEvent, format!("{cause}; {fix}")))
    }

    pub(crate) fn no_transaction() -> Self {
        let text = "the session has no open transaction, so the event would be published even if \
                    your other writes failed; call `start_transaction` on the session first";
        Self(Cause::Refused(ErrorKind::NoTransaction, text.to_owned()))
    }

    pub(crate) fn driver(error: DriverError) -> Self {
        Self(Cause::Driver(error))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Cause::Refused(_, text) => write!(f, "cannot emit the event: {text}"),
            // The driver's own text has the server's whole reply, in hexadecimal.
            Cause::Driver(error) => write!(f, "cannot emit the event: {}", error.kind),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.0 {
            Cause::Refused(..) => None,
            Cause::Driver(error) => Some(error),
        }
    }
}

impl From<Error> for DriverError {
    fn from(error: Error) -> Self {
        match error.0 {
            // The driver prints a custom error only if it is a `String`.
            Cause::Refused(..) => Self::custom(error.to_string()),
            Cause::Driver(error) => error,
        }
    }
}
