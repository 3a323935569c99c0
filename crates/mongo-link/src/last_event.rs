//! Notices a restore from files by the absence of a change stream's last event.
//!
//! Such a restore keeps the replica set's id, and the server accepts any resume token that is not an
//! event's. If its clock is behind, it dates new writes before that token, and they would be skipped.

use std::time::{Duration, Instant};

use bson::{Bson, DateTime, Document, RawDocument, Timestamp, doc};
use dispatcher_core::ClusterTime;

use crate::codes::POSITION_LOST;
use crate::{Batch, Cursor, LinkError};

/// A router gives an event only after each idle shard has waited this long.
const SEARCH_WAIT: Duration = Duration::from_millis(100);
/// An idle primary writes to its oplog every 10 to 20 s.
const SEARCH_LIMIT: Duration = Duration::from_secs(30);

/// The last event that a change stream has given.
#[derive(Clone, Copy, Debug)]
pub struct LastEvent {
    /// Its cluster time.
    pub time: ClusterTime,
    /// A restored server can give the same cluster time to another write.
    wall_time: Option<DateTime>,
}

impl LastEvent {
    /// The last event of a batch, if it has any. The pipeline should keep the field `wallTime`.
    pub fn of(batch: &Batch) -> Option<Self> {
        let event = batch.documents().last()?;
        Some(Self { time: time_of(event)?, wall_time: event.get_datetime("wallTime").ok() })
    }

    /// Whether the server is proved not to have this event. An event that has left the oplog proves
    /// nothing.
    ///
    /// `target` is what the stream's `aggregate` ran on, and `options` are those of `$changeStream`
    /// that the event needs in order to show.
    pub async fn is_undone(
        self,
        cursor: Cursor,
        target: Bson,
        options: Document,
    ) -> Result<bool, LinkError> {
        match self.search(cursor, self.command(target, options)).await {
            Err(error) if error.code().is_some_and(|code| POSITION_LOST.contains(&code)) => {
                Ok(false)
            }
            outcome => outcome,
        }
    }

    /// Its first result is this event, or else a later one.
    fn command(self, target: Bson, mut options: Document) -> Document {
        let time = Timestamp::from(self.time);
        options.insert("startAtOperationTime", time);
        let mut pipeline = vec![doc! { "$changeStream": options }];
        pipeline.extend(self.wall_time.map(|wall_time| {
            doc! { "$match": { "$or": [{ "wallTime": wall_time }, { "clusterTime": { "$gt": time } }] } }
        }));
        pipeline.push(doc! { "$project": { "_id": 1 } });
        doc! { "aggregate": target, "pipeline": pipeline, "cursor": { "batchSize": 0 } }
    }

    async fn search(self, mut cursor: Cursor, command: Document) -> Result<bool, LinkError> {
        let began = Instant::now();
        cursor.open(command).await?;
        while cursor.is_open() && began.elapsed() < SEARCH_LIMIT {
            let batch = cursor.more(1, Some(SEARCH_WAIT)).await?;
            if let Some(first) = batch.documents().next() {
                return Ok(time_of(first) > Some(self.time));
            }
            if batch.reached() > Some(self.time) {
                return Ok(true);
            }
        }
        tracing::warn!(
            "MongoDB did not confirm a change stream's last event in time, so a restore from a \
             backup may go unnoticed"
        );
        Ok(false)
    }
}

fn time_of(event: &RawDocument) -> Option<ClusterTime> {
    ClusterTime::of_resume_token(event.get_document("_id").ok()?.get_str("_data").ok()?)
}
