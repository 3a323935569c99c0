//! Whether a collection is sharded in a way that would let one `_id` exist twice.

use bson::doc;
use dispatcher_mongo_link::{LinkError, MongoLink};

use crate::layout::Layout;

/// What is wrong with the collection's sharding and how to fix it, if anything is.
pub(crate) async fn problem(
    link: &MongoLink,
    database: &str,
    collection: &str,
    layout: &Layout,
) -> Result<Option<(&'static str, &'static str)>, LinkError> {
    let action = format!("read the shard key of {database}.{collection}");
    // The role readWrite may not read the shard key, but a plan shows enough. A shard filters out
    // other shards' documents by that key, and fetches them for this unless the index holds it.
    let find = doc! {
        "find": collection,
        "filter": { "_id": { "$gt": 0 } },
        "projection": { "_id": 1 },
        "hint": { "_id": 1 },
    };
    let plan = link.explain(&action, database, find).await?;
    if plan.stages("SHARDING_FILTER").is_empty() {
        return Ok(None);
    }
    if !layout.allows_sharding {
        let problem =
            "is sharded, so it can keep neither the order of messages nor their keys unique";
        return Ok(Some((problem, "copy its documents to a collection that is not sharded")));
    }
    if plan.stages("FETCH").is_empty() {
        return Ok(None);
    }
    Ok(Some((
        "is sharded by another key than _id, so two shards could each hold the same _id",
        "reshard it by {_id: \"hashed\"}, or copy its documents to a collection that is not sharded",
    )))
}
