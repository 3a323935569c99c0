//! One queue of waiting messages for each ordering key.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    sync::Arc,
};

/// A key has an entry for as long as one of its messages runs.
pub(super) struct KeyQueues<T>(HashMap<Arc<str>, VecDeque<T>>);

impl<T> KeyQueues<T> {
    pub(super) fn new() -> Self {
        Self(HashMap::new())
    }

    /// Hands the job back if it may run now. Whoever runs it then calls [`Self::next`].
    pub(super) fn enter(&mut self, key: Arc<str>, job: T) -> Option<T> {
        match self.0.entry(key) {
            Entry::Occupied(mut queue) => {
                queue.get_mut().push_back(job);
                None
            }
            Entry::Vacant(queue) => {
                queue.insert(VecDeque::new());
                Some(job)
            }
        }
    }

    /// The job to run next, or else the key is free again.
    pub(super) fn next(&mut self, key: &str) -> Option<T> {
        let next = self.0.get_mut(key)?.pop_front();
        if next.is_none() {
            self.0.remove(key);
        }
        next
    }

    /// How many jobs wait behind the one that runs.
    pub(super) fn waiting(&self, key: &str) -> usize {
        self.0.get(key).map_or(0, VecDeque::len)
    }

    /// Drops what a lost connection delivered. A key whose handler still runs stays taken, so its
    /// messages wait for that handler when they come again.
    pub(super) fn drop_waiting(&mut self) {
        self.0.values_mut().for_each(VecDeque::clear);
    }
}
