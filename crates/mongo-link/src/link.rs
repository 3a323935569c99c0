//! The shared client, and when to build it anew.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use dispatcher_core::Fault;
use mongodb::Client;
use mongodb::options::{ClientOptions, ReadPreference};
use tokio::sync::Mutex;

use crate::LinkError;
use crate::bell::Bell;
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
    inner: Inner,
    pub(crate) bell: Arc<Bell>,
}

#[derive(Clone)]
enum Inner {
    Given(Client),
    Managed(Arc<Managed>),
}

struct Managed {
    uri: Uri,
    file: Option<PathBuf>,
    pool_size: AtomicU32,
    current: Mutex<Option<Arc<Built>>>,
}

struct Built {
    client: Client,
    logs_in: bool,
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

    fn managed(uri: Uri, file: Option<PathBuf>) -> Self {
        uri.warn_of_dropped_options();
        let pool_size = AtomicU32::new(DRIVER_POOL_SIZE);
        let managed = Managed { uri, file, pool_size, current: Mutex::default() };
        Self { inner: Inner::Managed(Arc::new(managed)), bell: Arc::default() }
    }

    /// Lets the pool grow to at least `connections` a server, unless the URI sets `maxPoolSize`.
    /// Each waiting cursor holds one. Call this before the link's first use.
    #[must_use]
    pub fn pool_size(self, connections: u32) -> Self {
        if let Inner::Managed(managed) = &self.inner {
            managed.pool_size.fetch_max(connections, Ordering::Relaxed);
        }
        self
    }

    /// The `maxPoolSize` that the URI sets, if any.
    #[doc(hidden)]
    pub fn pool_limit(&self) -> Option<u32> {
        match &self.inner {
            Inner::Given(_) => None,
            Inner::Managed(managed) => managed.uri.parsed.max_pool_size,
        }
    }

    /// The driver's client. Ask for it at each use, since it is replaced after a failed login.
    pub async fn client(&self) -> Result<Client, Fault> {
        match &self.inner {
            Inner::Given(client) => Ok(client.clone()),
            Inner::Managed(managed) => Ok(managed.built("connect").await?.client.clone()),
        }
    }

    /// Runs `work` for at most `limit`. A failure reads "cannot {action}: {cause}".
    ///
    /// Finding that no server answers takes 4 s, so a shorter limit loses that cause.
    pub async fn call<T, F>(
        &self,
        action: &str,
        limit: Duration,
        work: impl FnOnce(Client) -> F,
    ) -> Result<T, LinkError>
    where
        F: Future<Output = mongodb::error::Result<T>>,
    {
        let attempt = async {
            match &self.inner {
                Inner::Given(client) => {
                    work(client.clone()).await.map_err(|error| LinkError::new(action, &error))
                }
                Inner::Managed(managed) => {
                    let built = managed.built(action).await?;
                    let error = match work(built.client.clone()).await {
                        Ok(value) => return Ok(value),
                        Err(error) => LinkError::classify(action, &error, built.logs_in),
                    };
                    if error.blames_credentials() {
                        managed.discard(&built).await;
                    }
                    Err(error)
                }
            }
        };
        // The driver's futures are large, and would otherwise swell every caller's.
        let timed = tokio::time::timeout(limit, Box::pin(attempt)).await;
        timed.unwrap_or_else(|_| Err(LinkError::timed_out(action, limit)))
    }
}

impl From<Client> for MongoLink {
    fn from(client: Client) -> Self {
        Self { inner: Inner::Given(client), bell: Arc::default() }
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
        if let Inner::Managed(managed) = &self.inner {
            link.field("hosts", &managed.uri.parsed.host_info).field("file", &managed.file);
        }
        link.finish_non_exhaustive()
    }
}

impl Managed {
    async fn built(&self, action: &str) -> Result<Arc<Built>, LinkError> {
        let mut current = self.current.lock().await;
        if let Some(built) = &*current {
            return Ok(Arc::clone(built));
        }
        let parsed = match &self.file {
            // The file was good once, so it is probably in the middle of a rotation.
            Some(path) => Uri::read(path).map_err(|why| LinkError::retry(action, &why))?.parsed,
            None => self.uri.parsed.clone(),
        };
        let failed = |error| LinkError::new(action, &error);
        let mut options =
            Box::pin(ClientOptions::parse(parsed).into_future()).await.map_err(failed)?;
        options.selection_criteria = Some(ReadPreference::Primary.into());
        options.server_selection_timeout.get_or_insert(SERVER_SELECTION_TIMEOUT);
        options.max_pool_size.get_or_insert_with(|| {
            self.pool_size.load(Ordering::Relaxed).max(options.min_pool_size.unwrap_or(0))
        });
        let logs_in = options.credential.is_some();
        let client = Client::with_options(options).map_err(failed)?;
        Ok(Arc::clone(current.insert(Arc::new(Built { client, logs_in }))))
    }

    /// Many callers fail on one client, and only the first may throw it away.
    async fn discard(&self, failed: &Arc<Built>) {
        self.current.lock().await.take_if(|current| Arc::ptr_eq(current, failed));
    }
}
