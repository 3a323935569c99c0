//! `format-1.json` is frozen: every later release must open it.

use std::collections::BTreeSet;

use bson::{Document, doc};
use dispatcher_inbox::Outcome;
use dispatcher_testkit::eventually;
use futures_util::TryStreamExt;

use crate::fixture::{EVENT, HOUR, Inbox, text};

const COLLECTIONS: [&str; 3] = ["messages", "checkpoints", "receipts"];

pub(crate) fn fixture(collection: &str) -> Vec<Document> {
    let all: Document = serde_json::from_str(include_str!("format-1.json")).unwrap();
    all.get_array(collection).unwrap().iter().map(|it| it.as_document().unwrap().clone()).collect()
}

#[tokio::test]
async fn documents_of_format_1_are_understood() {
    let inbox = Inbox::new().await;
    for name in COLLECTIONS {
        inbox.database.collection(name).insert_many(fixture(name)).await.unwrap();
    }
    assert!(inbox.store.append_unique(EVENT, "k", b"").await.unwrap().duplicate);
    let mut claims = Vec::new();
    eventually("every message that is due", async || {
        claims.extend(inbox.store.fetch_batch(EVENT, 9).await.unwrap());
        claims.len() >= 4
    })
    .await;
    claims.sort_by_key(|claim| claim.id());
    let fetched: Vec<_> = claims.iter().map(|it| (text(it), it.message().retry_count)).collect();
    assert_eq!(fetched, [("a", 0), ("b", 1), ("c", 1), ("", 4)]);
    assert_eq!(inbox.store.list_dead(EVENT, None, 9).await.unwrap()[0].data, b"e");
    assert_eq!(inbox.store.purge(HOUR).await.unwrap(), 1);

    for (consumer, value) in [("mail", "6b2ddc970000000000000004"), ("host:80", "page 2")] {
        assert_eq!(inbox.checkpoints.load(EVENT, consumer).await.unwrap().unwrap(), value);
    }
    let outcome = inbox.receipts.once("totals", "c1", async |_| Ok(())).await;
    assert_eq!(outcome.unwrap(), Outcome::Duplicate);
}

#[tokio::test]
async fn what_is_written_today_has_the_fields_and_types_of_format_1() {
    let inbox = Inbox::new().await;
    let store = inbox.store.clone().checkpoint("checkpoints", "mail");
    for _ in 0..4 {
        inbox.append("").await;
    }
    let mut claims = store.fetch_batch(EVENT, 4).await.unwrap();
    store.extend(&mut claims[3]).await.unwrap();
    inbox.receipts.clone().ttl(HOUR).once("mail", "c1", async |_| Ok(())).await.unwrap();
    store.nack_after(&claims[0], HOUR).await.unwrap();
    store.complete(&claims[1], async |_| Ok(())).await.unwrap();
    store.clone().max_attempts(1).nack(&claims[2]).await.unwrap();
    store.append_unique(EVENT, "k", b"").await.unwrap();
    inbox.receipts.once("totals", "c1", async |_| Ok(())).await.unwrap();

    let shapes = |documents: Vec<Document>| -> BTreeSet<BTreeSet<String>> {
        let field = |(key, value): (String, bson::Bson)| match value {
            bson::Bson::Int32(_) | bson::Bson::Int64(_) => format!("{key}: integer"),
            _ => format!("{key}: {:?}", value.element_type()),
        };
        let ours = documents.into_iter().filter(|it| it.contains_key("format"));
        ours.map(|document| document.into_iter().map(field).collect()).collect()
    };
    for name in COLLECTIONS {
        let written = inbox.database.collection(name).find(doc! { "format": 1 }).await.unwrap();
        assert_eq!(shapes(written.try_collect().await.unwrap()), shapes(fixture(name)));
    }
}
