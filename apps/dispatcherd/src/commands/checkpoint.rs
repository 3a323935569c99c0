//! `checkpoint show` and `checkpoint reset`.

use std::fs::File;
use std::io::Read;
use std::time::Duration;

use bson::{Document, doc};
use dispatcher_core::{Fault, Progress, Source, Start};
use dispatcher_daemon::{Error, one_line, report};
use serde_json::{Value, json};

use super::of_feed;
use crate::adapters::{AnySource, AnyStore, Saved};
use crate::cli::{Checkpoint, Format};
use crate::config::{Checkpoint as Place, Feed, Setup};

pub(super) async fn execute(setup: &Setup, verb: Checkpoint) -> Result<(), Error> {
    match verb {
        Checkpoint::Show(format) => show(setup, format).await,
        Checkpoint::Reset { to, format } => reset(setup, to, format).await,
    }
}

/// Where a feed with this progress goes on, as the end of a sentence.
pub(super) fn describe(progress: &Progress) -> String {
    let time = progress.time().map_or("the beginning".to_owned(), report::time);
    match progress {
        Progress::Live(_) => format!("at {time}"),
        Progress::Replay(_) => format!("with a replay from {time}"),
        _ => format!("with a replay from shortly before {time}"),
    }
}

async fn show(setup: &Setup, format: Format) -> Result<(), Error> {
    let mut all = Vec::new();
    for feed in &setup.feeds {
        let saved = AnyStore::new(&setup.mongo, feed)?.inspect().await;
        all.push((feed, saved.map_err(|fault| of_feed(&feed.name, &fault))?));
    }
    report::print(&if format.json {
        report::json(all.iter().map(|(feed, saved)| json(feed, saved)).collect::<Vec<_>>())
    } else {
        all.iter().map(|(feed, saved)| text(feed, saved)).collect::<Vec<_>>().join("\n")
    })?;
    let refused = |(feed, saved): &(&Feed, Saved)| {
        saved.state.as_ref().err().map(|fault| of_feed(&feed.name, fault))
    };
    all.iter().find_map(refused).map_or(Ok(()), Err)
}

async fn reset(setup: &Setup, to: Start, format: Format) -> Result<(), Error> {
    let feed = setup.only_feed()?;
    if feed.publishes_changes() && to != Start::Now {
        return Err(Error::usage("past changes cannot be replayed").with_fix("pass --to now"));
    }
    let failed = |fault: Fault| of_feed(&feed.name, &fault);
    let now = AnySource::new(&setup.mongo, feed)?.now().await.map_err(failed)?;
    if matches!(to, Start::Time(time) if time.timestamp_millis() / 1000 > now.time.seconds.into()) {
        let now = report::time(now.time.to_datetime());
        return Err(Error::usage(format!("--to is later than MongoDB's last write, at {now}"))
            .with_fix("check the time and its zone, or pass --to now"));
    }
    let progress = Progress::starting(to, now);
    let content = stored_content(setup, feed).await;
    let old = AnyStore::new(&setup.mongo, feed)?.reset(progress.clone()).await.map_err(failed)?;
    let refused = content.filter(|_| old.state.is_err());
    report::print(&if format.json {
        report::json(json!({ "old": json(feed, &old), "old_content": refused, "new": progress }))
    } else {
        let (old, new) = (text(feed, &old), describe(&progress));
        let held = refused.map(|content| format!("It held {}\n\n", one_line(&content)));
        let held = held.unwrap_or_default();
        format!("The checkpoint was:\n\n{old}\n{held}The feed now resumes {new}.\n")
    })
}

/// A checkpoint that this feed refuses may be the only record of another feed's position.
async fn stored_content(setup: &Setup, feed: &Feed) -> Option<String> {
    match &feed.checkpoint {
        Place::Document { database, collection, key } => {
            let limit = Duration::from_secs(5);
            let read = setup.mongo.call("read the checkpoint", limit, async |client| {
                let checkpoints = client.database(database).collection::<Document>(collection);
                checkpoints.find_one(doc! { "_id": key }).await
            });
            Some(read.await.ok()??.to_string())
        }
        Place::File(path) => {
            let mut content = String::new();
            File::open(path).ok()?.take(1 << 16).read_to_string(&mut content).ok()?;
            Some(content)
        }
    }
}

fn text(feed: &Feed, saved: &Saved) -> String {
    let resumes = match &saved.state {
        Ok(Some(state)) => describe(&state.progress),
        Ok(None) => "as a new feed, since nothing is saved".to_owned(),
        Err(refusal) => format!("not at all: {refusal}"),
    };
    let state = saved.state.as_ref().ok().and_then(Option::as_ref);
    let rows = [
        ("feed", Some(feed.name.clone())),
        ("checkpoint", Some(feed.checkpoint.to_string())),
        ("resumes", Some(resumes)),
        ("last token", state.and_then(|state| state.last_token).map(|token| token.to_string())),
        ("epoch", state.map(|state| state.version.epoch.to_string())),
        ("saved at", saved.updated_at.map(report::time)),
        ("owner", saved.owner.clone()),
        ("lease ends", saved.lease_expires_at.map(report::time)),
    ];
    report::table(rows.map(|(name, value)| [name.to_owned(), value.unwrap_or_default()]))
}

fn json(feed: &Feed, saved: &Saved) -> Value {
    json!({
        "feed": feed.name,
        "checkpoint": feed.checkpoint.to_string(),
        "position": saved.progress().and_then(Progress::time).map(report::time),
        "state": saved.state.as_ref().ok(),
        "saved_at": saved.updated_at.map(report::time),
        "owner": saved.owner,
        "lease_expires_at": saved.lease_expires_at.map(report::time),
        "error": saved.state.as_ref().err().map(Fault::message),
    })
}
