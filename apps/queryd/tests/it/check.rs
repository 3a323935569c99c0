//! `queryd check`.

use std::process::Command;

use bson::{Bson, doc};
use dispatcher_testkit::{
    Mongo, MongoOptions, Process, QuerySite, Rabbit, RabbitOptions, Scratch, Signal,
};
use serde_json::{Value, json};

use crate::peer::Peer;
use crate::{QUERYD, registry, site, site_on};

const MARKED: [&str; 5] = [
    "cq.client.register.ex",
    "cq.client.remove.ex",
    "cq.client.callback.ex",
    "cq.register.queue",
    "cq.executor.queue",
];

struct Report {
    status: Option<i32>,
    stdout: String,
    output: String,
}

impl Report {
    /// Asserts that a finding has this check and result, and these words in its detail.
    #[track_caller]
    fn has(&self, check: &str, result: &str, words: &str) -> &Self {
        let report: Value = serde_json::from_str(&self.stdout).unwrap();
        let found = report["checks"].as_array().unwrap().iter().find(|finding| {
            let detail = finding["detail"].as_str().unwrap();
            finding["check"] == check && finding["result"] == result && detail.contains(words)
        });
        let found =
            found.unwrap_or_else(|| panic!("no {result} {check} {words:?}: {}", self.output));
        // A refusal of the config says in its detail what is expected.
        let needs_fix = matches!(result, "warn" | "fail") && check != "config";
        assert!(!needs_fix || found["fix"].is_string(), "{found}");
        assert_eq!(report["passed"], self.status == Some(0));
        self
    }

    #[track_caller]
    fn exits(&self, status: i32) -> &Self {
        assert_eq!(self.status, Some(status), "{}", self.output);
        self
    }
}

async fn run(site: &QuerySite, flags: &[&str]) -> Report {
    let (folder, mut command) = (Scratch::new("check"), Command::new(QUERYD));
    command.env_clear().arg("check").args(flags);
    let process =
        Process::spawn(command.arg("--config").arg(folder.write("queryd.toml", site.config())));
    let (status, output) = (process.wait().await.code(), process.output());
    assert!(!output.contains("hunter2") && !output.contains("guest:guest"), "{output}");
    Report { status, stdout: process.stdout(), output }
}

async fn check(site: &QuerySite) -> Report {
    run(site, &["--json"]).await
}

#[tokio::test]
async fn a_new_installation_passes_and_nothing_is_created() {
    let mut site = site().await;
    site.collection("orders").insert_one(doc! {}).await.unwrap();
    let report = check(&site).await;
    report.exits(0).has("allow", "ok", "matches 1 collection").has("feed", "ok", "change stream");
    report.has("installation", "ok", "is new").has("queues", "skip", "not tested");
    assert_eq!(report.stdout.matches("not tested").count(), 1, "{}", report.stdout);
    let table = run(site.set("queries.feed", "external"), &[]).await;
    assert!(
        table.exits(0).stdout.starts_with("OK ") && !table.stdout.contains("WARN"),
        "{}",
        table.output
    );

    let database = site.database.client().database(&site.name("cqdb"));
    assert_eq!(database.list_collection_names().await.unwrap(), [""; 0]);
    let amqp = Rabbit::shared().await.client().await;
    for name in MARKED.into_iter().chain(["log.publisher.ex"]).map(|name| site.name(name)) {
        assert!(!amqp.exchange_exists(&name).await && !amqp.queue_exists(&name).await, "{name}");
        assert!(!amqp.exchange_exists(&format!("{name}.owner")).await, "{name}");
    }
}

#[tokio::test]
async fn a_running_instance_is_not_disturbed_and_queries_that_are_not_served_are_named() {
    let site = site().await;
    let _daemon = site.start().await;
    let (private, shared) = (Peer::private(&site, "mine").await, Peer::new(&site, "ours").await);
    let first = private.register(json!({})).await;
    shared.register(json!({})).await;
    shared.register(json!({ "query": { "n": 1 } })).await;
    let report = check(&site).await;
    report.exits(0).has("installation", "ok", "belong together").has(
        "registry",
        "ok",
        "2 queries, and the instance",
    );
    report.has("queries", "warn", "stopped 1 query, such as \"ours\"");
    assert_eq!(report.stdout.matches("not tested").count(), 1, "{}", report.stdout);

    let database = site.database.name();
    site.database.run_command(doc! { "create": "view", "viewOn": "orders" }).await.unwrap();
    let mut changed = site.clone();
    changed
        .set("queries.allow", format!("{database}.view,{database}.odd*,admin.*"))
        .set("limits.max_queries", 2);
    let report = check(&changed).await;
    report.exits(0).has("queries", "warn", "not serve 1 query, such as \"mine\"").has(
        "queries",
        "warn",
        "limits.max_queries",
    );
    report
        .has("allow", "warn", "type view")
        .has("allow", "warn", "odd* matches no collection")
        .has("allow", "warn", "internal");
    let key = registry(&site, "cqcoll").distinct("_id", doc! { "_id": { "$ne": "ours" } }).await;
    assert!(!report.output.contains(key.unwrap()[0].as_str().unwrap()));

    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    let next = private.wait_for(json!([{ "_id": 1 }])).await;
    assert_eq!(next["sequence"], first["sequence"].as_i64().unwrap() + 1);
    assert_eq!(Peer::new(&site, "later").await.register(json!({})).await["kind"], "results");
}

#[tokio::test]
async fn a_foreign_or_unreadable_registry_fails_and_no_missing_marker_is_declared() {
    let site = site().await;
    assert!(site.start().await.terminate().await.success());
    let other = site.name("other");
    check(site.clone().set("registry.database", &*other)).await.exits(1).has(
        "installation",
        "fail",
        "another registry",
    );
    check(site.clone().set("topology.reply_exchange", &*other)).await.exits(1).has(
        "installation",
        "fail",
        "another installation",
    );

    let (amqp, markers) =
        (Rabbit::shared().await.client().await, MARKED.map(|name| site.name(name) + ".owner"));
    amqp.delete_exchange(&markers[0]).await;
    check(&site).await.exits(0).has("installation", "ok", "belong together");
    assert!(!amqp.exchange_exists(&markers[0]).await);
    for marker in &markers[1..] {
        amqp.delete_exchange(marker).await;
    }
    check(&site).await.exits(0).has("installation", "warn", ".owner");

    // An active instance that has not declared the markers is on another broker.
    let daemon = site.start().await;
    daemon.signal(Signal::SIGSTOP);
    for marker in &markers {
        amqp.delete_exchange(marker).await;
    }
    check(&site).await.exits(1).has("installation", "fail", "another broker");

    let key = uuid::Uuid::new_v4().to_string();
    registry(&site, "cqcoll").insert_one(doc! { "_id": &key, "format": 99 }).await.unwrap();
    let report = check(&site).await;
    assert!(!report.exits(1).has("registry", "fail", "unreadable").output.contains(&key));
}

#[tokio::test]
async fn bad_config_exits_2_and_each_server_that_cannot_be_used_is_named() {
    let (mut site, rabbit) = (site().await, Rabbit::shared().await);
    check(site.clone().set("queries.allow", "shop")).await.exits(2).has(
        "config",
        "fail",
        "database.collection",
    );

    let (standalone, proxy) =
        (Mongo::start(MongoOptions::new().standalone()).await, rabbit.proxy());
    proxy.refuse();
    site.set("mongodb.uri", standalone.uri()).set("rabbitmq.uri", rabbit.uri_via(&proxy));
    let report = check(&site).await;
    report.exits(1).has("mongodb", "fail", "standalone").has("rabbitmq", "fail", "cannot connect");
    assert!(report.output.contains("2 checks failed"), "{}", report.output);
}

#[tokio::test]
async fn missing_privileges_are_named_for_each_kind_of_feed() {
    let mongo = Mongo::start(MongoOptions::new().auth()).await;
    let mut site = site_on(&mongo, Rabbit::shared().await).await;
    let (database, cqdb) = (site.database.name().to_owned(), site.name("cqdb"));
    site.collection("orders").insert_one(doc! {}).await.unwrap();
    let on = |database: &str, collection: &str, actions: &[&str]| {
        Bson::from(
            doc! { "resource": { "db": database, "collection": collection }, "actions": actions },
        )
    };
    let write = ["find", "insert", "update"];
    let privileges = [on(&database, "orders", &["find"]), on(&cqdb, "", &write)].to_vec();
    mongo.admin(doc! { "createRole": "queryd", "privileges": privileges, "roles": [] }).await;
    mongo.admin(doc! { "createUser": "queryd", "pwd": "hunter2", "roles": ["queryd"] }).await;
    let grant = async |privilege: Bson| {
        mongo.admin(doc! { "grantPrivilegesToRole": "queryd", "privileges": [privilege] }).await;
    };
    site.set("mongodb.uri", mongo.uri_as("queryd", "hunter2"));
    let lacking = format!("remove on {cqdb}.cqcoll; find, changeStream on {database}.*");
    check(&site).await.exits(1).has("privileges", "fail", &lacking).has("feed", "fail", &database);

    grant(on(&cqdb, "cqcoll", &["remove"])).await;
    let mut external = site.clone();
    check(external.set("queries.feed", "external")).await.exits(0).has("privileges", "ok", "");
    external.set("queries.allow", format!("{database}.users"));
    check(&external).await.exits(1).has("privileges", "fail", &format!("find on {database}.users"));

    grant(on(&database, "", &["find", "changeStream"])).await;
    check(site.set("queries.allow", "*.*")).await.exits(0).has(
        "allow",
        "ok",
        "*.* matches 1 collection",
    );
}

#[tokio::test]
async fn each_missing_permission_on_the_broker_and_an_exchange_of_another_type_are_named() {
    let rabbit = Rabbit::start(RabbitOptions::new()).await;
    let mut site = site_on(Mongo::shared().await, &rabbit).await;
    let all = format!("^{}", site.prefix);
    let but = |name: &str| format!("{all}(?!{name})");
    site.set("rabbitmq.uri", rabbit.uri().replace("guest:guest", "queryd:hunter2"));

    rabbit.add_user("queryd", "hunter2", "/", [&all; 3].map(String::as_str)).await;
    check(&site).await.exits(0).has("reply_to", "warn", "amq.default").has(
        "owner exchanges",
        "ok",
        "",
    );

    let (configure, write, read) =
        (but("cq.client.register.ex$"), but("cq.client.callback.ex"), but("cq.client.remove.ex$"));
    rabbit.ctl(&["set_permissions", "-p", "/", "queryd", &configure, &write, &read]).await;
    let report = check(&site).await;
    for name in ["register", "callback", "remove"] {
        let refusal = format!("access to exchange '{}cq.client.{name}.ex'", site.prefix);
        report.exits(1).has("exchange", "fail", &refusal);
    }
    report.has("owner exchanges", "fail", "callback.ex.owner");

    rabbit.client().await.declare_exchange(&site.name("cq.client.callback.ex"), "topic").await;
    check(site.set("rabbitmq.uri", rabbit.uri())).await.exits(1).has(
        "exchange",
        "fail",
        "inequivalent arg 'type'",
    );
}
