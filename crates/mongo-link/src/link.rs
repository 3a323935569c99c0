//! The shared client, and the calls that go through it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use dispatcher_core::Fault;
use mongodb::options::{DatabaseOptions, ReadConcern, ReadPreference, WriteConcern};
use mongodb::{Client, Database};
use tokio::sync::Semaphore;

use crate::LinkError;
use crate::activity::MAX_ABANDONED;
use crate::managed::ManagedClient;
use crate::notifier::{MAX_WAITING, MIN_SUBSCRIBERS, OplogNotifier};
use crate::receiving::ReceiveLimit;
use crate::uri::Uri;
use crate::write_index::WriteIndex;

/// Each can hold a reply of up to 16 MiB.
const MAX_PREFETCHES: usize = 2;

/// A way to reach one MongoDB deployment. Making one opens no connection.
///
/// A link made from a URI reads from the primary, whatever the URI prefers. It ends on the server
/// the calls that time out, and replaces its client after a failed login or when the driver no longer
/// accepts the primary. One made from a [`Client`] uses that client as it is, and does none of this.
#[derive(Clone)]
pub struct MongoLink {
    source: ClientSource,
    notifier: Arc<Mutex<OplogNotifier>>,
    write_index: Arc<Mutex<WriteIndex>>,
    pub(crate) receive_limit: ReceiveLimit,
    /// One permit for each batch that a cursor has asked for ahead of its reader.
    pub(crate) prefetches: Arc<Semaphore>,
    pub(crate) listed_databases: Arc<Mutex<Option<ListedDatabases>>>,
}

/// The names of the databases, and when they were read.
pub(crate) type ListedDatabases = (Instant, Arc<[String]>);

#[derive(Clone)]
enum ClientSource {
    Given(Client),
    Managed(Arc<ManagedClient>),
}

impl MongoLink {
    /// Checks a `mongodb://` or `mongodb+srv://` URI. An option that does not apply here is
    /// ignored with a [warning](Self::uri_warnings), and one that cannot be honoured is refused. The
    /// TLS files that the URI names are read before this returns.
    pub fn from_uri(uri: &str) -> Result<Self, Fault> {
        Ok(Self::managed(Uri::parse(uri)?, None))
    }

    /// Takes the URI from a file, which is read before this returns, and again for each new client.
    pub fn from_uri_file(path: impl AsRef<Path>) -> Result<Self, Fault> {
        let path = path.as_ref();
        Ok(Self::managed(Uri::read(path)?, Some(path.to_owned())))
    }

    /// Lets the pool grow to at least `connections` a server, unless the URI sets `maxPoolSize`.
    /// Each waiting cursor holds one. Call this before the link's first use.
    #[must_use]
    pub fn pool_size(self, connections: u32) -> Self {
        if let ClientSource::Managed(managed) = &self.source {
            managed.raise_pool_size(connections);
        }
        self
    }

    /// A link to the same deployment with a pool of its own, whose calls wait for no call of this one.
    #[must_use]
    pub fn separate(&self) -> Self {
        Self::new(match &self.source {
            ClientSource::Given(client) => ClientSource::Given(client.clone()),
            ClientSource::Managed(managed) => ClientSource::Managed(Arc::new(managed.separate())),
        })
    }

    /// The `maxPoolSize` that the URI sets, if any.
    pub fn pool_limit(&self) -> Option<u32> {
        let ClientSource::Managed(managed) = &self.source else { return None };
        managed.uri.parsed.max_pool_size
    }

    /// What the link logged about the URI's options when it was made. No text holds an option's value.
    pub fn uri_warnings(&self) -> &[String] {
        let ClientSource::Managed(managed) = &self.source else { return &[] };
        &managed.uri.warnings
    }

    /// How many connections this many tailing cursors can keep waiting at once.
    pub fn waiting_connections(cursors: usize) -> usize {
        cursors.min(MAX_WAITING) + usize::from(cursors >= MIN_SUBSCRIBERS)
    }

    /// The driver's client. Ask for it at each use, since the link can replace it.
    pub async fn client(&self) -> Result<Client, Fault> {
        match &self.source {
            ClientSource::Given(client) => Ok(client.clone()),
            ClientSource::Managed(managed) => Ok(managed.get("connect").await?.client.clone()),
        }
    }

    /// Runs `work` for at most `limit`. A failure reads "cannot {action}: {cause}".
    ///
    /// Finding that no server answers takes 4 s, so a shorter limit loses that cause. After a timeout
    /// a write may still have been applied. A link made from a URI then ends the operation on the
    /// server, and lets no call begin while 16 such operations are left.
    pub async fn call<T, F: Future<Output = mongodb::error::Result<T>>>(
        &self,
        action: &str,
        limit: Duration,
        work: impl FnOnce(Client) -> F,
    ) -> Result<T, LinkError> {
        let (mut used, mut is_held_back) = (None, false);
        let attempt = async {
            let managed = match &self.source {
                ClientSource::Managed(managed) => managed,
                ClientSource::Given(client) => {
                    return work(client.clone()).await.map_err(|e| LinkError::new(action, &e));
                }
            };
            let built = used.insert(managed.get(action).await?);
            is_held_back = true;
            built.activity.admit().await;
            is_held_back = false;
            let outcome = work(built.client.clone()).await;
            outcome.map_err(|error| LinkError::classify(action, &error, built.has_credentials))
        };
        // The driver's futures are large, and would otherwise swell every caller's.
        let outcome = tokio::time::timeout(limit, Box::pin(attempt)).await;
        let error = match outcome {
            Ok(Ok(value)) => return Ok(value),
            Ok(Err(error)) => error,
            Err(_) if is_held_back => {
                let cause = format!(
                    "MongoDB has yet to end {MAX_ABANDONED} or more earlier calls that timed out"
                );
                LinkError::transient(action, &cause).with_fix(
                    "run db.currentOp() in mongosh to find the operations that block the server",
                )
            }
            Err(_) => LinkError::timed_out(action, limit),
        };
        if let (ClientSource::Managed(managed), Some(built)) = (&self.source, used) {
            managed.failed(built, &error);
        }
        Err(error)
    }

    pub(crate) fn notifier(&self) -> MutexGuard<'_, OplogNotifier> {
        self.notifier.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn write_index(&self) -> MutexGuard<'_, WriteIndex> {
        self.write_index.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn managed(uri: Uri, file: Option<PathBuf>) -> Self {
        uri.log_warnings();
        let managed = ManagedClient::new(uri, file);
        Self::new(ClientSource::Managed(Arc::new(managed)))
    }

    fn new(source: ClientSource) -> Self {
        Self {
            source,
            notifier: Arc::default(),
            write_index: Arc::default(),
            listed_databases: Arc::default(),
            receive_limit: ReceiveLimit::default(),
            prefetches: Arc::new(Semaphore::new(MAX_PREFETCHES)),
        }
    }
}

/// A database that reads the primary's latest data, and whose writes wait for a majority for up to
/// `write_timeout`, however the client was set up.
pub fn durable_database(client: &Client, name: &str, write_timeout: Option<Duration>) -> Database {
    let mut majority = WriteConcern::majority();
    majority.w_timeout = write_timeout;
    let options = DatabaseOptions::builder()
        .selection_criteria(Some(ReadPreference::Primary.into()))
        .read_concern(ReadConcern::local())
        .write_concern(majority);
    client.database_with_options(name, options.build())
}

impl From<Client> for MongoLink {
    fn from(client: Client) -> Self {
        Self::new(ClientSource::Given(client))
    }
}

impl From<&MongoLink> for MongoLink {
    fn from(link: &MongoLink) -> Self {
        link.clone()
    }
}

impl std::fmt::Debug for MongoLink {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut link = f.debug_struct("MongoLink");
        if let ClientSource::Managed(managed) = &self.source {
            link.field("hosts", &managed.uri.parsed.host_info).field("file", &managed.file);
        }
        link.finish_non_exhaustive()
    }
}
