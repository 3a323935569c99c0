//! A client that is built from a URI, and when to build it anew.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bson::{Document, doc};
use mongodb::Client;
use mongodb::options::{ClientOptions, ReadPreference};
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use crate::LinkError;
use crate::activity::Activity;
use crate::blocking::BlockingThread;
use crate::cleanup::Cleanup;
use crate::uri::Uri;

/// The driver's 30 s would hide an outage, and its cause, for that long.
const SERVER_SELECTION_TIMEOUT: Duration = Duration::from_secs(4);
const DRIVER_POOL_SIZE: u32 = 10;
/// An idle primary writes to its oplog every 10 to 20 s.
const SEARCH_LIMIT: Duration = Duration::from_secs(30);
const SEARCH_PAUSE: Duration = Duration::from_millis(500);
/// How long the old client gets to find the primary that a new one has found.
const LAST_TRY_LIMIT: Duration = Duration::from_secs(2);

pub(crate) struct ManagedClient {
    pub(crate) uri: Uri,
    pub(crate) file: Option<PathBuf>,
    pool_size: AtomicU32,
    has_built: AtomicBool,
    thread: BlockingThread,
    current: Mutex<Option<Arc<BuiltClient>>>,
    /// Held while the current client is being built.
    building: tokio::sync::Mutex<()>,
    /// Held while a new client looks for a primary that the current one does not find.
    searching: Arc<tokio::sync::Mutex<()>>,
}

pub(crate) struct BuiltClient {
    pub(crate) client: Client,
    pub(crate) has_credentials: bool,
    pub(crate) activity: Activity,
    cleanup: AbortHandle,
}

impl ManagedClient {
    pub(crate) fn new(uri: Uri, file: Option<PathBuf>) -> Self {
        Self {
            uri,
            file,
            pool_size: DRIVER_POOL_SIZE.into(),
            has_built: false.into(),
            thread: BlockingThread::default(),
            current: Mutex::default(),
            building: tokio::sync::Mutex::default(),
            searching: Arc::default(),
        }
    }

    pub(crate) fn separate(&self) -> Self {
        Self::new(self.uri.clone(), self.file.clone())
    }

    pub(crate) fn raise_pool_size(&self, connections: u32) {
        self.pool_size.fetch_max(connections, Ordering::Relaxed);
    }

    /// The current client, which is built first if there is none.
    pub(crate) async fn get(&self, action: &str) -> Result<Arc<BuiltClient>, LinkError> {
        let _building = self.building.lock().await;
        if let Some(built) = &*self.current() {
            return Ok(Arc::clone(built));
        }
        let built = Arc::new(Box::pin(self.build(action)).await?);
        Ok(Arc::clone(self.current().insert(built)))
    }

    /// Decides whether `built` must be replaced, after a call on it has failed.
    pub(crate) fn failed(self: &Arc<Self>, built: Arc<BuiltClient>, error: &LinkError) {
        if error.blames_credentials {
            // Many callers fail on one client, and only the first may discard it.
            self.current().take_if(|current| Arc::ptr_eq(current, &built));
        } else if !built.activity.has_writable_server()
            && let Ok(searching) = Arc::clone(&self.searching).try_lock_owned()
        {
            let managed = Arc::clone(self);
            tokio::spawn(async move {
                managed.replace_if_lost(&built).await;
                drop(searching);
            });
        }
    }

    /// The driver forgets for good a member that it has seen as a standalone server, refuses for good a
    /// primary whose term a restore has lowered, and looks up a replica set's SRV record only once. A
    /// new client has none of that memory, so it takes over only if its primary proves to be current.
    async fn replace_if_lost(&self, old: &Arc<BuiltClient>) {
        let search = async {
            sleep(SEARCH_PAUSE).await;
            let new = self.build("connect").await.ok()?;
            has_current_primary(&new.client).await.ok()?.then_some(new)
        };
        let recovery = async {
            while !old.activity.has_writable_server() {
                sleep(SEARCH_PAUSE).await;
            }
        };
        let new = tokio::select! {
            found = timeout(SEARCH_LIMIT, Box::pin(search)) => found.ok().flatten(),
            () = recovery => None,
        };
        let Some(new) = new else { return };
        // A call makes the driver check its servers at once.
        let _ = timeout(LAST_TRY_LIMIT, hello(&old.client)).await;
        if !old.activity.has_writable_server()
            && let Some(current) = self.current().as_mut().filter(|it| Arc::ptr_eq(it, old))
        {
            tracing::warn!(
                "reconnected to MongoDB with a new client, since the old one no longer accepted the \
                 primary, as happens after a restore or after maintenance as a standalone server"
            );
            *current = Arc::new(new);
        }
    }

    async fn build(&self, action: &str) -> Result<BuiltClient, LinkError> {
        // The file was read when the link was made, so only a rebuild reads it again. It was good
        // once, so a failure probably means that it is in the middle of a rotation.
        let parsed = match self.file.clone() {
            Some(path) if self.has_built.swap(true, Ordering::Relaxed) => {
                let read = move |action: &str| {
                    Uri::read(&path).map_err(|why| LinkError::retry(action, &why))
                };
                let uri = self.thread.run(action, read).await?;
                if uri.warnings != self.uri.warnings {
                    uri.log_warnings();
                }
                uri.parsed
            }
            _ => self.uri.parsed.clone(),
        };
        let options = Box::pin(ClientOptions::parse(parsed).into_future()).await;
        let mut options = Box::new(options.map_err(|error| LinkError::new(action, &error))?);
        options.selection_criteria = Some(ReadPreference::Primary.into());
        options.server_selection_timeout.get_or_insert(SERVER_SELECTION_TIMEOUT);
        let pool_size = self.pool_size.load(Ordering::Relaxed);
        let pool_size = pool_size.max(options.min_pool_size.unwrap_or(0));
        options.max_pool_size.get_or_insert(pool_size);
        let has_credentials = options.credential.is_some();
        let (cleanup, activity) = Cleanup::attach(&mut options, self.thread.clone());
        let client = self.thread.build_client(action, options).await?;
        let cleanup = tokio::spawn(cleanup.run()).abort_handle();
        Ok(BuiltClient { client, has_credentials, activity, cleanup })
    }

    fn current(&self) -> MutexGuard<'_, Option<Arc<BuiltClient>>> {
        self.current.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for BuiltClient {
    fn drop(&mut self) {
        self.cleanup.abort();
    }
}

pub(crate) fn is_router(hello: &Document) -> bool {
    hello.get_str("msg").is_ok_and(|kind| kind == "isdbgrid")
}

/// Waits until a majority has a write that the primary makes from now on. A primary that another has
/// succeeded cannot achieve that. A router finds its shards' primaries itself.
async fn has_current_primary(client: &Client) -> mongodb::error::Result<bool> {
    let mut first = None;
    loop {
        let hello = hello(client).await?;
        if is_router(&hello) {
            return Ok(true);
        }
        // A standalone server has neither.
        let (election, writes) =
            (hello.get_object_id("electionId")?, hello.get_document("lastWrite")?);
        let time = |name| writes.get_document(name).and_then(|time| time.get_timestamp("ts"));
        let (first_election, last_write) = *first.get_or_insert((election, time("opTime")?));
        if election != first_election {
            return Ok(false);
        }
        if time("majorityOpTime").is_ok_and(|majority| majority > last_write) {
            return Ok(true);
        }
        sleep(SEARCH_PAUSE).await;
    }
}

async fn hello(client: &Client) -> mongodb::error::Result<Document> {
    client.database("admin").run_command(doc! { "isMaster": 1 }).await
}
