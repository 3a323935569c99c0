//! A resume store of your own: the checkpoint as JSON in one row of a settings collection.
//!
//! `cargo run --example custom_store -- mongodb://localhost shop` prints each new commit.

use std::error::Error;
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_adapter_mongo_changestream::ChangeStreamSource;
use dispatcher_adapter_stdout::StdoutPublisher;
use dispatcher_core::{Fault, ResumeState, Store};
use dispatcher_runtime::Dispatcher;
use dispatcher_runtime::encode::Commits;
use mongodb::options::WriteConcern;
use mongodb::{Client, Collection};

const COLLECTION: &str = "tw_master_commits";

/// With only `load` and `save` it has no lease, so run one process at a time.
struct SettingsStore(Collection<Document>);

impl Store for SettingsStore {
    async fn load(&mut self) -> Result<Option<ResumeState>, Fault> {
        let Some(row) = in_time(self.0.find_one(doc! { "_id": "checkpoint" })).await? else {
            return Ok(None);
        };
        // Starting afresh would skip commits, so an unreadable checkpoint halts the feed.
        serde_json::from_str(row.get_str("json").unwrap_or_default()).map_err(|why| {
            Fault::fatal(format!("the checkpoint is unreadable: {why}"))
                .with_fix("restore or delete it")
        })
    }

    async fn save(&mut self, state: &ResumeState) -> Result<(), Fault> {
        let json = serde_json::to_string(state).map_err(|why| Fault::fatal(why.to_string()))?;
        let version = [state.version.epoch, state.version.revision].to_vec();
        // A save that timed out can land after a later one, and must then change nothing.
        let row = doc! { "_id": "checkpoint", "version": &version, "json": json };
        let newest = doc! { "$replaceWith": { "$cond": [{ "$lt": ["$version", version] }, { "$literal": row }, "$$ROOT"] } };
        let update = self.0.update_one(doc! { "_id": "checkpoint" }, vec![newest]);
        in_time(update.upsert(true).write_concern(WriteConcern::majority())).await.map(drop)
    }
}

/// An adapter times its own calls. A transient fault is tried again, for ever.
async fn in_time<T>(call: impl IntoFuture<Output = mongodb::error::Result<T>>) -> Result<T, Fault> {
    match tokio::time::timeout(Duration::from_secs(5), call).await {
        Ok(result) => result.map_err(|why| Fault::transient(why.to_string())),
        Err(_) => Err(Fault::transient("the settings collection did not answer")),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [mongodb_uri, database] = arguments.as_slice() else {
        return Err("usage: custom_store MONGODB_URI DATABASE".into());
    };
    let client = Client::with_uri_str(mongodb_uri).await?;
    let store = SettingsStore(client.database(database).collection("settings"));
    let source = ChangeStreamSource::new(client, database, COLLECTION);
    Ok(Dispatcher::new(source, StdoutPublisher::new(), store, Commits::new(database, COLLECTION))
        .run()
        .await?)
}
