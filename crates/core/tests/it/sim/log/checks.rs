//! What must hold at every step, and at the end.

use std::collections::{BTreeMap, BTreeSet};

use dispatcher_core::{Event, Progress};

use super::broker::Id;
use super::source::Document;
use super::{Case, LogSim};
use crate::sim::Mishap;

/// After these, two owners can each take the other for another program.
const SHARED_NAME: [Case; 2] = [Case::CopiedCheckpoint, Case::RestoredCheckpoint];
/// The causes of duplicates that the guide lists, besides a replay, a quarantine and the window.
const REPEATING: [Case; 5] = [
    Case::RestoredSource,
    Case::RestoredBroker,
    Case::DeletedStream,
    Case::UnreadableMessage,
    Case::CopiedCheckpoint,
];

/// An owner that has finished its check of the log, and may send.
pub(super) struct Takeover {
    epoch: i64,
    /// The partitions' lengths at the last query that it acted on. An earlier owner's message that
    /// is stored after that, and so before this owner's first, can be stored once more.
    lengths: Vec<usize>,
}

impl LogSim {
    /// The serial of each message in a partition.
    pub(crate) fn stored(&self, partition: usize) -> Vec<usize> {
        self.broker.partitions[partition].iter().map(|stored| stored.id.0).collect()
    }

    /// Call it once the machine has handled the last ids of this link.
    pub(super) fn note_query(&mut self, seat: usize, link: usize) {
        let (lengths, last_id) = self.broker.links[link].answer.clone();
        let instance = self.seats[seat].as_mut().unwrap();
        let Some(producer) = instance.machine.producer() else { return };
        let epoch = instance.epoch;
        // Only an owner that may send knows of an id above those in the log.
        let may_send = producer.known_ids.iter().all(|id| *id > last_id);
        if may_send && self.takeovers.iter().all(|takeover| takeover.epoch != epoch) {
            self.takeovers.push(Takeover { epoch, lengths: lengths.clone() });
        }
        if producer.known_ids.iter().any(|id| *id >= last_id) {
            instance.queries = [std::mem::take(&mut instance.queries[1]), lengths];
        }
    }

    pub(super) fn check_event(&mut self, seat: usize, event: &Event) {
        let says = |text| matches!(event, Event::Error(fault) if fault.message().contains(text));
        if let Event::Dispatched(record) = event {
            self.check_stored(record.document_id.as_i64().unwrap() as usize, "reported");
        } else if let Event::AlreadyPublished { .. } = event {
            self.note(Case::ComparisonMatched);
        } else if says("does not give the same messages") {
            assert!(self.may_repeat(), "a comparison failed without a cause: {event:?}");
            self.note(Case::ComparisonFailed);
        } else if says("keep arriving") {
            self.note(Case::ComparisonsUsedUp);
            let instance = self.instance(seat);
            let (epoch, lengths) = (instance.epoch, instance.queries[0].clone());
            self.takeovers.push(Takeover { epoch, lengths });
        } else if says("another program") {
            assert!(self.has_seen(&SHARED_NAME), "blamed a program that is not there: {event:?}");
            self.note(Case::Renamed);
        }
    }

    pub(super) fn check_stored(&self, serial: usize, deed: &str) {
        let Some(index) = self.source.index_of(serial) else { return };
        let mut ids = self.ids(&self.source.documents[index]);
        let is_stored = ids.all(|id| self.broker.ever_stored.contains(&id));
        assert!(is_stored, "{deed} document {serial}, which is not stored");
    }

    /// Before a message is first stored, so are all that come before it in its partition. A barrier
    /// divides the messages of all partitions.
    pub(super) fn check_order(&mut self, id @ (serial, part, partition): Id) {
        let stored = &self.broker.ever_stored;
        let Some(index) = self.source.index_of(serial).filter(|_| !stored.contains(&id)) else {
            return;
        };
        let own = &self.source.documents[index];
        let is_next = part == 0 || stored.contains(&(serial, part - 1, partition));
        assert!(is_next, "a message of document {serial} overtook another");
        for earlier in &self.source.documents[..index] {
            let is_before = |id: &Id| id.2 == partition || own.is_barrier || earlier.is_barrier;
            assert!(
                self.ids(earlier).filter(is_before).all(|id| stored.contains(&id))
                    || self.store.quarantined.contains(&earlier.serial)
                    || self.store_of_copy.quarantined.contains(&earlier.serial),
                "document {serial} overtook document {}",
                earlier.serial
            );
        }
        if own.is_barrier {
            self.note(Case::Barrier);
        }
    }

    /// Whether the saved checkpoint is at the source's end.
    pub(super) fn has_delivered(&self) -> bool {
        let progress = self.store.state.as_ref().map(|state| &state.progress);
        let end = Some(self.source.documents.len());
        matches!(progress, Some(Progress::Live(at)) if self.source.find(at) == end)
    }

    /// The first document that should be in the log, and is not.
    pub(super) fn missing(&self) -> Option<usize> {
        let stored = self.broker.partitions.iter().flatten();
        let stored = BTreeSet::from_iter(stored.map(|stored| stored.id));
        // Nothing can bring back a deleted document. And once a second sender has used the name, a
        // last id no longer shows what the broker has lost.
        let is_past_help = |document: &Document, id: &Id| {
            self.broker.ever_stored.contains(id)
                && (document.is_deleted || self.has_seen(&[Case::CopiedCheckpoint, Case::Renamed]))
        };
        let is_missing = |document: &&Document| {
            !self.store.quarantined.contains(&document.serial)
                && self
                    .ids(document)
                    .any(|id| !stored.contains(&id) && !is_past_help(document, &id))
        };
        self.source.documents.iter().find(is_missing).map(|document| document.serial)
    }

    pub(super) fn check_duplicates(&mut self) {
        if self.may_repeat() {
            return;
        }
        // For each message, its copies and how many of them were stored in a takeover's window.
        let mut copies = BTreeMap::<Id, (usize, usize)>::new();
        for (partition, messages) in self.broker.partitions.iter().enumerate() {
            for (offset, message) in messages.iter().enumerate() {
                let (all, late) = copies.entry(message.id).or_default();
                assert!(*all == *late, "{:?} is stored twice", message.id);
                let follows = |it: &Takeover| it.lengths[partition] <= offset;
                let mut later = self.takeovers.iter().filter(|it| it.epoch > message.epoch);
                (*all, *late) = (*all + 1, *late + usize::from(later.any(follows)));
            }
        }
        let has_duplicates = copies.values().any(|(all, _)| *all > 1);
        self.note(if has_duplicates { Case::DuplicateInWindow } else { Case::ExactlyOnce });
    }

    fn may_repeat(&self) -> bool {
        let mishaps = [Mishap::LostHistory, Mishap::Quarantine];
        self.has_seen(&REPEATING) || mishaps.iter().any(|it| self.dice.fired.contains(it))
    }

    fn ids(&self, document: &Document) -> impl Iterator<Item = Id> + use<> {
        let Document { serial, key, parts, is_barrier, .. } = *document;
        let count = self.broker.partitions.len();
        let own = key as usize % count;
        let partitions = if is_barrier { 0..count } else { own..own + 1 };
        partitions.flat_map(move |partition| (0..parts).map(move |part| (serial, part, partition)))
    }
}
