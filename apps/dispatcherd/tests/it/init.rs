//! `init`: from the usual flags to a config that works.

use bson::{Document, doc};
use dispatcher_testkit::{Feed, Ledger, Mongo, Process, Rabbit, Scratch};

use crate::program::{Ran, dispatcherd, finish, shared_feed};

/// An empty folder, with the servers' URIs in the environment.
struct User {
    folder: Scratch,
    uris: [(&'static str, String); 2],
}

impl User {
    async fn new() -> Self {
        let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::shared());
        let uris = [("MONGODB_URI", mongo.uri()), ("RABBITMQ_URI", rabbit.uri())];
        Self { folder: Scratch::new("init"), uris }
    }

    fn command(&self, args: &[&str]) -> std::process::Command {
        let mut command = dispatcherd(args);
        command.current_dir(self.folder.path()).envs(self.uris.clone());
        command
    }

    async fn init(&self, feed: &Feed, args: &[&str]) -> Ran {
        finish(self.command(&["init", "--database", feed.database.name()]).args(args)).await
    }

    async fn assert_passes_check(&self, file: &str) {
        finish(&mut self.command(&["check", "--config", file])).await.assert(0, &[]);
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(file)).unwrap()
    }

    fn has_no_file(&self) -> bool {
        self.folder.path().read_dir().unwrap().next().is_none()
    }
}

#[tokio::test]
async fn it_finds_the_event_store_and_writes_a_config_that_delivers() {
    let ((feed, rabbit), user) = (shared_feed().await, User::new().await);
    let (ledger, consumer) = (Ledger::new(2), rabbit.consume(&feed.queue));
    ledger.write(&feed.commits, 3).await;
    feed.database.collection("customers").insert_one(doc! { "events": [] }).await.unwrap();
    let collections = feed.database.list_collection_names().await.unwrap().len();

    let ran = user.init(&feed, &["--exchange", &feed.exchange]).await;

    ran.assert(0, &["is an event store", "Wrote dispatcher.toml"]);
    assert_eq!(feed.database.list_collection_names().await.unwrap().len(), collections);
    let config = user.read("dispatcher.toml");
    assert!(config.contains(&format!("\ncollection = {:?}\n", feed.commits.name())), "{config}");
    user.assert_passes_check("dispatcher.toml").await;
    // Each key that it offers in a comment is valid as it stands.
    let uncommented = regex::Regex::new(r"(?m)^#(\w)").unwrap().replace_all(&config, "$1");
    user.folder.write("uncommented.toml", &*uncommented);
    user.assert_passes_check("uncommented.toml").await;

    let _daemon = Process::spawn(&mut user.command(&["--config", "dispatcher.toml"]));
    ledger.assert_delivered(&consumer).await;
}

#[tokio::test]
async fn any_other_collection_gets_a_feed_of_changes() {
    let ((feed, _), user) = (shared_feed().await, User::new().await);
    feed.database.collection("customers").insert_one(doc! { "name": "Ada" }).await.unwrap();

    feed.commits.drop().await.unwrap();
    user.init(&feed, &[]).await.assert(2, &["holds commits", "--collection with one of customers"]);
    let ran = user.init(&feed, &["--collection", "customers", "--output", "crm.toml"]).await;

    ran.assert(0, &["is not an event store"]);
    assert!(user.read("crm.toml").contains("\npublish = \"changes\"\n"));
    user.assert_passes_check("crm.toml").await;
}

#[tokio::test]
async fn it_does_not_choose_between_event_stores() {
    let ((feed, _), user) = (shared_feed().await, User::new().await);
    let ledger = Ledger::new(1);
    // tapeworm's own collection counts even while it is empty.
    ledger.write(&feed.database.collection::<Document>("audit"), 1).await;

    user.init(&feed, &[]).await.assert(2, &["several collections", "audit", feed.commits.name()]);
    assert!(user.has_no_file());
}

#[tokio::test]
async fn it_asks_whether_to_send_old_commits_and_writes_nothing_until_then() {
    let ((feed, _), user) = (shared_feed().await, User::new().await);
    let undated = doc! { "streamId": "a", "commitSequence": 0, "events": [] };
    feed.commits.insert_one(undated).await.unwrap();

    user.init(&feed, &[]).await.assert(1, &["--start", "nothing was written"]);
    assert!(user.has_no_file());

    user.init(&feed, &["--start", "beginning"]).await.assert(0, &[]);
    assert!(user.read("dispatcher.toml").contains("\nstart = \"beginning\"\n"));
    user.assert_passes_check("dispatcher.toml").await;
}

#[tokio::test]
async fn no_password_is_written_or_printed_and_other_values_stay_text() {
    let ((feed, _), mut user) = (shared_feed().await, User::new().await);
    let uri = &mut user.uris[1].1;
    if !uri.contains('@') {
        *uri = uri.replace("://", "://guest:guest@");
    }
    let login = uri.split_once("://").unwrap().1.split_once('@').unwrap().0.to_owned();
    let tenant = "eu:ops@a\"\n[http]\nlisten = \\ é";

    let ran = user.init(&feed, &["--collection", "tw_new_commits", "--tenant", tenant]).await;

    ran.assert(0, &["does not exist yet", "Give it in RABBITMQ_URI"]);
    let config = user.read("dispatcher.toml");
    assert!(!config.contains(&login) && !ran.output().contains(&login), "{config}");
    assert!(config.contains("\ntenant = "), "{config}");
    let rows = finish(&mut user.command(&["config", "--json", "--config=dispatcher.toml"])).await;
    let rows = rows.assert(0, &[]).json();
    let row = rows.as_array().unwrap().iter().find(|row| row["key"] == "feed.tenant").unwrap();
    assert_eq!(row["value"], dispatcher::config::mask(tenant));
}

#[tokio::test]
async fn it_never_overwrites_a_file() {
    let ((feed, _), user) = (shared_feed().await, User::new().await);
    user.folder.write("dispatcher.toml", "mine");

    user.init(&feed, &["--collection", "tw_new_commits"])
        .await
        .assert(2, &["never overwrites", "--output"]);
    user.init(&feed, &["--config", "new.toml"]).await.assert(2, &["--output"]);
    let ran =
        user.init(&feed, &["--collection", "tw_new_commits", "--output", "no/such.toml"]).await;
    ran.assert(1, &["cannot write no/such.toml"]);
    assert_eq!(user.read("dispatcher.toml"), "mine");
}

#[tokio::test]
async fn a_file_of_the_uri_is_named_in_place_of_the_uri_and_is_found_from_another_folder() {
    let ((feed, _), user) = (shared_feed().await, User::new().await);
    user.folder.write("mongodb-uri", &user.uris[0].1);
    std::fs::create_dir(user.folder.path().join("etc")).unwrap();
    let mut init = user.command(&["init", "--collection=tw_new_commits", "--output=etc/feed.toml"]);
    init.env("DISPATCHERD_MONGODB__URI_FILE", "mongodb-uri");

    finish(&mut init).await.assert(2, &["pass --database"]);
    finish(init.env("DATABASE", feed.database.name())).await.assert(0, &[]);

    let mut check = user.command(&["check", "--config=etc/feed.toml"]);
    finish(check.env_remove("MONGODB_URI")).await.assert(0, &[]);
}

#[tokio::test]
async fn it_asks_what_an_empty_collection_is_for() {
    let ((feed, _), user) = (shared_feed().await, User::new().await);
    feed.database.create_collection("orders").await.unwrap();
    let mut init = user.command(&["init", "--collection=orders"]);
    init.env("DATABASE", feed.database.name());

    let ran = finish(&mut init).await;
    assert!(!ran.assert(2, &["is empty", "DISPATCHERD_FEED__PUBLISH"]).output().contains("Index"));
    finish(init.env("DISPATCHERD_FEED__PUBLISH", "changes")).await.assert(0, &[]);
    assert!(user.read("dispatcher.toml").contains("\npublish = \"changes\"\n"));
    finish(init.env("DISPATCHERD_CONFIG", "dispatcher.toml")).await.assert(2, &["unset"]);
}
