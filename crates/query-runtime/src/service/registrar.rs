//! Adds and removes queries, one at a time, with the bindings and feeds that they need.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::time::Duration;

use bson::DateTime;
use dispatcher_core::Fault;
use dispatcher_query::engine::{SEQUENCE_BLOCK, Sequence};
use dispatcher_query::reply::{self, Reason};
use dispatcher_query::{Code, Failure, Namespace, Query};
use tokio::sync::Mutex;

use super::feeds::{Begin, MAX_DATABASES};
use super::reader::check_kind;
use super::term::Term;

const UPKEEP_STEP: Duration = Duration::from_millis(500);

pub(super) struct Registrar<'a> {
    term: &'a Term,
    entries: HashMap<String, Entry>,
    /// How many queries watch each collection, by database.
    watchers: BTreeMap<String, BTreeMap<String, usize>>,
    /// No query that is gone has had a higher sequence number, so any name can begin here.
    floor: i64,
}

struct Entry {
    /// `None` for a stored query that today's settings refuse. It is kept, in case they are wrong.
    namespace: Option<Namespace>,
    owner: Option<String>,
    expires_at: Option<DateTime>,
}

/// Why a request was not carried out.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(super) enum Rejection {
    Refused(#[from] Failure),
    /// The term ends, and the request is delivered again.
    Failed(#[from] Fault),
}

impl<'a> Registrar<'a> {
    pub(super) async fn load(term: &'a Term) -> Result<Self, Fault> {
        let (stored, floor) = term.records.claim().await?;
        let mut this = Self { term, entries: HashMap::new(), watchers: BTreeMap::new(), floor };
        for record in stored {
            let (owner, expires_at) = (record.owner, record.expires_at);
            let mut entry = Entry { namespace: None, owner, expires_at };
            let last = record.sequence - SEQUENCE_BLOCK;
            match this.admit(record.request.as_bytes(), false).await {
                Ok(query) if !entry.has_expired() => {
                    let sequence = Sequence { last, reserved: record.sequence };
                    entry.namespace = Some(this.start(query, sequence, Begin::AtCheckpoint).await?);
                }
                Ok(_) => {}
                Err(Rejection::Refused(failure)) => {
                    tracing::warn!(name = record.name, "a stored query is not served: {failure}");
                    let refusal = reply::error(Some(&record.name), &failure);
                    term.outbox.notify(&record.name, refusal, None).await?;
                }
                Err(Rejection::Failed(fault)) => return Err(fault),
            }
            if entry.namespace.is_none() {
                this.floor = this.floor.max(last);
            }
            this.entries.insert(record.name, entry);
        }
        this.count();
        Ok(this)
    }

    pub(super) async fn register(
        &mut self,
        body: &[u8],
        user: Option<&str>,
    ) -> Result<(), Rejection> {
        let query = self.admit(body, true).await?;
        let name = query.name.clone();
        self.check_owner(&name, user)?;
        let limit = self.term.setup.policy.limits.max_queries;
        if self.entries.len() >= limit && !self.entries.contains_key(&name) {
            let message = format!("{limit} queries are registered, which is the limit");
            return Err(Failure::new(Code::TooManyQueries, message).into());
        }
        let last = self.term.board.ask(|engine, _| engine.sequence(&name)).unwrap_or(self.floor);
        let sequence = Sequence { last, reserved: last + SEQUENCE_BLOCK };
        let expires_at = query.ttl.map(|ttl| DateTime::now().saturating_add_duration(ttl));
        let request = String::from_utf8_lossy(body);
        self.term.records.save(&name, &request, user, expires_at, sequence.reserved).await?;

        let namespace = Some(self.start(query, sequence, Begin::Now).await?);
        let entry = Entry { namespace, owner: user.map(Into::into), expires_at };
        let replaced = self.entries.insert(name, entry);
        self.count();
        Ok(self.unwatch(replaced).await?)
    }

    /// An unknown name gets `removed` too, so that a request can be repeated.
    pub(super) async fn remove(&mut self, name: &str, user: Option<&str>) -> Result<(), Rejection> {
        self.check_owner(name, user)?;
        Ok(self.discard(name, Reason::Requested).await?)
    }

    /// Removes expired queries, and fails once the bindings are gone.
    pub(super) async fn keep_up(this: &Mutex<Self>) -> Result<Infallible, Fault> {
        loop {
            let mut registrar = this.lock().await;
            let expired = registrar.entries.iter().find(|(_, entry)| entry.has_expired());
            if let Some(name) = expired.map(|(name, _)| name.clone()) {
                registrar.discard(&name, Reason::Expired).await?;
            } else {
                registrar.term.changes.check_exchange().await?;
                drop(registrar);
                tokio::time::sleep(UPKEEP_STEP).await;
            }
        }
    }

    /// A load looks each namespace up once; a request does so anew.
    async fn admit(&self, body: &[u8], is_request: bool) -> Result<Query, Rejection> {
        let setup = &self.term.setup;
        let query = setup.policy.admit(body)?;
        let namespace = &query.find.namespace;
        let collections = self.watchers.get(&namespace.database);
        if collections.is_none() && self.watchers.len() >= MAX_DATABASES && setup.has_own_feed {
            let message = format!("{MAX_DATABASES} databases are watched, which is the limit");
            return Err(Failure::new(Code::TooManyQueries, message).into());
        }
        if is_request || !collections.is_some_and(|known| known.contains_key(&namespace.collection))
        {
            check_kind(&setup.mongo, namespace).await??;
        }
        Ok(query)
    }

    fn check_owner(&self, name: &str, user: Option<&str>) -> Result<(), Failure> {
        match self.entries.get(name).and_then(|entry| entry.owner.as_deref()) {
            Some(owner) if Some(owner) != user => Err(Failure::new(
                Code::NotOwner,
                format!("the query {name:?} belongs to another user_id; choose another name"),
            )),
            _ => Ok(()),
        }
    }

    /// The binding comes before the first read, so that no change falls between them.
    async fn start(
        &mut self,
        query: Query,
        sequence: Sequence,
        begin: Begin,
    ) -> Result<Namespace, Fault> {
        let namespace = query.find.namespace.clone();
        let Namespace { database, collection } = &namespace;
        let collections = self.watchers.entry(database.clone()).or_default();
        // An external feed can declare a deleted exchange again before we have missed it.
        let may_be_unbound = !self.term.setup.has_own_feed;
        if collections.is_empty() || may_be_unbound {
            self.term.changes.bind(database).await?;
        }
        if collections.is_empty() {
            self.term.feeds.start(database, begin);
        }
        let watchers = collections.entry(collection.clone()).or_default();
        if *watchers == 0 || may_be_unbound {
            self.term.changes.bind(&namespace.to_string()).await?;
        }
        *watchers += 1;
        self.term.board.tell(|engine, now| engine.register(query, sequence, now));
        Ok(namespace)
    }

    async fn discard(&mut self, name: &str, reason: Reason) -> Result<(), Fault> {
        if let Some(entry) = self.entries.remove(name) {
            let last = self.term.board.tell(|engine, _| engine.forget(name));
            self.floor = self.floor.max(last.unwrap_or(0));
            self.term.records.delete(name, self.floor).await?;
            self.unwatch(Some(entry)).await?;
            self.count();
        }
        self.term.outbox.notify(name, reply::removed(name, reason), None).await
    }

    async fn unwatch(&mut self, entry: Option<Entry>) -> Result<(), Fault> {
        let Some(namespace) = entry.and_then(|entry| entry.namespace) else { return Ok(()) };
        let Namespace { database, collection } = &namespace;
        let Some(collections) = self.watchers.get_mut(database) else { return Ok(()) };
        match collections.get_mut(collection) {
            Some(watchers @ 2..) => *watchers -= 1,
            _ => {
                collections.remove(collection);
                self.term.changes.unbind(&namespace.to_string()).await?;
            }
        }
        if collections.is_empty() {
            self.watchers.remove(database);
            self.term.feeds.stop(database);
            self.term.changes.unbind(database).await?;
        }
        Ok(())
    }

    fn count(&self) {
        self.term.setup.handle.state().status.queries = self.entries.len();
    }
}

impl Entry {
    fn has_expired(&self) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= DateTime::now())
    }
}
