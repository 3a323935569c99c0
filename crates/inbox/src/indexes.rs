//! Makes a collection's indexes match its settings.

use std::time::Duration;

use bson::{Bson, Document, doc};
use dispatcher_mongo_link::{error_code, whole_number};
use futures_util::TryStreamExt;
use mongodb::error::Error as DriverError;
use mongodb::options::IndexOptions;
use mongodb::{Collection, IndexModel};

use crate::{Error, ErrorKind};

const UNAUTHORIZED: i32 = 13;
const NAMESPACE_NOT_FOUND: i32 = 26;
const INDEX_NOT_FOUND: i32 = 27;
const INDEX_OPTIONS_CONFLICT: i32 = 85;

/// The indexes of one kind of collection.
pub(crate) struct Layout {
    pub(crate) required: Vec<IndexModel>,
    /// Made only where there is a TTL.
    pub(crate) expiring: Option<IndexModel>,
    /// Whether names are still told apart exactly if the collection has a collation.
    pub(crate) allows_collation: bool,
}

pub(crate) fn index(keys: Document) -> IndexModel {
    IndexModel::builder().keys(keys).build()
}

pub(crate) fn partial(keys: Document, filter: Document) -> IndexModel {
    let options = IndexOptions::builder().partial_filter_expression(filter).build();
    IndexModel::builder().keys(keys).options(options).build()
}

/// Rounds up, so that no document expires early.
pub(crate) fn ttl_seconds(ttl: Duration) -> Result<u32, Error> {
    match ttl.as_nanos().div_ceil(1_000_000_000) {
        seconds @ 1..=0x7fff_ffff => Ok(seconds as u32),
        _ => Err(Error::new(
            ErrorKind::Config,
            "the TTL must be over zero and under 68 years; set none to keep documents for ever",
        )),
    }
}

/// Leaves alone a TTL that is not set here, since a tool may open the collection with no settings.
pub(crate) async fn ensure(
    collection: &Collection<Document>,
    Layout { required, expiring, .. }: Layout,
    ttl: Option<u32>,
) -> Result<(), DriverError> {
    let existing = list(collection).await?;
    let (present, mut missing): (Vec<_>, Vec<_>) =
        required.into_iter().partition(|wanted| find(&existing, wanted).is_some());

    if let Some((mut expiring, seconds)) = expiring.zip(ttl) {
        let ttl = Some(Duration::from_secs(seconds.into()));
        match find(&existing, &expiring) {
            None => {
                expiring.options.get_or_insert_default().expire_after = ttl;
                missing.push(expiring);
            }
            Some(current) if current.expire_after != ttl => {
                let index = doc! { "name": current.name, "expireAfterSeconds": seconds as i32 };
                let change = doc! { "collMod": collection.name(), "index": index };
                let database = collection.client().database(&collection.namespace().db);
                database.run_command(change).await?;
            }
            Some(_) => {}
        }
    }
    if !missing.is_empty() {
        collection.create_indexes(missing).await?;
    }
    // An index is listed while another process is still building it, and asking for it again waits
    // for that. One under another name, or a user who may not ask, is no reason to fail.
    for index in present {
        match collection.create_index(index).await {
            Err(error)
                if !matches!(error_code(&error), Some(UNAUTHORIZED | INDEX_OPTIONS_CONFLICT)) =>
            {
                return Err(error);
            }
            _ => {}
        }
    }
    Ok(())
}

/// The index on `_id` has the collection's collation, and reading it needs no further privilege.
pub(crate) async fn has_collation(collection: &Collection<Document>) -> Result<bool, DriverError> {
    let by_id = find(&list(collection).await?, &index(doc! { "_id": 1 }));
    Ok(by_id.and_then(|options| options.collation).is_some_and(|it| it.locale != "simple"))
}

pub(crate) async fn remove_ttl(
    collection: &Collection<Document>,
    layout: Layout,
) -> Result<(), DriverError> {
    let existing = list(collection).await?;
    let current = layout.expiring.and_then(|expiring| find(&existing, &expiring));
    let Some(name) = current.filter(|it| it.expire_after.is_some()).and_then(|it| it.name) else {
        return Ok(());
    };
    match collection.drop_index(name).await {
        Err(error) if error_code(&error) != Some(INDEX_NOT_FOUND) => Err(error),
        _ => Ok(()),
    }
}

async fn list(collection: &Collection<Document>) -> Result<Vec<IndexModel>, DriverError> {
    match collection.list_indexes().await {
        Err(error) if error_code(&error) == Some(NAMESPACE_NOT_FOUND) => Ok(Vec::new()),
        cursor => cursor?.try_collect().await,
    }
}

/// An index is known by its keys, because some versions of the Go package choose their own names.
fn find(existing: &[IndexModel], wanted: &IndexModel) -> Option<IndexOptions> {
    let found = existing.iter().find(|index| same_keys(&index.keys, &wanted.keys))?;
    Some(found.options.clone().unwrap_or_default())
}

fn same_keys(one: &Document, other: &Document) -> bool {
    let ascending = |value: &Bson| whole_number(value) == Some(1);
    one.keys().eq(other.keys()) && one.values().chain(other.values()).all(ascending)
}
