//! Matches the broker's confirms and returns to the messages that await them.

use std::collections::VecDeque;

/// The broker's answer to one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confirm {
    /// The broker has taken responsibility for the message.
    Taken,
    /// It did not take the message, as when a queue is full.
    Refused,
    /// A mandatory message matched no queue.
    Unroutable,
}

/// The unconfirmed messages of one channel, in the order of their delivery tags.
pub(crate) struct Ledger<T> {
    /// The broker counts from 1.
    last_tag: u64,
    slots: VecDeque<Slot<T>>,
}

struct Slot<T> {
    tag: u64,
    receipt: T,
    /// What a return can be recognised by, since it carries no tag.
    fingerprint: Option<u64>,
    returned: bool,
}

impl<T> Ledger<T> {
    pub(crate) fn new() -> Self {
        Self { last_tag: 0, slots: VecDeque::new() }
    }

    /// The tag of the oldest message that has no answer.
    pub(crate) fn oldest(&self) -> Option<u64> {
        self.slots.front().map(|slot| slot.tag)
    }

    pub(crate) fn push(&mut self, receipt: T, fingerprint: Option<u64>) {
        self.last_tag += 1;
        self.slots.push_back(Slot { tag: self.last_tag, receipt, fingerprint, returned: false });
    }

    /// Takes back the last `push`, whose message was never sent.
    pub(crate) fn retract(&mut self) {
        self.slots.pop_back_if(|slot| slot.tag == self.last_tag);
        self.last_tag -= 1;
    }

    /// Marks every match: if two look alike, sending one again is safe and losing one is not.
    pub(crate) fn mark_returned(&mut self, fingerprint: u64) {
        for slot in &mut self.slots {
            slot.returned |= slot.fingerprint == Some(fingerprint);
        }
    }

    pub(crate) fn settle(
        &mut self,
        tag: u64,
        multiple: bool,
        taken: bool,
        mut report: impl FnMut(T, Confirm),
    ) {
        let start = if multiple { 0 } else { self.slots.partition_point(|slot| slot.tag < tag) };
        let end = self.slots.partition_point(|slot| slot.tag <= tag);
        for slot in self.slots.drain(start..end) {
            let confirm = match (taken, slot.returned) {
                (false, _) => Confirm::Refused,
                (true, false) => Confirm::Taken,
                (true, true) => Confirm::Unroutable,
            };
            report(slot.receipt, confirm);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Confirm::*, *};

    fn settle(ledger: &mut Ledger<u64>, tag: u64, many: bool, taken: bool) -> Vec<(u64, Confirm)> {
        let mut answers = Vec::new();
        ledger.settle(tag, many, taken, |receipt, confirm| answers.push((receipt, confirm)));
        answers
    }

    #[test]
    fn each_message_gets_one_answer_in_any_order() {
        let mut ledger = Ledger::new();
        (1..=4).for_each(|n| ledger.push(n, Some(n)));
        ledger.mark_returned(3);

        assert_eq!(settle(&mut ledger, 2, false, false), [(2, Refused)]);
        assert_eq!(ledger.oldest(), Some(1));
        assert_eq!(settle(&mut ledger, 3, true, true), [(1, Taken), (3, Unroutable)]);
        assert_eq!(settle(&mut ledger, 3, true, true), []);
        assert_eq!(settle(&mut ledger, 9, false, true), []);
        assert_eq!(settle(&mut ledger, 4, false, true), [(4, Taken)]);
        assert_eq!(ledger.oldest(), None);
    }

    #[test]
    fn an_unconfirmed_message_keeps_no_later_one_in_memory() {
        let mut ledger = Ledger::new();
        ledger.push(1, None);
        for tag in 2..200_000 {
            ledger.push(tag, None);
            assert_eq!(settle(&mut ledger, tag, false, true), [(tag, Taken)]);
        }
        assert_eq!(ledger.oldest(), Some(1));
        assert!(ledger.slots.capacity() < 100);
    }

    #[test]
    fn a_retracted_message_uses_no_tag() {
        let mut ledger = Ledger::new();
        ledger.push(1, None);
        ledger.retract();
        ledger.push(2, None);
        assert_eq!(settle(&mut ledger, 1, false, true), [(2, Taken)]);
    }
}
