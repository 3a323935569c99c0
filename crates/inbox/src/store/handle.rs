//! The store's handle and its settings.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use dispatcher_mongo_link::MongoLink;
use tokio::time::Instant;

use super::schema;
use super::watcher::SharedWatcher;
use crate::access::Access;
use crate::{Checkpoints, Error, ErrorKind};

/// Durable messages, each handed to one worker at a time. Clones are cheap.
///
/// Every write waits for a majority, and every time comes from the server's clock. The first use
/// creates any index that is missing.
///
/// ```no_run
/// use dispatcher_inbox::MessageStore;
/// use mongodb::bson::doc;
///
/// # async fn example(client: mongodb::Client) -> Result<(), dispatcher_inbox::Error> {
/// # let stop_signal = std::future::pending::<()>();
/// let store = MessageStore::new(client, "shop", "messages");
/// store.append("orders", b"order 1042").await?;
///
/// // A process that is killed in a transaction leaves its documents locked, so stop between two.
/// let mut stop = std::pin::pin!(stop_signal);
/// loop {
///     tokio::select! {
///         biased;
///         () = &mut stop => return Ok(()),
///         due = store.wait("orders") => due?,
///     }
///     let Some(claim) = store.fetch("orders").await? else { continue };
///     let order = doc! { "text": String::from_utf8_lossy(&claim.message().data).as_ref() };
///     store
///         .complete(&claim, async |mut transaction| {
///             let orders = transaction.collection("orders");
///             orders.insert_one(order.clone()).session(transaction.session()).await?;
///             Ok(())
///         })
///         .await?;
/// }
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct MessageStore {
    pub(super) access: Access,
    pub(super) visibility_timeout: Duration,
    pub(super) max_attempts: u32,
    /// Where `complete` records its progress, and for which consumer.
    pub(super) checkpoint: Option<(Checkpoints, Arc<str>)>,
    /// When a sweep last timed out.
    pub(super) sweep_timed_out: Arc<Mutex<Option<Instant>>>,
    pub(super) watcher: Arc<SharedWatcher>,
}

impl MessageStore {
    /// Keeps messages in `collection`. `link` is a [`MongoLink`] or the driver's `Client`.
    pub fn new(link: impl Into<MongoLink>, database: &str, collection: &str) -> Self {
        Self {
            access: Access::new(link.into(), database, collection, schema::layout),
            visibility_timeout: Duration::from_secs(300),
            max_attempts: 10,
            checkpoint: None,
            sweep_timed_out: Arc::default(),
            watcher: Arc::default(),
        }
    }

    /// How long a claim lasts. The default is 5 minutes.
    ///
    /// A fetch ends every claim that is older than this, including other workers' claims, so all
    /// workers of an event should use the same value.
    #[must_use]
    pub fn visibility_timeout(mut self, timeout: Duration) -> Self {
        self.visibility_timeout = timeout;
        self
    }

    /// How many claims may be nacked or expire before a message is dead. The default is 10.
    #[must_use]
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.max_attempts = attempts;
        self
    }

    /// Lets MongoDB delete a message this long after its ack, and with it its deduplication key.
    /// It is set on the collection, and so covers every event in it.
    #[must_use]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.access.set_ttl(ttl);
        self
    }

    /// Limits each call, with its effect and its retries. The default is 2 minutes.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.access.timeout = timeout;
        self
    }

    /// Makes [`Self::complete`] advance the checkpoint of `consumer` in the same transaction.
    /// `collection` holds the [`Checkpoints`], and is in the store's database.
    #[must_use]
    pub fn checkpoint(mut self, collection: &str, consumer: &str) -> Self {
        let Access { link, database, .. } = &self.access;
        self.checkpoint = Some((Checkpoints::new(link, database, collection), consumer.into()));
        self
    }

    /// Verifies the collection, creates missing indexes and sets or changes the TTL, as the first
    /// use does, but with an hour to do it in.
    pub async fn ensure_indexes(&self) -> Result<(), Error> {
        self.access.ensure_indexes().await
    }

    /// Keeps the collection's documents for ever, until a handle with a TTL sets one again.
    pub async fn remove_ttl(&self) -> Result<(), Error> {
        self.access.remove_ttl().await
    }

    /// Waits, for up to 3 s, until this handle and its clones have no transaction open. The
    /// transaction of a cancelled call is ended in the background, so call this before the process
    /// exits. Otherwise its documents can stay locked for a minute.
    pub async fn wait_for_transactions(&self) {
        self.access.wait_for_transactions().await;
    }

    pub(super) fn check_settings(&self) -> Result<(), Error> {
        let problem = if self.visibility_timeout < Duration::from_millis(1) {
            "the visibility timeout must be at least 1 ms"
        } else if self.max_attempts == 0 {
            "max_attempts must be at least 1"
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::Config, problem))
    }
}
