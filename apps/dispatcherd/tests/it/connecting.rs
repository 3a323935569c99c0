//! Logins, TLS and URIs as people really have them.

use bson::{Document, doc};
use dispatcher_testkit::{
    Amqp, Authority, Feed, Ledger, Mongo, MongoOptions, Process, Rabbit, RabbitOptions, Scratch,
    free_port, unique,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::sync::OnceCell;

use crate::program::{DISPATCHERD, dispatcherd, run, shared_feed};

const PASSWORD: &str = "p@ss:/#%+ ws3cret";
const WRITING: [&str; 3] = ["find", "insert", "update"];

/// Servers that want a login, TLS and a client certificate.
struct Guarded {
    mongo: Mongo,
    rabbit: Rabbit,
}

impl Guarded {
    async fn get() -> &'static Self {
        static GUARDED: OnceCell<Guarded> = OnceCell::const_new();
        let start = async || {
            let (mongo, rabbit) = tokio::join!(
                Mongo::start(MongoOptions::new().auth().client_certificates()),
                Rabbit::start(RabbitOptions::new().client_certificates()),
            );
            Self { mongo, rabbit }
        };
        GUARDED.get_or_init(start).await
    }

    /// A feed that reaches both servers over TLS, with every right.
    async fn feed(&self) -> Feed {
        let mut feed = Feed::create(DISPATCHERD, &self.mongo, &self.rabbit).await;
        let (authority, identity) =
            (self.rabbit.authority(), self.rabbit.authority().issue("feed"));
        feed.set("rabbitmq.uri", self.rabbit.tls_uri());
        feed.set("rabbitmq.tls.ca_file", authority.ca_file().to_str());
        feed.set("rabbitmq.tls.cert_file", identity.cert_file.to_str());
        feed.set("rabbitmq.tls.key_file", identity.key_file.to_str());
        feed
    }

    /// Adds a MongoDB user with just these privileges, and gives its name.
    async fn mongo_user(&self, privileges: Vec<Document>) -> String {
        let name = unique("user");
        self.mongo.admin(doc! { "createRole": &name, "privileges": privileges, "roles": [] }).await;
        self.mongo.admin(doc! { "createUser": &name, "pwd": PASSWORD, "roles": [&name] }).await;
        name
    }

    fn uris(&self, user: &str, password: &str) -> [String; 2] {
        let password = utf8_percent_encode(password, NON_ALPHANUMERIC).to_string();
        let broker = self.rabbit.tls_uri().replace("guest:guest", &format!("{user}:{password}"));
        [self.mongo.uri_as(user, &password), broker]
    }
}

fn privilege(database: &str, collection: &str, actions: &[&str]) -> Document {
    doc! { "resource": { "db": database, "collection": collection }, "actions": actions }
}

/// Those that docs/reference/configuration.md lists.
fn least_privileges(feed: &Feed, mode: &str) -> Vec<Document> {
    let (database, commits) = (feed.database.name(), feed.commits.name());
    let watching = match mode {
        "oplog" => privilege("local", "oplog.rs", &["find"]),
        _ => privilege(database, commits, &["changeStream"]),
    };
    let saving = privilege(database, "tw_dispatcher_state", &WRITING);
    vec![privilege(database, commits, &["find"]), watching, saving]
}

#[track_caller]
fn assert_no_password(text: &str) {
    assert!(!text.contains("s3cret"), "{text}");
}

#[tokio::test]
async fn the_least_privileges_and_an_awkward_password_do_all_over_tls_and_never_show() {
    let servers = Guarded::get().await;
    for mode in ["changeStream", "oplog"] {
        let mut feed = servers.feed().await;
        let user = servers.mongo_user(least_privileges(&feed, mode)).await;
        servers.rabbit.add_user(&user, PASSWORD, "/", ["^$", &feed.exchange, "^$"]).await;
        let [database, broker] = servers.uris(&user, PASSWORD);
        feed.set("mongodb.uri", database).set("rabbitmq.uri", broker).set("feed.watch_mode", mode);
        feed.set("feed.declare_exchange", false).set("feed.start", "beginning");
        let (ledger, folder) = (Ledger::new(2), Scratch::new("config"));
        ledger.write(&feed.commits, 5).await;

        let config = folder.write("dispatcher.toml", feed.config());
        let daemon =
            Process::spawn(dispatcherd(&["--config"]).arg(config).env("RUST_LOG", "trace"));
        let consumer = servers.rabbit.consume(&feed.queue);
        consumer.wait_for(5).await;
        ledger.write(&feed.commits, 5).await;
        ledger.assert_delivered(&consumer).await;
        assert!(daemon.terminate().await.success());

        assert!(daemon.output().contains("DEBUG"));
        assert_no_password(&daemon.output());
        assert_no_password(&feed.checkpoint().await.to_string());
        assert_no_password(&feed.start().await.get("/metrics").await.unwrap().1);
        for command in ["check", "config", "status", "replay", "checkpoint show", "quarantine list"]
        {
            let args: Vec<_> = command.split(' ').collect();
            assert_no_password(&run(&feed, &args).await.assert(0, &[]).output());
        }
    }
}

#[tokio::test]
async fn a_missing_privilege_is_named() {
    let servers = Guarded::get().await;
    let mut feed = servers.feed().await;
    let database = feed.database.name().to_owned();
    let user = servers.mongo_user(vec![privilege(&database, "", &["find", "update"])]).await;
    feed.set("mongodb.uri", &*servers.uris(&user, PASSWORD)[0]).set("feed.on_poison", "quarantine");

    let lacking = [
        format!("changeStream on {database}.tw_master_commits;"),
        format!("insert on {database}.tw_dispatcher_state;"),
        format!("insert on {database}.tw_dispatcher_state_quarantine"),
    ];
    run(&feed, &["check"]).await.assert(1, &lacking.each_ref().map(String::as_str));
    run(&feed, &[]).await.assert(1, &["not authorized", "grant the MongoDB user"]);
}

#[tokio::test]
async fn a_wrong_ca_or_password_is_a_clear_error() {
    let servers = Guarded::get().await;
    let (mut feed, stranger) = (servers.feed().await, Authority::generate());
    let [right, wrong] = [servers.mongo.authority(), &stranger].map(Authority::ca_file);
    let uri = servers.mongo.uri().replace(right.to_str().unwrap(), wrong.to_str().unwrap());

    let mut distrusting = feed.clone();
    distrusting.set("mongodb.uri", uri).set("rabbitmq.tls.ca_file", wrong.to_str());
    let fixes = ["2 checks failed", "tlsCAFile names", "the CA that signed"];
    run(&distrusting, &["check"]).await.assert(1, &fixes);

    let [database, broker] = servers.uris("nobody", PASSWORD);
    let ran = run(feed.set("mongodb.uri", database).set("rabbitmq.uri", broker), &["check"]).await;
    ran.assert(1, &["the login to MongoDB failed", "check user, password and vhost"]);
    assert_no_password(&ran.output());
}

#[tokio::test]
async fn secrets_in_files_are_rotated_without_a_restart() {
    let servers = Guarded::get().await;
    let (mut feed, folder) = (servers.feed().await, Scratch::new("secrets"));
    let add_user = async |feed: &Feed| {
        let user = servers.mongo_user(least_privileges(feed, "changeStream")).await;
        servers.rabbit.add_user(&user, PASSWORD, "/", [".*"; 3]).await;
        let [database, broker] = servers.uris(&user, PASSWORD);
        (user, folder.write("mongodb", database + "\n"), folder.write("rabbitmq", broker + "\r\n"))
    };
    let (old, database, broker) = add_user(&feed).await;
    feed.set("mongodb.uri", "").set("mongodb.uri_file", database.to_str());
    feed.set("rabbitmq.uri", "").set("rabbitmq.uri_file", broker.to_str());
    let (daemon, ledger) = (feed.start().await, Ledger::new(2));
    ledger.write(&feed.commits, 5).await;

    add_user(&feed).await;
    servers.mongo.admin(doc! { "dropUser": &old }).await;
    servers.rabbit.ctl(&["delete_user", &old]).await;
    daemon.wait_for_metric("reconnects_total", 2.0).await;

    ledger.write(&feed.commits, 5).await;
    ledger.assert_delivered(&servers.rabbit.consume(&feed.queue)).await;
    assert_no_password(&daemon.output());
}

#[tokio::test]
async fn a_vhost_may_hold_a_slash() {
    let servers = Guarded::get().await;
    let mut feed = servers.feed().await;
    servers.rabbit.add_vhost("a/b").await;
    let amqp = Amqp::connect(&servers.rabbit.uri().replace("%2f", "a%2Fb")).await;
    let queue = amqp.tap(&feed.exchange, "fanout").await;
    let _daemon =
        feed.set("rabbitmq.uri", servers.rabbit.tls_uri().replace("%2f", "a%2Fb")).start().await;

    let ledger = Ledger::new(1);
    let commit = ledger.insert(&feed.commits, ledger.draft()).await;

    assert_eq!(amqp.next(&queue).await.id(), commit.get_str("id").unwrap());
}

#[tokio::test]
async fn uris_written_for_node_work_and_a_list_passes_a_dead_broker() {
    let (mut feed, rabbit) = shared_feed().await;
    let mongo = Mongo::shared().await;
    // The proxies listen on IPv4 alone, while `localhost` often resolves to ::1 first.
    let (database, broker) = (mongo.proxy(), rabbit.proxy());
    let by_name = |uri: String| uri.replace("127.0.0.1", "localhost");
    let dead = format!("amqp://127.0.0.1:{}", free_port());
    feed.set("mongodb.uri", by_name(mongo.uri_via(&database)) + "&socketTimeoutMS=30000");
    feed.set("rabbitmq.uri", vec![dead, by_name(rabbit.uri_via(&broker))]);
    let (daemon, ledger) = (feed.start().await, Ledger::new(1));

    ledger.write(&feed.commits, 3).await;

    ledger.assert_delivered(&rabbit.consume(&feed.queue)).await;
    assert!(daemon.stderr().contains("socketTimeoutMS"));
}

#[tokio::test]
async fn a_plaintext_uri_that_asks_for_tls_opens_no_connection() {
    let (mut feed, rabbit) = shared_feed().await;
    let proxy = rabbit.proxy();
    let options = "ssl=true&cacertfile=/nonexistent.pem&verify=verify_peer";
    feed.set("rabbitmq.uri", format!("{}?{options}", rabbit.uri_via(&proxy)));

    for command in [&["check"][..], &[]] {
        run(&feed, command).await.assert(2, &["amqps://"]);
    }
    assert_eq!(proxy.counts().accepted, 0);
}

#[tokio::test]
async fn a_user_who_may_not_configure_the_exchange_publishes_and_is_told_what_was_not_verified() {
    let servers = Guarded::get().await;
    let (mut feed, user) = (servers.feed().await, unique("user"));
    servers.rabbit.add_user(&user, PASSWORD, "/", ["^$", ".*", ".*"]).await;
    feed.set("rabbitmq.uri", &*servers.uris(&user, PASSWORD)[1])
        .set("feed.exchange_type", "headers");

    run(&feed, &["check"]).await.assert(0, &["its type cannot be verified"]);
    let (ledger, _daemon) = (Ledger::new(1), feed.start().await);
    ledger.write(&feed.commits, 1).await;
    ledger.assert_delivered(&servers.rabbit.consume(&feed.queue)).await;
}
