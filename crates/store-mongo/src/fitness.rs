//! Whether a collection keeps what the store writes to it.

use bson::{Document, doc};
use dispatcher_core::Fault;
use dispatcher_mongo_link::codes::NAMESPACE_NOT_FOUND;
use dispatcher_mongo_link::{NamespaceKind, first_batch};

use crate::location::Location;

/// Fails if the collection is known to be unfit. What the user may not list is taken on trust.
pub(crate) async fn verify(location: &Location) -> Result<(), Fault> {
    let Location { link, database, collection, .. } = location;
    match link.namespace_kind(database, collection).await? {
        NamespaceKind::View => return Err(location.unfit("is a view")),
        NamespaceKind::TimeSeries => return Err(location.unfit("is a time series collection")),
        NamespaceKind::Missing => return Ok(()),
        _ => {}
    }
    let capped = doc! { "name": collection, "options.capped": true };
    if !list(location, doc! { "listCollections": 1, "filter": capped }).await?.is_empty() {
        return Err(location.unfit("is capped, so MongoDB can delete its documents"));
    }
    let indexes = list(location, doc! { "listIndexes": collection }).await?;
    let Some(index) = indexes.iter().find(|index| expires_our_documents(index)) else {
        return Ok(());
    };
    let name = index.get_str("name").unwrap_or_default();
    Err(location
        .unfit(&format!("has the TTL index {name:?}, so MongoDB can delete its documents"))
        .with_fix("drop that index"))
}

fn expires_our_documents(index: &Document) -> bool {
    let is_ours = |field: &String| {
        ["updatedAt", "quarantinedAt"].contains(&&**field) || field.starts_with("dispatcherd.")
    };
    index.contains_key("expireAfterSeconds")
        && index.get_document("key").is_ok_and(|key| key.keys().any(is_ours))
}

/// A collection has at most 64 indexes, so the first batch holds them all.
async fn list(location: &Location, command: Document) -> Result<Vec<Document>, Fault> {
    let action = format!("verify {}", location.namespace());
    let reply = match location.link.probe(&action, &location.database, command).await {
        Err(error) if error.is_refusal() || error.code() == Some(NAMESPACE_NOT_FOUND) => {
            return Ok(Vec::new());
        }
        reply => reply?,
    };
    Ok(first_batch(&reply).cloned().collect())
}
