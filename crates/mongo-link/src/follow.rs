//! Reads a tailing cursor, and leaves the waiting to one shared oplog cursor where that is cheaper.

use std::convert::Infallible;
use std::time::Duration;

use bson::doc;
use dispatcher_io::Reconnect;
use tokio::time::{Instant, sleep, timeout};

use crate::codes::UNAUTHORIZED;
use crate::cursor::POLL_WAIT;
use crate::notifier::{MAX_WAITING, MIN_SUBSCRIBERS};
use crate::{Batch, Cursor, LinkError, MongoLink, oplog_operations};

const LISTEN_WAIT: Duration = Duration::from_secs(1);
/// The pause after a notification, so that a busy collection's writes come in batches.
const BATCH_PAUSE: Duration = Duration::from_millis(10);
const WATCHED_POLL_PAUSE: Duration = Duration::from_millis(20);
const MAX_RECONNECT_WAIT: Duration = Duration::from_secs(30);
const BATCH_BYTES: usize = 64 << 10;

impl Cursor {
    /// The next batch of a tailing cursor, which is empty if nothing comes for about `wait`.
    pub async fn follow(&mut self, max_bytes: usize, wait: Duration) -> Result<Batch, LinkError> {
        // The link's `WriteWatcher` ends the wait of an idle change stream, so few need wait on the server.
        let scope = self.followed.as_ref().filter(|_| self.database != "local");
        if scope.is_some_and(|scope| self.link.write_index().covers(scope)) {
            (self.subscription, self.is_idle) = (None, false);
            return self.wait_or_poll(max_bytes, wait, MIN_SUBSCRIBERS, WATCHED_POLL_PAUSE).await;
        }
        let Some((database, Some(collection))) = &self.followed else {
            return self.wait_or_poll(max_bytes, wait, MAX_WAITING, wait).await;
        };
        let subscription = self.subscription.get_or_insert_with(|| {
            let namespace = format!("{database}.{collection}");
            self.link.notifier().namespaces.entry(namespace).or_default().subscribe()
        });
        Listener::start_if_needed(&self.link);
        // A notification can come before a majority has the write, so a full wait follows it.
        let only_polls = self.is_idle && timeout(wait, subscription.changed()).await.is_err();
        let is_covered = only_polls || *subscription.borrow_and_update();
        self.is_idle = false;
        let batch = if only_polls {
            self.more(max_bytes, Some(POLL_WAIT)).await?
        } else {
            self.wait_or_poll(max_bytes, wait, MAX_WAITING, wait).await?
        };
        self.is_idle = is_covered && batch.is_empty();
        Ok(batch)
    }

    /// Waits on the server, unless `most` cursors already do. It then polls, and `pause` follows a
    /// poll that found nothing.
    async fn wait_or_poll(
        &mut self,
        max_bytes: usize,
        wait: Duration,
        most: usize,
        pause: Duration,
    ) -> Result<Batch, LinkError> {
        if let Some(_waiting) = Waiting::begin(&self.link, most) {
            return self.more(max_bytes, Some(wait)).await;
        }
        let batch = self.more(max_bytes, Some(POLL_WAIT)).await?;
        if batch.is_empty() {
            sleep(pause.min(wait)).await;
        }
        Ok(batch)
    }
}

/// Counts a cursor as waiting on the server, until it is dropped.
struct Waiting(MongoLink);

impl Waiting {
    fn begin(link: &MongoLink, most: usize) -> Option<Self> {
        let mut notifier = link.notifier();
        (notifier.waiting < most).then(|| {
            notifier.waiting += 1;
            Self(link.clone())
        })
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.0.notifier().waiting -= 1;
    }
}

/// The task that reads the shared oplog cursor, for as long as enough sources need it.
struct Listener(MongoLink);

impl Listener {
    fn start_if_needed(link: &MongoLink) {
        let mut notifier = link.notifier();
        notifier.last_used = Some(Instant::now());
        if !notifier.has_listener && notifier.is_needed() {
            notifier.has_listener = true;
            drop(notifier);
            tokio::spawn(Self(link.clone()).run());
        }
    }

    async fn run(self) {
        let unneeded = async {
            while self.0.notifier().is_needed() {
                sleep(LISTEN_WAIT).await;
            }
        };
        tokio::select! {
            () = unneeded => {}
            never = self.listen_for_ever() => match never {},
        }
    }

    async fn listen_for_ever(&self) -> Infallible {
        let (mut cursor, mut has_advised) = (Cursor::oplog(&self.0), false);
        let mut reconnect = Reconnect::new(MAX_RECONNECT_WAIT);
        loop {
            let outcome = self.listen(&mut cursor).await;
            self.0.notifier().set_covered(&[]);
            let Err(error) = outcome else { continue };
            if error.code() == Some(UNAUTHORIZED) && !std::mem::replace(&mut has_advised, true) {
                tracing::info!(
                    "each idle feed keeps a cursor waiting on MongoDB; to let them share one \
                     cursor, grant the MongoDB user the action find on local.oplog.rs"
                );
            }
            tracing::debug!("{error}");
            reconnect.wait().await;
        }
    }

    /// Returns when a namespace is subscribed to that the cursor does not cover.
    async fn listen(&self, cursor: &mut Cursor) -> Result<(), LinkError> {
        // Feeds start together, and each reopening costs every subscriber a wait on the server.
        sleep(LISTEN_WAIT).await;
        let names: Vec<String> = self.0.notifier().namespaces.keys().cloned().collect();
        let filter = doc! {
            "ts": { "$gte": cursor.newest_oplog_time().await? },
            "$or": [{ "ns": { "$in": &names } }, { "o.applyOps.ns": { "$in": &names } }],
        };
        let tail = doc! {
            "filter": filter, "projection": { "ns": 1, "o.applyOps.ns": 1 },
            "tailable": true, "awaitData": true, "batchSize": 0,
        };
        cursor.find_in_oplog(tail).await?;
        self.0.notifier().set_covered(&names);
        while cursor.is_open()
            && self.0.notifier().namespaces.values().all(|sender| *sender.borrow())
        {
            for entry in cursor.more(BATCH_BYTES, Some(LISTEN_WAIT)).await?.documents() {
                let written = oplog_operations(entry).flat_map(|operation| operation.get_str("ns"));
                written.for_each(|namespace| self.0.notifier().notify(namespace));
            }
            sleep(BATCH_PAUSE).await;
        }
        Ok(())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut notifier = self.0.notifier();
        notifier.set_covered(&[]);
        notifier.has_listener = false;
    }
}
