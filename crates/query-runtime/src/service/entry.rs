//! A registered query, and who may replace or remove it.
//!
//! A private query has a reply key, and belongs to whoever knows that secret. Its client thus keeps
//! it under a new login. A shared query has only its name, and belongs to a `user_id` or to the
//! requests that have none.
//!
//! Every queue that is bound with a shared name gets the same replies. Once two different queries
//! have been asked for under one name, any result would reach a client that wants the other. The
//! name is then in conflict, and has no results until a `removed` has told all its clients to stop.

use bson::DateTime;
use dispatcher_query::request::Address;
use dispatcher_query::{Code, Failure, Mode, Namespace, Query, QueryCost};

use crate::Topology;

pub(super) struct Entry {
    pub(super) name: String,
    pub(super) is_private: bool,
    /// What a shared query asks for, unless it cannot be parsed or has been stopped by a conflict. A
    /// stored query that today's settings refuse is kept, in case they are wrong.
    pub(super) shared: Option<SharedQuery>,
    pub(super) resources: Option<Resources>,
    pub(super) is_in_conflict: bool,
    pub(super) owner: Option<String>,
    pub(super) expires_at: Option<DateTime>,
}

pub(super) struct SharedQuery {
    fingerprint: Vec<u8>,
    pub(super) mode: Mode,
}

/// What a query holds while it is served.
pub(super) struct Resources {
    /// Its changes are followed.
    pub(super) namespace: Namespace,
    pub(super) cost: QueryCost,
}

impl SharedQuery {
    /// `None` for a private query, which is never compared with another.
    pub(super) fn of(query: &Query) -> Option<Self> {
        let is_shared = query.reply_key.is_none();
        is_shared.then(|| Self { fingerprint: query.find.fingerprint(), mode: query.mode })
    }
}

impl Entry {
    pub(super) fn has_expired(&self, now: DateTime) -> bool {
        self.expires_at.is_some_and(|expiry| expiry <= now)
    }

    /// Whether a registration with this entry's routing key starts a conflict. `query` is `None`
    /// for a malformed one, whose client listens all the same.
    pub(super) fn conflicts_with(&self, query: Option<&Query>) -> bool {
        let is_same =
            |(ours, theirs): (&SharedQuery, SharedQuery)| ours.fingerprint == theirs.fingerprint;
        !self.is_private
            && !self.is_in_conflict
            && !self.shared.as_ref().zip(query.and_then(SharedQuery::of)).is_some_and(is_same)
    }

    /// Decides on a request with this entry's routing key.
    pub(super) fn check_owner(&self, address: &Address, user: Option<&str>) -> Result<(), Failure> {
        match (self.is_private, &address.reply_key) {
            (true, Some(_)) => Ok(()),
            (false, None) if self.owner.as_deref() == user => Ok(()),
            _ => Err(not_owner(&address.name)),
        }
    }

    /// Whether `user` may remove this private query by its name alone.
    pub(super) fn is_owned_by(&self, user: Option<&str>) -> bool {
        user.is_some() && self.owner.as_deref() == user
    }
}

pub(super) fn not_owner(name: &str) -> Failure {
    let message = format!(
        "the query {name:?} belongs to another user_id or reply_key; choose another name, or send a \
         reply_key of your own"
    );
    Failure::new(Code::NotOwner, message)
}

pub(super) fn name_conflict(name: &str, topology: &Topology) -> Failure {
    let (removal, exchange) = (serde_json::json!({ "name": name }), &topology.remove_exchange);
    let message = format!(
        "different queries were asked for under the name {name:?}, so it has no results until it is \
         removed or expires; give each client a reply_key, or publish {removal} to {exchange} with \
         the user_id, if any, that registered it, and then register again"
    );
    Failure::new(Code::NameConflict, message)
}
