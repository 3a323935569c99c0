//! Follows the changes of the namespaces that queries use: with an embedded feed for each database, or
//! with bindings to an external feed's exchange.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use dispatcher_amqp_link::{Error, ErrorKind, Link};
use dispatcher_core::Fault;
use dispatcher_query::{Code, Failure, Namespace};
use tokio::time::Instant;

use super::feeds::{Begin, MAX_DATABASES};
use super::session::LeaderSession;
use crate::Topology;
use crate::amqp;

/// A later registration makes a binding again, since an external feed can declare a deleted exchange
/// again before queryd notices the deletion.
const REBIND_AFTER: Duration = Duration::from_millis(100);

pub(super) struct Subscriptions {
    session: Arc<LeaderSession>,
    /// How many queries need each feed or each binding.
    uses: HashMap<String, usize>,
    /// When each of those bindings was last made.
    bound_at: HashMap<String, Instant>,
    /// A connection of its own, because the broker closes it when it refuses a binding.
    link: Option<Link>,
}

impl Subscriptions {
    pub(super) fn new(session: &Arc<LeaderSession>) -> Self {
        Self {
            session: session.clone(),
            uses: HashMap::new(),
            bound_at: HashMap::new(),
            link: None,
        }
    }

    /// For a query that the engine is about to be given. A failure is that query's alone.
    pub(super) async fn add(
        &mut self,
        namespace: &Namespace,
        begin: Begin,
    ) -> Result<Result<(), Failure>, Fault> {
        let added = match self.session.setup.has_own_feed {
            true => self.start_feed(&namespace.database, begin),
            false => self.bind(namespace).await?,
        };
        if added.is_ok() {
            for key in self.keys(namespace) {
                *self.uses.entry(key).or_default() += 1;
            }
        }
        Ok(added)
    }

    /// Undoes [`Self::add`].
    pub(super) async fn remove(&mut self, namespace: &Namespace) {
        for key in self.keys(namespace) {
            if let Some(uses) = self.uses.get_mut(&key).filter(|uses| **uses > 1) {
                *uses -= 1;
                continue;
            }
            self.uses.remove(&key);
            self.bound_at.remove(&key);
            if self.session.setup.has_own_feed {
                self.session.feeds.stop(&key);
            } else if let Err(error) = self.set_binding(&key, false).await {
                // The binding only brings needless changes, until the next session.
                self.session.setup.handle.warn(&error.into());
            }
        }
    }

    /// The name of the feed, or the binding keys.
    fn keys(&self, namespace: &Namespace) -> Vec<String> {
        match self.session.setup.has_own_feed {
            true => vec![namespace.database.clone()],
            false => vec![binding_key(&namespace.to_string()), binding_key(&namespace.database)],
        }
    }

    fn start_feed(&self, database: &str, begin: Begin) -> Result<(), Failure> {
        if self.uses.contains_key(database) {
            return Ok(());
        }
        if self.uses.len() >= MAX_DATABASES {
            let message = format!(
                "{MAX_DATABASES} databases are watched, which is the limit; \
                 remove all queries on one of them first"
            );
            return Err(Failure::new(Code::TooManyQueries, message));
        }
        self.session.feeds.start(database, begin);
        Ok(())
    }

    async fn bind(&mut self, namespace: &Namespace) -> Result<Result<(), Failure>, Fault> {
        for key in self.keys(namespace) {
            if self.bound_at.get(&key).is_some_and(|at| at.elapsed() < REBIND_AFTER) {
                continue;
            }
            match self.set_binding(&key, true).await {
                Err(error) if matches!(error.kind(), ErrorKind::Refused(403 | 406)) => {
                    let message = format!(
                        "the broker does not let queryd follow the changes of {namespace}; ask \
                         queryd's operator to check its permissions: {error}"
                    );
                    return Ok(Err(Failure::new(Code::NamespaceNotAllowed, message)));
                }
                bound => bound?,
            }
            self.bound_at.insert(key, Instant::now());
        }
        Ok(Ok(()))
    }

    async fn set_binding(&mut self, key: &str, is_bound: bool) -> Result<(), Error> {
        let setup = &self.session.setup;
        let Topology { changes_queue: queue, changes_exchange: exchange, .. } = &setup.topology;
        let link = match self.link.take().filter(|link| link.liveness().failure().is_none()) {
            Some(link) => link,
            None => setup.broker.open("queryd bindings").await?,
        };
        match is_bound {
            true => amqp::bind(self.link.insert(link), queue, exchange, key).await,
            false => amqp::unbind(self.link.insert(link), queue, exchange, key).await,
        }
    }
}

/// A topic key has no escapes. The word `*` matches the word `#` too, and never several words.
fn binding_key(routing_key: &str) -> String {
    let words = routing_key.split('.').map(|word| if word == "#" { "*" } else { word });
    Vec::from_iter(words).join(".")
}
