//! Decides when a message of one partition counts as stored.
//!
//! The broker confirms a message that it drops, too. That is right for a repeat, and a loss if
//! another program has sent a higher id under the same name. So a named publisher asks for its last
//! id after each batch, and a confirm counts only once that answer is one of its own ids.

use std::collections::VecDeque;

use dispatcher_core::{Fault, Tag};

pub(crate) struct Ledger {
    /// In the order of their ids.
    unsettled: VecDeque<Sent>,
    /// The highest id that the feed may have sent, on any connection.
    highest_id: u64,
    /// No id through this one was dropped for another program's.
    checked_id: u64,
    queries: usize,
}

struct Sent {
    id: u64,
    tag: Tag,
    is_confirmed: bool,
}

impl Ledger {
    /// `highest_id` is `None` for a publisher without a name, whose messages are never dropped.
    pub(crate) fn new(highest_id: Option<u64>) -> Self {
        Self {
            unsettled: VecDeque::new(),
            highest_id: highest_id.unwrap_or(0),
            checked_id: if highest_id.is_some() { 0 } else { u64::MAX },
            queries: 0,
        }
    }

    /// Notes a message, and gives its id. One without an id gets the next.
    pub(crate) fn sent(&mut self, id: Option<u64>, tag: Tag) -> u64 {
        let id = id.unwrap_or(self.highest_id.saturating_add(1));
        self.highest_id = self.highest_id.max(id);
        self.unsettled.push_back(Sent { id, tag, is_confirmed: false });
        id
    }

    pub(crate) fn confirmed(&mut self, id: u64) {
        let index = self.unsettled.binary_search_by_key(&id, |sent| sent.id);
        if let Some(sent) = index.ok().and_then(|index| self.unsettled.get_mut(index)) {
            sent.is_confirmed = true;
        }
    }

    /// Whether to ask for the last id now, which it then expects an answer to.
    pub(crate) fn start_query(&mut self, has_sent_batch: bool) -> bool {
        let is_unchecked = self.unsettled.back().is_some_and(|last| last.id > self.checked_id);
        let is_due = is_unchecked && (has_sent_batch || self.queries == 0);
        self.queries += usize::from(is_due);
        is_due
    }

    pub(crate) fn answered(&mut self, last_id: u64) -> Result<(), Fault> {
        if last_id > self.highest_id {
            return Err(Fault::transient("the stream has an id that this instance has not sent"));
        }
        self.queries = self.queries.saturating_sub(1);
        self.checked_id = last_id;
        Ok(())
    }

    /// The next message that counts as stored, together with all before it.
    pub(crate) fn pop_stored(&mut self) -> Option<Tag> {
        let stored = self.unsettled.pop_front_if(|it| it.is_confirmed && it.id <= self.checked_id);
        stored.map(|sent| sent.tag)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confirm_counts_once_the_last_id_is_known_to_be_ours() {
        let mut ledger = Ledger::new(Some(10));
        [11, 12].into_iter().for_each(|id| _ = ledger.sent(Some(id), Tag(id)));
        ledger.confirmed(12);
        ledger.confirmed(11);
        assert_eq!(ledger.pop_stored(), None);

        ledger.answered(11).unwrap();
        assert_eq!([ledger.pop_stored(), ledger.pop_stored()], [Some(Tag(11)), None]);
        assert!(ledger.answered(13).is_err());
        assert_eq!(ledger.pop_stored(), None);
    }

    #[test]
    fn no_message_counts_before_an_earlier_one() {
        let mut ledger = Ledger::new(None);
        let [first, second] = [1, 2].map(|tag| ledger.sent(None, Tag(tag)));
        assert!(!ledger.start_query(true));
        ledger.confirmed(second);
        assert_eq!(ledger.pop_stored(), None);
        ledger.confirmed(first);
        assert_eq!([ledger.pop_stored(), ledger.pop_stored()], [Some(Tag(1)), Some(Tag(2))]);
    }
}
