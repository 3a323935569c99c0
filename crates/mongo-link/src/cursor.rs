//! Raw cursors whose batches are sized in bytes.
//!
//! The driver's own cursors fix one batch size when they open, and hide a change stream's raw
//! batches, so the commands are sent by hand.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use bson::{Document, RawDocumentBuf, cstr, doc, rawdoc};
use mongodb::options::SelectionCriteria;
use mongodb::{Client, ClientSession, ServerType};
use tokio::sync::{Mutex, OwnedSemaphorePermit};
use tokio::task::JoinHandle;

use crate::activity::is_writable;
use crate::notifier::Subscription;
use crate::timeout::AdaptiveTimeout;
use crate::write_index::Scope;
use crate::{Batch, LinkError, MongoLink};

const CURSOR_NOT_FOUND: i32 = 43;
const KILL_TIMEOUT: Duration = Duration::from_secs(5);
/// The shortest wait that a tailing cursor can ask for.
pub(crate) const POLL_WAIT: Duration = Duration::from_millis(1);
/// A batch of this many bytes may have been cut short by the server's limit on a reply.
const LARGE_BATCH: usize = 1 << 20;
/// A reader that asks for less is not in a hurry, or is short of memory.
const LEAST_PREFETCH: usize = 128 << 10;

/// Runs one query at a time. After an error or a cancellation it must be opened again.
pub struct Cursor {
    pub(crate) link: MongoLink,
    pub(crate) database: String,
    action: String,
    timeout: AdaptiveTimeout,
    /// The last batch that held anything: how many documents, and their bytes.
    last: (usize, usize),
    /// Whether documents are likely to be waiting: it is new, or its last batch was full.
    is_behind: bool,
    open: Option<ServerCursor>,
    prefetches: bool,
    /// It has taken over `open`. If it is dropped, it ends by itself and frees the server's cursor.
    prefetch: Option<JoinHandle<Prefetched>>,
    /// Whose writes a tailing cursor looks for.
    pub(crate) followed: Option<Scope>,
    pub(crate) subscription: Option<Subscription>,
    /// Whether the last read found nothing while the shared oplog cursor covered the namespace.
    pub(crate) is_idle: bool,
}

struct Prefetched {
    cursor: Cursor,
    batch: Result<Batch, LinkError>,
    _permit: OwnedSemaphorePermit,
}

struct ServerCursor {
    client: Client,
    /// Shared only with the task that frees the cursor.
    session: Arc<Mutex<ClientSession>>,
    server: SelectionCriteria,
    database: String,
    collection: String,
    /// Zero once the server has closed it.
    id: i64,
    /// Whether a command has been sent and its reply has not been read.
    is_unanswered: bool,
}

impl Cursor {
    /// A failure reads "cannot {action}: {cause}".
    pub fn new(link: &MongoLink, database: &str, action: String) -> Self {
        Self {
            link: link.clone(),
            database: database.to_owned(),
            action,
            timeout: AdaptiveTimeout::default(),
            last: (1, usize::MAX),
            is_behind: false,
            open: None,
            prefetches: false,
            prefetch: None,
            followed: None,
            subscription: None,
            is_idle: false,
        }
    }

    /// Lets [`follow`](Self::follow) share one wait on the server with the link's other cursors.
    #[must_use]
    pub fn following(self, scope: Scope) -> Self {
        Self { followed: Some(scope), ..self }
    }

    /// Asks for a backlog's next batch while the caller works on the last. Only a few of a link's
    /// cursors do that at once, since nothing else limits the memory of such a batch.
    #[must_use]
    pub fn prefetching(self) -> Self {
        Self { prefetches: true, ..self }
    }

    /// A new cursor on the same database. The two share one adaptive time limit.
    pub fn sibling(&self) -> Self {
        let timeout = self.timeout.clone();
        Self { timeout, ..Self::new(&self.link, &self.database, self.action.clone()) }
    }

    /// Runs a `find` or an `aggregate` in place of any earlier one, and gives its first batch.
    pub async fn open(&mut self, command: Document) -> Result<Batch, LinkError> {
        let command = RawDocumentBuf::try_from(&command);
        self.open_raw(command.map_err(|why| LinkError::new(&self.action, &why.into()))?).await
    }

    async fn open_raw(&mut self, command: RawDocumentBuf) -> Result<Batch, LinkError> {
        self.close();
        let start = async |client: Client| client.start_session().causal_consistency(false).await;
        let session = self.link.call(&self.action, self.timeout.limit(), start).await?;
        let open = ServerCursor {
            client: session.client(),
            session: Arc::new(Mutex::new(session)),
            server: one_primary(),
            database: self.database.clone(),
            collection: String::new(),
            id: 0,
            is_unanswered: false,
        };
        self.is_behind = true;
        let brings_documents =
            command.get_str("find").is_ok() && command.get_document("projection").is_err();
        if brings_documents {
            return self.link.receive_limit.clone().run(self.run(open, command)).await;
        }
        self.run(open, command).await
    }

    /// Runs a query whose results are few, and gives them all. The command may quote stored text
    /// that is not UTF-8.
    pub async fn read_all(
        &mut self,
        command: RawDocumentBuf,
    ) -> Result<Vec<RawDocumentBuf>, LinkError> {
        let mut all = self.open_raw(command).await?.to_vec();
        while self.is_open() {
            all.extend(self.more(usize::MAX, None).await?.to_vec());
        }
        Ok(all)
    }

    /// The next batch, of about `max_bytes`. A tailing cursor waits up to `wait` for it. Once the
    /// cursor has ended, the batch is empty.
    pub async fn more(
        &mut self,
        max_bytes: usize,
        wait: Option<Duration>,
    ) -> Result<Batch, LinkError> {
        let poll = wait.map(|_| POLL_WAIT);
        let (batch, is_current) = match self.prefetch.take() {
            Some(prefetch) => (self.finish_prefetch(prefetch).await?, false),
            None if self.is_behind => (self.catch_up(max_bytes, poll).await?, wait == poll),
            None => return self.get_more(max_bytes, wait).await,
        };
        if batch.is_empty() && self.is_open() && !is_current {
            return self.get_more(max_bytes, wait).await;
        }
        self.start_prefetch(max_bytes, poll);
        Ok(batch)
    }

    async fn catch_up(
        &mut self,
        max_bytes: usize,
        poll: Option<Duration>,
    ) -> Result<Batch, LinkError> {
        self.link.receive_limit.clone().run(self.get_more(max_bytes, poll)).await
    }

    fn start_prefetch(&mut self, max_bytes: usize, poll: Option<Duration>) {
        let is_worthwhile =
            self.is_behind && max_bytes >= LEAST_PREFETCH && self.last.1 < LARGE_BATCH;
        if self.prefetches
            && is_worthwhile
            && self.is_open()
            && let Ok(permit) = self.link.prefetches.clone().try_acquire_owned()
        {
            let mut cursor = Self { last: self.last, open: self.open.take(), ..self.sibling() };
            self.prefetch = Some(tokio::spawn(async move {
                let batch = cursor.catch_up(max_bytes, poll).await;
                Prefetched { cursor, batch, _permit: permit }
            }));
        }
    }

    async fn finish_prefetch(&mut self, task: JoinHandle<Prefetched>) -> Result<Batch, LinkError> {
        let failed = |why| LinkError::new(&self.action, &std::io::Error::other(why).into());
        let Prefetched { cursor, batch, .. } = task.await.map_err(failed)?;
        (self.open, self.last, self.is_behind) = (cursor.open, cursor.last, cursor.is_behind);
        batch
    }

    async fn get_more(
        &mut self,
        max_bytes: usize,
        wait: Option<Duration>,
    ) -> Result<Batch, LinkError> {
        let Some(open) = self.open.take() else { return Ok(Batch::default()) };
        let size = self.batch_size(max_bytes);
        let mut command = rawdoc! { "getMore": open.id, "collection": open.collection.as_str(), "batchSize": size };
        if let Some(wait) = wait {
            command.append(cstr!("maxTimeMS"), wait.as_millis() as i64);
        }
        let batch = self.run(open, command).await?;
        let count = batch.len();
        self.is_behind = count >= size as usize || (count > 0 && self.last.1 >= LARGE_BATCH);
        Ok(batch)
    }

    /// Whether the next [`follow`](Self::follow) waits for the link's shared oplog cursor.
    pub fn is_idle(&self) -> bool {
        self.is_idle
    }

    /// Whether documents are likely to be waiting, since the last batch was full.
    pub fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Whether more can come.
    pub fn is_open(&self) -> bool {
        self.open.is_some() || self.prefetch.is_some()
    }

    /// Frees the query on the server.
    pub fn close(&mut self) {
        (self.open, self.prefetch, self.is_idle) = (None, None, false);
    }

    /// A few small documents say little about the next thousand, so batches grow in steps.
    fn batch_size(&self, max_bytes: usize) -> i32 {
        let (count, bytes) = self.last;
        let fitting = max_bytes / (bytes / count).max(1);
        fitting.clamp(1, (8 * count).min(8192)) as i32
    }

    async fn run(
        &mut self,
        mut open: ServerCursor,
        command: RawDocumentBuf,
    ) -> Result<Batch, LinkError> {
        let (began, limit) = (Instant::now(), self.timeout.limit());
        let reply = self.link.call(&self.action, limit, |_| open.send(command)).await;
        self.timeout.record(began.elapsed(), limit);
        let reply = reply.map_err(|error| match error.code() {
            // The driver takes all the routers behind one address for a single server.
            Some(CURSOR_NOT_FOUND) => error.with_fix(
                "if this recurs and the MongoDB URI names a load balancer, name each mongos instead, \
                 or make the balancer keep a client on one mongos",
            ),
            _ => error,
        });
        let batch = open.read(reply?).map_err(|why| LinkError::unreadable(&self.action, &why))?;
        if !batch.is_empty() {
            self.last = (batch.len(), batch.bytes());
        }
        self.open = (open.id != 0).then_some(open);
        Ok(batch)
    }
}

impl std::fmt::Debug for Cursor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Cursor").field("action", &self.action).finish_non_exhaustive()
    }
}

impl ServerCursor {
    async fn send(&mut self, command: RawDocumentBuf) -> mongodb::error::Result<RawDocumentBuf> {
        let (database, mut session) =
            (self.client.database(&self.database), self.session.lock().await);
        let run = database.run_raw_command(command).selection_criteria(self.server.clone());
        self.is_unanswered = true;
        let reply = run.session(&mut *session).as_raw().await;
        self.is_unanswered = false;
        reply
    }

    fn read(&mut self, reply: RawDocumentBuf) -> bson::error::Result<Batch> {
        let cursor = reply.get_document("cursor")?;
        self.id = cursor.get_i64("id")?;
        if self.collection.is_empty() {
            let namespace = cursor.get_str("ns")?;
            self.collection =
                namespace.split_once('.').map_or(namespace, |(_, name)| name).to_owned();
        }
        Batch::new(reply)
    }
}

impl Drop for ServerCursor {
    /// A cursor lives as long as its session, and the driver keeps sessions for reuse.
    fn drop(&mut self) {
        if self.id == 0 && !self.is_unanswered {
            return;
        }
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (client, server) = (self.client.clone(), self.server.clone());
        let (database, collection) = (self.database.clone(), self.collection.clone());
        let (id, session) = (self.id, Arc::clone(&self.session));
        runtime.spawn(async move {
            // The session stays out of the pool meanwhile, so that no other call is killed with it.
            let session = session.lock().await;
            let (database, command) = match id {
                // The reply that would have named the cursor has not come.
                0 => (client.database("admin"), doc! { "killSessions": [session.id()] }),
                id => (
                    client.database(&database),
                    doc! { "killCursors": collection, "cursors": [id] },
                ),
            };
            let kill = database.run_command(command).selection_criteria(server);
            tokio::time::timeout(KILL_TIMEOUT, kill).await.is_ok()
        });
    }
}

/// The primary; or, since a cursor exists on one router only, always the same `mongos`.
fn one_primary() -> SelectionCriteria {
    let router = OnceLock::new();
    SelectionCriteria::Predicate(Arc::new(move |server| match server.server_type() {
        ServerType::Mongos => router.get_or_init(|| server.address().clone()) == server.address(),
        kind => is_writable(kind),
    }))
}
