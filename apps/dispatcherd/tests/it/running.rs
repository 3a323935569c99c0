//! One feed's life: start, signals, exit status, and each kind of content.

use bson::doc;
use dispatcher_testkit::{
    Commit, Feed, Ledger, Mongo, MongoOptions, Process, Rabbit, Signal, eventually, unique,
};
use serde_json::json;

use crate::program::{DISPATCHERD, dispatcherd, run, shared_feed};

#[tokio::test]
async fn the_node_tools_variables_alone_run_a_feed_until_either_signal() {
    for (mode, signal) in [("changeStream", Signal::SIGTERM), ("oplog", Signal::SIGINT)] {
        let (feed, rabbit) = shared_feed().await;
        let daemon = Process::spawn(dispatcherd(&[]).envs([
            ("MONGODB_URI", &*Mongo::shared().await.uri()),
            ("RABBITMQ_URI", &rabbit.uri()),
            ("DATABASE", feed.database.name()),
            ("COLLECTION", feed.commits.name()),
            ("EXCHANGE", &feed.exchange),
            ("WATCH_MODE", mode),
            ("TENANT", "007"),
            ("RESUME_COLLECTION", "state"),
            ("CHECKPOINT_KEY", "mine"),
            ("DEBUG", "tapeworm-dispatcher:*"),
        ]));
        daemon.wait_for_output("started at").await;
        let (ledger, consumer) = (Ledger::new(3), rabbit.consume(&feed.queue));
        ledger.write(&feed.commits, 10).await;
        ledger.assert_delivered(&consumer).await;
        assert_eq!(consumer.received()[0].headers()["tenant"], "007");

        daemon.signal(signal);

        assert_eq!(daemon.wait().await.code(), Some(0));
        assert!(!daemon.output().contains("DEBUG") && daemon.stdout().is_empty());
        let state = feed.database.collection::<bson::Document>("state");
        let saved = state.find_one(doc! { "_id": "mine" }).await.unwrap().unwrap();
        let last = consumer.received().pop().unwrap().json();
        let last =
            feed.commits.find_one(doc! { "id": last["id"].as_str() }).await.unwrap().unwrap();
        let bson::Bson::Binary(token) = last.get("token").unwrap() else { panic!("no token") };
        assert_eq!(saved.get_str("lastCommitToken").unwrap(), token.to_uuid().unwrap().to_string());
    }
}

#[tokio::test]
async fn servers_that_are_away_at_the_start_are_waited_for_with_few_log_lines() {
    let (mut feed, rabbit) = shared_feed().await;
    let mongo = Mongo::shared().await;
    let (database, broker) = (mongo.proxy(), rabbit.proxy());
    feed.set("mongodb.uri", mongo.uri_via(&database)).set("rabbitmq.uri", rabbit.uri_via(&broker));
    database.refuse();
    broker.refuse();
    let daemon = feed.spawn();

    daemon.wait_until_unready("connecting: cannot").await;
    database.heal();
    eventually("five attempts on the broker", async || broker.counts().refused >= 5).await;
    let lines = daemon.stderr().matches("cannot connect to amqp").count();
    assert!((1..=3).contains(&lines), "{}", daemon.stderr());
    let ledger = Ledger::new(1);
    eventually("a checkpoint", async || daemon.stderr().contains("started at")).await;
    ledger.write(&feed.commits, 3).await;
    broker.heal();

    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
}

#[tokio::test]
async fn a_stop_while_no_server_answers_is_clean() {
    let (mut feed, _) = shared_feed().await;
    let mongo = Mongo::shared().await;
    let database = mongo.proxy();
    database.swallow();
    let daemon = feed.set("mongodb.uri", mongo.uri_via(&database)).spawn();
    eventually("a first attempt", async || database.counts().swallowed > 0).await;

    assert_eq!(daemon.terminate().await.code(), Some(0));
}

#[tokio::test]
async fn a_standalone_mongod_is_named_with_its_fix() {
    let mongo = Mongo::start(MongoOptions::new().standalone()).await;
    let feed = Feed::create(DISPATCHERD, &mongo, Rabbit::shared().await).await;
    for args in [&[][..], &["--watch-mode=oplog"], &["check"], &["status"], &["replay"]] {
        run(&feed, args).await.assert(1, &["standalone", "--replSet", "rs.initiate()"]);
    }
}

#[tokio::test]
async fn a_port_in_use_is_a_failure_that_names_the_key() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let (feed, _) = shared_feed().await;
    run(&feed, &["--http-listen", &address]).await.assert(1, &[&address, "http.listen"]);
}

#[tokio::test]
async fn a_feed_of_events_declares_a_topic_and_routes_by_type() {
    let (mut feed, rabbit) = shared_feed().await;
    let (exchange, amqp) = (unique("events"), rabbit.client().await);
    feed.set("feed.exchange", &*exchange).set("feed.publish", "events");
    let _daemon = feed.set("feed.envelope", "cloudevents").start().await;
    // Declaring it with any other type would fail.
    let queue = amqp.tap(&exchange, "topic").await;

    let commit = Commit::new("s", 0).set("id", "c1").event_type("order.paid");
    feed.commits.insert_one(commit.build()).await.unwrap();

    let event = amqp.next(&queue).await;
    assert_eq!((event.id(), &*event.routing_key), ("c1:0", "order.paid"));
    assert_eq!(event.json()["specversion"], "1.0");
}

#[tokio::test]
async fn the_routing_key_and_the_json_style_shape_the_message() {
    let (mut feed, rabbit) = shared_feed().await;
    feed.set("feed.routing_key", "{tenant}.{aggregateType}.{streamId}").set("feed.tenant", "acme");
    let _daemon =
        feed.set("feed.json", "extended").set("feed.exchange_type", "headers").start().await;

    feed.commits.insert_one(Commit::new(42, 0).build()).await.unwrap();

    let message = rabbit.client().await.next(&feed.queue).await;
    assert_eq!(message.routing_key, "acme.order.42");
    assert!(message.json()["_id"]["$oid"].is_string(), "{}", message.text());
}

#[tokio::test]
async fn a_feed_of_a_whole_database_leaves_out_every_checkpoint() {
    let (mut feed, rabbit) = shared_feed().await;
    let (other, amqp) = (unique("other"), rabbit.client().await);
    feed.set("feeds.all.publish", "changes").set("feeds.all.collection", "*");
    feed.set("feeds.all.exchange_type", "headers").set("feeds.all.start", "now");
    feed.set("feeds.commits.resume_collection", "state").set("feeds.commits.exchange", other);
    let _daemon = feed.start().await;
    let orders = feed.database.collection("orders");

    orders.insert_one(doc! { "_id": 1 }).await.unwrap();
    orders.delete_one(doc! { "_id": 1 }).await.unwrap();

    for op in ["insert", "delete"] {
        let change = amqp.next(&feed.queue).await.json();
        assert_eq!(json!([change["op"], change["collection"]]), json!([op, "orders"]));
    }
}

#[cfg(all(feature = "stdout", feature = "store-file"))]
#[tokio::test]
async fn json_lines_and_a_checkpoint_file_stand_in_for_the_broker_and_the_document() {
    let (mut feed, _) = shared_feed().await;
    let folder = dispatcher_testkit::Scratch::new("checkpoint");
    feed.set("feed.publisher", "stdout").set("rabbitmq.uri", "");
    feed.set("feed.checkpoint_file", folder.path().join("feed.json").to_str());
    let (ledger, mut ids) = (Ledger::new(2), Vec::new());

    for _ in 0..2 {
        let daemon = feed.start().await;
        ledger.write(&feed.commits, 3).await;
        let lines = async || ids.len() + daemon.stdout().lines().count() >= ledger.written();
        eventually("every line", lines).await;
        run(&feed, &["checkpoint", "reset", "--to", "now"]).await.assert(1, &["in use"]);
        assert!(daemon.terminate().await.success());
        let id = |line: &str| {
            line.parse::<serde_json::Value>().unwrap()["id"].as_str().unwrap().to_owned()
        };
        ids.extend(daemon.stdout().lines().map(id));
        ledger.write(&feed.commits, 2).await;
    }

    let audit = ledger.audit(&ids);
    assert_eq!((ids.len(), audit.lost.len(), audit.duplicated), (8, 2, 0));
    assert_eq!(feed.checkpoints().count_documents(doc! {}).await.unwrap(), 0);
    run(&feed, &["check"]).await.assert(0, &["resumes at"]);
    let replayed = run(&feed, &["replay"]).await;
    assert_eq!(replayed.assert(0, &["Published 10"]).stdout.lines().count(), 10);
}
