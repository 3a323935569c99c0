//! Sleeping until there is work.

use std::time::Duration;

use bson::{Document, RawDocumentBuf, doc};
use mongodb::Collection;
use mongodb::error::Error as DriverError;
use mongodb::options::Hint;

use super::MessageStore;
use super::message::whole_number;
use super::schema::{self, INFLIGHT, PENDING};
use crate::Error;
use crate::access::millis;
use crate::limits::check_event;

/// A change stream is silent while a replica set has no majority, and a waiter is not told of a
/// claim that is made and abandoned.
const MAX_SLEEP: Duration = Duration::from_secs(30);

impl MessageStore {
    /// Returns when a message of `event` is due: appended, nacked, revived, at the end of its
    /// delay, or with its claim expired. Another worker may still fetch it first.
    ///
    /// It claims nothing, so it is safe to cancel.
    pub async fn wait(&self, event: &str) -> Result<(), Error> {
        check_event(event)?;
        self.check_settings()?;
        if self.time_until_due(event).await?.is_zero() {
            return Ok(());
        }
        let watcher = self.watcher.get_or_start(&self.access);
        loop {
            // The query covers every change before this point.
            let changed = watcher.changed(event);
            let sleep = self.time_until_due(event).await?;
            if sleep.is_zero() {
                return Ok(());
            }
            tokio::time::timeout(sleep, changed).await.unwrap_or(Ok(()))?;
        }
    }

    async fn time_until_due(&self, event: &str) -> Result<Duration, Error> {
        let query = self.access.call("look for work", async |messages| {
            let due = time_left(&messages, event, PENDING, 0).await?;
            if due.is_none() {
                return Ok(Duration::ZERO);
            }
            let expiry = time_left(&messages, event, INFLIGHT, millis(self.visibility_timeout));
            let timed = due.min(expiry.await?).unwrap_or_default();
            // Only a sweep makes such a message ready.
            Ok(timed.max(self.sweep_pause()).min(MAX_SLEEP))
        });
        query.await
    }
}

/// The time, on the server's clock, until the first message with `status` is `offset` ms past its
/// due or claim time. It is `None` if that message has no such time.
async fn time_left(
    messages: &Collection<Document>,
    event: &str,
    status: &str,
    offset: i64,
) -> Result<Option<Duration>, DriverError> {
    let (field, index) = match status {
        PENDING => ("due_at", schema::pending_by_due_time()),
        _ => ("inflight_at", schema::inflight_by_age()),
    };
    let date = doc! { "$convert": { "input": format!("${field}"), "to": "date", "onError": null } };
    let raw = messages.clone_with_type::<RawDocumentBuf>();
    let first = (raw.find_one(doc! { "event_name": event, "status": status }))
        .sort(doc! { field: 1 })
        .hint(Hint::Keys(index))
        .projection(doc! { "left": { "$subtract": [date, "$$NOW"] } });
    let Some(first) = first.await? else { return Ok(Some(Duration::MAX)) };
    let left = whole_number(&first, "left").map(|left| left.saturating_add(offset).max(0));
    Ok(left.map(|left| Duration::from_millis(left.unsigned_abs())))
}
