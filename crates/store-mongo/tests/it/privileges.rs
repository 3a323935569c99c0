use bson::{Bson, doc};
use dispatcher_core::{FaultClass, RecordRef, Store};
use dispatcher_mongo_link::MongoLink;
use dispatcher_store_mongo::MongoStore;
use dispatcher_testkit::store_contract::{LONG, check_leases, check_saves, own, state};
use dispatcher_testkit::{Mongo, MongoOptions};

#[tokio::test]
async fn find_insert_and_update_are_all_that_the_store_needs() {
    let mongo = Mongo::start(MongoOptions::new().auth()).await;
    let on = |collection| {
        let resource = doc! { "db": "shop", "collection": collection };
        [doc! { "resource": resource, "actions": ["find", "insert", "update"] }].to_vec()
    };
    let role = doc! { "createRole": "feed", "privileges": on("tw_dispatcher_state"), "roles": [] };
    mongo.admin(role).await;
    mongo.admin(doc! { "createUser": "feed", "pwd": "hunter2", "roles": ["feed"] }).await;
    let link = MongoLink::from_uri(&mongo.uri_as("feed", "hunter2")).unwrap();
    let open = |key: &str| MongoStore::new(&link, "shop").key(key);

    check_saves(open).await;
    check_leases(open).await;
    let mut store = open("reset");
    assert_eq!(store.reset(state(0, 0).progress).await.unwrap().quarantined, 0);
    own(&mut store, LONG).await;

    let record = RecordRef::new("commit-1", "stream", Bson::Null);
    let refusal = store.quarantine(&record, "too large").await.unwrap_err();
    assert_eq!(refusal.class(), FaultClass::Fatal);
    let fix =
        "grant the MongoDB user find, insert and update on shop.tw_dispatcher_state_quarantine";
    assert_eq!(refusal.fix(), Some(fix));

    let more = on("tw_dispatcher_state_quarantine");
    mongo.admin(doc! { "grantPrivilegesToRole": "feed", "privileges": more }).await;
    store.quarantine(&record, "too large").await.unwrap();
    let listed = store.find_quarantined("commit-1").await.unwrap().unwrap();
    assert!(store.remove_quarantined(&listed).await.unwrap());
}
