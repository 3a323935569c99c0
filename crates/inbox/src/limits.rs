//! Checks the values that a caller passes in.

use std::str::FromStr;

use crate::{Error, ErrorKind, SequenceId};

/// The largest payload. It leaves room for the other fields in a MongoDB document.
pub const MAX_PAYLOAD_BYTES: usize = 15 << 20;

/// The longest event name, consumer name, deduplication key or message id.
pub const MAX_NAME_BYTES: usize = 1024;

/// The most messages that one call takes or returns.
pub const MAX_BATCH: usize = 1000;

impl FromStr for SequenceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed = |_| {
            let start: String = text.chars().take(40).collect();
            let text = format!("{start:?} is not a sequence id, which is 24 hexadecimal digits");
            Error::new(ErrorKind::MalformedId, text)
        };
        bson::oid::ObjectId::parse_str(text).map(Self).map_err(malformed)
    }
}

pub(crate) fn check_name(what: &str, name: &str) -> Result<(), Error> {
    match name.len() {
        0 => Err(Error::new(ErrorKind::EmptyName, format!("the {what} is empty"))
            .with_fix("give it at least one character")),
        1..=MAX_NAME_BYTES => Ok(()),
        _ => {
            let text = format!("the {what} is over {MAX_NAME_BYTES} bytes long");
            Err(Error::new(ErrorKind::NameTooLong, text)
                .with_fix("shorten it, or use a hash of it"))
        }
    }
}

pub(crate) fn check_event(event: &str) -> Result<(), Error> {
    check_name("event name", event)
}

pub(crate) fn check_consumer(consumer: &str) -> Result<(), Error> {
    check_name("consumer name", consumer)
}

pub(crate) fn check_batch(length: usize) -> Result<(), Error> {
    if length <= MAX_BATCH {
        return Ok(());
    }
    let text = format!("the batch has {length} messages, and the limit is {MAX_BATCH}");
    Err(Error::new(ErrorKind::BatchSize, text).with_fix("split it into smaller batches"))
}

pub(crate) fn check_payload(length: usize) -> Result<(), Error> {
    if length <= MAX_PAYLOAD_BYTES {
        return Ok(());
    }
    let text = format!("the payload is {length} bytes, and the limit is {MAX_PAYLOAD_BYTES}");
    let fix = "store it elsewhere, and pass a reference to it";
    Err(Error::new(ErrorKind::PayloadTooLarge, text).with_fix(fix))
}
