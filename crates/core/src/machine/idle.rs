//! Where to open a failed source again, if its last positions came without records.
//!
//! A restore can undo that idle time without undoing the checkpoint, and fill it with new records.
//! Reading it again repeats nothing.

use crate::Position;

#[derive(Debug, Default)]
pub(super) struct IdleTime {
    /// The start of the idle time that a restore could undo without undoing a saved checkpoint.
    since: Option<Position>,
    /// The last save may have gone to a server that was already restored, so `since` stays a save behind.
    last_saved: Option<Position>,
    /// The source's position before [`Self::go_back`], until the source reaches that position again.
    abandoned: Option<Position>,
}

impl IdleTime {
    /// The source has gone from `previous` to `next` with no record between them.
    pub(super) fn advance(&mut self, previous: Position, next: &Position) {
        if next.history != previous.history {
            return self.end();
        }
        self.abandoned.take_if(|abandoned| abandoned.time <= next.time);
        self.since.get_or_insert(previous);
    }

    pub(super) fn end(&mut self) {
        (self.since, self.abandoned) = (None, None);
    }

    /// The store holds `saved`, and the source is at `head`.
    pub(super) fn saved(&mut self, saved: &Position, head: &Position) {
        let earlier = self.last_saved.replace(saved.clone());
        if let (Some(since), Some(earlier)) = (&mut self.since, earlier)
            && since.time < earlier.time
            && earlier.time < saved.time.min(head.time)
        {
            *since = earlier;
        }
    }

    /// Moves `head` to the start of the idle time, and says whether there was any.
    pub(super) fn go_back(&mut self, head: &mut Position) -> bool {
        let Some(since) = self.since.take() else { return false };
        let left = std::mem::replace(head, since);
        self.abandoned.get_or_insert(left);
        true
    }

    /// Undoes [`Self::go_back`], for a source whose history no longer reaches back that far. It says
    /// whether there was anything to undo.
    pub(super) fn go_forward(&mut self, head: &mut Position) -> bool {
        let Some(abandoned) = self.abandoned.take() else { return false };
        (*head, self.since) = (abandoned, None);
        true
    }
}
