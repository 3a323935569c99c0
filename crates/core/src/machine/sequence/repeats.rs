//! Recognizes the records that a source gives again when it is opened again.

use std::hash::{DefaultHasher, Hash, Hasher};

use crate::Record;

/// Each takes 8 bytes. If more records lie between two positions, the rest can be stored twice.
const MAX_RECORDS: usize = 1_000_000;

/// The records since the last position, such as the first part of a transaction. A log would store
/// a repeat of them, since it would get a new id.
#[derive(Debug, Default)]
pub(in crate::machine) struct Repeats {
    digests: Vec<u64>,
    /// How many of them the source has given since it was last opened.
    given: usize,
}

impl Repeats {
    pub(in crate::machine) fn reopened(&mut self) {
        self.given = 0;
    }

    /// Whether this very record was read before. `has_position` says that a position follows it in
    /// its read, so that it need not be remembered.
    pub(in crate::machine) fn is_repeat(&mut self, record: &Record, has_position: bool) -> bool {
        if self.given == self.digests.len() && (has_position || self.given == MAX_RECORDS) {
            return false;
        }
        let digest = digest(record);
        let is_repeat = self.digests.get(self.given) == Some(&digest);
        if !is_repeat {
            self.digests.truncate(self.given);
            self.digests.push(digest);
        }
        self.given += 1;
        is_repeat
    }
}

fn digest(record: &Record) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&record.reference.id, record.reference.document_id.to_string()).hash(&mut hasher);
    for message in record.messages.iter().flatten() {
        (&message.id, (!record.body_can_change).then_some(&message.body)).hash(&mut hasher);
    }
    hasher.finish()
}
