use dispatcher_core::{FaultClass, Ownership, Store};
use dispatcher_mongo_link::MongoLink;
use dispatcher_store_mongo::MongoStore;
use dispatcher_testkit::store_contract::{
    BRIEF, LONG, assert_deposed, check_leases, check_saves, own, state,
};
use dispatcher_testkit::{Mongo, MongoOptions, eventually};

use crate::Site;

#[tokio::test]
async fn mongodb_keeps_the_store_contract() {
    let site = Site::new().await;
    check_saves(|key| site.store().key(key)).await;
    check_leases(|key| site.store().key(key)).await;
}

#[tokio::test]
async fn two_instances_of_one_name_are_still_rivals() {
    let site = Site::new().await;
    own(&mut site.store().owner("$pod"), LONG).await;
    let answer = site.store().owner("$pod").acquire(LONG).await.unwrap();
    assert_eq!(answer, Ownership::Standby { owner: "$pod".into() });
}

#[tokio::test]
async fn a_save_that_reaches_the_server_after_a_takeover_changes_nothing() {
    let (mongo, site) = (Mongo::shared().await, Site::new().await);
    let proxy = mongo.proxy();
    let mut old =
        MongoStore::new(MongoLink::from_uri(&mongo.uri_via(&proxy)).unwrap(), site.0.name());
    let epoch = own(&mut old, BRIEF).await;
    old.save(&state(epoch, 1)).await.unwrap();

    proxy.hold();
    let late = tokio::spawn(async move { old.save(&state(epoch, 2)).await });
    own(&mut site.store(), LONG).await;
    assert!(!late.is_finished());
    proxy.heal();

    assert_deposed(late.await.unwrap());
    assert_eq!(site.store().load().await.unwrap(), Some(state(epoch, 1)));
}

#[tokio::test]
async fn a_save_whose_answer_is_lost_can_be_repeated() {
    let (mongo, site) = (Mongo::shared().await, Site::new().await);
    let proxy = mongo.proxy();
    let link = MongoLink::from_uri(&mongo.uri_via(&proxy)).unwrap();
    let mut store = MongoStore::new(link, site.0.name());
    let epoch = own(&mut store, LONG).await;

    proxy.swallow_replies();
    let first = state(epoch, 1);
    assert_eq!(store.save(&first).await.unwrap_err().class(), FaultClass::Transient);
    assert_eq!(site.store().load().await.unwrap().as_ref(), Some(&first));
    proxy.cut();
    proxy.heal();

    eventually("a repeated save", async || store.save(&first).await).await;
    store.save(&state(epoch, 2)).await.unwrap();
    assert_eq!(site.store().load().await.unwrap(), Some(state(epoch, 2)));
}

#[tokio::test]
async fn a_save_without_a_majority_is_not_reported_as_saved() {
    let mongo = Mongo::start(MongoOptions::new().arbiter()).await;
    let mut store = MongoStore::new(mongo.client().await, "shop");
    let epoch = eventually("the lease", async || match store.acquire(LONG).await {
        Ok(Ownership::Leased { epoch }) => Some(epoch),
        _ => None,
    })
    .await;

    mongo.kill_node(1).await;
    // The repeat matches nothing, since the primary has the first attempt.
    for _ in 0..2 {
        assert_eq!(store.save(&state(epoch, 1)).await.unwrap_err().class(), FaultClass::Transient);
    }
    mongo.start_node(1).await;
    eventually("a majority", async || store.save(&state(epoch, 1)).await).await;
}

#[tokio::test]
async fn a_reset_is_refused_under_a_lease_and_fences_the_last_owner() {
    let site = Site::new().await;
    let mut owner = site.store().owner("pod-1");
    let epoch = own(&mut owner, LONG).await;
    owner.save(&state(epoch, 3)).await.unwrap();
    let (before, target) = (site.bytes().await, state(0, 99).progress);

    let refusal = site.store().reset(target.clone()).await.unwrap_err();
    assert!(refusal.message().contains("\"pod-1\" holds the lease"), "{refusal}");
    assert_eq!(site.bytes().await, before);

    owner.release().await.unwrap();
    let old = site.store().reset(target.clone()).await.unwrap();
    assert_eq!(old.state, Ok(Some(state(epoch, 3))));
    assert_deposed(owner.save(&state(epoch, 4)).await);
    assert_deposed(owner.renew(LONG).await);
    assert!(own(&mut owner, LONG).await > epoch + 1);
    assert_eq!(owner.load().await.unwrap().unwrap().progress, target);
}

#[tokio::test]
async fn inspecting_shows_the_owner_and_writes_nothing() {
    let site = Site::new().await;
    let empty = site.store().inspect().await.unwrap();
    assert_eq!((empty.state, empty.owner), (Ok(None), None));
    assert!(site.0.list_collection_names().await.unwrap().is_empty());

    let mut owner = site.store().owner("pod-1");
    let epoch = own(&mut owner, LONG).await;
    owner.save(&state(epoch, 1)).await.unwrap();
    let seen = site.store().inspect().await.unwrap();
    assert_eq!((seen.state, seen.owner.as_deref()), (Ok(Some(state(epoch, 1))), Some("pod-1")));
    assert!(seen.updated_at.unwrap() <= seen.server_time);
    assert!(seen.lease_expires_at.unwrap() > seen.server_time);
}

#[tokio::test]
async fn a_checkpoint_that_is_dropped_under_its_owner_is_written_back() {
    let site = Site::new().await;
    let mut owner = site.store();
    let epoch = own(&mut owner, LONG).await;
    owner.save(&state(epoch, 1)).await.unwrap();

    site.0.drop().await.unwrap();
    owner.renew(LONG).await.unwrap();
    assert_eq!(site.store().load().await.unwrap(), Some(state(epoch, 1)));

    site.0.drop().await.unwrap();
    owner.save(&state(epoch, 2)).await.unwrap();
    assert_eq!(site.store().load().await.unwrap(), Some(state(epoch, 2)));
    assert!(matches!(site.store().acquire(LONG).await, Ok(Ownership::Standby { .. })));
}
