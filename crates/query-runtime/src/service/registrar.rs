//! Adds and removes queries, one at a time, and tells their clients.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bson::DateTime;
use dispatcher_core::Fault;
use dispatcher_query::engine::{SEQUENCE_BLOCK, Sequence};
use dispatcher_query::reply::{self, Reason};
use dispatcher_query::request::{self, Address};
use dispatcher_query::{Code, Failure, Mode, Namespace, Query};
use tokio::sync::Mutex;

use super::entry::{Entry, name_conflict, not_owner};
use super::feeds::{Begin, MAX_DATABASES};
use super::read::check_kind;
use super::session::LeaderSession;

const MAINTENANCE_INTERVAL: Duration = Duration::from_millis(500);

pub(super) struct Registrar {
    session: Arc<LeaderSession>,
    /// By the routing key of their replies.
    entries: HashMap<String, Entry>,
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
        let mut this = Self { session: session.clone(), entries: HashMap::new(), floor };
        for record in stored {
            let entry = Entry {
                name: record.name,
                is_private: record.is_private,
                query: request::parse(record.request.as_bytes()).ok(),
                is_in_conflict: record.is_in_conflict,
                owner: record.owner,
                expires_at: record.expires_at,
            };
            let last = record.sequence - SEQUENCE_BLOCK;
            let admitted = match entry.is_in_conflict {
                true => Err(name_conflict(&entry.name, &session.setup.topology).into()),
                false => this.admit(record.request.as_bytes(), false).await,
            };
            match admitted {
                Ok(query) if !entry.has_expired() => {
                    let sequence = Sequence { last, reserved: record.sequence };
                    this.start(query, sequence, Begin::AtCheckpoint).await?;
                }
                Ok(_) => this.floor = this.floor.max(last),
                Err(Rejection::Refused(failure)) => {
                    tracing::warn!(name = entry.name, "a stored query is not served: {failure}");
                    let refusal = reply::error(Some(&entry.name), &failure);
                    session.replies.notify(&record.key, refusal, None).await;
                    this.floor = this.floor.max(last);
                }
                Err(Rejection::Failed(fault)) => return Err(fault),
            }
            this.entries.insert(record.key, entry);
        }
        this.count();
        Ok(this)
    }

    /// Gives the refusal, if it has sent one.
    pub(super) async fn register(
        &mut self,
        request: &Request<'_>,
    ) -> Result<Option<Failure>, Fault> {
        let (Address { name, reply_key }, key) = (request.address, request.address.routing_key());
        let asked = || self.session.setup.policy.parse(request.body).ok();
        let shared = self.entries.get(key).filter(|entry| !entry.is_private);
        let starts_conflict = shared.is_some_and(|entry| entry.conflicts_with(asked().as_ref()));
        if starts_conflict {
            self.start_conflict(key).await?;
        }
        let failure = match self.accept(request).await {
            Ok(()) => return Ok(None),
            Err(Rejection::Refused(failure)) => self.refuse(request, failure).await,
            Err(Rejection::Failed(fault)) => return Err(fault),
        };
        if starts_conflict {
            // The refusal was for the newcomer. This tells the name's other clients.
            if failure.code != Code::NameConflict || request.correlation_id.is_some() {
                let conflict = name_conflict(key, &self.session.setup.topology);
                self.session.replies.notify(key, reply::error(Some(key), &conflict), None).await;
            }
        } else if reply_key.is_none() && self.entries.get(key).is_none_or(|entry| entry.is_private)
        {
            // A client that went on listening would get the results of the name's next query, or
            // those of a private query whose reply key is this name.
            self.discard(key, name, Reason::Refused).await?;
        }
        Ok(Some(failure))
    }

    /// Gives the refusal, if it has sent one. An unknown query gets `removed` too, so that a request
    /// can be repeated. A name alone also stands for the sender's private queries of that name.
    pub(super) async fn remove(&mut self, request: &Request<'_>) -> Result<Option<Failure>, Fault> {
        let (Address { name, reply_key }, key) = (request.address, request.address.routing_key());
        let is_named =
            |entry: &Entry| reply_key.is_none() && entry.is_private && entry.name == *name;
        let (own, foreign): (Vec<_>, Vec<_>) = (self.entries.iter())
            .filter(|(_, entry)| is_named(entry))
            .partition(|(_, entry)| entry.is_owned_by(request.user));
        let permission = match self.entries.get(key) {
            Some(entry) => entry.check_owner(request.address, request.user),
            None if own.is_empty() && !foreign.is_empty() => Err(not_owner(name)),
            None => Ok(()),
        };
        // These go whatever the permission, or another user's shared query could keep them alive.
        let own_keys = Vec::from_iter(own.into_iter().map(|(key, _)| key.clone()));
        for own_key in own_keys {
            self.discard(&own_key, name, Reason::Requested).await?;
        }
        match permission {
            Ok(()) => self.discard(key, name, Reason::Requested).await.map(|()| None),
            Err(failure) => Ok(Some(self.refuse(request, failure).await)),
        }
    }

    /// Removes expired queries, and fails once the bindings are gone.
    pub(super) async fn maintain(this: &Mutex<Self>) -> Result<Infallible, Fault> {
        loop {
            let mut registrar = this.lock().await;
            let expired = registrar.entries.iter().find(|(_, entry)| entry.has_expired());
            if let Some((key, name)) = expired.map(|(key, entry)| (key.clone(), entry.name.clone()))
            {
                registrar.discard(&key, &name, Reason::Expired).await?;
            } else {
                registrar.session.check_exchanges().await?;
                drop(registrar);
                tokio::time::sleep(MAINTENANCE_INTERVAL).await;
            }
        }
    }

    async fn accept(&mut self, request: &Request<'_>) -> Result<(), Rejection> {
        let (Request { address, body, user, .. }, key) = (*request, request.address.routing_key());
        let mut query = self.admit(body, true).await?;
        let mut text = String::from_utf8_lossy(body).into_owned();
        let limit = self.session.setup.policy.limits.max_queries;
        if let Some(entry) = self.entries.get(key) {
            entry.check_owner(address, user)?;
            if entry.is_in_conflict {
                return Err(name_conflict(key, &self.session.setup.topology).into());
            }
            // A client in diff mode reads whole results too, and the reverse is not true.
            let sends_results = entry.query.as_ref().is_none_or(|old| old.mode == Mode::Results);
            if !entry.is_private && sends_results && query.mode != Mode::Results {
                (query.mode, text) = (Mode::Results, request::without_mode(body)?);
            }
        } else if self.entries.len() >= limit {
            let message = format!(
                "{limit} queries are registered, which is the limit; remove a query, \
                 or ask queryd's operator to raise limits.max_queries"
            );
            return Err(Failure::new(Code::TooManyQueries, message).into());
        }
        let last =
            self.session.engine.inspect(|engine, _| engine.sequence(key)).unwrap_or(self.floor);
        let sequence = Sequence { last, reserved: last + SEQUENCE_BLOCK };
        let expires_at = query.ttl.map(|ttl| DateTime::now().saturating_add_duration(ttl));
        self.session.registry.save(key, &text, user, expires_at, sequence.reserved).await?;

        let entry = Entry {
            name: address.name.clone(),
            is_private: address.reply_key.is_some(),
            query: Some(query.clone()),
            is_in_conflict: false,
            owner: user.map(Into::into),
            expires_at,
        };
        self.start(query, sequence, Begin::Now).await?;
        let replaced = self.entries.insert(key.into(), entry);
        self.count();
        Ok(self.unwatch(replaced.and_then(|entry| entry.query)).await?)
    }

    async fn refuse(&self, request: &Request<'_>, failure: Failure) -> Failure {
        self.session.setup.handle.state().status.refusals += 1;
        let Request { address, correlation_id, .. } = *request;
        let refusal = reply::error(Some(&address.name), &failure);
        self.session.replies.notify(address.routing_key(), refusal, correlation_id).await;
        failure
    }

    async fn start_conflict(&mut self, name: &str) -> Result<(), Fault> {
        self.forget(name);
        let Some(entry) = self.entries.get_mut(name) else { return Ok(()) };
        entry.is_in_conflict = true;
        let query = entry.query.take();
        tracing::warn!("{}", name_conflict(name, &self.session.setup.topology));
        self.session.registry.mark_conflict(name).await?;
        self.unwatch(query).await
    }

    /// A load looks each namespace up once; a request does so anew.
    async fn admit(&self, body: &[u8], is_request: bool) -> Result<Query, Rejection> {
        let setup = &self.session.setup;
        let query = setup.policy.admit(body)?;
        let namespace @ Namespace { database, collection } = &query.find.namespace;
        if !self.session.feeds.has_room_for(database) {
            let message = format!(
                "{MAX_DATABASES} databases are watched, which is the limit; \
                 remove all queries on one of them first"
            );
            return Err(Failure::new(Code::TooManyQueries, message).into());
        }
        if is_request || !self.session.is_watched(database, Some(collection)) {
            check_kind(&setup.mongo, namespace).await??;
        }
        Ok(query)
    }

    /// The binding comes before the first read, so that no change falls between them.
    async fn start(&self, query: Query, sequence: Sequence, begin: Begin) -> Result<(), Fault> {
        self.session.watch(&query.find.namespace, begin).await?;
        self.session.engine.update(|engine, now| engine.register(query, sequence, now));
        Ok(())
    }

    fn forget(&mut self, key: &str) {
        let last = self.session.engine.update(|engine, _| engine.forget(key));
        self.floor = self.floor.max(last.unwrap_or(0));
    }

    async fn discard(&mut self, key: &str, name: &str, reason: Reason) -> Result<(), Fault> {
        if let Some(entry) = self.entries.remove(key) {
            self.forget(key);
            self.session.registry.delete(key, self.floor).await?;
            self.unwatch(entry.query).await?;
            self.count();
        }
        self.session.replies.notify(key, reply::removed(name, reason), None).await;
        Ok(())
    }

    async fn unwatch(&self, gone: Option<Query>) -> Result<(), Fault> {
        let Some(query) = gone else { return Ok(()) };
        self.session.unwatch(&query.find.namespace).await
    }

    fn count(&self) {
        self.session.setup.handle.state().status.queries = self.entries.len();
    }
}
