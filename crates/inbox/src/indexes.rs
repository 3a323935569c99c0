//! Makes a collection's indexes match its settings.

use std::time::Duration;

use bson::{Document, doc};
use dispatcher_mongo_link::{error_code, whole_number};
use mongodb::Database;
use mongodb::error::Error as DriverError;
use mongodb::options::{CommitQuorum, IndexOptions};
use mongodb::{Collection, IndexModel};

use crate::catalog::{Catalog, ListedIndex, UNAUTHORIZED};
use crate::layout::{Index, Layout};
use crate::{Error, ErrorKind};

const INDEX_NOT_FOUND: i32 = 27;
const INDEX_BUILD_IN_PROGRESS: i32 = 12587;
const BUILD_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Rounds up, so that no document expires early.
pub(crate) fn ttl_seconds(ttl: Duration) -> Result<u32, Error> {
    match ttl.as_nanos().div_ceil(1_000_000_000) {
        seconds @ 1..=0x7fff_ffff => Ok(seconds as u32),
        _ => Err(Error::new(
            ErrorKind::Config,
            "the TTL must be over zero and under 68 years; to keep \
             documents for ever, do not set a TTL",
        )),
    }
}

/// Leaves alone a TTL that is not set here, since a tool may open the collection with no settings.
pub(crate) async fn ensure(
    collection: &Collection<Document>,
    catalog: &Catalog,
    layout: &Layout,
    ttl: Option<u32>,
) -> Result<(), DriverError> {
    let (mut present, mut missing) = (Vec::new(), Vec::new());
    for wanted in &layout.required {
        match catalog.with_keys(&wanted.keys).find(|index| index.defect(wanted).is_none()) {
            Some(index) => present.push(index.0.clone()),
            None => missing.push(model(wanted, catalog)),
        }
    }
    if let Some((wanted, seconds)) = layout.expiring.as_ref().zip(ttl) {
        // The shortest TTL decides, so each is changed.
        let (mut chosen, without_ttl): (Vec<_>, Vec<_>) =
            catalog.with_keys(&wanted.keys).partition(|index| index.ttl_seconds().is_some());
        if !chosen.iter().any(|index| index.covers(wanted)) {
            match without_ttl.into_iter().find(|index| index.covers(wanted)) {
                Some(index) => chosen.push(index),
                None => missing.push(model(&Index { ttl_seconds: ttl, ..wanted.clone() }, catalog)),
            }
        }
        for index in chosen {
            set_ttl(collection, index, seconds).await?;
        }
    }
    if !missing.is_empty() {
        // By default a build waits for every voting member, and so for one that is down.
        collection.create_indexes(missing).commit_quorum(CommitQuorum::Majority).await?;
    }
    if present.is_empty() {
        return Ok(());
    }
    // An index is listed while another process is still building it, and asking for the same index
    // again waits for that. A user who may not ask is no reason to fail.
    let again =
        doc! { "createIndexes": collection.name(), "indexes": present, "commitQuorum": "majority" };
    match database(collection).run_command(again).await {
        Err(error) if error_code(&error) != Some(UNAUTHORIZED) => Err(error),
        _ => Ok(()),
    }
}

pub(crate) async fn remove_ttl(
    collection: &Collection<Document>,
    layout: Layout,
) -> Result<(), DriverError> {
    let Some(expiring) = layout.expiring else { return Ok(()) };
    let catalog = Catalog::read(&database(collection), collection.name()).await?;
    let with_ttl = catalog.with_keys(&expiring.keys).filter(|index| index.ttl_seconds().is_some());
    for name in Vec::from_iter(with_ttl.map(ListedIndex::name)) {
        match after_builds(|| collection.drop_index(name).into_future()).await {
            Err(error) if error_code(&error) != Some(INDEX_NOT_FOUND) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

async fn set_ttl(
    collection: &Collection<Document>,
    index: &ListedIndex,
    seconds: u32,
) -> Result<(), DriverError> {
    if index.ttl_seconds().and_then(whole_number) == Some(seconds.into()) {
        return Ok(());
    }
    let index = doc! { "name": index.name(), "expireAfterSeconds": seconds as i32 };
    let change = doc! { "collMod": collection.name(), "index": index };
    let database = database(collection);
    after_builds(|| database.run_command(change.clone()).into_future()).await.map(drop)
}

/// MongoDB refuses to change an index while it builds any index of the collection.
async fn after_builds<T, F: Future<Output = Result<T, DriverError>>>(
    change: impl Fn() -> F,
) -> Result<T, DriverError> {
    loop {
        match change().await {
            Err(error) if error_code(&error) == Some(INDEX_BUILD_IN_PROGRESS) => {}
            outcome => return outcome,
        }
        tokio::time::sleep(BUILD_POLL_INTERVAL).await;
    }
}

/// It gets MongoDB's default name, which the Go package asks for too, unless another index has that.
fn model(wanted: &Index, catalog: &Catalog) -> IndexModel {
    let mut name = Vec::from_iter(wanted.keys.keys().map(|field| format!("{field}_1"))).join("_");
    while catalog.indexes.iter().any(|index| index.name() == name) {
        name.push_str("_inbox");
    }
    let options = IndexOptions::builder()
        .name(name)
        .partial_filter_expression(wanted.filter.clone())
        .unique(wanted.is_unique.then_some(true))
        .expire_after(wanted.ttl_seconds.map(|seconds| Duration::from_secs(seconds.into())));
    IndexModel::builder().keys(wanted.keys.clone()).options(options.build()).build()
}

fn database(collection: &Collection<Document>) -> Database {
    collection.client().database(&collection.namespace().db)
}
