//! The options of a collection that limit what a feed can promise.

use std::time::Duration;

use bson::{Document, doc};
use dispatcher_core::{Fault, RecordKind};
use dispatcher_mongo_link::{MongoLink, whole_number};

use crate::catalog::Catalog;

/// Warnings about a collection that a feed can follow: that MongoDB deletes documents from
/// it, or that it has encrypted fields. The user needs `listCollections` to see those, and
/// `listIndexes` to see a TTL index.
///
/// # Errors
///
/// The failure to ask.
pub async fn collection_warnings(
    link: &MongoLink,
    database: &str,
    collection: &str,
    records: RecordKind,
) -> Result<Vec<String>, Fault> {
    warnings(&Catalog { noun: records.noun(), ..Catalog::new(link.clone(), database, collection) })
        .await
}

pub(crate) async fn warnings(catalog: &Catalog) -> Result<Vec<String>, Fault> {
    let (layout, noun) = (Layout::read(catalog).await?, catalog.noun);
    let deletion = layout
        .deletion_within(Duration::MAX, true)
        .map(|why| format!("{catalog} {why}, so MongoDB deletes {noun}s that a replay may need"));
    let encryption = layout.is_encrypted.then(|| {
        format!("{catalog} has encrypted fields, which are published as they are stored: encrypted")
    });
    Ok(deletion.into_iter().chain(encryption).collect())
}

/// As much as the user may see.
pub(crate) struct Layout {
    is_capped: bool,
    is_encrypted: bool,
    /// The shortest time after which documents expire, in seconds.
    expiry: Option<i64>,
}

impl Layout {
    pub(crate) async fn read(catalog: &Catalog) -> Result<Self, Fault> {
        let listed = match catalog.list(doc! { "name": &catalog.name }).await {
            Err(error) if error.is_refusal() => None,
            listed => listed?,
        };
        let options = listed.as_ref().and_then(|listed| listed.get_document("options").ok());
        let indexes = catalog.indexes().await?.unwrap_or_default();
        // A clustered collection has its expiry among its own options.
        let holders = indexes.iter().map(|index| &index.spec).chain(options);
        let seconds = |holder: &Document| {
            holder.get("expireAfterSeconds").map(|seconds| whole_number(seconds).unwrap_or(0))
        };
        Ok(Self {
            is_capped: options.is_some_and(|options| options.get_bool("capped").unwrap_or(false)),
            is_encrypted: options.is_some_and(|options| options.contains_key("encryptedFields")),
            expiry: holders.filter_map(seconds).min(),
        })
    }

    /// Why MongoDB may have deleted a commit that was inserted within the last `age`. A capped
    /// collection deletes in order, so it `may_have_rolled` only if no earlier commit is left.
    pub(crate) fn deletion_within(&self, age: Duration, may_have_rolled: bool) -> Option<String> {
        let expiry = self.expiry.filter(|seconds| seconds.unsigned_abs() <= age.as_secs());
        let capped = (self.is_capped && may_have_rolled).then(|| "is capped".to_owned());
        capped.or(expiry.map(|seconds| format!("has a TTL of {seconds} s")))
    }
}
