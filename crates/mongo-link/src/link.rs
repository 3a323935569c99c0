//! The shared client, and when to build it anew.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use dispatcher_core::Fault;
use mongodb::options::{ClientOptions, DatabaseOptions, ReadConcern, ReadPreference, WriteConcern};
use mongodb::{Client, Database};

use crate::LinkError;
use crate::notifier::{MIN_SUBSCRIBERS, OplogNotifier};
use crate::uri::Uri;

/// The driver's 30 s would hide an outage, and its cause, for that long.
const SERVER_SELECTION_TIMEOUT: Duration = Duration::from_secs(4);
const DRIVER_POOL_SIZE: u32 = 10;

/// A way to reach one MongoDB deployment. Making one opens no connection.
///
/// A link made from a URI reads from the primary, whatever the URI prefers. One made from a
/// [`Client`] uses that client as it is.
#[derive(Clone)]
pub struct MongoLink {
    source: ClientSource,
    notifier: Arc<Mutex<OplogNotifier>>,
}

#[derive(Clone)]
enum ClientSource {
    Given(Client),
    Managed(Arc<ManagedClient>),
}

/// Builds a client from a URI, and builds another after a failed login.
struct ManagedClient {
    uri: Uri,
    file: Option<PathBuf>,
    pool_size: AtomicU32,
    has_built: AtomicBool,
    current: tokio::sync::Mutex<Option<Arc<BuiltClient>>>,
}

struct BuiltClient {
    client: Client,
    has_credentials: bool,
}

impl MongoLink {
    /// Checks a `mongodb://` or `mongodb+srv://` URI. Options that only tune Node's driver are
    /// dropped with a warning.
    pub fn from_uri(uri: &str) -> Result<Self, Fault> {
        Ok(Self::managed(Uri::parse(uri)?, None))
    }

    /// Takes the URI from a file, which is read again after each failed login.
    pub fn from_uri_file(path: impl AsRef<Path>) -> Result<Self, Fault> {
        let path = path.as_ref();
        Ok(Self::managed(Uri::read(path)?, Some(path.to_owned())))
    }

    /// Lets the pool grow to at least `connections` a server, unless the URI sets `maxPoolSize`.
    /// Each waiting cursor holds one. Call this before the link's first use.
    #[must_use]
    pub fn pool_size(self, connections: u32) -> Self {
        if let ClientSource::Managed(managed) = &self.source {
            managed.pool_size.fetch_max(connections, Ordering::Relaxed);
        }
        self
    }

    /// The `maxPoolSize` that the URI sets, if any.
    pub fn pool_limit(&self) -> Option<u32> {
        let ClientSource::Managed(managed) = &self.source else { return None };
        managed.uri.parsed.max_pool_size
    }

    /// How many connections this many tailing cursors can keep waiting at once.
    pub fn waiting_connections(cursors: usize) -> usize {
        cursors + usize::from(cursors >= MIN_SUBSCRIBERS)
    }

    /// The driver's client. Ask for it at each use, since it is replaced after a failed login.
    pub async fn client(&self) -> Result<Client, Fault> {
        match &self.source {
            ClientSource::Given(client) => Ok(client.clone()),
            ClientSource::Managed(managed) => Ok(managed.get("connect").await?.client.clone()),
        }
    }

    /// Runs `work` for at most `limit`. A failure reads "cannot {action}: {cause}".
    ///
    /// Finding that no server answers takes 4 s, so a shorter limit loses that cause.
    pub async fn call<T, F: Future<Output = mongodb::error::Result<T>>>(
        &self,
        action: &str,
        limit: Duration,
        work: impl FnOnce(Client) -> F,
    ) -> Result<T, LinkError> {
        let attempt = async {
            let managed = match &self.source {
                ClientSource::Managed(managed) => managed,
                ClientSource::Given(client) => {
                    return work(client.clone()).await.map_err(|e| LinkError::new(action, &e));
                }
            };
            let built = managed.get(action).await?;
            let error = match work(built.client.clone()).await {
                Ok(value) => return Ok(value),
                Err(error) => LinkError::classify(action, &error, built.has_credentials),
            };
            if error.blames_credentials {
                // Many callers fail on one client, and only the first may discard it.
                managed.current.lock().await.take_if(|current| Arc::ptr_eq(current, &built));
            }
            Err(error)
        };
        // The driver's futures are large, and would otherwise swell every caller's.
        tokio::time::timeout(limit, Box::pin(attempt)).await.unwrap_or_else(|_| {
            Err(LinkError::transient(action, &format!("MongoDB did not answer within {limit:.0?}")))
        })
    }

    pub(crate) fn notifier(&self) -> MutexGuard<'_, OplogNotifier> {
        self.notifier.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn managed(uri: Uri, file: Option<PathBuf>) -> Self {
        uri.warn_of_dropped_options();
        let (pool_size, has_built) = (DRIVER_POOL_SIZE.into(), false.into());
        let managed = ManagedClient { uri, file, pool_size, has_built, current: None.into() };
        Self { source: ClientSource::Managed(Arc::new(managed)), notifier: Arc::default() }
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
        Self { source: ClientSource::Given(client), notifier: Arc::default() }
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

impl ManagedClient {
    /// The current client, which is built first if there is none.
    async fn get(&self, action: &str) -> Result<Arc<BuiltClient>, LinkError> {
        let mut current = self.current.lock().await;
        if let Some(built) = &*current {
            return Ok(Arc::clone(built));
        }
        // The file was read when the link was made, so only a rebuild reads it again. It was good
        // once, so a failure probably means that it is in the middle of a rotation.
        let parsed = match &self.file {
            Some(path) if self.has_built.swap(true, Ordering::Relaxed) => {
                Uri::read(path).map_err(|why| LinkError::retry(action, &why))?.parsed
            }
            _ => self.uri.parsed.clone(),
        };
        let failed = |error| LinkError::new(action, &error);
        let mut options =
            Box::pin(ClientOptions::parse(parsed).into_future()).await.map_err(failed)?;
        options.selection_criteria = Some(ReadPreference::Primary.into());
        options.server_selection_timeout.get_or_insert(SERVER_SELECTION_TIMEOUT);
        options.max_pool_size.get_or_insert_with(|| {
            self.pool_size.load(Ordering::Relaxed).max(options.min_pool_size.unwrap_or(0))
        });
        let has_credentials = options.credential.is_some();
        let client = Client::with_options(options).map_err(failed)?;
        Ok(Arc::clone(current.insert(Arc::new(BuiltClient { client, has_credentials }))))
    }
}
