//! The id of a stored message.

use std::fmt;
use std::str::FromStr;

use bson::oid::ObjectId;

use crate::{Error, ErrorKind};

/// A stored message's `_id`, written as 24 hexadecimal digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub(crate) ObjectId);

impl FromStr for SequenceId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed = |_| {
            let start: String = text.chars().take(40).collect();
            let text = format!("{start:?} is not a sequence id, which is 24 hexadecimal digits");
            Error::new(ErrorKind::MalformedId, text)
        };
        ObjectId::parse_str(text).map(Self).map_err(malformed)
    }
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SequenceId({self})")
    }
}
