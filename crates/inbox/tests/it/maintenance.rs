//! An inbox on a link from a URI, through work on the server.

use dispatcher_inbox::MessageStore;
use dispatcher_mongo_link::MongoLink;
use dispatcher_testkit::{Mongo, MongoOptions, eventually};

use crate::fixture::EVENT;

#[tokio::test]
async fn a_message_is_fetched_after_standalone_maintenance() {
    let mongo = Mongo::start(MongoOptions::new().frequent_noops()).await;
    let link = MongoLink::from_uri(&(mongo.uri() + "&serverSelectionTimeoutMS=500")).unwrap();
    let store = MessageStore::new(link, "shop", "messages");
    eventually("an append", async || store.append(EVENT, b"a").await).await;

    let given_up = eventually("the driver to give the server up", async || {
        store.fetch(EVENT).await.unwrap_err().to_string().contains("no MongoDB server is left")
    });
    mongo.while_standalone(given_up).await;

    eventually("the message", async || store.fetch(EVENT).await.ok()?).await;
}
