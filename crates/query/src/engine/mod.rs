//! Decides when queries run and what their clients are sent.
//!
//! Facts go in through the methods that take `now`, the time since any fixed moment. Work comes
//! out of the `poll_` methods, and each piece of it must be answered once.

mod group;
mod subscriber;
mod work;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use self::group::Group;
use self::subscriber::Subscriber;
use self::work::GroupId;
pub use self::work::{Outcome, Outgoing, Run, SEQUENCE_BLOCK, Sequence, Ticket};
use crate::{Change, Namespace, Query};

/// The registered queries, with their results and what their clients have. Each query is known by
/// the routing key of its replies.
#[derive(Debug)]
pub struct Engine {
    groups: HashMap<GroupId, Group>,
    namespaces: BTreeMap<Namespace, BTreeMap<Vec<u8>, GroupId>>,
    subscribers: HashMap<Arc<str>, Subscriber>,
    runs: BTreeSet<(Duration, GroupId)>,
    replies: BTreeSet<(Duration, Arc<str>)>,
    /// While replies to shared names are held back, the names that may have a reply due.
    held: Option<BTreeSet<Arc<str>>>,
    /// Numbers groups and tickets, so that a late answer matches nothing.
    counter: u64,
    max_reply_size: usize,
}

impl Engine {
    /// A diff of more than `max_reply_size` bytes is sent as whole results.
    pub fn new(max_reply_size: usize) -> Self {
        Self {
            groups: HashMap::new(),
            namespaces: BTreeMap::new(),
            subscribers: HashMap::new(),
            runs: BTreeSet::new(),
            replies: BTreeSet::new(),
            held: None,
            counter: 0,
            max_reply_size,
        }
    }

    /// Adds or replaces a query, whose namespace must already be bound. It will get full results.
    pub fn register(&mut self, query: Query, sequence: Sequence, now: Duration) {
        let key = Arc::<str>::from(query.routing_key());
        let groups = self.namespaces.entry(query.find.namespace.clone()).or_default();
        let id = *groups.entry(query.find.identity().unwrap_or_default()).or_insert_with(|| {
            self.counter += 1;
            self.groups.insert(self.counter, Group::new(query.find));
            self.counter
        });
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

    /// Whether any query reads this collection or, with none given, this database.
    pub fn watches(&self, database: &str, collection: Option<&str>) -> bool {
        self.groups_in(database, collection).next().is_some()
    }

    /// The feed has sent a change.
    pub fn changed(&mut self, change: &Change, now: Duration) {
        if change.op == "resync" {
            return self.resync(&change.database, now);
        }
        for id in Vec::from_iter(self.groups_in(&change.database, change.collection.as_deref())) {
            self.update_group(id, |group| group.changed(change, now));
        }
    }

    /// Changes to the database may have been missed, so its queries get full results.
    pub fn resync(&mut self, database: &str, now: Duration) {
        for id in Vec::from_iter(self.groups_in(database, None)) {
            self.update_group(id, |group| group.refresh(now));
            self.each_member(id, now, Subscriber::start_over);
        }
    }

    /// When [`Self::poll_run`] next has work.
    pub fn next_run_at(&self) -> Option<Duration> {
        self.runs.first().map(|(due, _)| *due)
    }

    /// A run that is due. Identical queries share it, and have one at a time.
    pub fn poll_run(&mut self, now: Duration) -> Option<Run> {
        let (_, id) = *self.runs.first().filter(|(due, _)| *due <= now)?;
        self.each_member(id, now, Subscriber::run_started);
        self.update_group(id, |group| group.start(id, now))
    }

    /// A run has ended, after MongoDB worked on it for `took`.
    pub fn finished(&mut self, run: &Run, outcome: Outcome, took: Duration, now: Duration) {
        if self.update_group(run.group, |group| group.finish(outcome, took, now)) == Some(true) {
            self.each_member(run.group, now, Subscriber::run_answered);
        }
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
            if let Some(outgoing) = subscriber.next(ticket, group, self.max_reply_size) {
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

    fn groups_in(&self, database: &str, collection: Option<&str>) -> impl Iterator<Item = GroupId> {
        let first =
            Namespace { database: database.into(), collection: collection.unwrap_or("").into() };
        let is_in = move |namespace: &Namespace| {
            namespace.database == database && collection.is_none_or(|c| c == namespace.collection)
        };
        let namespaces = self.namespaces.range(first..).take_while(move |(name, _)| is_in(name));
        namespaces.flat_map(|(_, groups)| groups.values().copied())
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

    fn each_member(&mut self, id: GroupId, now: Duration, change: fn(&mut Subscriber)) {
        for key in self.groups.get(&id).map(|group| group.members.clone()).unwrap_or_default() {
            self.update_subscriber(&key, now, change);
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
        if let Some(groups) = self.namespaces.get_mut(&group.find.namespace) {
            groups.retain(|_, other| *other != id);
            if groups.is_empty() {
                self.namespaces.remove(&group.find.namespace);
            }
        }
    }
}
