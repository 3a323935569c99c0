//! Which commits `replay` finds, and what it says when it finds none.

use std::time::{Duration, SystemTime};

use bson::oid::ObjectId;
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, Decimal128, Regex, Timestamp, Uuid, bson, cstr};
use dispatcher_testkit::Commit;

use crate::program::{run, shared_feed};

#[tokio::test]
async fn every_kind_of_id_finds_its_stream_alone_as_the_header_shows_it() {
    let (feed, rabbit) = shared_feed().await;
    let ids: Vec<Bson> = vec![
        Uuid::parse_str("11111111-2222-4333-8444-555555555555").unwrap().into(),
        ObjectId::parse_str("65f000000000000000000001").unwrap().into(),
        Binary { subtype: BinarySubtype::UuidOld, bytes: vec![7; 16] }.into(),
        Binary { subtype: BinarySubtype::Generic, bytes: vec![1, 2] }.into(),
        "0.1".parse::<Decimal128>().unwrap().into(),
        DateTime::from_millis(1_700_000_000_123).into(),
        Timestamp { time: 5, increment: 6 }.into(),
        Regex { pattern: cstr!(".").into(), options: cstr!("").into() }.into(),
        (-9_007_199_254_740_993_i64).into(),
        1.5.into(),
        true.into(),
        "text".into(),
        bson!(["text", 3]),
        bson!({ "tenant": "a", "number": 1 }),
    ];
    let commits = (0..).zip(&ids).map(|(n, id)| Commit::new(id.clone(), n));
    let commits = commits.chain([Commit::new("", 99).without("streamId")]);
    feed.commits.insert_many(commits.map(Commit::build)).await.unwrap();
    run(&feed, &["replay"]).await.assert(0, &[]);
    let amqp = rabbit.client().await;
    let mut messages = amqp.drain(&feed.queue).await;
    messages.retain(|message| message.headers().get("streamId").is_some());
    assert_eq!(messages.len(), ids.len());

    for message in messages {
        let header = &message.headers()["streamId"];
        let shown = header.as_str().map_or_else(|| header.to_string(), str::to_owned);
        let ran = run(&feed, &["replay", &format!("--stream={shown}")]).await;
        assert_eq!(ran.stdout, "Published 1 message.\n", "{shown}: {}", ran.stderr);
        assert_eq!(amqp.drain(&feed.queue).await[0].id(), message.id());
    }
    for argument in [r#"--stream={"$ne":1}"#, "--stream=null", "--stream=3"] {
        run(&feed, &["replay", argument]).await.assert(1, &["has no stream"]);
    }
}

#[tokio::test]
async fn a_replay_that_matches_nothing_fails_with_the_cause() {
    let (mut feed, rabbit) = shared_feed().await;
    run(&feed, &["replay"]).await.assert(1, &["holds no commits"]);
    let day = |n: i32| SystemTime::UNIX_EPOCH + Duration::from_secs(86_400 * (n as u64 + 1));
    let commit = |n| Commit::new("order-1", n).at(day(n)).set("events", bson!([])).build();
    feed.commits.insert_many((0..2).map(commit)).await.unwrap();
    let stored = "its first commit is from 1970-01-02T00:00:00Z, and its last from \
                  1970-01-03T00:00:00Z";
    let since = "--since=1971-01-01T00:00:00Z";

    for (args, texts) in [
        (&["replay", "--stream=Order-1"][..], ["has no stream \"Order-1\"", "such as \"order-1\""]),
        (&["replay", since], ["has no commit from 1971-01-01T00:00:00Z", stored]),
        (
            &["replay", "--until=1970-01-01T12:00:00Z"],
            ["has no commit until 1970-01-01T12", stored],
        ),
        (&["replay", since, "--stream=order-1"], ["the stream \"order-1\" has no commit", stored]),
    ] {
        run(&feed, args).await.assert(1, &texts);
    }
    feed.set("feed.exchange_type", "headers");
    run(feed.set("feed.publish", "events"), &["replay"]).await.assert(1, &["has any events"]);
    assert_eq!(rabbit.client().await.count(&feed.queue).await, 0);
}
