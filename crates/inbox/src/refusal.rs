//! Tells a write that MongoDB can never accept from a fault of the deployment.

use bson::error::ErrorKind as BsonErrorKind;
use dispatcher_mongo_link::{LinkError, error_code};
use mongodb::error::{Error as DriverError, ErrorKind as DriverErrorKind};

const BAD_VALUE: i32 = 2;

/// Why one of a handler's operations failed.
pub(crate) struct Refusal {
    pub(crate) cause: Cause,
    /// It has none of the server's text, which can quote a document.
    pub(crate) reason: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The same operation fails every time, while those of other messages succeed.
    Message,
    /// Another document is in the way, which a message that is still to come may remove.
    OtherDocument,
    /// Good messages fail too, until an operator acts.
    Deployment,
    Unknown,
}

impl Refusal {
    pub(crate) fn of_driver(error: &DriverError) -> Self {
        let of_bulk_write = match &*error.kind {
            DriverErrorKind::Bson(error) => return Self::of_bson(error),
            DriverErrorKind::BulkWrite(errors) => errors.write_errors.values().next(),
            _ => None,
        };
        let Some(code) = error_code(error).or(of_bulk_write.map(|error| error.code)) else {
            return Self::without_code(error);
        };
        let lacks_index = || error.kind.to_string().contains("hint provided does not correspond");
        let (cause, meaning) = match (meaning(code), &*error.kind) {
            _ if code == BAD_VALUE && lacks_index() => (Cause::Deployment, "a hint names no index"),
            (Some(known), _) => known,
            (None, DriverErrorKind::Command(error)) => (Cause::Unknown, &*error.code_name),
            (None, _) => (Cause::Unknown, ""),
        };
        let separator = if meaning.is_empty() { "" } else { ": " };
        let reason = format!(
            "MongoDB refused an operation of the handler with the error code {code}{separator}{meaning}"
        );
        Self { cause, reason }
    }

    pub(crate) fn of_bson(error: &bson::error::Error) -> Self {
        let (cause, reason) = match error.kind {
            BsonErrorKind::TooLargeUnsignedInteger { .. } => {
                (Cause::Message, "a number is too large for BSON")
            }
            BsonErrorKind::Serialization { .. } | BsonErrorKind::MalformedBytes { .. } => {
                (Cause::Message, "a value or a field's name cannot be converted to BSON")
            }
            // It may be a stored document that cannot be read.
            _ => (Cause::Unknown, "a value cannot be converted to or from BSON"),
        };
        Self { cause, reason: reason.to_owned() }
    }

    fn without_code(error: &DriverError) -> Self {
        // The driver's checks of an operation's documents have no kind of their own.
        const OF_DOCUMENTS: [&str; 4] =
            ["insert document", "update document", "replacement document", "Message length"];
        let cause = match &*error.kind {
            DriverErrorKind::InvalidArgument { message, .. }
                if OF_DOCUMENTS.iter().any(|start| message.starts_with(start)) =>
            {
                Cause::Message
            }
            DriverErrorKind::Authentication { .. }
            | DriverErrorKind::ConnectionPoolCleared { .. }
            | DriverErrorKind::DnsResolve { .. }
            | DriverErrorKind::Io(_)
            | DriverErrorKind::ServerSelection { .. } => Cause::Deployment,
            _ => Cause::Unknown,
        };
        Self { cause, reason: LinkError::new("run an operation of the handler", error).to_string() }
    }
}

/// A code that is not listed is left to the subscriber's own retries.
fn meaning(code: i32) -> Option<(Cause, &'static str)> {
    use Cause::{Deployment, Message, OtherDocument};
    Some(match code {
        BAD_VALUE | 9 | 51091 => (Message, "an operator or a value is not valid"),
        14 | 241 => (Message, "a value has the wrong type for the operation"),
        15 => (Message, "a document is nested too deeply"),
        28 | 34 | 40 | 54 => (Message, "a field's path does not fit the document or the update"),
        52 | 55 | 56 | 57 => (Message, "a field's name is not allowed"),
        53 => (Message, "the _id has a type that is not allowed, such as an array"),
        66 => (Message, "the write would change an _id or another immutable field"),
        121 => (Message, "the document fails the collection's validator"),
        171 | 13027 | 16755 | 16766 | 16804 | 17261 | 17262 => {
            (Message, "an index of the collection cannot hold one of the values")
        }
        257 | 388 => (Message, "the transaction is too large"),
        10334 | 17419 | 17420 => (Message, "a document would be over 16 MiB"),
        11000 => (OtherDocument, "another document has the same unique key"),
        13 | 18 => (Deployment, "the MongoDB user is not logged in, or lacks a privilege"),
        27 | 291 => (Deployment, "an index that the operation needs is missing"),
        166 => (Deployment, "the collection is a view"),
        263 => {
            (Deployment, "a transaction cannot do this, as on a capped collection or a time series")
        }
        371 => (Deployment, "the deployment blocks its users' writes"),
        14031 => (Deployment, "the server is out of disk space"),
        6 | 7 | 64 | 89 | 91 | 133 | 189 | 9001 | 10107 | 11600 | 11602 | 13435 | 13436 => {
            (Deployment, "a server is down or failing over")
        }
        _ => return None,
    })
}
