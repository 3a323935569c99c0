//! Whose query is whose, with several logins on one broker.

use bson::doc;
use dispatcher_query_runtime::{Client, Code, Connector, Error, Query, Tls, Watch};
use dispatcher_testkit::{Mongo, QuerySite, Rabbit, RabbitOptions, Scratch, eventually, in_time};
use serde_json::json;
use tokio::sync::OnceCell;

use crate::commands::queryd;
use crate::names::write;
use crate::peer::Peer;
use crate::{registry, rust_client, site_on};

/// Its users have only the permissions that the docs list for a client.
async fn broker() -> &'static Rabbit {
    static BROKER: OnceCell<Rabbit> = OnceCell::const_new();
    let start = async || {
        let options = RabbitOptions::new()
            .tls()
            .plugin("rabbitmq_auth_mechanism_ssl")
            .config("auth_mechanisms.1 = PLAIN")
            .config("auth_mechanisms.2 = EXTERNAL")
            .config("ssl_cert_login_from = common_name");
        let rabbit = Rabbit::start(options).await;
        let own = r"^amq\.gen|^replies";
        let (write, read) =
            (format!(r"{own}|(register|remove)\.ex$"), format!(r"{own}|callback\.ex$"));
        for user in ["alice", "bob"] {
            rabbit.add_user(user, user, "/", [own, &write, &read]).await;
        }
        rabbit
    };
    BROKER.get_or_init(start).await
}

async fn site() -> (QuerySite, &'static Rabbit) {
    (site_on(Mongo::shared().await, broker().await).await, broker().await)
}

fn login(uri: &str, user: &str) -> String {
    uri.replace("guest:guest", &format!("{user}:{user}"))
}

/// It sends its `user_id`.
async fn peer(site: &QuerySite, user: &str, name: &str) -> Peer {
    let mut peer = Peer::at(&login(&broker().await.uri(), user), site, name).await;
    peer.properties.with_user_id(user);
    peer
}

fn client(site: &QuerySite, connector: Connector) -> Client {
    Client::new(connector).topology(crate::topology(site))
}

async fn owners(site: &QuerySite) -> Vec<bson::Bson> {
    registry(site, "cqcoll").distinct("owner", doc! {}).await.unwrap()
}

async fn next(watch: &mut Watch) -> Option<Result<Vec<bson::Document>, Error>> {
    in_time("an item", watch.next()).await
}

#[tokio::test]
async fn a_client_that_is_refused_with_not_owner_gets_none_of_the_owners_results() {
    let (site, rabbit) = site().await;
    let _daemon = site.start().await;
    let alice = peer(&site, "alice", "my-orders").await;
    alice.register(json!({ "query": { "customer": 1 } })).await;
    let bob = peer(&site, "bob", "my-orders").await;
    assert_eq!(bob.register(json!({ "query": { "customer": 2 } })).await["code"], "not_owner");

    write(&site, rabbit, [1, 2]).await;
    let reply = bob.next().await;
    assert_eq!(reply["code"], "name_conflict", "{reply}");
    assert_eq!(bob.remove().await["code"], "not_owner");
    bob.assert_silent().await;
    assert!(owners(&site).await.contains(&"alice".into()));
}

#[tokio::test]
async fn another_user_can_neither_remove_nor_disturb_a_watch() {
    let (site, rabbit) = site().await;
    let daemon = site.start().await;
    let (namespace, alice) =
        (format!("{}.orders", site.database.name()), login(&rabbit.uri(), "alice"));
    let watch = queryd(&daemon, &["watch", &namespace, "--rabbitmq-uri", &alice]);
    watch.wait_for_output("[]\n").await;
    assert_eq!(owners(&site).await, ["alice".into()]);

    let listing = queryd(&daemon, &["list", "--json"]);
    listing.wait().await;
    let listed: serde_json::Value = serde_json::from_str(&listing.stdout()).unwrap();
    let name = listed[0]["name"].as_str().unwrap();
    let mut bob = peer(&site, "bob", name).await;
    assert_eq!(bob.remove().await["code"], "not_owner");
    bob.properties = Default::default();
    assert_eq!(bob.remove().await["code"], "not_owner");
    assert_eq!(bob.register(json!({ "query": { "_id": 2 } })).await["documents"], json!([]));

    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    watch.wait_for_output(r#"[{"_id":1}]"#).await;
    bob.assert_silent().await;
}

#[tokio::test]
async fn a_user_cannot_take_a_query_that_was_registered_with_no_user_id() {
    let (site, _) = site().await;
    let _daemon = site.start().await;
    let mut alice = peer(&site, "alice", "board").await;
    alice.properties = Default::default();
    alice.register(json!({})).await;

    let bob = peer(&site, "bob", "board").await;
    assert_eq!(bob.register(json!({})).await["code"], "not_owner");
    assert_eq!(bob.remove().await["code"], "not_owner");
    alice.amqp.drain(&alice.queue).await;
    alice.send("register", alice.request(json!({}))).await;
    alice.until("results").await;
}

#[tokio::test]
async fn a_watch_keeps_its_query_when_its_login_is_rotated() {
    let (site, rabbit) = site().await;
    let daemon = site.start().await;
    let (proxy, folder) = (rabbit.proxy(), Scratch::new("login"));
    let file = folder.write("uri", login(&rabbit.uri_via(&proxy), "alice"));
    let client = client(&site, Connector::from_uri_file(file).unwrap());
    let mut watch = client.watch(Query::new("q", site.database.name(), "orders"));
    assert_eq!(next(&mut watch).await, Some(Ok(Vec::new())));
    assert_eq!(owners(&site).await, ["alice".into()]);

    folder.write("uri", login(&rabbit.uri_via(&proxy), "bob"));
    proxy.cut();
    site.collection("orders").insert_one(doc! { "_id": 1 }).await.unwrap();
    while next(&mut watch).await.unwrap() != Ok(vec![doc! { "_id": 1 }]) {}
    eventually("the new owner", async || owners(&site).await == ["bob".into()]).await;
    assert_eq!(daemon.metric("queries").await, 1.0);
    watch.remove().await.unwrap();
    assert_eq!(daemon.metric("queries").await, 0.0);
}

#[tokio::test]
async fn a_client_that_logs_in_with_a_certificate_owns_its_queries() {
    let (site, rabbit) = site().await;
    let _daemon = site.start().await;
    let identity = rabbit.authority().issue("alice");
    let tls = Tls::new()
        .ca_file(rabbit.authority().ca_file())
        .client_certificate(identity.cert_file, identity.key_file);
    let uri = rabbit.tls_uri().replace("guest:guest@", "") + "?auth_mechanism=external";
    let alice = || client(&site, Connector::from_uri(&uri).unwrap().tls(tls.clone()).unwrap());
    let mut watch = alice().watch(Query::new("q", site.database.name(), "orders"));
    assert_eq!(next(&mut watch).await, Some(Ok(Vec::new())));
    assert_eq!(owners(&site).await, ["alice".into()]);

    let refused = rust_client(&site, &login(&rabbit.uri(), "bob")).remove("q").await;
    assert!(matches!(&refused, Err(Error::Query(f)) if f.code == Code::NotOwner), "{refused:?}");
    alice().remove("q").await.unwrap();
    assert_eq!(next(&mut watch).await, None);
}

#[tokio::test]
async fn the_documented_broker_permissions_suffice_for_queryd_and_a_missing_one_is_named() {
    let (mut site, rabbit) = site().await;
    let names = format!(r"^{}(cq\.[a-z.]+\.(ex|queue)|log\.publisher\.ex)", site.prefix);
    rabbit.add_user("queryd", "queryd", "/", [&*format!("{names}$"); 3]).await;
    let daemon = site.set("rabbitmq.uri", login(&rabbit.uri(), "queryd")).spawn();
    daemon.wait_for_output("every name that begins with").await;

    rabbit.ctl(&["set_permissions", "queryd", &names, &names, &names]).await;
    daemon.wait_until_leading().await;
    // It may not answer at `reply_to`, which must not get in the way of other requests.
    let mut alice = peer(&site, "alice", "q").await;
    alice.properties.with_reply_to(&alice.queue.clone());
    for _ in 0..20 {
        alice.send("register", "not JSON").await;
    }
    assert_eq!(alice.register(json!({})).await["kind"], "results");
    assert!(!daemon.output().contains("cannot read requests"), "{}", daemon.output());
}

#[tokio::test]
async fn a_user_removes_its_watches_by_name_although_another_has_a_shared_query_of_that_name() {
    let (site, rabbit) = site().await;
    let _daemon = site.start().await;
    let bob = peer(&site, "bob", "q").await;
    bob.register(json!({})).await;
    let alice = rust_client(&site, &login(&rabbit.uri(), "alice"));
    let mut watch = alice.watch(Query::new("q", site.database.name(), "orders"));
    assert_eq!(next(&mut watch).await, Some(Ok(Vec::new())));

    let refused = alice.remove("q").await;
    assert!(matches!(&refused, Err(Error::Query(f)) if f.code == Code::NotOwner), "{refused:?}");
    assert_eq!(owners(&site).await, ["bob".into()]);
    assert_eq!(next(&mut watch).await, None);
}
