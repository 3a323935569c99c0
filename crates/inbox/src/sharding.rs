//! Whether a collection is sharded in a way that would let one `_id` exist twice, or take no write.

use bson::{Document, doc};
use dispatcher_mongo_link::{LinkError, MongoLink};

use crate::catalog::Catalog;
use crate::layout::Layout;

/// From MongoDB 7.1 on, a router takes an upsert that it cannot send to a single shard.
const WIRE_VERSION_7_1: i32 = 22;

/// What is wrong with the collection's sharding and how to fix it, if anything is.
pub(crate) async fn problem(
    link: &MongoLink,
    database: &str,
    collection: &str,
    layout: &Layout,
    catalog: &Catalog,
    hello: &Document,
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
            "is sharded, so it cannot keep messages in order or deduplication keys unique";
        return Ok(Some((problem, "copy its documents to a collection that is not sharded")));
    }
    if !plan.stages("FETCH").is_empty() {
        return Ok(Some((
            "is sharded by another key than _id, so two shards could each hold the same _id",
            "reshard it by {_id: \"hashed\"}, or copy its documents to a collection that is not sharded",
        )));
    }
    let is_old = hello.get_i32("maxWireVersion").is_ok_and(|wire| wire < WIRE_VERSION_7_1);
    Ok((is_old && catalog.has_collation()).then_some((
        "is sharded and has a collation, so this version of MongoDB cannot route a write by _id",
        "copy its documents to a collection with no collation, or upgrade to MongoDB 8.0",
    )))
}
