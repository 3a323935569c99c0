//! One limit on the memory of several feeds.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// A number of bytes that feeds share for the messages they hold. Give each feed a clone.
///
/// When it is used up, a feed reads only once it holds nothing, and then about 32 KiB, so that
/// stalled feeds slow the others and never stop them.
#[derive(Clone, Debug)]
pub struct Budget {
    bytes: usize,
    used: Arc<AtomicUsize>,
}

impl Budget {
    /// A budget of this many bytes.
    pub fn new(bytes: usize) -> Self {
        Self { bytes, used: Arc::default() }
    }

    pub(crate) fn share(self) -> Share {
        Share { budget: self, held: 0 }
    }
}

/// One feed's part of a budget, given back when dropped.
pub(crate) struct Share {
    budget: Budget,
    held: usize,
}

impl Share {
    pub(crate) fn hold(&mut self, bytes: usize) {
        // The counter wraps, so adding a wrapped difference also subtracts.
        self.budget.used.fetch_add(bytes.wrapping_sub(self.held), Relaxed);
        self.held = bytes;
    }

    /// What the other feeds leave for this one.
    pub(crate) fn allowance(&self) -> usize {
        self.budget.bytes.saturating_sub(self.budget.used.load(Relaxed).saturating_sub(self.held))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.hold(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_feed_may_use_what_the_others_leave() {
        let budget = Budget::new(100);
        let (mut a, mut b) = (budget.clone().share(), budget.share());
        a.hold(130);
        b.hold(10);
        assert_eq!((a.allowance(), b.allowance()), (90, 0));
        a.hold(30);
        assert_eq!(b.allowance(), 70);
        drop(a);
        assert_eq!(b.allowance(), 100);
    }
}
