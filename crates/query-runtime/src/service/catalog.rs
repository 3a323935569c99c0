//! What MongoDB says about a collection. None of it needs a privilege beyond `find`.

use std::time::Duration;

use bson::doc;
use dispatcher_core::{Fault, FaultClass};
use dispatcher_mongo_link::codes::UNAUTHORIZED;
use dispatcher_mongo_link::{LinkError, MongoLink, Plan};
use dispatcher_query::{Code, Failure, Namespace};

/// What a call may take beyond the time that MongoDB may work on it.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(5);

/// Elections, shutdowns, lost links and logins, a time that the server has yet to reach, and a
/// collection that was dropped or moved under the query.
const TRANSIENT: [i32; 21] = [
    6, 7, 18, 43, 63, 72, 89, 91, 133, 134, 175, 189, 237, 262, 9001, 10107, 11600, 11602, 13388,
    13435, 13436,
];

/// Refuses a namespace whose content can change with no event for it. Otherwise it says whether the
/// collection exists yet.
pub(super) async fn check_kind(
    mongo: &MongoLink,
    namespace: &Namespace,
) -> Result<Result<bool, Failure>, Fault> {
    // In any other form it needs the action `listCollections`.
    let command = doc! {
        "listCollections": 1,
        "filter": { "name": &namespace.collection },
        "nameOnly": true,
        "authorizedCollections": true,
    };
    let action = format!("look up {namespace}");
    let listing = mongo.call(&action, ANSWER_TIME, async |client| {
        let mut found = client.database(&namespace.database).run_cursor_command(command).await?;
        let exists = found.advance().await?;
        Ok(exists.then(|| found.current().get_str("type").unwrap_or("collection").to_owned()))
    });
    Ok(match listing.await {
        Ok(Some(kind)) if kind != "collection" => Err(Failure::new(
            Code::NotACollection,
            format!(
                "{namespace} is of the type {kind}, which has no change \
                 stream; query an ordinary collection"
            ),
        )),
        Err(error) if is_transient(&error) => return Err(error.into()),
        Ok(kind) => Ok(kind.is_some()),
        // The run meets the same error, and reports it.
        Err(_) => Ok(true),
    })
}

/// Whether the collection has no default collation; `None` if there is no such collection.
pub(super) async fn has_simple_collation(
    mongo: &MongoLink,
    namespace: &Namespace,
) -> Result<Option<bool>, Fault> {
    if check_kind(mongo, namespace).await? != Ok(true) {
        return Ok(None);
    }
    let Namespace { database, collection } = namespace;
    let command = doc! { "explain": { "find": collection }, "verbosity": "queryPlanner" };
    let action = format!("look up the collation of {namespace}");
    // Unlike `MongoLink::explain`, this fails if there is no plan, which would read as no collation.
    let plan = mongo.call(&action, ANSWER_TIME, async |client| {
        let reply = client.database(database).run_command(command).await?;
        Ok(Plan::from(reply.get_document("queryPlanner")?.clone()))
    });
    Ok(Some(plan.await?.collation().is_none()))
}

/// Whether the error says nothing about the query or the collection.
pub(super) fn is_transient(error: &LinkError) -> bool {
    match error.code() {
        // It is also the code of a login that has ended, as in a rotation.
        Some(UNAUTHORIZED) => Fault::from(error.clone()).class() == FaultClass::Transient,
        code => code.is_none_or(|code| TRANSIENT.contains(&code)),
    }
}
