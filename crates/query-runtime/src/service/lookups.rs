//! Makes the reads that decide which queries run. After a failure, every query that may be affected runs.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bson::{RawDocumentBuf, doc};
use dispatcher_core::Fault;
use dispatcher_query::engine::{DocumentLookup, Engine, Lookup};
use tokio::sync::Semaphore;

use super::catalog::{ANSWER_TIME, has_simple_collation};
use super::read::{max_time_ms, read_concern};
use super::session::LeaderSession;
use super::setup::Setup;

/// The most lookups at once.
pub(super) const MAX_LOOKUPS: usize = 8;
const MAX_BYTES: usize = 4 << 20;
/// More than the documents that one lookup asks for.
const BATCH_SIZE: i32 = 1000;

pub(super) async fn look_up(session: &Arc<LeaderSession>) -> Result<Infallible, Fault> {
    let permits = Arc::new(Semaphore::new(MAX_LOOKUPS));
    let due = |engine: &Engine| engine.has_lookup().then_some(Duration::ZERO);
    let start = |lookup| answer(session.clone(), permits.clone(), lookup);
    session.engine.spawn_each(due, |engine, _| engine.poll_lookup(), start).await
}

async fn answer(session: Arc<LeaderSession>, permits: Arc<Semaphore>, lookup: Lookup) {
    let LeaderSession { setup, engine, feeds, .. } = &*session;
    let warn = |fault: &Fault| setup.handle.warn(fault);
    match lookup {
        Lookup::Collation(lookup) => {
            let found = async {
                // Once the feed runs, it reports any drop or rename that outdates the answer.
                feeds.ready(&lookup.namespace.database).await.ok()?;
                let _permit = permits.acquire().await;
                let found = Box::pin(has_simple_collation(&setup.mongo, &lookup.namespace)).await;
                found.inspect_err(warn).ok()?
            };
            let is_simple = found.await;
            engine.update(|engine, _| engine.collation_found(lookup, is_simple));
        }
        Lookup::Documents(lookup) => {
            let _permit = permits.acquire().await;
            let found = Box::pin(documents(setup, &lookup)).await.inspect_err(warn).ok().flatten();
            setup.handle.state().status.lookups += 1;
            engine.update(|engine, now| engine.documents_found(lookup, found.as_deref(), now));
        }
    }
}

/// `None` if they are too large.
async fn documents(
    setup: &Setup,
    DocumentLookup { namespace, filter, projection, after, .. }: &DocumentLookup,
) -> Result<Option<Vec<RawDocumentBuf>>, Fault> {
    let action = format!("look up changed documents in {namespace}");
    let limit = setup.policy.limits.max_run_time.saturating_add(ANSWER_TIME);
    let found = setup.mongo.call(&action, limit, async |client| {
        let command = doc! {
            "find": &namespace.collection,
            "filter": filter,
            "projection": projection,
            "batchSize": BATCH_SIZE,
            "readConcern": read_concern(&client, "majority", *after).await?,
            "maxTimeMS": max_time_ms(setup),
            "comment": "queryd lookup",
        };
        let mut cursor = client.database(&namespace.database).run_cursor_command(command).await?;
        let (mut documents, mut bytes) = (Vec::new(), 0);
        while cursor.advance().await? {
            bytes += cursor.current().as_bytes().len();
            if bytes > MAX_BYTES {
                return Ok(None);
            }
            documents.push(cursor.current().to_owned());
        }
        Ok(Some(documents))
    });
    Ok(found.await?)
}
