//! The checks that ask MongoDB.

use std::time::Duration;

use bson::doc;
use dispatcher_core::{Beginning, CollectionId, Fault, OnPoison, Progress, Source, Start};
use dispatcher_daemon::{Error, report};
use dispatcher_mongo_link::MongoLink;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::privileges::Privileges;
use super::{Line, Verdict};
use crate::adapters::{AnySource, AnyStore};
use crate::commands::AT_ONCE;
use crate::commands::backlog::{Backlog, behind, between, plan};
use crate::commands::checkpoint::describe;
use crate::config::{Checkpoint, Feed, Setup, WatchMode};

pub(super) async fn check(setup: &Setup) -> Result<Vec<Line>, Error> {
    let link = &setup.mongo;
    let deployment = match link.deployment().await {
        Ok(deployment) => deployment,
        Err(fault) => return Ok(vec![Line::fault(Verdict::Fail, "mongodb", &fault)]),
    };
    let mut lines = vec![if deployment.sharded {
        Line::new(Verdict::Ok, "mongodb", "connected to a sharded cluster")
    } else if let Err(fault) = await_majority(link).await {
        return Ok(vec![Line::fault(Verdict::Fail, "mongodb", &fault)]);
    } else {
        Line::new(Verdict::Ok, "mongodb", "connected to a replica set that has a majority")
    }];
    lines.push(if deployment.sharded {
        Line::new(Verdict::Skip, "oplog window", "each shard has an oplog of its own")
    } else {
        match link.oplog_start().await {
            Ok(oldest) => {
                let window = between(oldest.to_datetime(), deployment.time.to_datetime());
                let detail = format!("{}; a longer outage ends in a replay", report::span(window));
                Line::new(Verdict::Ok, "oplog window", detail)
            }
            Err(error) => Line::new(Verdict::Skip, "oplog window", error.to_string()),
        }
    });
    let privileges = Privileges::read(link).await;
    let feeds = stream::iter(&setup.feeds).map(|feed| check_feed(link, feed, &privileges));
    lines.extend(feeds.buffered(AT_ONCE).try_concat().await?);
    Ok(lines)
}

/// Without a majority a primary still answers, while change streams and saves wait in silence.
async fn await_majority(link: &MongoLink) -> Result<(), Fault> {
    const TRIES: u32 = 50;
    let caught_up = link.call("ask for the last write", Duration::from_secs(15), async |client| {
        let (admin, mut first) = (client.database("admin"), None);
        for _ in 0..TRIES {
            let hello = admin.run_command(doc! { "isMaster": 1 }).await?;
            let writes = hello.get_document("lastWrite")?;
            let time = |name| writes.get_document(name).and_then(|time| time.get_timestamp("ts"));
            let wanted = *first.get_or_insert(time("opTime")?);
            if time("majorityOpTime").is_ok_and(|majority| majority >= wanted) {
                return Ok(true);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Ok(false)
    });
    caught_up.await?.then_some(()).ok_or_else(|| {
        Fault::transient("the replica set's last write has reached no majority in 5 s")
            .with_fix("look in rs.status() for a member that is down or behind")
    })
}

async fn check_feed(
    link: &MongoLink,
    feed: &Feed,
    privileges: &Result<Privileges, Fault>,
) -> Result<Vec<Line>, Error> {
    let mut source = AnySource::new(link, feed)?;
    let mut lines = vec![may_work(feed, privileges)];
    lines.extend(can_watch(feed, &mut source).await);
    if let Some(collection) = feed.one_collection() {
        if let Some(warning) = link.missing_collection(&feed.database, collection).await {
            lines.push(Line::new(Verdict::Warn, "collection", warning));
        } else if !feed.publishes_changes() {
            let indexes = dispatcher_mongo_history::check_indexes(link, &feed.database, collection);
            lines.push(match indexes.await {
                Ok(()) => Line::new(Verdict::Ok, "indexes", "a replay has those that it needs"),
                Err(fault) => Line::fault(Verdict::Fail, "indexes", &fault),
            });
        }
    }
    let checkpoint = can_resume(feed, &mut source, &AnyStore::new(link, feed)?).await;
    lines.push(checkpoint.unwrap_or_else(|fault| Line::fault(Verdict::Fail, "checkpoint", &fault)));
    Ok(lines.into_iter().map(|line| line.of(feed)).collect())
}

fn may_work(feed: &Feed, privileges: &Result<Privileges, Fault>) -> Line {
    let privileges = match privileges {
        Ok(privileges) => privileges,
        Err(fault) => return Line::new(Verdict::Skip, "privileges", fault.message()),
    };
    let (database, collection) = (&*feed.database, feed.one_collection().unwrap_or(""));
    let mut missing = match feed.watch_mode {
        WatchMode::ChangeStream => {
            vec![privileges.lacks(database, collection, &["find", "changeStream"])]
        }
        WatchMode::Oplog => vec![
            privileges.lacks(database, collection, &["find"]),
            privileges.lacks("local", "oplog.rs", &["find"]),
        ],
    };
    if let Checkpoint::Document { database, collection, .. } = &feed.checkpoint {
        let writing = ["find", "insert", "update"];
        missing.push(privileges.lacks(database, collection, &writing));
        if feed.settings.on_poison == OnPoison::Quarantine {
            missing.push(privileges.lacks(database, &format!("{collection}_quarantine"), &writing));
        }
    }
    match missing.into_iter().flatten().collect::<Vec<_>>().join("; ") {
        none if none.is_empty() => Line::new(Verdict::Ok, "privileges", "all that the feed needs"),
        missing => Line::new(Verdict::Fail, "privileges", format!("the user lacks {missing}"))
            .with_fix("grant them to a role of the MongoDB user"),
    }
}

async fn can_watch(feed: &Feed, source: &mut AnySource) -> Vec<Line> {
    let watch = async {
        let now = source.now().await?;
        source.open(&now).await?;
        source.read(1).await.map(|_| now.history.collection)
    };
    let way = match feed.watch_mode {
        WatchMode::ChangeStream => "a change stream",
        WatchMode::Oplog => "the oplog",
    };
    let detail = format!("reads {}.{} through {way}", feed.database, feed.collection);
    match watch.await {
        Ok(CollectionId::Unknown) if !feed.publishes_changes() => vec![
            Line::new(Verdict::Ok, "source", detail),
            Line::new(
                Verdict::Warn,
                "collection id",
                "the user may not read it, so until the feed has seen a commit, lost history halts it",
            )
            .with_fix(format!("grant the MongoDB user the action listCollections on {}", feed.database)),
        ],
        Ok(_) => vec![Line::new(Verdict::Ok, "source", detail)],
        Err(fault) => vec![Line::fault(Verdict::Fail, "source", &fault)],
    }
}

async fn can_resume(feed: &Feed, source: &mut AnySource, store: &AnyStore) -> Result<Line, Fault> {
    let line = |verdict, detail: String| Line::new(verdict, "checkpoint", detail);
    let Some(state) = store.inspect().await?.state? else {
        if let Checkpoint::File(path) = &feed.checkpoint
            && !path.parent().is_some_and(|folder| folder.is_dir())
        {
            let detail = format!("the folder of {} is missing", path.display());
            return Ok(line(Verdict::Fail, detail).with_fix("create it"));
        }
        let progress = plan(&Beginning::new_feed(feed.settings.start), feed, source).await?;
        let begins = match (feed.settings.start, &progress) {
            (Start::Now, _) => "now, as `start` says, and skips what is stored".to_owned(),
            (Start::Auto, Progress::Live(_)) => "now, since nothing is stored".to_owned(),
            (Start::Auto, _) if feed.publishes_changes() => {
                "with a resync, since documents are stored".to_owned()
            }
            (Start::Auto, _) => "with all stored commits, since all are recent".to_owned(),
            _ => format!("{}, as `start` says", describe(&progress)),
        };
        return Ok(line(
            Verdict::Ok,
            format!("{} is new, so the feed begins {begins}", feed.checkpoint),
        ));
    };
    Ok(match behind(feed, source, &state).await? {
        Backlog::Lost(why) => {
            let recovery =
                if feed.publishes_changes() { "sends a resync" } else { "catches up by itself" };
            line(Verdict::Warn, format!("its position is lost: {why}"))
                .with_fix(format!("start the feed, which {recovery}; consider a larger oplog"))
        }
        _ => line(Verdict::Ok, format!("resumes {}", describe(&state.progress))),
    })
}
