//! One run of a query on MongoDB.

use std::time::Duration;

use bson::{Document, Timestamp, doc};
use dispatcher_mongo_link::LinkError;
use dispatcher_mongo_link::codes::MAX_TIME_EXPIRED;
use dispatcher_query::engine::{Outcome, Run};
use dispatcher_query::{Code, Failure, Rows};
use futures_util::TryStreamExt;
use mongodb::Client;
use mongodb::raw_batch_cursor::RawBatch;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::catalog::{ANSWER_TIME, check_kind, is_transient};
use super::setup::Setup;

/// SnapshotTooOld, and SnapshotUnavailable, as for a capped collection before MongoDB 8.0.
const NO_SNAPSHOT: [i32; 2] = [239, 246];
/// The query itself is wrong: BadValue, FailedToParse, TypeMismatch, InvalidPipelineOperator.
const MALFORMED: [i32; 4] = [2, 9, 14, 168];

/// Every run in progress may hold its first batch, so that one is small.
const FIRST_BATCH_BYTES: usize = 256 << 10;
/// The documents of the first batch and of later ones, while their size is not known. A cursor
/// stays open after a full batch, so a result of one document needs a batch of two.
const DEFAULT_BATCHES: (usize, usize) = (2, 1000);
/// The first batch has room for this many documents more than the last result had.
const GROWTH: usize = 16;

pub(super) struct Reading {
    pub(super) outcome: Outcome,
    /// False if the name is missing, or is a view or a time series.
    pub(super) is_collection: bool,
}

impl From<Outcome> for Reading {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, is_collection: true }
    }
}

pub(super) struct Reader<'a> {
    pub(super) setup: &'a Setup,
    pub(super) run: &'a Run,
    pub(super) max_size: usize,
    /// Limits the runs that read beyond their first batch, and with them the memory of unfinished results.
    pub(super) large: Option<&'a Semaphore>,
    /// How long the run has waited for that.
    pub(super) waited: Duration,
}

impl Reader<'_> {
    pub(super) async fn read(&mut self) -> Reading {
        let (Setup { handle, policy, .. }, Run { find, after, .. }) = (self.setup, self.run);
        // A count has no option that a view refuses, so the name is checked before and after the run.
        if find.is_count
            && after.is_none()
            && let Err(reading) = self.check_namespace().await
        {
            return reading;
        }
        // Any other read misses a document whose index key moves behind the scan.
        let found = match self.rows("snapshot").await {
            Err(error) if error.code().is_some_and(|code| NO_SNAPSHOT.contains(&code)) => {
                let found = self.rows("majority").await;
                found.map(|rows| rows.map(Outcome::RowsWithoutSnapshot))
            }
            found => found.map(|rows| rows.map(Outcome::Rows)),
        };
        let outcome = match found {
            // A document or a write has shown that the name is a collection's.
            Ok(Ok(outcome)) if !find.is_count && (after.is_some() || has_rows(&outcome)) => {
                return outcome.into();
            }
            Ok(found) => found.unwrap_or_else(Outcome::Failed),
            Err(error) if is_transient(&error) => {
                handle.warn(&error.clone().into());
                return interrupted(error);
            }
            Err(error) => failure(&error, policy.limits.max_run_time),
        };
        match self.check_namespace().await {
            Ok(is_collection) => Reading { outcome, is_collection },
            Err(reading) => reading,
        }
    }

    /// Says whether the collection exists, and fails if a view or a time series has its name.
    async fn check_namespace(&self) -> Result<bool, Reading> {
        let kind = check_kind(&self.setup.mongo, &self.run.find.namespace).await;
        kind.map_err(interrupted)?
            .map_err(|failure| Reading { outcome: Outcome::Failed(failure), is_collection: false })
    }

    /// Both levels read only what a majority has, since no change would tell of a write that is rolled back.
    async fn rows(&mut self, level: &str) -> Result<Result<Rows, Failure>, LinkError> {
        let (Setup { mongo, policy, .. }, Run { find, after, .. }) = (self.setup, self.run);
        let action = format!("query {}", find.namespace);
        let limit = policy.limits.max_run_time.saturating_add(ANSWER_TIME);
        let (mut command, batch_size) = self.command();
        let opening = mongo.call(&action, limit, async |client| {
            command.insert("readConcern", read_concern(&client, level, *after).await?);
            let database = client.database(&find.namespace.database);
            database.run_cursor_command(command).batch_size(batch_size).batch().await
        });
        let (mut cursor, mut rows, mut permit) = (opening.await?, Rows::default(), None);
        loop {
            let next = mongo.call(&action, limit, async |_| {
                let Some(batch) = cursor.try_next().await? else { return Ok(Ok(false)) };
                self.append(&batch, &mut rows)
            });
            match next.await? {
                Ok(true) => {}
                ended => return Ok(ended.map(|_| rows)),
            }
            if let (Some(large), None) = (self.large, &permit) {
                let began = Instant::now();
                permit = Some(large.acquire().await);
                self.waited += began.elapsed();
            }
        }
    }

    /// The command without its read concern, and the size of the batches after the first.
    fn command(&self) -> (Document, u32) {
        let (first, later) = match self.run.last_size {
            (0, _) | (_, 0) => DEFAULT_BATCHES,
            (rows, bytes) => {
                let fitting = (FIRST_BATCH_BYTES / bytes.div_ceil(rows)).max(1);
                (fitting.min(rows + GROWTH), 4 * fitting)
            }
        };
        let mut command = self.run.find.command();
        if self.run.find.is_count {
            command.insert("cursor", doc! { "batchSize": first as i64 });
        } else {
            // MongoDB refuses `showRecordId` on a view, which could show any collection. A view may
            // take the name at any moment, so no earlier look at the name would be safe.
            command.extend(doc! { "batchSize": first as i64, "showRecordId": true });
        }
        command.extend(doc! { "maxTimeMS": max_time_ms(self.setup), "comment": "queryd" });
        (command, later as u32)
    }

    /// Says whether the cursor has more.
    fn append(
        &self,
        batch: &RawBatch,
        rows: &mut Rows,
    ) -> mongodb::error::Result<Result<bool, Failure>> {
        for document in batch.doc_slices()? {
            let Some(document) = document?.as_document() else { continue };
            if let Err(failure) = rows.push(document, &self.run.find) {
                return Ok(Err(failure));
            }
            if rows.size() > self.max_size {
                let message = format!(
                    "the result has more than {} bytes; add a limit or a projection",
                    self.max_size
                );
                return Ok(Err(Failure::new(Code::ResultTooLarge, message)));
            }
        }
        Ok(Ok(batch.as_raw_document().get_document("cursor")?.get_i64("id")? != 0))
    }
}

/// For a read that sees everything up to `after` or, without it, up to the present.
pub(super) async fn read_concern(
    client: &Client,
    level: &str,
    after: Option<Timestamp>,
) -> mongodb::error::Result<Document> {
    let after = match after {
        Some(after) => after,
        None => {
            let pong = client.database("admin").run_command(doc! { "ping": 1 }).await?;
            pong.get_document("$clusterTime")?.get_timestamp("clusterTime")?
        }
    };
    Ok(doc! { "level": level, "afterClusterTime": after })
}

/// To MongoDB a limit of zero is none.
pub(super) fn max_time_ms(setup: &Setup) -> i32 {
    setup.policy.limits.max_run_time.as_millis().try_into().unwrap_or(i32::MAX).max(1)
}

fn has_rows(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::Rows(rows) | Outcome::RowsWithoutSnapshot(rows) if rows.size() > 0)
}

fn interrupted(cause: impl std::fmt::Display) -> Reading {
    Outcome::Interrupted(Failure::new(Code::QueryFailed, cause.to_string())).into()
}

fn failure(error: &LinkError, time: Duration) -> Outcome {
    let failure = Failure::new(Code::QueryFailed, error.to_string());
    match error.code() {
        Some(MAX_TIME_EXPIRED) => Outcome::FailedTemporarily(Failure::new(
            Code::QueryTimedOut,
            format!("the query ran for more than {time:?}; add an index, or narrow it"),
        )),
        Some(code) if MALFORMED.contains(&code) => Outcome::Failed(failure),
        _ => Outcome::FailedTemporarily(failure),
    }
}
