//! Decides when queries run and what their clients are sent.
//!
//! Facts go in through the methods that take `now`, the time since any fixed moment. Work comes
//! out of the `poll_` methods, and each piece of it must be answered once.

mod collection;
mod diffs;
mod group;
mod lookups;
mod subscriber;
mod work;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use bson::RawDocumentBuf;

use self::collection::Collection;
use self::diffs::Diffs;
use self::group::Group;
use self::subscriber::Subscriber;
use self::work::GroupId;
pub use self::work::{
    CollationLookup, DocumentLookup, Lookup, Outcome, Outgoing, Run, SEQUENCE_BLOCK, Sequence,
    Statistics, Ticket,
};
use crate::change::Event;
use crate::{Change, Code, Namespace, Query};

/// The registered queries, with their results and what their clients have. Each query is known by
/// the routing key of its replies.
#[derive(Debug)]
pub struct Engine {
    groups: HashMap<GroupId, Group>,
    collections: BTreeMap<Namespace, Collection>,
    subscribers: HashMap<Arc<str>, Subscriber>,
    runs: BTreeSet<(Duration, GroupId)>,
    replies: BTreeSet<(Duration, Arc<str>)>,
    /// The collections that may have a lookup to give out.
    lookups: BTreeSet<Namespace>,
    /// While replies to shared names are held back, the names that may have a reply due.
    held: Option<BTreeSet<Arc<str>>>,
    /// Numbers groups, changes, lookups and tickets, so that a late answer matches nothing.
    counter: u64,
    diffs: Diffs,
    /// The memory of all groups' results, and its limit.
    total_size: usize,
    max_total_size: usize,
}

impl Engine {
    /// A diff of more than `max_reply_size` bytes is sent as whole results. A query fails if its
    /// result would take all results together over `max_total_size` bytes of memory.
    pub fn new(max_reply_size: usize, max_total_size: usize) -> Self {
        Self {
            groups: HashMap::new(),
            collections: BTreeMap::new(),
            subscribers: HashMap::new(),
            runs: BTreeSet::new(),
            replies: BTreeSet::new(),
            lookups: BTreeSet::new(),
            held: None,
            counter: 0,
            diffs: Diffs::new(max_reply_size),
            total_size: 0,
            max_total_size,
        }
    }

    /// Adds or replaces a query, whose changes must already be followed. It will get full results.
    pub fn register(&mut self, query: Query, sequence: Sequence, now: Duration) {
        let key = Arc::<str>::from(query.routing_key());
        self.lookups.insert(query.find.namespace.clone());
        self.counter += 1;
        let collection = self.collections.entry(query.find.namespace.clone()).or_default();
        let id = collection.add(self.counter, &query.find);
        self.groups.entry(id).or_insert_with(|| Group::new(query.find));
        self.update_group(id, |group| {
            group.members.insert(key.clone());
            group.refresh(now);
        });
        let subscriber = self.subscribers.entry(key.clone()).or_default();
        subscriber.private_name = query.reply_key.map(|_| query.name);
        if let Some(left) = subscriber.join(id, query.mode, sequence).filter(|left| *left != id) {
            self.leave(left, &key);
        }
    }

    /// Stops a query, and gives its last sequence number.
    pub fn forget(&mut self, key: &str) -> Option<i64> {
        let subscriber = self.subscribers.remove(key)?;
        self.leave(subscriber.group?, key);
        Some(subscriber.last_sequence)
    }

    /// The last sequence number of a registered query.
    pub fn sequence(&self, key: &str) -> Option<i64> {
        self.subscribers.get(key).map(|subscriber| subscriber.last_sequence)
    }

    /// The last sequence number of each query.
    pub fn sequences(&self) -> Vec<(Arc<str>, i64)> {
        self.subscribers.iter().map(|(key, it)| (key.clone(), it.last_sequence)).collect()
    }

    /// What each query has cost.
    pub fn statistics(&self) -> Vec<(Arc<str>, Statistics)> {
        let of_group = |id: GroupId| {
            let group = self.groups.get(&id)?;
            Some(group.statistics(self.collections.get(&group.find.namespace)?.is_by_value(id)))
        };
        let subscribers = self.subscribers.iter();
        subscribers.filter_map(|(key, it)| Some((key.clone(), of_group(it.group?)?))).collect()
    }

    /// The memory that all results take, in bytes.
    pub fn total_size(&self) -> usize {
        self.total_size
    }

    /// The feed has sent a change.
    pub fn changed(&mut self, change: &Change, now: Duration) {
        if matches!(change.event, Event::Resync) {
            return self.resync(&change.database, now);
        }
        for namespace in self.namespaces_in(&change.database, change.collection.as_deref()) {
            let Some(collection) = self.collections.get_mut(&namespace) else { continue };
            self.counter += 1;
            let number = self.counter;
            let (affected, is_write) = match &change.event {
                Event::Write(write) => (collection.written(write, number), true),
                _ => (collection.redefined(), false),
            };
            for id in affected {
                self.update_group(id, |group| group.changed(number, is_write, now));
            }
            self.lookups.insert(namespace);
        }
    }

    /// Changes to the database may have been missed, so its queries get full results.
    pub fn resync(&mut self, database: &str, now: Duration) {
        for namespace in self.namespaces_in(database, None) {
            let Some(collection) = self.collections.get_mut(&namespace) else { continue };
            // The clock of a restored deployment can be behind.
            collection.latest = None;
            for id in collection.redefined() {
                self.update_group(id, |group| group.refresh(now));
                self.each_member(id, now, Subscriber::start_over);
            }
            self.lookups.insert(namespace);
        }
    }

    /// Whether [`Self::poll_lookup`] may have work.
    pub fn has_lookup(&self) -> bool {
        !self.lookups.is_empty()
    }

    /// A lookup to make now. A collection has one at a time.
    pub fn poll_lookup(&mut self) -> Option<Lookup> {
        while let Some(namespace) = self.lookups.pop_first() {
            let Some(collection) = self.collections.get_mut(&namespace) else { continue };
            self.counter += 1;
            if let Some(lookup) = collection.next_lookup(namespace, self.counter) {
                return Some(lookup);
            }
        }
        None
    }

    /// Whether the collection compares text by its bytes; `None` if it is missing or that is not known.
    pub fn collation_found(&mut self, lookup: CollationLookup, is_simple: Option<bool>) {
        let Some(collection) = self.collections.get_mut(&lookup.namespace) else { return };
        collection.collation_found(lookup.number, is_simple);
        self.lookups.insert(lookup.namespace);
    }

    /// The documents that MongoDB has found, or `None` if the lookup has failed.
    pub fn documents_found(
        &mut self,
        lookup: DocumentLookup,
        documents: Option<&[RawDocumentBuf]>,
        now: Duration,
    ) {
        let Some(collection) = self.collections.get_mut(&lookup.namespace) else { return };
        for (id, number) in collection.documents_found(lookup.number, documents) {
            self.update_group(id, |group| group.changed(number, true, now));
        }
        self.lookups.insert(lookup.namespace);
    }

    /// When [`Self::poll_run`] next has work.
    pub fn next_run_at(&self) -> Option<Duration> {
        self.runs.first().map(|(due, _)| *due)
    }

    /// A run that is due. Identical queries share it, and have one at a time.
    pub fn poll_run(&mut self, now: Duration) -> Option<Run> {
        let (_, id) = *self.runs.first().filter(|(due, _)| *due <= now)?;
        self.each_member(id, now, Subscriber::run_started);
        let collection = self.collections.get_mut(&self.groups.get(&id)?.find.namespace)?;
        collection.run_started(id);
        let (latest, last_change) = (collection.latest, self.counter);
        self.update_group(id, |group| group.start(id, latest, last_change, now))
    }

    /// A run has ended, after MongoDB worked on it for `took`. Gives the code of the error that its
    /// clients get, which can also be that its result has no room.
    pub fn finished(
        &mut self,
        run: &Run,
        outcome: Outcome,
        took: Duration,
        now: Duration,
    ) -> Option<Code> {
        let group = self.groups.get(&run.group)?;
        let (old, others) = (group.answer.clone(), self.total_size - group.memory());
        let room = self.max_total_size.saturating_sub(others);
        let (contents, size, new) = self.update_group(run.group, |group| {
            (group.finish(outcome, room, took, now), group.memory(), group.answer.clone())
        })?;
        self.total_size = others + size;
        let is_answered = contents.is_some();
        let collection = self.collections.get_mut(&run.find.namespace);
        if collection.is_some_and(|collection| collection.run_ended(run, contents)) {
            self.update_group(run.group, |group| group.repeat(now));
        }
        let new = new.filter(|_| is_answered)?;
        let replaced = old.filter(|old| !Arc::ptr_eq(old, &new));
        self.each_member(run.group, now, |member| member.run_answered(replaced.as_ref()));
        (*new).as_ref().err().map(|failure| failure.code)
    }

    /// Runs the query again at `at`, unless something else does so first.
    pub fn run_again_at(&mut self, run: &Run, at: Duration) {
        self.update_group(run.group, |group| group.recheck_at = Some(at));
    }

    /// Holds back the replies of queries that have no reply key.
    pub fn hold_shared(&mut self) {
        self.held.get_or_insert_default();
    }

    /// Ends [`Self::hold_shared`].
    pub fn release_shared(&mut self, now: Duration) {
        self.replies.extend(self.held.take().into_iter().flatten().map(|key| (now, key)));
    }

    /// When [`Self::poll_outgoing`] next may have work.
    pub fn next_outgoing_at(&self) -> Option<Duration> {
        self.replies.first().map(|(due, _)| *due)
    }

    /// The next work for a client. Each query has one piece of work at a time, and results that
    /// are overtaken meanwhile are never sent.
    pub fn poll_outgoing(&mut self, now: Duration) -> Option<Outgoing> {
        while self.next_outgoing_at()? <= now {
            let (_, key) = self.replies.pop_first()?;
            let Some(subscriber) = self.subscribers.get_mut(&key) else { continue };
            if let Some(held) = self.held.as_mut().filter(|_| subscriber.private_name.is_none()) {
                held.insert(key);
                continue;
            }
            let Some(group) = subscriber.group.and_then(|id| self.groups.get(&id)) else {
                continue;
            };
            self.counter += 1;
            let ticket = Ticket { key, number: self.counter };
            if let Some(outgoing) = subscriber.next(ticket, group, &mut self.diffs) {
                return Some(outgoing);
            }
        }
        None
    }

    /// The broker has taken a reply, or has not: it refused the reply, or did not confirm it in time.
    pub fn settled(&mut self, ticket: &Ticket, is_taken: bool, now: Duration) {
        self.update_subscriber(&ticket.key, now, |subscriber| {
            subscriber.settled(ticket.number, is_taken, now)
        });
    }

    /// The registry has stored a reservation.
    pub fn reserved(&mut self, key: &Arc<str>, up_to: i64, now: Duration) {
        self.update_subscriber(key, now, |subscriber| subscriber.reserved(up_to));
    }

    /// The namespaces that have queries: this collection or, with none given, all of the database.
    fn namespaces_in(&self, database: &str, collection: Option<&str>) -> Vec<Namespace> {
        let first =
            Namespace { database: database.into(), collection: collection.unwrap_or("").into() };
        let is_in = |namespace: &&Namespace| {
            namespace.database == database && collection.is_none_or(|c| c == namespace.collection)
        };
        self.collections.range(first..).map(|(name, _)| name).take_while(is_in).cloned().collect()
    }

    /// Keeps `runs` in step with the group.
    fn update_group<T>(&mut self, id: GroupId, change: impl FnOnce(&mut Group) -> T) -> Option<T> {
        let group = self.groups.get_mut(&id)?;
        let before = group.due();
        let value = change(group);
        if group.due() != before {
            if let Some(due) = before {
                self.runs.remove(&(due, id));
            }
            self.runs.extend(group.due().map(|due| (due, id)));
        }
        Some(value)
    }

    /// Keeps `replies` in step with the subscriber.
    fn update_subscriber(
        &mut self,
        key: &Arc<str>,
        now: Duration,
        change: impl FnOnce(&mut Subscriber),
    ) {
        let Some(subscriber) = self.subscribers.get_mut(key) else { return };
        change(subscriber);
        self.replies.extend(subscriber.enqueue(now).map(|due| (due, key.clone())));
    }

    fn each_member(&mut self, id: GroupId, now: Duration, change: impl Fn(&mut Subscriber)) {
        for key in self.groups.get(&id).map(|group| group.members.clone()).unwrap_or_default() {
            self.update_subscriber(&key, now, &change);
        }
    }

    fn leave(&mut self, id: GroupId, key: &str) {
        let is_empty = |group: &mut Group| group.members.remove(key) && group.members.is_empty();
        if self.update_group(id, is_empty) != Some(true) {
            return;
        }
        let Some(group) = self.groups.remove(&id) else { return };
        if let Some(due) = group.due() {
            self.runs.remove(&(due, id));
        }
        self.total_size -= group.memory();
        let Some(collection) = self.collections.get_mut(&group.find.namespace) else { return };
        collection.remove(id, &group.find);
        if collection.is_empty() {
            self.collections.remove(&group.find.namespace);
        }
    }
}
