//! Consumers get the messages that the Node tool would have sent.

use std::time::{SystemTime, UNIX_EPOCH};

use bson::{RawArrayBuf, RawDocumentBuf, doc, rawdoc};
use dispatcher_testkit::{Feed, Ledger, tapeworm};
use serde_json::{Value, json};

use super::{Mode, stop};

in_both_modes!(
    commits_of_the_real_tapeworm_arrive_as_node_reads_them,
    every_bson_type_arrives_as_node_writes_it,
    recorded_tapeworm_commits_arrive_byte_for_byte,
    only_inserts_into_the_collection_are_published,
    an_existing_fanout_exchange_is_used_as_it_is,
);

async fn commits_of_the_real_tapeworm_arrive_as_node_reads_them(mode: Mode) {
    let node = tapeworm().await;
    let (mut feed, rabbit) = mode.shared_feed().await;
    feed.set("feed.tenant", "007");
    // tapeworm creates the collection itself, under the running daemon.
    feed.commits.drop().await.unwrap();
    let consumer = rabbit.consume(&feed.queue);
    let _daemon = feed.start().await;
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let started = now();

    let uri = dispatcher_testkit::Mongo::shared().await.uri();
    let written = node.run(include_str!("tapeworm.js"), &[&uri, feed.database.name()]).await;

    let received = consumer.wait_for(4).await;
    let bodies: Vec<&str> = received.iter().map(|delivery| delivery.text()).collect();
    assert_eq!(bodies, written.lines().collect::<Vec<_>>());
    assert_eq!(received[3].json()["events"][0]["type"], "$stream.deleted.event");
    let streams = [json!("order-1"), json!("order-1"), json!(42), json!("order-1")];
    let aggregates = ["order", "order", "ping", "$stream"];
    for ((delivery, stream), aggregate) in received.iter().zip(streams).zip(aggregates) {
        let headers = json!({
            "collection": "tw_master_commits",
            "partitionId": "master",
            "streamId": stream,
            "tenant": "007",
            "aggregateType": aggregate,
        });
        assert_eq!(delivery.headers(), headers);
        assert_eq!(delivery.json()["id"], delivery.id());
        assert_eq!(delivery.routing_key, "");
        let properties = &delivery.properties;
        assert_eq!(properties.content_type().unwrap(), "application/json");
        assert_eq!(properties.delivery_mode(), Some(2));
        assert!((started..=now()).contains(&properties.timestamp().unwrap()));
    }
}

async fn every_bson_type_arrives_as_node_writes_it(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    // These documents have none of the fields that tapeworm's unique indexes want.
    feed.commits.drop_indexes().await.unwrap();
    let consumer = rabbit.consume(&feed.queue);
    let _daemon = feed.start().await;
    let rows = rows(include_str!("../../../../../crates/core/tests/data/node-json.jsonl"));

    for (name, bson, _) in &rows {
        let id = rawdoc! { "_id": name.as_str() }.into_bytes();
        let fields = [&id[4..id.len() - 1], &bson[4..]].concat();
        insert_raw(&feed, [&(fields.len() as i32 + 4).to_le_bytes(), &fields[..]].concat()).await;
    }

    let received = consumer.wait_for(rows.len()).await;
    for ((name, _, json), delivery) in rows.iter().zip(received) {
        let comma = if json == "{}" { "" } else { "," };
        assert_eq!(delivery.text(), format!(r#"{{"_id":"{name}"{comma}{}"#, &json[1..]));
        assert_eq!(delivery.id(), name);
        let mut headers = delivery.headers();
        headers.as_object_mut().unwrap().remove("exactValues");
        assert_eq!(headers, json!({ "collection": "tw_master_commits" }));
    }
}

async fn recorded_tapeworm_commits_arrive_byte_for_byte(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let consumer = rabbit.consume(&feed.queue);
    let _daemon = feed.start().await;
    let rows = rows(include_str!("../../../../../crates/core/tests/data/tapeworm-commits.jsonl"));

    for (name, bson, _) in &rows {
        if name == "stream deleted" {
            feed.commits.delete_many(doc! { "streamId": "order-123" }).await.unwrap();
        }
        insert_raw(&feed, bson.clone()).await;
    }

    let received = consumer.wait_for(rows.len()).await;
    for ((_, _, json), delivery) in rows.iter().zip(received) {
        assert_eq!(delivery.text(), json);
        assert_eq!(delivery.json()["id"], delivery.id());
    }
}

async fn only_inserts_into_the_collection_are_published(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let (ledger, consumer) = (Ledger::new(5), rabbit.consume(&feed.queue));
    let _daemon = feed.start().await;
    ledger.write(&feed.commits, 3).await;

    let mark = doc! { "$set": { "isDispatched": true } };
    assert_eq!(feed.commits.update_many(doc! {}, mark).await.unwrap().modified_count, 3);
    feed.commits.replace_one(doc! {}, ledger.draft().without("_id").build()).await.unwrap();
    assert_eq!(feed.commits.delete_many(doc! {}).await.unwrap().deleted_count, 3);
    let neighbour = feed.database.collection("tw_master_commits_old");
    neighbour.insert_one(ledger.draft().build()).await.unwrap();
    ledger.write(&feed.commits, 1).await;

    assert_eq!(ledger.assert_delivered(&consumer).await.duplicated, 0);
}

async fn an_existing_fanout_exchange_is_used_as_it_is(mode: Mode) {
    let (feed, rabbit) = mode.shared_feed().await;
    let amqp = rabbit.client().await;
    amqp.delete_exchange(&feed.exchange).await;
    let consumer = rabbit.consume(&amqp.tap(&feed.exchange, "fanout").await);
    let (ledger, daemon) = (Ledger::new(5), feed.start().await);

    ledger.write(&feed.commits, 10).await;

    assert_eq!(ledger.assert_delivered(&consumer).await.duplicated, 0);
    stop(&daemon).await;
}

/// The name, the BSON and the JSON of each line.
fn rows(lines: &str) -> Vec<(String, Vec<u8>, String)> {
    let row = |line| {
        let row: Value = serde_json::from_str(line).unwrap();
        let text = |field: &str| row[field].as_str().unwrap().to_owned();
        (text("name"), hex::decode(text("bson")).unwrap(), text("json"))
    };
    let rows: Vec<_> = lines.lines().map(row).collect();
    assert!(!rows.is_empty());
    rows
}

/// Stores these very bytes. The driver's own insert would refuse invalid UTF-8.
async fn insert_raw(feed: &Feed, bytes: Vec<u8>) {
    let mut documents = RawArrayBuf::new();
    documents.push(RawDocumentBuf::from_bytes(bytes).unwrap());
    let insert = rawdoc! { "insert": feed.commits.name(), "documents": documents };
    let reply = feed.database.run_raw_command(insert).await.unwrap();
    assert_eq!(reply.get_i32("n").ok(), Some(1), "{reply}");
}

#[tokio::test]
async fn values_that_the_body_cannot_hold_travel_in_a_header() {
    let (feed, rabbit) = Mode::ChangeStream.shared_feed().await;
    let (daemon, amqp) = (feed.start().await, rabbit.client().await);
    let pattern =
        bson::Regex { pattern: bson::cstr!("^SKU-").into(), options: bson::cstr!("i").into() };
    let payload = doc! {
        "limits": [f64::INFINITY, f64::NEG_INFINITY, f64::NAN], "never": bson::DateTime::MAX,
        "sku": pattern, "top": bson::Bson::MaxKey, "large": 9_007_199_254_740_993_i64,
    };
    let many = doc! { "samples": vec![f64::NAN; 500] };
    let commit = |(n, payload)| dispatcher_testkit::Commit::new("s", n).payload(payload).build();
    feed.commits.insert_many([(0, payload), (1, many)].map(commit)).await.unwrap();
    let next = async || {
        let message = amqp.next(&feed.queue).await;
        (message.json(), message.headers()["exactValues"].as_str().unwrap().to_owned())
    };

    let (body, header) = next().await;
    let expected = json!({
        "/events/0/payload/limits/0": { "$numberDouble": "Infinity" },
        "/events/0/payload/limits/1": { "$numberDouble": "-Infinity" },
        "/events/0/payload/limits/2": { "$numberDouble": "NaN" },
        "/events/0/payload/never": { "$date": { "$numberLong": "9223372036854775807" } },
        "/events/0/payload/sku": { "$regularExpression": { "pattern": "^SKU-", "options": "i" } },
        "/events/0/payload/top": { "$maxKey": 1 },
    });
    assert_eq!(header.parse::<Value>().unwrap(), expected);
    let as_node_has_it = json!({
        "limits": [null, null, null], "never": null, "sku": {}, "top": {},
        "large": { "low": 1, "high": 2_097_152, "unsigned": false },
    });
    assert_eq!(body["events"][0]["payload"], as_node_has_it);

    let (_, header) = next().await;
    let summary: Value = header.parse().unwrap();
    assert!(header.len() <= 1024, "{header}");
    assert_eq!(
        json!([summary["count"], summary["paths"][0]]),
        json!([500, "/events/0/payload/samples/0"])
    );
    daemon.wait_for_output(r#"json = \"extended\""#).await;
}
