//! The delivery guarantees, end to end: the real program between real servers, under real faults.

/// Makes two tests of each `async fn(Mode)`, one for each watch mode, and any further tests.
macro_rules! in_both_modes {
    ($($promise:ident $({ $further:item })?),+ $(,)?) => {$(
        mod $promise {
            use crate::delivery::Mode;

            #[tokio::test]
            async fn change_stream() {
                Box::pin(super::$promise(Mode::ChangeStream)).await;
            }

            #[tokio::test]
            async fn oplog() {
                Box::pin(super::$promise(Mode::Oplog)).await;
            }

            $($further)?
        }
    )+};
}

/// Also makes a test of each with an outbox that is kept and one that is deleted. The two run side
/// by side, since they mostly wait.
macro_rules! in_every_mode {
    ($($promise:ident),+ $(,)?) => {
        in_both_modes!($($promise {
            #[test]
            fn outboxes() {
                crate::delivery::with_both_outboxes(super::$promise);
            }
        }),+);
    };
}

mod broker;
mod changes;
mod clusters;
mod crashes;
mod file_restores;
mod gaps;
mod keyed;
mod leases;
mod messages;
mod namespaces;
mod node_checkpoint;
mod outbox;
mod poison;
mod replay;
mod restores;
mod routing;
mod start;
mod stream;
mod transactions;

use std::time::{Duration, SystemTime};

use bson::{Document, doc};
use dispatcher_testkit::{Amqp, Daemon, Feed, Ledger, Mongo, MongoOptions, Rabbit, eventually};
use mongodb::Collection;
use mongodb::options::WriteConcern;
use serde_json::json;

use crate::program::run;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    ChangeStream,
    Oplog,
    /// The commits are read as an outbox, from the oplog.
    KeptOutbox,
    /// The commits are read as an outbox, from a change stream, and are deleted.
    DeletedOutbox,
}

impl Mode {
    fn reads_oplog(self) -> bool {
        matches!(self, Self::Oplog | Self::KeptOutbox)
    }

    fn name(self) -> &'static str {
        if self.reads_oplog() { "oplog" } else { "changeStream" }
    }

    fn other(self) -> Self {
        if self.reads_oplog() { Self::ChangeStream } else { Self::Oplog }
    }

    /// A new feed on these servers.
    async fn feed(self, mongo: &Mongo, rabbit: &Rabbit) -> Feed {
        let mut feed = Feed::create(env!("CARGO_BIN_EXE_dispatcherd"), mongo, rabbit).await;
        self.configure(&mut feed, rabbit).await;
        feed
    }

    async fn configure(self, feed: &mut Feed, rabbit: &Rabbit) {
        feed.set("feed.watch_mode", self.name());
        match self {
            Self::ChangeStream | Self::Oplog => return,
            Self::KeptOutbox => feed.make_outbox(rabbit, "keep").await,
            Self::DeletedOutbox => feed.make_outbox(rabbit, "delete").await,
        }
        feed.set("feed.outbox.id", "/id").set("feed.outbox.key", "/streamId");
        feed.set("feed.outbox.body", "/");
    }

    /// A new feed on the shared servers.
    async fn shared_feed(self) -> (Feed, &'static Rabbit) {
        let (mongo, rabbit) = tokio::join!(Mongo::shared(), Rabbit::shared());
        (self.feed(mongo, rabbit).await, rabbit)
    }

    /// A new feed on a server of its own, whose oplog can be rolled.
    async fn feed_with_small_oplog(self) -> (Mongo, Feed, &'static Rabbit) {
        let (mongo, rabbit) =
            tokio::join!(Mongo::start(MongoOptions::new().small_oplog()), Rabbit::shared());
        let feed = self.feed(&mongo, rabbit).await;
        (mongo, feed, rabbit)
    }
}

/// Runs `promise` on two threads, which are named for their modes.
fn with_both_outboxes(promise: impl AsyncFn(Mode) + Sync) {
    let run = |mode| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.unwrap().block_on(Box::pin(promise(mode)));
    };
    std::thread::scope(|scope| {
        for mode in [Mode::KeptOutbox, Mode::DeletedOutbox] {
            let thread = std::thread::Builder::new().name(format!("{mode:?}"));
            thread.spawn_scoped(scope, move || run(mode)).unwrap();
        }
    });
}

/// Lets a test that kills a daemon wait less for the next one.
const SHORT_LEASE: &str = "2s";

const HOUR: Duration = Duration::from_secs(3600);

/// Asserts that `check` foresees a halt with these words, and that the daemon makes it every time.
async fn assert_halts(feed: &Feed, texts: &[&str]) {
    for command in [&["check"][..], &[], &[]] {
        run(feed, command).await.assert(1, texts);
    }
}

/// Records and stores `count` commits from a writer whose clock is `behind`.
async fn write_backdated(feed: &Feed, ledger: &Ledger, count: usize, behind: Duration) {
    let commit = |_| ledger.record(ledger.draft().at(SystemTime::now() - behind));
    insert_many(feed, (0..count).map(commit).collect()).await;
}

async fn stop(daemon: &Daemon) {
    assert_eq!(daemon.terminate().await.code(), Some(0));
}

/// Stores commits with one `insertMany`, on a majority.
async fn insert_many(feed: &Feed, commits: Vec<Document>) {
    feed.commits.insert_many(commits).write_concern(WriteConcern::majority()).await.unwrap();
}

/// Makes the feed's queue refuse what does not fit. With no consumer, the feed then stops at
/// `length` messages, which holds it at a known place.
async fn limit_queue(feed: &Feed, rabbit: &Rabbit, length: u32) {
    let arguments = json!({ "x-max-length": length, "x-overflow": "reject-publish" });
    feed.redeclare_queue(rabbit, arguments).await;
}

async fn wait_for_queued(amqp: &Amqp, feed: &Feed, count: u32) {
    eventually(&format!("{count} queued messages"), async || match amqp.count(&feed.queue).await {
        queued if queued >= count => Ok(()),
        queued => Err(queued),
    })
    .await;
}

/// Replaces the feed's collection with an empty, clustered one.
async fn make_clustered(feed: &Feed) {
    feed.commits.drop().await.unwrap();
    let clustered = doc! { "key": { "_id": 1 }, "unique": true };
    let create = doc! { "create": feed.commits.name(), "clusteredIndex": clustered };
    feed.database.run_command(create).await.unwrap();
}

/// These actions on a collection of the feed's database.
fn privilege(feed: &Feed, collection: &str, actions: &[&str]) -> Document {
    doc! { "resource": { "db": feed.database.name(), "collection": collection }, "actions": actions }
}

/// Makes the feed log in with the role `narrow`, which has only `find` and `changeStream` on the
/// feed's collection, and its checkpoint.
async fn use_narrow_user(mongo: &Mongo, feed: &mut Feed) {
    let privileges = vec![
        privilege(feed, feed.commits.name(), &["find", "changeStream"]),
        privilege(feed, "tw_dispatcher_state", &["find", "insert", "update"]),
    ];
    mongo.admin(doc! { "createRole": "narrow", "privileges": privileges, "roles": [] }).await;
    mongo.admin(doc! { "createUser": "narrow", "pwd": "secret", "roles": ["narrow"] }).await;
    feed.set("mongodb.uri", mongo.uri_as("narrow", "secret"));
}

fn oplog(feed: &Feed) -> Collection<Document> {
    feed.database.client().database("local").collection("oplog.rs")
}

/// Waits for a save that began after this call.
pub(crate) async fn wait_for_save(feed: &Feed) {
    // The first one to land may have begun earlier.
    for _ in 0..2 {
        let seen = feed.checkpoint().await.get("updatedAt").cloned();
        eventually("a save", async || {
            // An idle position moves only when something is written.
            feed.database.collection("elsewhere").insert_one(doc! {}).await.unwrap();
            feed.checkpoint().await.get("updatedAt") != seen.as_ref()
        })
        .await;
    }
}
