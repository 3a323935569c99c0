use std::time::Duration;

use bson::{Document, doc};
use dispatcher_core::{Fault, FaultClass};
use dispatcher_mongo_link::MongoLink;
use dispatcher_testkit::{Authority, Mongo, MongoOptions, TEST_TIMEOUT, eventually};

pub(crate) async fn read(link: &MongoLink) -> Result<(), Fault> {
    let call = link.call("read shop.orders", TEST_TIMEOUT, async |client| {
        client.database("shop").collection::<Document>("orders").find_one(doc! {}).await
    });
    Ok(call.await.map(drop).map_err(|error| error.needing("find on shop.orders"))?)
}

pub(crate) async fn read_at(uri: &str) -> Result<(), Fault> {
    read(&MongoLink::from_uri(uri)?).await
}

#[track_caller]
pub(crate) fn assert_says(result: Result<(), Fault>, class: FaultClass, words: &str) {
    let fault = result.unwrap_err();
    let text = format!("{fault:#}");
    assert!(fault.class() == class && text.contains(words), "{fault:?}");
    assert!(!text.contains("hunter"), "{text}");
}

#[tokio::test]
async fn uris_written_for_nodes_driver_connect() {
    let uri = Mongo::shared().await.uri();
    for options in [
        "socketTimeoutMS=30000&connectTimeoutMS=30000&waitQueueTimeoutMS=100",
        "useNewUrlParser=true&useUnifiedTopology=true&poolSize=5&keepAlive=true&family=4",
        "retryWrites=true&w=majority&wtimeout=2500&j=true&appName=Cluster0",
        "compressors=snappy,zlib&zlibCompressionLevel=6&ssl=false",
        "readPreference=secondary&maxStalenessSeconds=120",
        "minPoolSize=12",
        "maxPoolSize=0&maxIdleTimeMS=0",
    ] {
        assert_eq!(read_at(&format!("{uri}&{options}")).await, Ok(()), "{options}");
    }
}

#[tokio::test]
async fn a_server_that_is_silent_or_away_is_a_transient_fault_that_passes() {
    let mongo = Mongo::shared().await;
    let proxy = mongo.proxy();
    let link = MongoLink::from_uri(&mongo.uri_via(&proxy)).unwrap();
    read(&link).await.unwrap();

    proxy.swallow();
    let ping = link.call("ping", Duration::from_millis(200), async |client| {
        client.database("admin").run_command(doc! { "ping": 1 }).await.map(drop)
    });
    assert_says(ping.await.map_err(Fault::from), FaultClass::Transient, "did not answer within");

    proxy.refuse();
    proxy.cut();
    eventually("a fault that names the server", async || {
        let fault = read(&link).await.unwrap_err();
        assert_eq!(fault.class(), FaultClass::Transient);
        fault.message().contains(&proxy.address())
    })
    .await;
    proxy.heal();
    eventually("the server to be found again", async || read(&link).await).await;
}

#[tokio::test]
async fn a_wrong_replica_set_name_is_pointed_out() {
    let uri = format!("mongodb://{}/?replicaSet=wrong", Mongo::shared().await.address());
    assert_says(read_at(&uri).await, FaultClass::Transient, "check replicaSet");
}

#[tokio::test]
async fn each_kind_of_refused_login_names_its_own_fix() {
    let mongo = Mongo::start(MongoOptions::new().auth()).await;
    let reader = doc! { "createUser": "odd", "pwd": "p@ss:/#%+ w", "roles": ["readAnyDatabase"] };
    mongo.admin(reader).await;
    mongo.admin(doc! { "createUser": "guest", "pwd": "hunter2", "roles": [] }).await;

    read_at(&mongo.uri_as("odd", "p%40ss%3A%2F%23%25%2B%20w")).await.unwrap();
    let wrong = read_at(&mongo.uri_as("odd", "hunter2")).await;
    assert_says(wrong, FaultClass::Transient, "check the user name, password and authSource");
    let powerless = read_at(&mongo.uri_as("guest", "hunter2")).await;
    assert_says(powerless, FaultClass::Fatal, "grant the MongoDB user find on shop.orders");
    let nameless = read_at(&format!("mongodb://{}/", mongo.address())).await;
    assert_says(nameless, FaultClass::Fatal, "put a user name and password");
}

#[tokio::test]
async fn credentials_in_a_file_rotate_without_a_new_link() {
    let mongo = Mongo::start(MongoOptions::new().auth()).await;
    for user in ["old", "new"] {
        mongo.admin(doc! { "createUser": user, "pwd": "hunter2", "roles": ["root"] }).await;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, mongo.uri_as("old", "hunter2") + "\r\n").unwrap();
    let link = MongoLink::from_uri_file(&file).unwrap();
    read(&link).await.unwrap();

    mongo.admin(doc! { "dropUser": "old" }).await;
    std::fs::write(&file, "").unwrap();
    assert_says(read(&link).await, FaultClass::Transient, "login");
    assert_says(read(&link).await, FaultClass::Transient, "cannot read the MongoDB URI from");

    std::fs::write(&file, mongo.uri_as("new", "hunter2")).unwrap();
    read(&link).await.unwrap();
}

#[test]
fn a_uri_file_that_is_missing_huge_or_not_text_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("uri");
    let open = |path| MongoLink::from_uri_file(path).map(drop);
    assert_says(open(path.as_path()), FaultClass::Fatal, path.to_str().unwrap());
    assert_says(open(folder.path()), FaultClass::Fatal, "not a regular file");
    std::fs::write(&path, "hunter".repeat(20_000)).unwrap();
    assert_says(open(&path), FaultClass::Fatal, "larger than 64 KiB");
    std::fs::write(&path, b"\xff\xfehunter").unwrap();
    assert_says(open(&path), FaultClass::Fatal, "not UTF-8");
}

#[tokio::test]
async fn tls_needs_the_right_authority_and_a_client_certificate() {
    let mongo = Mongo::start(MongoOptions::new().client_certificates()).await;
    let (uri, stranger) = (mongo.uri(), Authority::generate());
    read_at(&uri).await.unwrap();
    let plain = format!("mongodb://{}/?serverSelectionTimeoutMS=500", mongo.address());
    eventually("advice to use TLS", async || {
        let fault = read_at(&plain).await.unwrap_err();
        fault.fix().filter(|fix| fix.contains("add tls=true")).map(drop).ok_or(fault.clone())
    })
    .await;

    let (ours, theirs) = (mongo.authority().ca_file(), stranger.ca_file());
    let wrong_authority = uri.replace(ours.to_str().unwrap(), theirs.to_str().unwrap());
    let (no_certificate, _) = uri.split_once("&tlsCertificateKeyFile").unwrap();
    let (first, second) = tokio::join!(read_at(&wrong_authority), read_at(no_certificate));
    assert_says(first, FaultClass::Transient, "tlsCAFile");
    assert_eq!(second.unwrap_err().class(), FaultClass::Transient);
}

#[tokio::test]
async fn a_member_with_no_config_yet_is_waited_for_and_not_taken_for_a_standalone_server() {
    let mongo = Mongo::start(MongoOptions::new().standalone().arg("--replSet=rs")).await;
    let uri = format!("mongodb://{}/?directConnection=true", mongo.address());
    let link = MongoLink::from_uri(&uri).unwrap();

    let fault = link.deployment().await.unwrap_err();
    assert_eq!(fault.class(), FaultClass::Transient);
    assert!(fault.message().contains("no replica set config"), "{fault}");

    let admin = mongodb::Client::with_uri_str(&uri).await.unwrap().database("admin");
    admin.run_command(doc! { "replSetInitiate": {} }).await.unwrap();
    eventually("the replica set", async || link.deployment().await).await;
}
