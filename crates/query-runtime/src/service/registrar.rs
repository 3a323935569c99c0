//! Adds and removes queries, and tells their clients.
//!
//! Requests are decided one at a time, against the entries in memory. What they write and what they
//! cause waits in a [`Batch`] until [`Registrar::commit`].

use std::collections::HashMap;
use std::sync::Arc;

use bson::DateTime;
use dispatcher_core::Fault;
use dispatcher_query::engine::{SEQUENCE_BLOCK, Sequence};
use dispatcher_query::reply::{self, Reason};
use dispatcher_query::request::{self, Address};
use dispatcher_query::{Code, Failure, Mode, Query, QueryBudget, QueryCost};
use tokio::task::yield_now;

use super::batch::{Batch, MAX_REQUESTS};
use super::catalog::check_kind;
use super::entry::{Entry, Resources, SharedQuery, name_conflict, not_owner};
use super::feeds::Begin;
use super::fenced::Saved;
use super::registry::Registration;
use super::session::LeaderSession;
use super::subscriptions::Subscriptions;

pub(super) struct Registrar {
    session: Arc<LeaderSession>,
    /// By the routing key of their replies.
    entries: HashMap<String, Entry>,
    subscriptions: Subscriptions,
    budget: QueryBudget,
    batch: Batch,
    /// No query that is gone has had a higher sequence number, so any name can begin here.
    floor: i64,
}

/// A registration or a removal.
#[derive(Clone, Copy)]
pub(super) struct Request<'a> {
    pub(super) address: &'a Address,
    pub(super) body: &'a [u8],
    /// Its `user_id`, which the broker has checked.
    pub(super) user: Option<&'a str>,
    pub(super) correlation_id: Option<&'a str>,
}

/// Why a request was not carried out.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
enum Rejection {
    Refused(#[from] Failure),
    /// The session ends, and the request is delivered again.
    Failed(#[from] Fault),
}

impl Registrar {
    pub(super) async fn load(session: &Arc<LeaderSession>) -> Result<Self, Fault> {
        let (stored, floor) = session.registry.claim().await?;
        let mut this = Self {
            session: session.clone(),
            entries: HashMap::new(),
            subscriptions: Subscriptions::new(session),
            budget: QueryBudget::new(session.setup.policy.limits.max_total_query_size),
            batch: Batch::default(),
            floor,
        };
        for (record, number) in stored.into_iter().zip(1..) {
            this.restore(record).await?;
            if number % u64::from(MAX_REQUESTS) == 0 {
                this.commit().await?;
            }
        }
        this.commit().await?;
        Ok(this)
    }

    /// The routing keys of all queries.
    pub(super) fn keys(&self) -> Vec<String> {
        self.entries.keys().cloned().collect()
    }

    /// Whether this registration may be made before the next commit.
    pub(super) fn can_add_to_batch(&self, address: &Address) -> bool {
        self.batch.can_add(address)
    }

    /// Stores what the requests since the last commit have changed, and then answers them.
    pub(super) async fn commit(&mut self) -> Result<(), Fault> {
        std::mem::take(&mut self.batch).commit(&self.session, self.floor).await?;
        self.session.setup.handle.state().status.queries = self.entries.len();
        Ok(())
    }

    /// Gives the refusal, if there is one.
    pub(super) async fn register(
        &mut self,
        request: &Request<'_>,
    ) -> Result<Option<Failure>, Fault> {
        let (Address { name, reply_key }, key) = (request.address, request.address.routing_key());
        let asked = || self.session.setup.policy.parse(request.body).ok();
        let shared = self.entries.get(key).filter(|entry| !entry.is_private);
        let starts_conflict = shared.is_some_and(|entry| entry.conflicts_with(asked().as_ref()));
        if starts_conflict {
            self.start_conflict(key).await;
        }
        let failure = match self.accept(request).await {
            Ok(()) => return Ok(None),
            Err(Rejection::Refused(failure)) => self.refuse(request, failure),
            Err(Rejection::Failed(fault)) => return Err(fault),
        };
        if starts_conflict {
            // The refusal was for the newcomer. This tells the name's other clients.
            if failure.code != Code::NameConflict || request.correlation_id.is_some() {
                let conflict = name_conflict(key, &self.session.setup.topology);
                self.batch.notify(key, reply::error(Some(key), &conflict), None);
            }
        } else if reply_key.is_none() && self.entries.get(key).is_none_or(|entry| entry.is_private)
        {
            // A client that went on listening would get the results of the name's next query, or
            // those of a private query whose reply key is this name.
            self.discard(key, name, Reason::Refused).await;
        }
        Ok(Some(failure))
    }

    /// Gives the refusal, if there is one. An unknown query gets `removed` too, so that a request
    /// can be repeated. A name alone also stands for the sender's private queries of that name.
    pub(super) async fn remove(&mut self, request: &Request<'_>) -> Option<Failure> {
        let (Address { name, reply_key }, key) = (request.address, request.address.routing_key());
        let others = reply_key.is_none().then_some(&self.entries).into_iter().flatten();
        let (own, foreign): (Vec<_>, Vec<_>) = others
            .filter(|(_, entry)| entry.is_private && entry.name == *name)
            .partition(|(_, entry)| entry.is_owned_by(request.user));
        let permission = match self.entries.get(key) {
            Some(entry) => entry.check_owner(request.address, request.user),
            None if own.is_empty() && !foreign.is_empty() => Err(not_owner(name)),
            None => Ok(()),
        };
        // These go whatever the permission, or another user's shared query could keep them alive.
        let own_keys = Vec::from_iter(own.into_iter().map(|(key, _)| key.clone()));
        for own_key in own_keys {
            self.discard(&own_key, name, Reason::Requested).await;
        }
        if let Err(failure) = permission {
            return Some(self.refuse(request, failure));
        }
        self.discard(key, name, Reason::Requested).await;
        None
    }

    pub(super) async fn remove_expired(&mut self) -> Result<(), Fault> {
        let now = DateTime::now();
        let expired = self.entries.iter().filter(|(_, entry)| entry.has_expired(now));
        self.remove_all(expired.map(|(key, _)| key.clone()).collect(), Reason::Expired).await
    }

    /// Removes the queries that an operator has marked.
    pub(super) async fn remove_marked(&mut self, keys: Vec<String>) -> Result<(), Fault> {
        self.remove_all(keys, Reason::Requested).await
    }

    async fn remove_all(&mut self, keys: Vec<String>, reason: Reason) -> Result<(), Fault> {
        for key in keys {
            let Some(name) = self.entries.get(&key).map(|it| it.name.clone()) else { continue };
            self.discard(&key, &name, reason).await;
        }
        self.commit().await
    }

    async fn restore(&mut self, record: Registration) -> Result<(), Fault> {
        let Registration { key, name, request, is_private, is_in_conflict, .. } = record;
        let shared = (!is_private).then(|| request::parse(request.as_bytes()).ok()).flatten();
        let mut entry = Entry {
            name: name.clone(),
            is_private,
            shared: shared.as_ref().and_then(SharedQuery::of),
            resources: None,
            is_in_conflict,
            owner: record.owner,
            expires_at: record.expires_at,
        };
        let last = record.sequence - SEQUENCE_BLOCK;
        if !record.is_removed && !entry.has_expired(DateTime::now()) {
            let admitted = async {
                if is_in_conflict {
                    return Err(name_conflict(&name, &self.session.setup.topology).into());
                }
                let query = self.admit(request.as_bytes()).await?;
                entry.resources =
                    Some(self.acquire(&query, request.len(), Begin::AtCheckpoint).await?);
                Ok(query)
            };
            match admitted.await {
                Ok(query) => {
                    self.batch.start(query, Sequence { last, reserved: record.sequence });
                }
                Err(Rejection::Refused(failure)) => {
                    tracing::warn!(name, "a stored query is not served: {failure}");
                    self.batch.notify(&key, reply::error(Some(&name), &failure), None);
                }
                Err(Rejection::Failed(fault)) => return Err(fault),
            }
        }
        if entry.resources.is_none() {
            self.floor = self.floor.max(last);
        }
        self.entries.insert(key.clone(), entry);
        if record.is_removed {
            self.discard(&key, &name, Reason::Requested).await;
        }
        Ok(())
    }

    async fn accept(&mut self, request: &Request<'_>) -> Result<(), Rejection> {
        let (Request { address, body, user, .. }, key) = (*request, request.address.routing_key());
        let mut query = self.admit(body).await?;
        let mut text = String::from_utf8_lossy(body).into_owned();
        let limit = self.session.setup.policy.limits.max_queries;
        if let Some(entry) = self.entries.get(key) {
            entry.check_owner(address, user)?;
            if entry.is_in_conflict {
                return Err(name_conflict(key, &self.session.setup.topology).into());
            }
            // A client in diff mode reads whole results too, and the reverse is not true.
            let sends_results = entry.shared.as_ref().is_none_or(|old| old.mode == Mode::Results);
            if !entry.is_private && sends_results && query.mode == Mode::Diff {
                (query.mode, text) = (Mode::Results, request::without_mode(body)?);
            }
        } else if self.entries.len() >= limit {
            let message = format!(
                "{limit} queries are registered, which is the limit; remove a query, \
                 or ask queryd's operator to raise limits.max_queries"
            );
            return Err(Failure::new(Code::TooManyQueries, message).into());
        }
        let resources = self.acquire(&query, text.len(), Begin::Now).await?;
        let last =
            self.session.engine.inspect(|engine, _| engine.sequence(key)).unwrap_or(self.floor);
        let sequence = Sequence { last, reserved: last + SEQUENCE_BLOCK };
        let expires_at = query.ttl.map(|ttl| DateTime::now().saturating_add_duration(ttl));
        let entry = Entry {
            name: address.name.clone(),
            is_private: address.reply_key.is_some(),
            shared: SharedQuery::of(&query),
            resources: Some(resources),
            is_in_conflict: false,
            owner: user.map(Into::into),
            expires_at,
        };
        let (owner, reserved) = (entry.owner.clone(), sequence.reserved);
        self.batch.save(key, Saved { request: text, owner, expires_at, reserved });
        self.batch.start(query, sequence);
        let replaced = self.entries.insert(key.into(), entry);
        self.release(replaced.and_then(|entry| entry.resources)).await;
        Ok(())
    }

    fn refuse(&mut self, request: &Request<'_>, failure: Failure) -> Failure {
        self.session.setup.handle.state().status.refusals += 1;
        let Request { address, correlation_id, .. } = *request;
        let refusal = reply::error(Some(&address.name), &failure);
        self.batch.notify(address.routing_key(), refusal, correlation_id);
        failure
    }

    async fn start_conflict(&mut self, name: &str) {
        self.forget(name);
        let Some(entry) = self.entries.get_mut(name) else { return };
        (entry.is_in_conflict, entry.shared) = (true, None);
        let resources = entry.resources.take();
        tracing::warn!("{}", name_conflict(name, &self.session.setup.topology));
        self.batch.mark_conflict(name);
        self.release(resources).await;
    }

    /// Each batch checks a namespace once.
    async fn admit(&mut self, body: &[u8]) -> Result<Query, Failure> {
        // Parsing many large queries must not hold up the renewal of the lease.
        yield_now().await;
        let query = self.session.setup.policy.admit(body)?;
        let namespace = &query.find.namespace;
        if !self.batch.checked.contains_key(namespace) {
            // A database that does not answer holds up no other request. The run reports it.
            let kind = check_kind(&self.session.setup.mongo, namespace).await.unwrap_or(Ok(true));
            self.batch.checked.insert(namespace.clone(), kind.map(drop));
        }
        self.batch.checked[namespace].clone().map(|()| query)
    }

    fn forget(&mut self, key: &str) {
        self.batch.cancel_start(key);
        let last = self.session.engine.update(|engine, _| engine.forget(key));
        self.floor = self.floor.max(last.unwrap_or(0));
    }

    async fn discard(&mut self, key: &str, name: &str, reason: Reason) {
        if let Some(entry) = self.entries.remove(key) {
            self.forget(key);
            self.batch.delete(key);
            self.release(entry.resources).await;
        }
        self.batch.notify_removed(key, reply::removed(name, reason));
    }

    /// Takes the memory for a query and follows its changes. That comes before the first read, so
    /// that no change falls between the two.
    async fn acquire(
        &mut self,
        query: &Query,
        size: usize,
        begin: Begin,
    ) -> Result<Resources, Rejection> {
        let (namespace, cost) = (query.find.namespace.clone(), QueryCost::of(&query.find, size));
        let replaced = self.entries.get(query.routing_key()).and_then(|it| it.resources.as_ref());
        self.budget.check(cost, replaced.map(|resources| resources.cost))?;
        if let Err(failure) = self.subscriptions.add(&namespace, begin).await? {
            // Each binding that the broker refuses costs a connection.
            if failure.code == Code::NamespaceNotAllowed {
                self.batch.checked.insert(namespace, Err(failure.clone()));
            }
            return Err(failure.into());
        }
        self.budget.take(cost);
        Ok(Resources { namespace, cost })
    }

    async fn release(&mut self, resources: Option<Resources>) {
        if let Some(Resources { namespace, cost }) = resources {
            self.budget.release(cost);
            self.subscriptions.remove(&namespace).await;
        }
    }
}
