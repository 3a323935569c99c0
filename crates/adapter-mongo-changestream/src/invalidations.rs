//! A change stream that tells what may have changed the result of a query.

use bson::{Document, doc};

/// A larger document is left out, so that no event is too large for MongoDB to report.
const MAX_DOCUMENT_BYTES: i32 = 64 << 10;

/// The server applies both the filter and the projection, so that nothing else leaves it.
pub(crate) fn pipeline(
    mut start: Document,
    database: &str,
    pattern: &str,
    excluded: &[String],
) -> Vec<Document> {
    // This adds the events of creating a collection or a view, and of changing an index.
    start.insert("showExpandedEvents", true);
    start.insert("fullDocumentBeforeChange", "whenAvailable");
    let wanted_name = doc! { "$regex": pattern, "$nin": excluded };
    let filter = doc! { "$or": [
        { "ns.coll": &wanted_name },
        { "to.coll": &wanted_name },
        { "operationType": { "$in": ["dropDatabase", "invalidate"] } },
    ] };
    // A rename has two namespaces, and either may be an unwanted one.
    let wanted_namespaces = doc! { "$filter": { "input": ["$ns", "$to"], "cond": { "$and": [
        { "$eq": ["$$this.db", { "$literal": database }] },
        { "$regexMatch": { "input": "$$this.coll", "regex": { "$literal": pattern } } },
        { "$not": { "$in": ["$$this.coll", { "$literal": excluded }] } },
    ] } } };
    let updated = doc! { "$objectToArray": "$updateDescription.updatedFields" };
    let projection = doc! {
        "operationType": 1,
        "clusterTime": 1,
        "wallTime": 1,
        "collections": { "$map": { "input": wanted_namespaces, "in": "$$this.coll" } },
        "key": { "_id": "$documentKey._id" },
        "document": unless_large("$fullDocument"),
        "updated": unless_large("$updateDescription.updatedFields"),
        "before": unless_large("$fullDocumentBeforeChange"),
        "paths": { "$concatArrays": [
            { "$map": { "input": updated, "in": "$$this.k" } },
            { "$ifNull": ["$updateDescription.removedFields", []] },
            { "$ifNull": ["$updateDescription.truncatedArrays.field", []] },
        ] },
    };
    vec![
        doc! { "$changeStream": start },
        doc! { "$match": filter },
        doc! { "$project": projection },
    ]
}

fn unless_large(field: &str) -> Document {
    doc! { "$cond": [{ "$gt": [{ "$bsonSize": field }, MAX_DOCUMENT_BYTES] }, "$$REMOVE", field] }
}
