//! An event is stored if and only if the caller's transaction commits.

use std::error::Error as _;

use bson::{Document, doc};
use dispatcher_outbox::ErrorKind;
use dispatcher_testkit::{Mongo, MongoOptions};
use futures_util::future::try_join_all;
use mongodb::error::{Error as DriverError, TRANSIENT_TRANSACTION_ERROR};

use crate::fixture::{Shop, placed};

#[tokio::test]
async fn an_event_commits_and_aborts_with_the_callers_writes() {
    let shop = Shop::new().await;
    let (orders, mut session) = (shop.database.collection("orders"), shop.session().await);
    for (id, commits) in [("aborted", false), ("committed", true)] {
        session.start_transaction().await.unwrap();
        orders.insert_one(doc! { "_id": id }).session(&mut session).await.unwrap();
        shop.outbox.emit(&mut session, placed().id(id)).await.unwrap();
        assert_eq!(shop.stored().await, []);
        match commits {
            true => session.commit_transaction().await.unwrap(),
            false => session.abort_transaction().await.unwrap(),
        }
    }
    for name in ["orders", "outbox"] {
        let ids = shop.database.collection::<Document>(name).distinct("_id", doc! {}).await;
        assert_eq!(ids.unwrap(), ["committed".into()]);
    }
}

#[tokio::test]
async fn the_server_sets_inserted_at_in_the_order_of_the_inserts() {
    let shop = Shop::new().await;
    shop.emit(placed().id("d")).await.unwrap();
    let mut session = shop.session().await;
    session.start_transaction().await.unwrap();
    for id in ["c", "b", "a"] {
        shop.outbox.emit(&mut session, placed().id(id)).await.unwrap();
    }
    session.commit_transaction().await.unwrap();

    let stored = shop.stored().await;
    let ids: Vec<_> = stored.iter().map(|it| it.get_str("_id").unwrap()).collect();
    assert_eq!(ids, ["d", "c", "b", "a"]);
    let times: Vec<_> = stored.iter().map(|it| it.get_timestamp("insertedAt").unwrap()).collect();
    assert!(times[0].time > 0 && times.is_sorted_by(|a, b| a < b), "{times:?}");
    assert!(times[3] <= session.operation_time().unwrap(), "{times:?}");
}

#[tokio::test]
async fn a_session_with_no_open_transaction_is_refused_and_stays_usable() {
    let shop = Shop::new().await;
    let mut session = shop.session().await;
    let assert_refused = async |session: &mut _| {
        let error = shop.outbox.emit(session, placed()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NoTransaction, "{error}");
    };
    assert_refused(&mut session).await;
    session.start_transaction().await.unwrap();
    session.abort_transaction().await.unwrap();
    assert_refused(&mut session).await;
    session.start_transaction().await.unwrap();
    shop.outbox.emit(&mut session, placed()).await.unwrap();
    session.commit_transaction().await.unwrap();
    assert_refused(&mut session).await;
    assert_eq!(shop.stored().await.len(), 1);
}

#[tokio::test]
async fn a_write_conflict_keeps_its_label_and_a_repeated_id_has_none() {
    let shop = Shop::new().await;
    shop.database.create_collection("outbox").await.unwrap();
    let (mut first, mut second) = (shop.session().await, shop.session().await);
    first.start_transaction().await.unwrap();
    second.start_transaction().await.unwrap();
    shop.outbox.emit(&mut first, placed().id("same")).await.unwrap();

    let conflict = shop.outbox.emit(&mut second, placed().id("same")).await.unwrap_err();
    let source = conflict.source().unwrap().downcast_ref::<DriverError>().unwrap();
    assert!(source.contains_label(TRANSIENT_TRANSACTION_ERROR), "{source}");
    assert!(DriverError::from(conflict).contains_label(TRANSIENT_TRANSACTION_ERROR));

    first.commit_transaction().await.unwrap();
    first.start_transaction().await.unwrap();
    let repeat = shop.outbox.emit(&mut first, placed().id("same")).await.unwrap_err();
    assert_eq!(repeat.kind(), ErrorKind::Database);
    assert!(repeat.to_string().contains("duplicate key"), "{repeat}");
    assert!(!DriverError::from(repeat).contains_label(TRANSIENT_TRANSACTION_ERROR));
}

#[tokio::test]
async fn concurrent_first_emits_create_the_collection_and_all_commit() {
    let shop = Shop::new().await;
    try_join_all((0..10).map(|_| shop.emit(placed()))).await.unwrap();
    assert_eq!(shop.stored().await.len(), 10);
}

#[tokio::test]
async fn a_transaction_across_shards_needs_the_collection_to_exist_and_says_so() {
    let mongo = Mongo::start(MongoOptions::new().sharded()).await;
    let shop = Shop::on(&mongo).await;
    for (database, shard) in [(shop.database.name(), "shard0"), ("other", "shard1")] {
        mongo.admin(doc! { "enableSharding": database, "primaryShard": shard }).await;
    }
    let orders = shop.database.client().database("other").collection("orders");
    orders.insert_one(doc! {}).await.unwrap();
    let across_shards = async || {
        let mut session = shop.session().await;
        let run = session.start_transaction().and_run2(async |session| {
            orders.insert_one(doc! {}).session(&mut *session).await?;
            Ok(shop.outbox.emit(session, placed()).await?)
        });
        run.await
    };
    let error = across_shards().await.unwrap_err();
    assert!(error.to_string().contains("Cannot create new collections"), "{error}");

    shop.emit(placed()).await.unwrap();
    across_shards().await.unwrap();
    assert_eq!(shop.stored().await.len(), 2);
}
