//! The oplog on real servers.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

use dispatcher_adapter_mongo_oplog::OplogSource;
use dispatcher_core::{FaultClass, Point, Source};
use dispatcher_testkit::{Mongo, source_contract};

source_contract!(|client, database: &str, collection: &str| OplogSource::new(
    client, database, collection
));

#[tokio::test]
async fn an_entry_that_is_missing_or_of_another_term_was_rolled_back() {
    let mut source = OplogSource::new(Mongo::shared().await.client().await, "shop", "commits");
    let now = source.now().await.unwrap();
    let Point::Entry { term: Some(term) } = now.point else { panic!("{now:?} has no term") };
    let (mut replaced, mut missing) = (now.clone(), now);
    replaced.point = Point::Entry { term: Some(term + 1) };
    missing.time.increment += 1_000_000;

    for position in [replaced, missing] {
        let fault = source.open(&position).await.unwrap_err();
        assert_eq!(fault.class(), FaultClass::PositionLost);
        assert!(fault.message().contains("rolled back"), "{fault}");
    }
}
