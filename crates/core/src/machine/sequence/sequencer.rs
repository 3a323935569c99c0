//! One owner's producer name and publishing ids, and what it concludes from a log's last ids.

use twox_hash::XxHash3_64;

use super::comparison::{Comparison, Proof};
use super::numbering::{Numbering, Place};
use crate::sequence::SavedProducer;
use crate::{AppendLog, Event, Fault, Numbered, Producer, Stamp};

/// A generation's base lies this far above the last one's, plus as much again at random. Owners
/// that start from copies of one checkpoint thus use different ids.
const GENERATION_STEP: u64 = 1 << 32;
/// Leaves room for any count below the largest integer of BSON.
const MAX_BASE: u64 = 1 << 62;
/// The log's last ids keep moving if another program uses the name.
const MAX_COMPARISONS: u8 = 3;

#[derive(Debug)]
pub(in crate::machine) struct Sequencer {
    log: AppendLog,
    producer: SavedProducer,
    /// Whether the store has the producer's name and base.
    is_saved: bool,
    stage: Stage,
    /// Each partition's last message, as of the last connection before sending began.
    last: Vec<Numbered>,
    may_compare: bool,
    comparisons_left: u8,
    proof: Proof,
    random: u64,
}

#[derive(Debug)]
enum Stage {
    /// It has yet to learn what the log has beyond the checkpoint.
    Checking,
    Comparing(Box<Comparison>),
    /// No id of this owner or of an earlier one is above `highest_id`.
    Sending {
        highest_id: u64,
    },
}

/// What follows from a log's last ids.
pub(in crate::machine) enum Step {
    Send,
    /// Read from the checkpoint for the comparison, and then connect again.
    Compare,
    /// Save the producer, which has changed, and then connect again.
    Save,
    Halt(Fault),
}

impl Sequencer {
    /// Begins a generation. `seed` must differ from that of every other owner.
    pub(in crate::machine) fn new(log: AppendLog, saved: Option<SavedProducer>, seed: u64) -> Self {
        let producer = saved.unwrap_or_default();
        let mut sequencer = Self {
            log,
            last: producer.confirmed.clone(),
            producer,
            is_saved: false,
            stage: Stage::Checking,
            may_compare: true,
            comparisons_left: MAX_COMPARISONS,
            proof: Proof::default(),
            random: seed,
        };
        if sequencer.producer.confirmed.iter().all(|last| last.id == 0) {
            sequencer.forget_partitions();
        }
        sequencer.raise(0);
        sequencer
    }

    /// For a source that is known not to repeat what the log has.
    pub(in crate::machine) fn forbid_comparison(&mut self) {
        self.may_compare = false;
    }

    pub(in crate::machine) fn to_save(&self) -> SavedProducer {
        self.producer.clone()
    }

    pub(in crate::machine) fn saved(&mut self, saved: &SavedProducer) {
        self.is_saved |= (&saved.name, saved.base) == (&self.producer.name, self.producer.base);
    }

    pub(in crate::machine) fn may_connect(&self) -> bool {
        self.is_saved && !matches!(self.stage, Stage::Comparing(_))
    }

    pub(in crate::machine) fn may_send(&self) -> bool {
        self.is_saved && matches!(self.stage, Stage::Sending { .. })
    }

    pub(in crate::machine) fn producer(&self) -> Producer {
        let known = |last: &Numbered| match self.stage {
            Stage::Sending { highest_id } => highest_id,
            _ => last.id,
        };
        Producer::new(&*self.producer.name, self.last.iter().map(known).collect())
    }

    /// Judges each partition's last message. `checkpoint` is the stamp at the settled position.
    pub(in crate::machine) fn connected(
        &mut self,
        last: &[Numbered],
        checkpoint: Stamp,
        report: &mut impl Extend<Event>,
    ) -> Step {
        if let Some(fault) = self.find_loss(last) {
            return Step::Halt(fault);
        }
        let last_id = last.iter().map(|last| last.id).max().unwrap_or(0);
        if let Stage::Sending { highest_id } = self.stage {
            if last_id <= highest_id {
                return Step::Send;
            }
            report.extend([Event::Error(name_in_use(&self.producer.name))]);
            self.rename();
            return Step::Save;
        }
        let is_first = self.comparisons_left == MAX_COMPARISONS;
        let has_moved = self.learn(last, report);
        if has_moved && self.comparisons_left == 0 && self.may_compare {
            let cause = "the messages of an earlier owner or of another program keep arriving";
            report.extend([Event::Error(repeats(cause))]);
        } else if (has_moved || is_first) && self.may_compare {
            self.comparisons_left -= 1;
            let quarantined = self.producer.quarantined;
            // No digest has its highest bit set, so a missing message makes all of them differ.
            let mask = if quarantined > checkpoint.count { u64::MAX } else { quarantined };
            let stamps = self.last.iter().map(|last| mix(last.stamp, mask));
            if let Some(comparison) = Comparison::new(Numbering::new(self.log, checkpoint), stamps)
            {
                self.stage = Stage::Comparing(Box::new(comparison));
                return Step::Compare;
            }
        }
        let highest_id = self.number(checkpoint).id;
        if last_id > highest_id {
            self.raise(last_id.saturating_sub(checkpoint.count));
            return Step::Save;
        }
        self.stage = Stage::Sending { highest_id };
        Step::Send
    }

    pub(in crate::machine) fn comparison(&mut self) -> Option<&mut Comparison> {
        match &mut self.stage {
            Stage::Comparing(comparison) => Some(comparison),
            _ => None,
        }
    }

    /// Keeps what the comparison has proved so far.
    pub(in crate::machine) fn finish_comparison(&mut self, report: &mut impl Extend<Event>) {
        let Stage::Comparing(comparison) = std::mem::replace(&mut self.stage, Stage::Checking)
        else {
            return;
        };
        let is_equal;
        (self.proof, is_equal) = comparison.finish();
        let messages = self.proof.messages;
        report.extend((messages > 0).then_some(Event::AlreadyPublished { messages }));
        let cause = "the source does not give the same messages as the stream has beyond the \
                     checkpoint, as after a restore, a change of the config or during a replay";
        report.extend((!is_equal).then(|| Event::Error(repeats(cause))));
    }

    /// The number under which to send a message, or `None` if the log has the message already.
    pub(in crate::machine) fn send(&mut self, place: Place) -> Option<Numbered> {
        if self.proof.ends_before(place.stamp) {
            self.proof = Proof::default();
        } else if self.proof.covers(place) {
            return None;
        }
        let number = self.number(place.stamp);
        if let Stage::Sending { highest_id } = &mut self.stage {
            *highest_id = number.id.max(*highest_id);
        }
        Some(number)
    }

    pub(in crate::machine) fn confirmed(&mut self, place: Place) {
        let number = self.number(place.stamp);
        let confirmed = self.producer.confirmed.get_mut(usize::from(place.partition));
        if let Some(confirmed) = confirmed.filter(|confirmed| confirmed.id < number.id) {
            *confirmed = number;
        }
    }

    /// Notes a message that the log will never get. No message may be in flight.
    pub(in crate::machine) fn quarantined(&mut self, place: Place) {
        self.producer.quarantined = self.producer.quarantined.max(place.stamp.count);
    }

    fn number(&self, stamp: Stamp) -> Numbered {
        let id = self.producer.base.saturating_add(stamp.count);
        Numbered { id, stamp: mix(stamp, self.producer.quarantined) }
    }

    /// Notes the last messages, and says whether any is new.
    fn learn(&mut self, last: &[Numbered], report: &mut impl Extend<Event>) -> bool {
        let (mut has_moved, mut is_unread) = (false, false);
        let known = self.last.iter_mut().zip(&mut self.producer.confirmed);
        for ((known, confirmed), last) in known.zip(last).filter(|((it, _), last)| it.id < last.id)
        {
            (*known, has_moved) = (*last, true);
            // A log gives out only the messages that it has stored for good.
            if last.stamp.count > 0 && last.id < 2 * MAX_BASE {
                *confirmed = *last;
            } else {
                is_unread = true;
            }
        }
        let cause = "the feed's last message cannot be read back from the stream";
        report.extend(is_unread.then(|| Event::Error(repeats(cause))));
        has_moved
    }

    fn find_loss(&self, last: &[Numbered]) -> Option<Fault> {
        let confirmed = &self.producer.confirmed;
        let lost = last.iter().zip(confirmed).find(|(last, confirmed)| last.id < confirmed.id);
        let cause = match lost {
            _ if last.len() != confirmed.len() => format!(
                "the feed has published to {} partitions, and the stream now has {}",
                confirmed.len(),
                last.len()
            ),
            None => return None,
            Some((Numbered { id: 0, .. }, _)) => {
                "the stream has no record of the messages that it confirmed: it was deleted, the \
                 broker was restored, or over 255 named publishers share it"
                    .to_owned()
            }
            Some(_) => "the stream has lost messages that it confirmed, as after a restore of the \
                        broker or a power failure"
                .to_owned(),
        };
        let fix = "to send what is missing, run `dispatcherd checkpoint reset --to beginning`; for \
                   commits or an outbox, --to also takes a time before the loss";
        Some(Fault::fatal(cause).with_fix(fix).with_summary("its stream has lost messages"))
    }

    /// Begins a generation whose base is above the present one and above `floor`.
    fn raise(&mut self, floor: u64) {
        let base = self.producer.base.max(floor).saturating_add(self.step());
        (self.producer.base, self.is_saved) = (base, false);
        if base > MAX_BASE || self.producer.name.is_empty() {
            self.rename();
        }
    }

    fn rename(&mut self) {
        self.producer.name = format!("dispatcher-{:016x}", self.next_random());
        (self.producer.base, self.is_saved) = (self.step(), false);
        self.forget_partitions();
        if let Stage::Sending { highest_id } = &mut self.stage {
            *highest_id = 0;
        }
    }

    fn forget_partitions(&mut self) {
        self.last = vec![Numbered::default(); self.log.partitions.get().into()];
        self.producer.confirmed.clone_from(&self.last);
    }

    fn step(&mut self) -> u64 {
        GENERATION_STEP + self.next_random() % GENERATION_STEP
    }

    fn next_random(&mut self) -> u64 {
        self.random = XxHash3_64::oneshot(&self.random.to_be_bytes());
        self.random
    }
}

fn mix(stamp: Stamp, mask: u64) -> Stamp {
    Stamp { digest: stamp.digest ^ mask, ..stamp }
}

fn repeats(cause: &str) -> Fault {
    Fault::transient(format!("some messages may be stored twice: {cause}"))
        .with_fix("nothing is lost; consumers can recognize a repeat by its message id")
}

fn name_in_use(name: &str) -> Fault {
    Fault::transient(format!(
        "another program publishes to the stream as {name:?}, so the feed takes a new name"
    ))
    .with_fix(
        "look for an instance that runs from a copy of this feed's checkpoint; nothing is lost",
    )
}
