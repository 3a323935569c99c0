//! Why a feed last halted, as its store keeps it.

use bson::DateTime;
use serde::{Deserialize, Serialize};

use crate::Fault;

/// A cause can quote a server's reply, which may be of any length.
const MAX_TEXT_BYTES: usize = 4096;

/// What [`Store::record_halt`](crate::Store::record_halt) keeps until the feed starts again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Halt {
    /// The cause.
    pub reason: String,
    /// What the operator should do, where that is known.
    pub fix: Option<String>,
    /// When the feed halted.
    pub at: DateTime,
}

impl Halt {
    /// The record of `fault`. Its texts are cut to 4,096 bytes each.
    pub fn new(fault: &Fault, at: DateTime) -> Self {
        let clip = |text: &str| text[..text.floor_char_boundary(MAX_TEXT_BYTES)].to_owned();
        Self { reason: clip(fault.message()), fix: fault.fix().map(clip), at }
    }
}
