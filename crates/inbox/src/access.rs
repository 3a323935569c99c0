//! One collection: reaching it in bounded time, and preparing it at first use.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bson::{Document, doc};
use dispatcher_mongo_link::{Deployment, LinkError, MongoLink, durable_database};
use mongodb::error::Result as DriverResult;
use mongodb::{Client, Collection, Database};
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use crate::catalog::Catalog;
use crate::layout::Layout;
use crate::limits::check_name;
use crate::throttle::Throttle;
use crate::{Error, ErrorKind, indexes, sharding};

/// A crashed client's transaction keeps its locks for up to 90 s, which a call has to outlast.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
/// For work that grows with the collection, such as building an index.
const MAINTENANCE_TIMEOUT: Duration = Duration::from_secs(3600);
const TRANSACTIONS_WAIT: Duration = Duration::from_secs(3);
const INDEX_NOT_FOUND: i32 = 27;

#[derive(Clone, Debug)]
pub(crate) struct Access {
    pub(crate) link: MongoLink,
    pub(crate) timeout: Duration,
    pub(crate) database: Arc<str>,
    collection: Arc<str>,
    layout: fn() -> Layout,
    ttl: Option<Duration>,
    /// Whether the collection has a collation, once it has been prepared.
    prepared: Arc<OnceLock<bool>>,
    /// The open transactions, and the tasks that end those of cancelled calls.
    pub(crate) transactions: TaskTracker,
    /// For calls that have been retrying for a while.
    pub(crate) warnings: Throttle,
}

impl Access {
    pub(crate) fn new(
        link: MongoLink,
        database: &str,
        collection: &str,
        layout: fn() -> Layout,
    ) -> Self {
        // A closed tracker still takes tasks, and can be waited for whenever it has none.
        let transactions = TaskTracker::new();
        transactions.close();
        Self {
            link,
            timeout: DEFAULT_TIMEOUT,
            database: database.into(),
            collection: collection.into(),
            layout,
            ttl: None,
            prepared: Arc::default(),
            transactions,
            warnings: Throttle::default(),
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.collection
    }

    pub(crate) fn has_collation(&self) -> bool {
        self.prepared.get() == Some(&true)
    }

    pub(crate) fn set_ttl(&mut self, ttl: Duration) {
        self.ttl = Some(ttl);
        self.prepared = Arc::default();
    }

    /// The database, with concerns that do not depend on how the client was set up.
    pub(crate) fn database(&self, client: &Client) -> Database {
        durable_database(client, &self.database, None)
    }

    pub(crate) fn collection(&self, client: &Client) -> Collection<Document> {
        self.database(client).collection(&self.collection)
    }

    /// Runs `work` on the prepared collection. A failure reads "cannot {action} in {namespace}".
    pub(crate) async fn call<T, F: Future<Output = DriverResult<T>>>(
        &self,
        action: &str,
        work: impl FnOnce(Collection<Document>) -> F,
    ) -> Result<T, Error> {
        self.prepare().await?;
        self.run(action, self.timeout, work).await
    }

    /// Like [`Self::call`], for work that grows with the collection.
    pub(crate) async fn maintain<T, F: Future<Output = DriverResult<T>>>(
        &self,
        action: &str,
        work: impl FnOnce(Collection<Document>) -> F,
    ) -> Result<T, Error> {
        self.prepare().await?;
        self.run(action, self.timeout.max(MAINTENANCE_TIMEOUT), work).await
    }

    /// Concurrent callers each prepare the collection, which is harmless. If they queued behind a
    /// lock, an outage would make the last caller wait for the sum of their timeouts.
    pub(crate) async fn prepare(&self) -> Result<(), Error> {
        if self.prepared.get().is_none() {
            Box::pin(self.set_up(self.timeout)).await?;
        }
        Ok(())
    }

    pub(crate) async fn ensure_indexes(&self) -> Result<(), Error> {
        self.set_up(self.timeout.max(MAINTENANCE_TIMEOUT)).await
    }

    pub(crate) async fn remove_ttl(&self) -> Result<(), Error> {
        let remove = async |collection| indexes::remove_ttl(&collection, (self.layout)()).await;
        self.call("remove the TTL", remove).await
    }

    pub(crate) async fn wait_for_transactions(&self) {
        if tokio::time::timeout(TRANSACTIONS_WAIT, self.transactions.wait()).await.is_err() {
            let transactions = self.transactions.len();
            tracing::warn!(
                transactions,
                "gave up waiting for transactions to end; if the process \
                 exits now, their documents can stay locked until \
                 transactionLifetimeLimitSeconds has passed"
            );
        }
    }

    /// Adds the fix that the inbox knows for a failed call.
    pub(crate) fn failed(&self, error: LinkError) -> Error {
        if error.code() == Some(INDEX_NOT_FOUND)
            || error.cause().contains("hint provided does not correspond")
        {
            let fix = "an index that the inbox needs is missing, hidden or duplicated; call \
                ensure_indexes, which creates it or says what is wrong";
            return Error::database(error.with_fix(fix));
        }
        Error::database(error.needing(&format!(
            "the role readWrite on {}, and the action collMod to change a TTL",
            self.database
        )))
    }

    async fn set_up(&self, limit: Duration) -> Result<(), Error> {
        check_name("database name", &self.database)?;
        check_name("collection name", &self.collection)?;
        let ttl = self.ttl.map(indexes::ttl_seconds).transpose()?;
        let hello = self.run("reach the inbox", self.timeout, async |collection| {
            collection.client().database("admin").run_command(doc! { "hello": 1 }).await
        });
        let hello = hello.await?;
        if Deployment::is_standalone(&hello) {
            let text = "the MongoDB server is standalone, and the inbox needs a replica set";
            let fix = "start mongod with --replSet rs0, then run rs.initiate() once in mongosh";
            return Err(Error::new(ErrorKind::Standalone, text).with_fix(fix));
        }
        let layout = (self.layout)();
        let inspect = self.run("inspect the collection", self.timeout, async |collection| {
            Catalog::read(&self.database(collection.client()), &self.collection).await
        });
        let catalog = inspect.await?;
        catalog.verify(&layout)?;
        if hello.get_str("msg").is_ok_and(|kind| kind == "isdbgrid") {
            let Self { link, database, collection, .. } = self;
            let found = sharding::problem(link, database, collection, &layout, &catalog, &hello);
            if let Some((problem, fix)) = found.await.map_err(|error| self.failed(error))? {
                return Err(catalog.unfit(problem, fix));
            }
        }
        let started = Instant::now();
        let ensure = async |collection| indexes::ensure(&collection, &catalog, &layout, ttl).await;
        self.run("set up the indexes", limit, ensure).await.map_err(|error| {
            let fix = "an index may still be building, which db.currentOp() shows; call \
                ensure_indexes at start-up, because it waits up to an hour for a build";
            if started.elapsed() >= limit { error.with_fix(fix) } else { error }
        })?;
        self.prepared.get_or_init(|| catalog.has_collation());
        Ok(())
    }

    async fn run<T, F: Future<Output = DriverResult<T>>>(
        &self,
        action: &str,
        limit: Duration,
        work: impl FnOnce(Collection<Document>) -> F,
    ) -> Result<T, Error> {
        let (database, collection) = (&self.database, &self.collection);
        let action = format!("{action} in {database}.{collection}");
        let call = self.link.call(&action, limit, |client| work(self.collection(&client)));
        call.await.map_err(|error| self.failed(error))
    }
}

/// A duration for arithmetic on the server's dates. A century stands in for anything longer.
pub(crate) fn millis(duration: Duration) -> i64 {
    const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
    duration.min(CENTURY).as_millis() as i64
}

/// A stored date. One that is missing or before 1970 reads as 1970.
pub(crate) fn time(date: Option<bson::DateTime>) -> SystemTime {
    let millis = date.and_then(|date| u64::try_from(date.timestamp_millis()).ok()).unwrap_or(0);
    UNIX_EPOCH.checked_add(Duration::from_millis(millis)).unwrap_or(UNIX_EPOCH)
}
