//! Since when each watched collection has had no write, as one shared change stream has seen it.
//!
//! A feed skips the history that this calls quiet, so every doubt must count as a write.

use std::collections::{BTreeSet, HashMap};

use dispatcher_core::ClusterTime;
use tokio::sync::oneshot;

/// A source that is further ahead of the stream does not wait for it.
const MAX_LEAD_SECONDS: u32 = 600;

/// A database, and one of its collections or all of them.
pub type Scope = (String, Option<String>);

/// What became of a [`Scope`] after a feed's position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writes {
    /// It had no write before this time.
    NoneBefore(ClusterTime),
    /// It may have had a write at this time, and had none earlier.
    From(ClusterTime),
    /// The shared stream has been interrupted, and may since be reading another history.
    Unknown,
}

#[derive(Default)]
pub(crate) struct WriteIndex {
    /// Every write before this time has been noted. `None` until the stream is first open.
    time: Option<ClusterTime>,
    is_open: bool,
    /// Rises with each interruption.
    generation: u64,
    databases: HashMap<String, Vec<Watched>>,
    /// Whose writes the stream leaves out.
    excluded: BTreeSet<Scope>,
    /// Whether the stream is well behind the server's clock.
    pub(crate) is_lagging: bool,
    /// Whether a task reads the stream.
    pub(crate) has_listener: bool,
    /// Whether the server refused the stream when it was last asked.
    pub(crate) is_refused: bool,
}

struct Watched {
    collection: Option<String>,
    /// It has had no write at or after this time. `None` if its writes are not seen.
    quiet_since: Option<ClusterTime>,
    /// Each waits for the first write at or after its time.
    waiting: Vec<(ClusterTime, oneshot::Sender<ClusterTime>)>,
}

impl WriteIndex {
    /// Names the uninterrupted run of the stream, if it is open.
    pub(crate) fn generation(&self) -> Option<u64> {
        self.is_open.then_some(self.generation)
    }

    pub(crate) fn time(&self) -> Option<ClusterTime> {
        self.time
    }

    pub(crate) fn set_scopes(&mut self, scopes: &BTreeSet<Scope>) {
        let mut old = std::mem::take(&mut self.databases);
        for (database, collection) in scopes {
            let known = old.get_mut(database).and_then(|all| {
                Some(all.swap_remove(all.iter().position(|it| it.collection == *collection)?))
            });
            let new = || Watched {
                collection: collection.clone(),
                quiet_since: None,
                waiting: Vec::new(),
            };
            self.databases.entry(database.clone()).or_default().push(known.unwrap_or_else(new));
        }
        self.review();
    }

    /// The stream now gives every write from `time` on, except those that are `excluded`.
    pub(crate) fn opened(&mut self, time: ClusterTime, excluded: BTreeSet<Scope>) {
        (self.time, self.excluded, self.is_open) = (Some(time), excluded, true);
        self.review();
    }

    /// Call this before the stream is opened at a later time than it had reached.
    pub(crate) fn forget(&mut self) {
        self.time = None;
        self.review();
    }

    pub(crate) fn len(&self) -> usize {
        self.databases.values().map(Vec::len).sum()
    }

    pub(crate) fn has_database(&self, database: &str) -> bool {
        self.databases.contains_key(database)
    }

    /// Every source has to verify its position again. What has been noted stays.
    pub(crate) fn interrupted(&mut self) {
        (self.generation, self.is_open, self.is_lagging) = (self.generation + 1, false, false);
        self.databases.values_mut().flatten().for_each(|watched| watched.waiting.clear());
    }

    /// `None` is an event of the whole database.
    pub(crate) fn note(&mut self, database: &str, collection: Option<&str>, time: ClusterTime) {
        for watched in self.databases.get_mut(database).into_iter().flatten() {
            if overlap(watched.collection.as_deref(), collection) {
                watched.quiet_since = watched.quiet_since.map(|since| since.max(time.next()));
                for (_, waiter) in watched.waiting.extract_if(.., |(from, _)| *from <= time) {
                    let _ = waiter.send(time);
                }
            }
        }
    }

    /// Call this once all the events before `time` are noted.
    pub(crate) fn advance(&mut self, time: ClusterTime) {
        self.time = self.time.map(|known| known.max(time));
    }

    /// Whether the scope's writes are seen as they happen.
    pub(crate) fn covers(&mut self, scope: &Scope) -> bool {
        self.is_open
            && !self.is_lagging
            && self.find(scope).is_some_and(|watched| watched.quiet_since.is_some())
    }

    pub(crate) fn since(&mut self, scope: &Scope, generation: u64, from: ClusterTime) -> Writes {
        let Some(time) = self.time.filter(|_| generation == self.generation) else {
            return Writes::Unknown;
        };
        let is_far = from.seconds.saturating_sub(time.seconds) > MAX_LEAD_SECONDS;
        match self.find(scope).and_then(|watched| watched.quiet_since) {
            Some(since) if since <= from && !is_far => Writes::NoneBefore(time.max(from)),
            _ => Writes::From(from),
        }
    }

    /// Gives the time of the first write at or after `from`. It closes if writes are no longer seen.
    pub(crate) fn subscribe(
        &mut self,
        scope: &Scope,
        from: ClusterTime,
    ) -> oneshot::Receiver<ClusterTime> {
        let (sender, receiver) = oneshot::channel();
        if let Some(watched) = self.find(scope) {
            watched.waiting.retain(|(_, waiter)| !waiter.is_closed());
            watched.waiting.push((from, sender));
        }
        receiver
    }

    fn find(&mut self, (database, collection): &Scope) -> Option<&mut Watched> {
        self.databases.get_mut(database)?.iter_mut().find(|it| it.collection == *collection)
    }

    fn review(&mut self) {
        for (database, all) in &mut self.databases {
            for watched in all {
                let is_excluded = self.excluded.iter().any(|(of, name)| {
                    of == database && overlap(watched.collection.as_deref(), name.as_deref())
                });
                match self.time.filter(|_| !is_excluded) {
                    // Some events of that very time may have gone by.
                    Some(time) => watched.quiet_since = watched.quiet_since.or(Some(time.next())),
                    None => (watched.quiet_since, watched.waiting) = (None, Vec::new()),
                }
            }
        }
    }
}

/// Of two scopes in one database.
fn overlap(one: Option<&str>, other: Option<&str>) -> bool {
    one.zip(other).is_none_or(|(one, other)| one == other)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u32) -> ClusterTime {
        ClusterTime { seconds, increment: 1 }
    }

    fn open() -> (WriteIndex, Scope, Scope) {
        let (one, all) =
            (("shop".to_owned(), Some("orders".to_owned())), ("shop".to_owned(), None));
        let mut index = WriteIndex::default();
        index.set_scopes(&[one.clone(), all.clone()].into());
        index.opened(at(10), BTreeSet::new());
        (index, one, all)
    }

    #[test]
    fn only_history_that_the_stream_has_seen_whole_is_quiet() {
        let (mut index, one, all) = open();
        index.note("shop", Some("carts"), at(15));
        index.advance(at(20));
        assert_eq!(index.since(&one, 0, at(11)), Writes::NoneBefore(at(20)));
        assert_eq!(index.since(&one, 0, at(10)), Writes::From(at(10)));
        assert_eq!(index.since(&all, 0, at(15)), Writes::From(at(15)));
        assert_eq!(index.since(&all, 0, at(16)), Writes::NoneBefore(at(20)));
        index.note("shop", None, at(21));
        assert_eq!(index.since(&one, 0, at(20)), Writes::From(at(20)));
        index.interrupted();
        index.opened(at(20), BTreeSet::new());
        assert_eq!(index.since(&one, 0, at(30)), Writes::Unknown);
        assert_eq!(index.since(&one, 1, at(20)), Writes::From(at(20)));
        assert_eq!(index.since(&one, 1, at(22)), Writes::NoneBefore(at(22)));
    }

    #[test]
    fn history_that_the_stream_has_jumped_over_is_not_quiet() {
        let (mut index, one, _) = open();
        index.forget();
        index.opened(at(30), BTreeSet::new());
        assert_eq!(index.since(&one, 0, at(11)), Writes::From(at(11)));
    }

    #[test]
    fn a_waiter_hears_of_the_first_write_after_its_position() {
        let (mut index, one, _) = open();
        let mut waiter = index.subscribe(&one, at(14));
        [13, 14, 15].into_iter().for_each(|time| index.note("shop", Some("orders"), at(time)));
        assert_eq!(waiter.try_recv(), Ok(at(14)));
    }

    #[test]
    fn the_time_in_which_a_collection_was_left_out_is_never_quiet() {
        let (mut index, one, all) = open();
        let mut waiter = index.subscribe(&all, at(11));
        index.opened(at(12), [one.clone()].into());
        assert_eq!(waiter.try_recv(), Err(oneshot::error::TryRecvError::Closed));
        index.opened(at(30), BTreeSet::new());
        for scope in [one, all] {
            assert_eq!(index.since(&scope, 0, at(29)), Writes::From(at(29)));
            assert_eq!(index.since(&scope, 0, at(31)), Writes::NoneBefore(at(31)));
        }
    }
}
