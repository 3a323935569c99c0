use bson::doc;
use dispatcher_testkit::{Mongo, Rabbit, RabbitOptions, node, unique};
use serde_json::{Value, json};

use crate::peer::Peer;
use crate::{site, site_on};

#[tokio::test]
async fn each_refusal_has_its_code_and_leaves_the_registered_query_alone() {
    let mut site = site().await;
    let (own, registry) = (format!("{}.*", site.database.name()), site.name("cqdb"));
    site.set("queries.allow", json!([own, format!("{registry}.*"), "admin.*,local.*,config.*"]));
    let daemon = site.set("limits.max_queries", 1).start().await;
    let view = doc! { "create": "view", "viewOn": "orders", "pipeline": [] };
    let series = doc! { "create": "series", "timeseries": { "timeField": "at" } };
    for create in [view, series] {
        site.database.run_command(create).await.unwrap();
    }
    let peer = Peer::private(&site, "q").await;
    peer.register(json!({})).await;

    let buried = |inner: Value| json!({ "query": { "$or": [{}, { "$and": [inner] }] } });
    let (namespace, operator) = ("namespace_not_allowed", "operator_not_allowed");
    let cases = [
        (json!({ "database": "payroll" }), namespace),
        (json!({ "database": registry, "collection": "cqcoll" }), namespace),
        (json!({ "database": registry, "collection": "cqstate" }), namespace),
        (json!({ "database": "admin" }), namespace),
        (json!({ "database": "local", "collection": "oplog.rs" }), namespace),
        (json!({ "database": "config" }), namespace),
        (json!({ "collection": "system.views" }), namespace),
        (buried(json!({ "$where": "true" })), operator),
        (buried(json!({ "$expr": { "$function": {} } })), operator),
        (json!({ "projection": { "a": { "$accumulator": {} } } }), operator),
        (buried(json!({ "$expr": { "$lt": ["$at", "$$NOW"] } })), operator),
        (buried(json!({ "$expr": { "$rand": {} } })), operator),
        (buried(json!({ "$sampleRate": 0.5 })), operator),
        (json!({ "collection": "view" }), "not_a_collection"),
        (json!({ "collection": "series" }), "not_a_collection"),
        (json!({ "mode": "diff", "projection": { "_id": 0 } }), "invalid_request"),
        (json!({ "query": { "a": "x".repeat(1 << 20) } }), "request_too_large"),
    ];
    for (fields, code) in &cases {
        let reply = peer.register(fields.clone()).await;
        assert_eq!(
            [&reply["kind"], &reply["name"], &reply["code"]],
            ["error", "q", code],
            "{reply}"
        );
    }
    let deep = format!("{}{}", "[".repeat(10_000), "]".repeat(10_000));
    let request = peer.request(json!({ "query": { "a": "DEEP" } })).replace("\"DEEP\"", &deep);
    peer.send("register", request).await;
    assert_eq!(peer.next().await["code"], "request_too_deep");
    let second = Peer::new(&site, "second").await;
    assert_eq!(second.register(json!({})).await["code"], "too_many_queries");

    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    assert_eq!(peer.next().await["documents"], json!([{ "_id": 1 }]));
    assert_eq!(daemon.metric("refusals_total").await as usize, cases.len() + 2);
    assert_eq!(peer.register(json!({ "limit": 1 })).await["kind"], "results");
}

#[tokio::test]
async fn a_request_with_no_usable_name_is_answered_at_reply_to() {
    let site = site().await;
    let _daemon = site.start().await;
    let mut peer = Peer::new(&site, "q").await;
    peer.send("register", "nobody hears of this").await;
    peer.properties.with_reply_to(&unique("missing"));
    peer.send("register", "nor of this").await;
    peer.properties.with_reply_to(&peer.queue.clone()).with_correlation_id("request-7");

    let (long, deep) = (json!({ "name": "n".repeat(256) }).to_string(), "[".repeat(10_000));
    let bodies: [&[u8]; 7] = [
        b"not JSON",
        b"",
        b"\xff\xfe",
        b"{\"name\":\"q\"",
        b"{}",
        long.as_bytes(),
        deep.as_bytes(),
    ];
    for verb in ["register", "remove"] {
        for body in bodies {
            peer.send(verb, body).await;
            let delivery = peer.amqp.next(&peer.queue).await;
            assert_eq!(delivery.properties.correlation_id().unwrap(), "request-7");
            let reply = delivery.json();
            assert_eq!((&reply["name"], &reply["code"]), (&Value::Null, &json!("invalid_request")));
        }
    }

    let by_name = peer.register(json!({ "limit": -1 })).await;
    let others = [peer.next().await, peer.next().await];
    assert!(others.contains(&by_name) && others.iter().any(|reply| reply["reason"] == "refused"));
    assert_eq!(peer.register(json!({})).await["kind"], "results");
}

#[tokio::test]
async fn a_request_whose_properties_are_not_utf_8_is_answered_and_disturbs_no_query() {
    let site = site().await;
    let daemon = site.start().await;
    let (bystander, peer) = (Peer::new(&site, "bystander").await, Peer::new(&site, "q").await);
    bystander.register(json!({})).await;
    let script = r#"
        require("amqplib").connect(process.argv[1]).then(async (connection) => {
          const channel = await connection.createConfirmChannel();
          const write = connection.connection.stream.write.bind(connection.connection.stream);
          connection.connection.stream.write = (bytes, ...rest) => {
            const at = bytes.indexOf("LATIN1");
            if (at >= 0) bytes[at] = 0xe9;
            return write(bytes, ...rest);
          };
          channel.publish(process.argv[2], "", Buffer.from(process.argv[3]), { headers: { a: "LATIN1" } });
          await channel.waitForConfirms();
          await connection.close();
        });"#;
    let (uri, exchange) = (Rabbit::shared().await.uri(), site.name("cq.client.register.ex"));
    let node = node(&["amqplib@0.10.9"]).await;
    for (fields, kind) in [(json!({}), "results"), (json!({ "limit": -1 }), "error")] {
        node.run(script, &[&uri, &exchange, &peer.request(fields)]).await;
        assert_eq!(peer.next().await["kind"], kind);
    }

    assert!(!daemon.output().contains("cannot read requests"), "{}", daemon.output());
    bystander.assert_silent().await;
}

#[tokio::test]
async fn only_the_user_who_registered_a_query_can_replace_or_remove_it() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    rabbit.add_user("other", "secret", "/", [".*"; 3]).await;
    let site = site_on(Mongo::shared().await, &rabbit).await;
    let daemon = site.start().await;
    let mut owner = Peer::at(&rabbit.uri(), &site, "q").await;
    owner.properties.with_user_id("guest");
    owner.register(json!({})).await;
    assert!(daemon.terminate().await.success());
    let _daemon = site.start().await;
    owner.next().await;

    let mut other =
        Peer::at(&rabbit.uri().replace("guest:guest", "other:secret"), &site, "q").await;
    for _ in ["with no user_id", "with its own"] {
        assert_eq!(other.register(json!({})).await["code"], "not_owner");
        assert_eq!(other.remove().await["code"], "not_owner");
        other.properties.with_user_id("other");
    }

    for _ in 0..4 {
        assert_eq!(owner.next().await["code"], "not_owner");
    }
    assert_eq!(owner.register(json!({ "ttl": "1h" })).await["kind"], "results");
    assert_eq!(owner.remove().await["kind"], "removed");
}
