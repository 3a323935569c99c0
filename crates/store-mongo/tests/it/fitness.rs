use bson::{Bson, doc};
use dispatcher_core::{FaultClass, RecordRef, Store};
use dispatcher_testkit::store_contract::{LONG, own};

use crate::Site;

const STATE: &str = "tw_dispatcher_state";

#[tokio::test]
async fn a_collection_that_could_refuse_or_lose_the_checkpoint_is_a_halt() {
    let index = |index| doc! { "createIndexes": STATE, "indexes": [index] };
    let insert = |id: &str| doc! { "insert": STATE, "documents": [{ "_id": id }] };
    let any_case = doc! { "locale": "en", "strength": 2 };
    for (commands, cause) in [
        (vec![doc! { "create": STATE, "viewOn": "other", "pipeline": [] }], "is a view"),
        (vec![doc! { "create": STATE, "timeseries": { "timeField": "at" } }], "time series"),
        (vec![doc! { "create": STATE, "capped": true, "size": 4096 }], "is capped"),
        (
            vec![index(
                doc! { "key": { "updatedAt": 1 }, "name": "old", "expireAfterSeconds": 60 },
            )],
            "TTL index \"old\"",
        ),
        (
            vec![
                index(doc! { "key": { "name": 1 }, "name": "n", "unique": true }),
                insert("other"),
            ],
            "unique index",
        ),
        (
            vec![doc! { "create": STATE, "collation": any_case }, insert("DISPATCHER_RESUME")],
            "collation",
        ),
    ] {
        let site = Site::new().await;
        for command in commands {
            site.0.run_command(command).await.unwrap();
        }
        let halt = site.store().acquire(LONG).await.unwrap_err();
        assert_eq!(halt.class(), FaultClass::Fatal, "{halt}");
        assert!(halt.message().contains(cause) && halt.fix().is_some(), "{halt}");
        assert_eq!(
            site.store().inspect().await.err(),
            Some(halt).filter(|_| cause != "unique index")
        );
    }
}

#[tokio::test]
async fn quarantine_records_may_expire_only_once_they_are_removed() {
    for (field, is_fit) in [("removedAt", true), ("quarantinedAt", false)] {
        let site = Site::new().await;
        let index = doc! { "key": { field: 1 }, "name": "old", "expireAfterSeconds": 60 };
        let create = doc! { "createIndexes": format!("{STATE}_quarantine"), "indexes": [index] };
        site.0.run_command(create).await.unwrap();
        let mut store = site.store();
        own(&mut store, LONG).await;
        let noted = store.quarantine(&RecordRef::new("c1", "s", Bson::Null), "too large").await;
        assert_eq!(noted.is_ok(), is_fit, "{noted:?}");
    }
}
