//! Ends on the server the operations that a client has abandoned.
//!
//! The server lists the client's operations by a tag in its handshake. An operation that has run for
//! longer than any of the client's connections has been in use has no caller left. Every user may list
//! and kill the user's own operations.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bson::oid::ObjectId;
use bson::{Bson, Document, doc};
use mongodb::Client;
use mongodb::options::{ClientOptions, DriverInfo, SelectionCriteria, ServerMonitoringMode};
use tokio::time::{sleep, timeout};

use crate::activity::{Activity, Snapshot};
use crate::blocking::BlockingThread;
use crate::{LinkError, whole_number};

const ACTION: &str = "end the MongoDB operations that timed out";
const PAUSE: Duration = Duration::from_millis(250);
const ROUND_LIMIT: Duration = Duration::from_secs(5);
/// Calls wait no longer than this for a server that the cleanup cannot reach, though they might.
const SILENCE_LIMIT: Duration = Duration::from_secs(60);
const IDLE_LIMIT: Duration = Duration::from_secs(60);
const MAX_LISTED: i32 = 10_000;
/// The server's clock is taken to gain at most one part in this many on ours. NTP changes each
/// clock's rate by up to half of that.
const CLOCK_DRIFT: u32 = 1000;
const READS: [&str; 6] = ["find", "getMore", "aggregate", "count", "distinct", "explain"];

pub(crate) struct Cleanup {
    activity: Activity,
    tag: String,
    options: Box<ClientOptions>,
    thread: BlockingThread,
    /// A client of its own, since the pool that it cleans up after may be full or have dead
    /// connections. It exists only while it is needed.
    client: Option<Client>,
    silent_since: Option<Instant>,
    has_warned: bool,
}

impl Cleanup {
    /// Tags and observes the client that will be built from `options`.
    pub(crate) fn attach(options: &mut ClientOptions, thread: BlockingThread) -> (Self, Activity) {
        let mut own = Box::new(options.clone());
        own.min_pool_size = None;
        own.server_monitoring_mode = Some(ServerMonitoringMode::Poll);
        let tag = ObjectId::new().to_hex();
        options.driver_info = Some(DriverInfo::builder().name(format!("dispatcher-{tag}")).build());
        let activity = Activity::observe(options);
        let cleanup = Self {
            activity: activity.clone(),
            tag,
            options: own,
            thread,
            client: None,
            silent_since: None,
            has_warned: false,
        };
        (cleanup, activity)
    }

    /// It never returns.
    pub(crate) async fn run(mut self) {
        loop {
            if timeout(IDLE_LIMIT, self.activity.wait_for_abandoned()).await.is_err() {
                (self.client, self.silent_since) = (None, None);
                continue;
            }
            sleep(PAUSE).await;
            for snapshot in self.activity.snapshots() {
                let round = timeout(ROUND_LIMIT, Box::pin(self.end_abandoned(&snapshot))).await;
                match round.unwrap_or_else(|_| Err(LinkError::timed_out(ACTION, ROUND_LIMIT))) {
                    Ok(left) => {
                        self.silent_since = None;
                        self.activity.record_left(&snapshot, left);
                    }
                    Err(error) => self.failed(&snapshot, &error),
                }
            }
        }
    }

    fn failed(&mut self, snapshot: &Snapshot, error: &LinkError) {
        if error.code().is_none() && !error.blames_credentials {
            self.client = None;
            if self.silent_since.get_or_insert_with(Instant::now).elapsed() < SILENCE_LIMIT {
                return tracing::debug!("{error}");
            }
        }
        self.silent_since = None;
        self.activity.record_left(snapshot, None);
        if !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!("{error}; they run on until the server has finished them");
        }
    }

    /// Says how many were still running, or `None` if it is certain that there were none.
    async fn end_abandoned(&mut self, snapshot: &Snapshot) -> Result<Option<usize>, LinkError> {
        let client = match self.client.take() {
            Some(client) => client,
            None => self.thread.build_client(ACTION, self.options.clone()).await?,
        };
        let admin = self.client.insert(client).database("admin");
        let address = snapshot.address.clone();
        let server = SelectionCriteria::Predicate(Arc::new(move |it| *it.address() == address));
        let run = async |command| {
            let reply = admin.run_command(command).selection_criteria(server.clone()).await;
            reply.map_err(|error| LinkError::new(ACTION, &error))
        };

        let asked_at = Instant::now();
        let reply = run(list_operations(&self.tag)).await?;
        let (round_trip, longest_awaited) = (asked_at.elapsed(), snapshot.awaited_since.elapsed());
        let drift = longest_awaited / CLOCK_DRIFT;
        let listed = reply.get_document("cursor").and_then(|cursor| cursor.get_array("firstBatch"));
        let listed = listed.map_err(|why| LinkError::unreadable(ACTION, &why))?;
        let mut operations: Vec<_> = listed.iter().filter_map(Bson::as_document).collect();
        // Killing the first request for an index would abort its build, which a retry can join.
        let mut building = HashSet::new();
        operations.retain(|it| !it.get_str("index").is_ok_and(|name| building.insert(name)));
        let unaccounted = operations.len().saturating_sub(snapshot.awaited).min(snapshot.abandoned);
        operations.retain(|operation| running_time(operation) > longest_awaited + drift);

        for operation in operations.iter().filter(|it| !it.get_bool("killPending").unwrap_or(false))
        {
            // A router leaves a killed write running on its shard, unless the session is killed.
            // Reads are spared that, since the driver may have given the session to another call.
            let needs_session =
                snapshot.is_router && !operation.get_bool("isRead").unwrap_or(false);
            let kill = match operation.get("session").filter(|_| needs_session) {
                Some(id) => doc! { "killSessions": [{ "id": id }] },
                None => doc! { "killOp": 1, "op": operation.get("opid") },
            };
            match run(kill).await {
                // An operation that has just ended is no longer the user's own to kill.
                Err(error) if error.code().is_some() => tracing::debug!("{error}"),
                reply => drop(reply?),
            }
        }
        // While an older operation is awaited, an abandoned one cannot be told from it.
        let is_certain = snapshot.awaited_since > snapshot.last_abandoned_at + round_trip + drift;
        Ok(match (is_certain, operations.len()) {
            (true, 0) => None,
            (true, found) => Some(found),
            (false, found) => Some(found.max(unaccounted)),
        })
    }
}

/// The tagged client's operations, the oldest first.
fn list_operations(tag: &str) -> Document {
    // Only the driver's own handshakes and heartbeats have no session.
    let has_session =
        [doc! { "lsid": { "$exists": 1 } }, doc! { "command.lsid": { "$exists": 1 } }];
    let database = doc! { "$first": { "$split": ["$ns", "."] } };
    let pipeline = vec![
        doc! { "$currentOp": { "allUsers": false, "idleSessions": false, "localOps": true } },
        doc! { "$match": { "clientMetadata.driver.name": { "$regex": tag }, "$or": has_session.to_vec() } },
        doc! { "$project": {
            "opid": 1,
            "microsecs_running": 1,
            "killPending": 1,
            "isRead": { "$or": READS.map(|name| format!("$command.{name}")).to_vec() },
            "session": { "$ifNull": ["$lsid.id", "$command.lsid.id"] },
            "index": { "$concat": [database, ".", "$command.createIndexes"] },
        } },
        doc! { "$sort": { "microsecs_running": -1 } },
        doc! { "$limit": MAX_LISTED },
    ];
    doc! { "aggregate": 1, "pipeline": pipeline, "cursor": { "batchSize": MAX_LISTED + 1 } }
}

fn running_time(operation: &Document) -> Duration {
    let micros = operation.get("microsecs_running").and_then(whole_number);
    Duration::from_micros(micros.and_then(|micros| micros.try_into().ok()).unwrap_or(0))
}
