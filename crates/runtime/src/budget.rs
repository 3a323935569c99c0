//! One limit on the memory of several feeds.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use dispatcher_core::machine::Allowance;
use tokio::sync::Notify;

/// What each feed may read and hold, whatever the others do.
const GUARANTEED_BYTES: usize = 512 << 10;

/// A number of bytes that feeds share for the messages they hold. Give each feed a clone.
///
/// When it is used up, a feed reads only once it holds nothing, and then about 32 KiB, so that
/// stalled feeds slow the others and do not stop them. A feed that meets a record of over 512 KiB
/// then waits its turn. What a source buffers is not counted.
#[derive(Clone, Debug)]
pub struct Budget {
    bytes: usize,
    usage: Arc<Mutex<Usage>>,
}

#[derive(Debug, Default)]
struct Usage {
    held: usize,
    /// The part of `held` that is over each feed's guaranteed bytes. Only this keeps a feed waiting,
    /// so that many idle feeds cannot.
    excess: usize,
    /// The feeds that wait for memory, in the order of their turns.
    waiting: VecDeque<Arc<Notify>>,
}

impl Budget {
    /// A budget of this many bytes.
    pub fn new(bytes: usize) -> Self {
        Self { bytes, usage: Arc::default() }
    }

    pub(crate) fn share(self) -> Share {
        Share { budget: self, held: 0, waits: false, turn: Arc::default() }
    }

    fn usage(&self) -> MutexGuard<'_, Usage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn has_room_for_large(&self, usage: &Usage) -> bool {
        usage.excess == 0 || usage.excess < self.bytes
    }
}

/// One feed's part of a budget, given back when dropped.
pub(crate) struct Share {
    budget: Budget,
    held: usize,
    waits: bool,
    turn: Arc<Notify>,
}

impl Share {
    /// Records what the feed holds, and whether it waits for more.
    pub(crate) fn update(&mut self, held: usize, waits: bool) {
        let excess = |bytes: usize| bytes.saturating_sub(GUARANTEED_BYTES);
        let mut usage = self.budget.usage();
        usage.held = usage.held - self.held + held;
        usage.excess = usage.excess - excess(self.held) + excess(held);
        match (self.waits, waits) {
            (false, true) => usage.waiting.push_back(Arc::clone(&self.turn)),
            (true, false) => usage.waiting.retain(|turn| !Arc::ptr_eq(turn, &self.turn)),
            _ => {}
        }
        (self.held, self.waits) = (held, waits);
        if let Some(next) = usage.waiting.front().filter(|_| self.budget.has_room_for_large(&usage))
        {
            next.notify_one();
        }
    }

    /// What the other feeds leave for this one.
    pub(crate) fn allowance(&self) -> Allowance {
        let usage = self.budget.usage();
        let is_next = usage.waiting.front().is_none_or(|next| Arc::ptr_eq(next, &self.turn));
        let has_turn = is_next && self.budget.has_room_for_large(&usage);
        Allowance {
            bytes: self.budget.bytes.saturating_sub(usage.held - self.held),
            largest_read: if has_turn { usize::MAX } else { GUARANTEED_BYTES },
            others_wait: usage.waiting.len() > usize::from(self.waits),
        }
    }

    /// Completes when the waiting feed's turn may have come. Cancel-safe.
    pub(crate) async fn turn(&self) {
        if self.waits { self.turn.notified().await } else { std::future::pending().await }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.update(0, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feed_may_use_what_the_others_leave() {
        let budget = Budget::new(100);
        let (mut a, mut b) = (budget.clone().share(), budget.share());
        a.update(130, false);
        b.update(10, false);
        assert_eq!((a.allowance().bytes, b.allowance().bytes), (90, 0));
        a.update(30, false);
        assert_eq!(b.allowance().bytes, 70);
        drop(a);
        assert_eq!(b.allowance().bytes, 100);
    }

    #[test]
    fn feeds_get_their_turns_in_the_order_in_which_they_asked() {
        let budget = Budget::new(1 << 20);
        let mut shares = [(); 3].map(|()| budget.clone().share());
        let turns = |shares: &[Share; 3]| {
            shares.each_ref().map(|share| share.allowance().largest_read == usize::MAX)
        };
        shares[0].update(2 << 20, false);
        shares[2].update(0, true);
        shares[1].update(0, true);
        assert_eq!(turns(&shares), [false; 3]);
        shares[0].update(GUARANTEED_BYTES, false);
        assert_eq!(turns(&shares), [false, false, true]);
        shares[2].update(0, false);
        assert_eq!(turns(&shares), [false, true, false]);
    }
}
