use bson::{Bson, Document, doc};
use dispatcher_core::{FaultClass, Store};
use dispatcher_store_mongo::{CentralState, Instance};
use dispatcher_testkit::store_contract::{LONG, full_state, own, state};

use crate::Site;

fn fixture(json: &str) -> Document {
    let value: serde_json::Value = serde_json::from_str(json).unwrap();
    Bson::try_from(value).unwrap().as_document().unwrap().clone()
}

async fn put_fixture(site: &Site) {
    site.clear().await;
    site.checkpoints().insert_one(fixture(include_str!("checkpoint-1.json"))).await.unwrap();
}

#[tokio::test]
async fn a_checkpoint_of_each_format_opens_and_the_last_is_written_the_same() {
    let site = Site::new().await;
    put_fixture(&site).await;
    assert_eq!(site.store().load().await.unwrap(), Some(state(1, 9)));

    site.clear().await;
    site.checkpoints().insert_one(fixture(include_str!("checkpoint-2.json"))).await.unwrap();
    let expected = site.document().await;
    assert_eq!(site.store().load().await.unwrap(), Some(full_state(1, 9)));

    site.clear().await;
    let mut store = site.store().owner("pod-1");
    own(&mut store, LONG).await;
    store.save(&full_state(1, 9)).await.unwrap();
    let lease = expected.get_document("dispatcherd").unwrap().get_document("lease").unwrap();
    site.set(doc! {
        "updatedAt": expected.get("updatedAt"),
        "dispatcherd.lease.instance": lease.get("instance"),
        "dispatcherd.lease.expiresAt": lease.get("expiresAt"),
    })
    .await;
    assert_eq!(site.document().await, expected);
}

#[tokio::test]
async fn an_instance_and_a_discovery_of_format_1_open() {
    let Site(database) = Site::new().await;
    let files = [
        ("instances", include_str!("instance-1.json")),
        ("discoveries", include_str!("discovery-1.json")),
    ];
    for (name, json) in files {
        database.collection(name).insert_one(fixture(json)).await.unwrap();
    }
    let state = CentralState::new(&database.client().clone().into(), database.name());
    assert!(state.existing("tenants").await.unwrap().unwrap().contains("lx3_acme"));
    let members = Instance::new(&state, LONG).view().await.unwrap().members;
    let [member] = &members[..] else { panic!("{members:?}") };
    assert!(member.is_ready && member.age > LONG);
    assert_eq!(Vec::from_iter(&member.feeds), ["lx3_acme.tw_dispatcher_state/dispatcher_resume"]);
}

#[tokio::test]
async fn a_checkpoint_restored_from_plain_json_opens() {
    let site = Site::new().await;
    put_fixture(&site).await;
    site.set(doc! {
        "dispatcherd.format": 1.0,
        "dispatcherd.epoch": 1,
        "dispatcherd.state.version": { "epoch": 1, "revision": 9 },
        "dispatcherd.state.progress.time": { "seconds": 1_700_000_000, "increment": 9 },
    })
    .await;
    let mut store = site.store();
    assert_eq!(own(&mut store, LONG).await, 2);
    assert_eq!(store.load().await.unwrap(), Some(state(1, 9)));
}

#[tokio::test]
async fn a_quarantine_record_of_format_1_opens_and_a_newer_one_is_refused() {
    let site = Site::new().await;
    let records = site.0.collection("tw_dispatcher_state_quarantine");
    records.insert_one(fixture(include_str!("quarantine-1.json"))).await.unwrap();

    let record = site.store().find_quarantined("commit-17").await.unwrap().unwrap();
    assert_eq!((&*record.stream_id, &*record.reason), ("order-4", "its body is too large"));
    assert_eq!(record.document_id.as_object_id().unwrap().to_hex(), "6553f1000000000000000011");
    assert_eq!(record.quarantined_at.timestamp_millis(), 1_700_000_000_000);

    records.update_one(doc! {}, doc! { "$set": { "format": 2 } }).await.unwrap();
    let refusal = site.store().quarantined(0, 10).await.unwrap_err();
    assert!(refusal.message().contains(&record.key), "{refusal}");
}

#[tokio::test]
async fn a_refused_checkpoint_is_left_untouched_until_it_is_reset() {
    let site = Site::new().await;
    for (on_ours, damage, cause) in [
        (true, doc! { "dispatcherd.feed.collection": "other" }, "from collection \"other\""),
        (true, doc! { "dispatcherd.feed.exchange": "other" }, "to exchange or stream \"other\""),
        (true, doc! { "dispatcherd.format": 3 }, "has format 3"),
        (true, doc! { "dispatcherd.state.format": 3 }, "format 3"),
        (true, doc! { "dispatcherd.state.extensions.snapshot": {} }, "extension \"snapshot\""),
        (true, doc! { "dispatcherd.state.progress.phase": "new" }, "unreadable"),
        (true, doc! { "dispatcherd": "text" }, "unreadable"),
        (true, doc! { "dispatcherd": null }, "unreadable"),
        (true, doc! { "changeStreamToken": 7 }, "changeStreamToken has an unknown form"),
        (false, doc! { "changeStreamToken": { "ts": 7 } }, "changeStreamToken has an unknown"),
        (false, doc! { "lastCommitToken": "seven" }, "lastCommitToken is not a UUID"),
        (false, doc! { "version": 2, "primary": {} }, "version is not 1"),
        (false, doc! { "version": 1, "primary": { "kind": "new" } }, "primary has an unknown"),
        (false, doc! { "version": 1, "recovery": { "lower": 7 } }, "recovery.lower"),
        (false, doc! { "customer": "somebody's data" }, "none of a checkpoint's fields"),
    ] {
        match on_ours {
            true => put_fixture(&site).await,
            false => site.clear().await,
        }
        site.set(damage.clone()).await;
        let (before, mut store) = (site.bytes().await, site.store());

        let refusal = store.acquire(LONG).await.unwrap_err();
        assert_eq!(refusal.class(), FaultClass::Fatal, "{damage}");
        assert!(refusal.message().contains(cause), "{damage}: {refusal}");
        assert!(refusal.fix().unwrap().contains("checkpoint reset"));
        assert_eq!(store.load().await, Err(refusal.clone()));
        assert!(store.save(&state(1, 10)).await.is_err());
        store.release().await.unwrap();
        assert_eq!(site.bytes().await, before, "{damage}");

        let mut reset = store.reset(state(0, 3).progress).await;
        if damage.contains_key("dispatcherd.feed.collection") {
            assert_eq!((reset, site.bytes().await), (Err(refusal.clone()), before));
            reset = store.force_reset(state(0, 3).progress).await;
        }
        assert_eq!(reset.unwrap().state, Err(refusal));
        assert_eq!(store.load().await.unwrap().unwrap().progress, state(0, 3).progress);
    }
}
