use std::time::SystemTime;

use bson::{Document, doc};
use dispatcher_inbox::ErrorKind;

use crate::fixture::{HOUR, Inbox, ago};

#[tokio::test]
async fn any_string_is_saved_listed_and_deleted() {
    let Inbox { checkpoints, .. } = Inbox::new().await;
    assert_eq!(checkpoints.load("a", "x").await.unwrap(), None);
    for value in ["z", "", "$checkpoint", "å\0"] {
        checkpoints.save("$a", "$x", value).await.unwrap();
        assert_eq!(checkpoints.load("$a", "$x").await.unwrap().as_deref(), Some(value));
    }
    for (event, consumer) in [("b", "y"), ("b", "x:1"), ("c", "x")] {
        checkpoints.save(event, consumer, "1").await.unwrap();
    }
    let list = async |event| {
        let list = checkpoints.list(event).await.unwrap();
        assert!(list.iter().all(|it| it.updated_at > SystemTime::now() - HOUR));
        list.iter().map(|it| format!("{} {}", it.event, it.consumer)).collect::<Vec<_>>()
    };
    assert_eq!(list(Some("b")).await, ["b x:1", "b y"]);
    assert_eq!(list(None).await, ["$a $x", "b x:1", "b y", "c x"]);

    assert!(checkpoints.delete("$a", "$x").await.unwrap());
    assert!(!checkpoints.delete("$a", "$x").await.unwrap());
    assert_eq!(checkpoints.delete_event("b").await.unwrap(), 2);
    assert_eq!(list(None).await, ["c x"]);
}

#[tokio::test]
async fn a_go_checkpoint_is_read_and_written_in_place() {
    for consumer in ["c", "host:80"] {
        let Inbox { checkpoints, database, .. } = Inbox::new().await;
        let stored = database.collection::<Document>("checkpoints");
        let (key, [low, middle, high]) =
            (format!("e:{consumer}"), ["0", "a", "b"].map(|it| it.repeat(24)));
        let go = doc! {
            "_id": &key, "event_name": "e", "consumer_id": consumer,
            "checkpoint": middle.to_uppercase(), "updated_at": ago(HOUR),
        };
        stored.insert_one(go).await.unwrap();
        let go_loads = async || {
            let found = stored.find_one(doc! { "_id": &key }).await.unwrap();
            found.map(|it| it.get_str("checkpoint").unwrap().to_owned())
        };
        assert_eq!(checkpoints.list(None).await.unwrap()[0].value, middle.to_uppercase());

        checkpoints.advance("e", consumer, low.parse().unwrap()).await.unwrap();
        assert_eq!(go_loads().await, Some(middle));
        checkpoints.advance("e", consumer, high.parse().unwrap()).await.unwrap();
        assert_eq!(go_loads().await, Some(high));
        checkpoints.save("e", consumer, "zzz").await.unwrap();
        assert_eq!(go_loads().await, Some("zzz".into()));
        // What is no sequence id cannot be ahead of one.
        checkpoints.advance("e", consumer, low.parse().unwrap()).await.unwrap();
        assert_eq!(go_loads().await, Some(low));
        assert_eq!(checkpoints.delete_event("e").await.unwrap(), 1);
    }
}

#[tokio::test]
async fn of_two_documents_for_one_pair_the_later_counts_and_both_are_deleted() {
    let Inbox { checkpoints, database, .. } = Inbox::new().await;
    checkpoints.save("e", "a:b", "ours").await.unwrap();
    let later = bson::DateTime::now().saturating_add_duration(HOUR);
    let go = doc! {
        "_id": "e:a:b", "event_name": "e", "consumer_id": "a:b",
        "checkpoint": "go", "updated_at": later,
    };
    database.collection("checkpoints").insert_one(go).await.unwrap();

    assert_eq!(checkpoints.load("e", "a:b").await.unwrap(), Some("go".into()));
    let [only] = checkpoints.list(None).await.unwrap().try_into().unwrap();
    assert_eq!(only.value, "go");
    checkpoints.delete("e", "a:b").await.unwrap();
    assert_eq!(checkpoints.list(None).await.unwrap(), []);
}

#[tokio::test]
async fn a_checkpoint_of_a_later_release_is_refused_and_left_as_it_is() {
    let inbox = Inbox::new().await;
    let (checkpoints, stored) = (&inbox.checkpoints, inbox.database.collection("checkpoints"));
    let newer = doc! { "_id": "orders:c", "event_name": "orders", "consumer_id": "c", "format": 2 };
    stored.insert_one(newer.clone()).await.unwrap();
    let id = inbox.append("a").await;
    let store = inbox.store.clone().checkpoint("checkpoints", "c");
    for outcome in [
        checkpoints.load("orders", "c").await.map(drop),
        checkpoints.list(None).await.map(drop),
        checkpoints.save("orders", "c", "1").await,
        store.complete(&inbox.claim().await, async |_| Ok(())).await,
    ] {
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::NewerFormat);
    }
    assert_eq!(stored.find_one(doc! {}).await.unwrap(), Some(newer));
    assert_eq!(inbox.status(id).await, "inflight");
}
