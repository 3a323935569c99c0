use bson::Bson;
use dispatcher_core::{RecordRef, Store};

use crate::Site;

#[tokio::test]
async fn a_record_is_listed_once_for_its_own_feed_until_it_is_removed() {
    let site = Site::new().await;
    let mut store = site.store();
    let record = RecordRef::new("commit-1", "$stream", Bson::Int32(1));
    store.quarantine(&record, "first reason").await.unwrap();
    store.quarantine(&record, "second reason").await.unwrap();
    site.store().key("other").quarantine(&record, "another feed's").await.unwrap();

    let [listed] = &store.quarantined(0, 10).await.unwrap()[..] else { panic!("not one record") };
    assert_eq!((&*listed.stream_id, &*listed.reason), ("$stream", "second reason"));
    assert_eq!(store.find_quarantined(&listed.key).await.unwrap().as_ref(), Some(listed));

    assert!(store.remove_quarantined(listed).await.unwrap());
    assert!(!store.remove_quarantined(listed).await.unwrap());
    assert_eq!(store.find_quarantined("commit-1").await.unwrap(), None);
    assert_eq!(site.store().key("other").inspect().await.unwrap().quarantined, 1);

    store.quarantine(&record, "met again in a replay").await.unwrap();
    assert_eq!(store.inspect().await.unwrap().quarantined, 1);
}

#[tokio::test]
async fn records_with_huge_ids_that_begin_alike_stay_apart_and_are_paged() {
    let site = Site::new().await;
    let mut store = site.store();
    let id = |number| format!("x{}{number}", "é".repeat(100_000));
    for number in 0..5 {
        let record = RecordRef::new(id(number), id(number), Bson::Int32(number));
        store.quarantine(&record, "its id is too long").await.unwrap();
    }

    let all = store.quarantined(0, 10).await.unwrap();
    assert_eq!(all.len(), 5);
    assert!(all.iter().all(|record| record.id.len() == 1023));
    assert_eq!(store.quarantined(3, 1).await.unwrap(), all[3..4]);
    assert_eq!(store.quarantined(0, 0).await.unwrap(), []);
}
