//! Requests that wait together are stored together.

use std::collections::HashMap;

use bson::doc;
use dispatcher_testkit::{Mongo, MongoOptions, QuerySite, Rabbit, Signal};
use serde_json::{Value, json};

use crate::peer::Peer;
use crate::{registry, site, site_on};

/// The profiler lists each statement of a write command, so it cannot count the commands.
async fn write_commands(mongo: &Mongo) -> i64 {
    let status = mongo.admin(doc! { "serverStatus": 1 }).await;
    let commands = status.get_document("metrics").unwrap().get_document("commands").unwrap();
    let total = |name| commands.get_document(name).unwrap().get_i64("total").unwrap();
    ["insert", "update", "delete", "findAndModify"].map(total).iter().sum()
}

async fn listener(site: &QuerySite, names: &[String]) -> Peer {
    let peer = Peer::new(site, &names[0]).await;
    for name in names {
        peer.amqp.bind(&peer.queue, &site.name("cq.client.callback.ex"), name).await;
    }
    peer
}

#[tokio::test]
async fn hundreds_of_registrations_removals_and_expiries_take_few_writes() {
    let mongo = Mongo::start(MongoOptions::new()).await;
    let site = site_on(&mongo, Rabbit::shared().await).await;
    let daemon = site.start().await;
    let names = Vec::from_iter((0..400).map(|n| format!("q{n}")));
    let peer = listener(&site, &names).await;
    let replies = Rabbit::shared().await.consume(&peer.queue);
    let stored = async || registry(&site, "cqcoll").count_documents(doc! {}).await.unwrap();
    let send_together = async |verb: &str, bodies: Vec<String>| {
        let (writes, expected) = (write_commands(&mongo).await, replies.count() + bodies.len());
        daemon.signal(Signal::SIGSTOP);
        for body in bodies {
            peer.send(verb, body).await;
        }
        daemon.signal(Signal::SIGCONT);
        replies.wait_for(expected).await;
        let writes = write_commands(&mongo).await - writes;
        assert!(writes < 50, "{writes} writes to {verb}");
    };

    let request = |name| peer.request(json!({ "name": name, "query": { "n": name }, "ttl": "1h" }));
    send_together("register", names.iter().map(request).collect()).await;
    assert!(replies.received().iter().all(|reply| reply.json()["kind"] == "results"));
    assert_eq!(stored().await, 400);

    let removals = names[..200].iter().map(|name| json!({ "name": name }).to_string());
    send_together("remove", removals.collect()).await;
    assert_eq!(stored().await, 200);

    assert!(daemon.terminate().await.success());
    let expire = doc! { "$set": { "expiresAt": bson::DateTime::now() } };
    registry(&site, "cqcoll").update_many(doc! {}, expire).await.unwrap();
    let before = write_commands(&mongo).await;
    let daemon = site.start().await;
    let all = replies.wait_for(800).await;
    assert!(all[600..].iter().all(|reply| reply.json()["reason"] == "expired"));
    let writes = write_commands(&mongo).await - before;
    assert!(writes < 50, "{writes} writes to expire");
    assert_eq!((stored().await, daemon.metric("queries").await), (0, 0.0));
}

#[tokio::test]
async fn each_request_of_a_batch_sees_the_effects_of_those_before_it() {
    let mut site = site().await;
    let daemon = site.set("limits.max_queries", 4).start().await;
    site.collection("orders").insert_many([doc! { "_id": 1 }, doc! { "_id": 2 }]).await.unwrap();
    let key = "a-reply-key-that-is-long-enough-for-one";
    let names = ["again", "clash", "gone", key, "fourth", "fifth", "last"].map(String::from);
    let peer = listener(&site, &names).await;
    let only = |name: &str, id: i32| json!({ "name": name, "query": { "_id": id } });
    let private = |id: i32| json!({ "name": "private", "reply_key": key, "query": { "_id": id } });
    let remove = |name: &str| ("remove", json!({ "name": name }).to_string());
    let register = |fields: Value| ("register", peer.request(fields));

    daemon.signal(Signal::SIGSTOP);
    for (verb, body) in [
        register(only("again", 1)),
        remove("again"),
        register(only("again", 2)),
        register(only("clash", 1)),
        register(only("clash", 2)),
        register(private(1)),
        register(private(2)),
        register(only("gone", 1)),
        register(only("fifth", 1)),
        remove("gone"),
        register(only("fourth", 1)),
    ] {
        peer.send(verb, body).await;
    }
    daemon.signal(Signal::SIGCONT);

    let mut replies: HashMap<String, Vec<Value>> = HashMap::new();
    let has = |replies: &HashMap<String, Vec<Value>>, name: &str, id: i32| {
        let last = replies.get(name).and_then(|replies| replies.last());
        last.is_some_and(|reply| reply["documents"] == json!([{ "_id": id }]))
    };
    while !(has(&replies, "again", 2) && has(&replies, "private", 2) && has(&replies, "fourth", 1))
    {
        let reply = peer.next().await;
        replies.entry(reply["name"].as_str().unwrap().into()).or_default().push(reply);
    }
    assert_eq!(replies["again"].iter().rev().nth(1).unwrap()["kind"], "removed");
    assert_eq!(replies["clash"].last().unwrap()["code"], "name_conflict");
    assert_eq!(replies["gone"].last().unwrap()["reason"], "requested");
    assert_eq!(replies["fifth"][0]["code"], "too_many_queries");

    // The registry has the same outcome as the memory.
    assert!(daemon.terminate().await.success());
    peer.amqp.drain(&peer.queue).await;
    let _daemon = site.start().await;
    let mut restored = json!({});
    for _ in 0..4 {
        let reply = peer.next().await;
        let content =
            if reply["kind"] == "error" { &reply["code"] } else { &reply["documents"][0]["_id"] };
        restored[reply["name"].as_str().unwrap()] = content.clone();
    }
    assert_eq!(
        restored,
        json!({ "again": 2, "clash": "name_conflict", "private": 2, "fourth": 1 })
    );
}
