//! Proof, from the oplog, that the present primary has inserted an outbox's documents itself.

use std::time::{Duration, Instant};

use bson::{Bson, Timestamp, doc};
use dispatcher_core::{ClusterTime, DocumentId, Fault};
use dispatcher_mongo_link::codes::HISTORY_LOST;
use dispatcher_mongo_link::{Cursor, LinkError};

use crate::catalog::Catalog;
use crate::collection::Collection;
use crate::commit::queryable;
use crate::index::Index;

const SEARCH_TIME: Duration = Duration::from_secs(10);
const WAIT: Duration = Duration::from_millis(100);

/// Whether the oldest stored document's insert is found between the primary's election and `now`.
/// It is `false` for a user who lacks the action `replSetGetStatus` or `changeStream`.
pub(super) async fn has_inserted_all(
    outbox: &mut Collection,
    now: ClusterTime,
) -> Result<bool, Fault> {
    let oldest = outbox.first(Index::Oldest, doc! { "projection": { "_id": 1 } }).await?;
    let Some(id) = oldest.and_then(|oldest| queryable(&DocumentId::of(&oldest)?)) else {
        return Ok(false);
    };
    match search(&outbox.catalog, id, now).await {
        Err(error) if error.is_refusal() || error.code() == Some(HISTORY_LOST) => Ok(false),
        found => Ok(found?),
    }
}

async fn search(catalog: &Catalog, id: Bson, now: ClusterTime) -> Result<bool, LinkError> {
    let (link, action) = (&catalog.link, format!("examine {catalog}"));
    let status = link.probe(&action, "admin", doc! { "replSetGetStatus": 1 }).await?;
    let members = status.get_array("members").into_iter().flatten().filter_map(Bson::as_document);
    let own = members.filter(|member| member.get_bool("self").unwrap_or(false));
    let Some(elected) = own.filter_map(|own| own.get_timestamp("electionTime").ok()).next() else {
        return Ok(false);
    };
    let start =
        link.oplog_start().await.map_or(elected, |start| elected.max(Timestamp::from(start)));
    let pipeline = [
        doc! { "$changeStream": { "startAtOperationTime": start } },
        doc! { "$match": { "operationType": "insert", "documentKey._id": { "$eq": id } } },
        doc! { "$project": { "_id": 1 } },
    ];
    let mut cursor = Cursor::new(link, &catalog.database, action);
    let open = doc! { "aggregate": &catalog.name, "pipeline": pipeline.to_vec(), "cursor": {} };
    let (mut batch, started) = (cursor.open(open).await?, Instant::now());
    while batch.is_empty() && cursor.is_open() && started.elapsed() < SEARCH_TIME {
        if batch.reached() >= Some(now) {
            break;
        }
        batch = cursor.more(1, Some(WAIT)).await?;
    }
    // A drop ends the stream with an event that no filter removes, and closes the cursor.
    Ok(!batch.is_empty() && cursor.is_open())
}
