//! A client that no longer accepts the primary.

use bson::doc;
use dispatcher_mongo_link::MongoLink;
use dispatcher_testkit::{Mongo, MongoOptions, eventually};

use crate::connecting::read;

async fn fails_with(link: &MongoLink, words: &str) {
    eventually(words, async || match read(link).await {
        Err(fault) if fault.message().contains(words) => Ok(()),
        other => Err(other),
    })
    .await;
}

#[tokio::test]
async fn the_link_comes_back_after_maintenance_or_a_restore_but_only_to_a_primary_with_a_majority()
{
    let mongo = Mongo::start(MongoOptions::new().test_commands().frequent_noops()).await;
    // Without `replicaSet`, a new client would accept the standalone server.
    let uri = format!("mongodb://{}/?serverSelectionTimeoutMS=500", mongo.address());
    let link = MongoLink::from_uri(&uri).unwrap();
    eventually("a first read", async || read(&link).await).await;

    let is_refused_throughout = async |words| {
        fails_with(&link, words).await;
        for _ in 0..8 {
            assert!(read(&link).await.unwrap_err().message().contains(words));
        }
    };
    mongo.while_standalone(is_refused_throughout("no MongoDB server is left")).await;
    eventually("a read after the maintenance", async || read(&link).await).await;

    let backup = mongo.back_up().await;
    eventually("a read in the higher term", async || read(&link).await).await;
    // As on a primary that was cut off and succeeded, no later write is committed.
    let commits = |mode| doc! { "configureFailPoint": "disableSnapshotting", "mode": mode };
    mongo.restore_backup(&backup).await;
    mongo.admin(commits("alwaysOn")).await;
    is_refused_throughout("stale").await;
    mongo.admin(commits("off")).await;
    eventually("a read after the restore", async || read(&link).await).await;
}
