//! What a feed and its publisher exchange when messages go to an append-only log, such as a RabbitMQ
//! stream.

use std::num::NonZeroU16;

use serde::{Deserialize, Serialize};

/// A receiver that stores messages in the order of their sending, and never refuses one and takes
/// the next. A feed sends to it in source order, without waiting for confirms.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct AppendLog {
    /// How many partitions it has, each with an order of its own.
    pub partitions: NonZeroU16,
    /// The hash of an ordering key, whose remainder chooses the partition.
    pub hash: fn(&str) -> u32,
    /// Whether each partition keeps a named producer's last id, and confirms without storing any
    /// message whose id is not above that.
    pub deduplicates: bool,
}

impl AppendLog {
    /// A log of one partition that does not deduplicate.
    pub fn new() -> Self {
        Self { partitions: NonZeroU16::MIN, hash: |_| 0, deduplicates: false }
    }

    /// The partition that takes the messages of this ordering key.
    pub fn partition_of(&self, key: &str) -> u16 {
        ((self.hash)(key) % u32::from(self.partitions.get())) as u16
    }
}

impl Default for AppendLog {
    fn default() -> Self {
        Self::new()
    }
}

/// Identifies a message together with all that its feed has read before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    /// The message's number, from 1. Zero stands for no message, or for an unknown one.
    pub count: u64,
    /// A hash of this message and the previous digest.
    pub digest: u64,
}

/// A message's publishing id, and the stamp that is stored with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Numbered {
    /// Zero stands for no message.
    pub id: u64,
    /// What was sent under that id.
    pub stamp: Stamp,
}

/// Where in an [`AppendLog`] a message goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// From 0.
    pub partition: u16,
    /// `None` unless the log deduplicates.
    pub number: Option<Numbered>,
}

/// A feed as a deduplicating log knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Producer {
    /// The name under which the log keeps the last id.
    pub name: String,
    /// For each partition, the highest id that the feed has sent or already knows of.
    pub known_ids: Vec<u64>,
}

impl Producer {
    /// A producer with one known id for each partition.
    pub fn new(name: impl Into<String>, known_ids: Vec<u64>) -> Self {
        Self { name: name.into(), known_ids }
    }
}

/// What a checkpoint keeps of its feed's [`Producer`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SavedProducer {
    pub(crate) name: String,
    /// A message's publishing id is this plus its count. Each generation has a higher base.
    pub(crate) base: u64,
    /// The last message that each partition is known to have stored.
    pub(crate) confirmed: Vec<Numbered>,
    /// The count of the last message that was quarantined. It is mixed into the digest that each
    /// later message carries, so that no checkpoint from before it finds the log complete.
    pub(crate) quarantined: u64,
}
