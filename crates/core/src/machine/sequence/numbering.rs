//! Gives each message its partition and its stamp, in the order of reading.

use twox_hash::XxHash3_64;

use crate::{AppendLog, Message, Record, Stamp};

#[derive(Clone, Copy, Debug)]
pub(in crate::machine) struct Numbering {
    log: AppendLog,
    /// The stamp of the last message that was read.
    pub(in crate::machine) last: Stamp,
}

#[derive(Clone, Copy, Debug, Default)]
pub(in crate::machine) struct Place {
    pub(in crate::machine) partition: u16,
    pub(in crate::machine) stamp: Stamp,
}

impl Numbering {
    pub(in crate::machine) fn new(log: AppendLog, last: Stamp) -> Self {
        Self { log, last }
    }

    /// The place of each of the record's messages. A log has no bindings, so a barrier's copies
    /// are replaced by one copy for each partition.
    pub(in crate::machine) fn number(&mut self, record: &mut Record) -> Vec<Place> {
        let Ok(messages) = &mut record.messages else { return Vec::new() };
        let partitions = usize::from(self.log.partitions.get());
        if record.is_barrier {
            messages.dedup_by(|later, earlier| later.id == earlier.id);
            let copies = |message: Message| std::iter::repeat_n(message, partitions);
            *messages = messages.drain(..).flat_map(copies).collect();
        }
        let of_key = (!record.is_barrier).then(|| self.log.partition_of(record.reference.stream()));
        let place = |(index, message): (usize, &Message)| {
            let partition = of_key.unwrap_or((index % partitions) as u16);
            let body = if record.body_can_change { &[][..] } else { &message.body };
            Place { partition, stamp: self.advance(partition, &message.id, body) }
        };
        messages.iter().enumerate().map(place).collect()
    }

    fn advance(&mut self, partition: u16, id: &str, body: &[u8]) -> Stamp {
        if self.log.deduplicates {
            let parts = [&partition.to_be_bytes(), id.as_bytes(), body];
            let digest = parts.into_iter().fold(self.last.digest, XxHash3_64::oneshot_with_seed);
            // BSON has no unsigned integers.
            self.last = Stamp { count: self.last.count.saturating_add(1), digest: digest >> 1 };
        }
        self.last
    }
}
