//! Finds out whether the source still gives the messages that a log has beyond the checkpoint.

use std::time::Duration;

use super::numbering::{Numbering, Place};
use crate::{ClusterTime, Progress, Record, Stamp, Uptime};

/// Each takes 8 bytes. A log that is further ahead of the checkpoint gets duplicates.
const MAX_MESSAGES: u64 = 1_000_000;
/// How long a position that does not move is waited for, once it has reached the source's time.
const WAIT_AT_END: Duration = Duration::from_secs(2);
/// The same before that time. An idle MongoDB writes to its oplog every 10 to 20 s.
const WAIT_BEFORE_END: Duration = Duration::from_secs(30);

/// A pass over the source that sends nothing, and keeps only digests.
#[derive(Debug)]
pub(in crate::machine) struct Comparison {
    numbering: Numbering,
    partitions: Vec<Partition>,
    /// The highest count among the partitions' last messages.
    end: u64,
    proof: Proof,
    /// The source's time when the comparison began. Every message in the log is older.
    pub(in crate::machine) source_time: Option<ClusterTime>,
    /// The last position, and since when neither a record nor another position has followed.
    idle: Option<(Progress, Uptime)>,
}

#[derive(Debug)]
struct Partition {
    /// Its last message, if that is beyond the checkpoint and has not been matched yet.
    last: Option<Stamp>,
    messages_read: u64,
}

/// The messages beyond the checkpoint that a log is known to have.
#[derive(Debug, Default)]
pub(in crate::machine) struct Proof {
    /// The checkpoint's count.
    start: u64,
    /// The digest of each message after `start`. The source could give other messages next time.
    digests: Vec<u64>,
    /// The count through which each partition has its messages.
    through: Vec<u64>,
    /// How many messages that is.
    pub(in crate::machine) messages: u64,
}

impl Comparison {
    /// `None` if no partition's last message is beyond the checkpoint, at which `numbering` stands.
    pub(super) fn new(numbering: Numbering, last: impl Iterator<Item = Stamp>) -> Option<Self> {
        let start = numbering.last.count;
        let partitions = Vec::from_iter(last.map(|last| Partition {
            last: Some(last).filter(|last| last.count > start),
            messages_read: 0,
        }));
        let counts = partitions.iter().filter_map(|partition| Some(partition.last?.count));
        let end = counts.map(|count| if count - start > MAX_MESSAGES { start } else { count });
        let end = end.max()?;
        let proof = Proof { start, through: vec![0; partitions.len()], ..Proof::default() };
        Some(Self { numbering, partitions, end, proof, source_time: None, idle: None })
    }

    pub(in crate::machine) fn push_record(&mut self, mut record: Record) {
        self.idle = None;
        let places = self.numbering.number(&mut record).into_iter();
        for Place { partition, stamp } in places.take_while(|place| place.stamp.count <= self.end) {
            let index = usize::from(partition);
            let (Some(partition), Some(through)) =
                (self.partitions.get_mut(index), self.proof.through.get_mut(index))
            else {
                continue;
            };
            self.proof.digests.push(stamp.digest);
            partition.messages_read += 1;
            if partition.last.take_if(|last| *last == stamp).is_some() {
                *through = stamp.count;
                self.proof.messages += partition.messages_read;
            }
        }
    }

    /// Notes how far a read has come. A restored source can have fewer messages than the log.
    pub(in crate::machine) fn reached(&mut self, at: &Progress, now: Uptime) {
        let (Progress::Live(position), Some(source_time)) = (at, self.source_time) else { return };
        self.idle.take_if(|(last, _)| last != at);
        let (_, since) = self.idle.get_or_insert_with(|| (at.clone(), now));
        let wait = match position.time.cmp(&source_time) {
            std::cmp::Ordering::Greater => Duration::ZERO,
            std::cmp::Ordering::Equal => WAIT_AT_END,
            std::cmp::Ordering::Less => WAIT_BEFORE_END,
        };
        if now >= *since + wait {
            self.end = self.numbering.last.count;
        }
    }

    pub(in crate::machine) fn is_complete(&self) -> bool {
        self.numbering.last.count >= self.end
    }

    /// The proof, and whether it covers the last message of every partition.
    pub(super) fn finish(self) -> (Proof, bool) {
        (self.proof, self.partitions.iter().all(|partition| partition.last.is_none()))
    }
}

impl Proof {
    pub(super) fn covers(&self, Place { partition, stamp }: Place) -> bool {
        let index = stamp.count.checked_sub(self.start.saturating_add(1));
        let digest = index.and_then(|index| self.digests.get(usize::try_from(index).ok()?));
        digest == Some(&stamp.digest)
            && self.through.get(usize::from(partition)).is_some_and(|end| stamp.count <= *end)
    }

    /// Whether neither this message nor a later one can be covered.
    pub(super) fn ends_before(&self, stamp: Stamp) -> bool {
        stamp.count > self.start.saturating_add(self.digests.len() as u64)
    }
}
