//! `quarantine list`, `redrive` and `drop`.

use dispatcher_core::{Fault, OnPoison, OnUnroutable};
use dispatcher_daemon::{Error, report};
use dispatcher_mongo_history::HistorySource;
use dispatcher_store_mongo::{MongoStore, Quarantined};
use serde_json::{Value, json};

use super::resend::{Ending, Resender, Sent};
use super::{count, of_feed};
use crate::adapters::{AnyStore, Target};
use crate::cli::{Format, Quarantine};
use crate::config::{Feed, Setup};

const PAGE: u32 = 100;

pub(super) async fn execute(setup: &Setup, verb: Quarantine) -> Result<(), Error> {
    match verb {
        Quarantine::List { limit, format } => list(setup, limit, format).await,
        Quarantine::Redrive { id, format, .. } => redrive(setup, id.as_deref(), format).await,
        Quarantine::Drop { id, format } => {
            let (feed, store) = only_store(setup).await?;
            let record = find(feed, &store, &id).await?;
            store.remove_quarantined(&record).await?;
            report::print(&results(&[(record, Fate::Dropped)], format))
        }
    }
}

enum Fate {
    Published,
    Dropped,
    Missing,
    Unroutable,
    Failed(Fault),
}

async fn list(setup: &Setup, limit: u32, format: Format) -> Result<(), Error> {
    let mut all = Vec::new();
    for feed in &setup.feeds {
        let Some(store) = store(setup, feed)? else { continue };
        // The user of a feed that never quarantines need not be allowed that collection.
        let unused = feed.settings.on_poison != OnPoison::Quarantine;
        if unused && store.inspect().await?.quarantined == 0 {
            continue;
        }
        let records = store.quarantined(0, limit.saturating_add(1)).await;
        let mut records = records.map_err(|fault| of_feed(&feed.name, &fault))?;
        if records.len() > limit as usize {
            records.pop();
            tracing::warn!(feed = feed.name, "there are more than {limit}; raise --limit");
        }
        all.extend(records.into_iter().map(|record| (&feed.name, record)));
    }
    report::print(&if format.json {
        let row = |(feed, record): (&String, Quarantined)| {
            json!({
                "feed": feed,
                "key": record.key,
                "id": record.id,
                "stream_id": record.stream_id,
                "quarantined_at": report::time(record.quarantined_at),
                "reason": record.reason,
            })
        };
        report::json(all.into_iter().map(row).collect::<Vec<_>>())
    } else if all.is_empty() {
        "Nothing is in quarantine.\n".to_owned()
    } else {
        let row = |(feed, record): (&String, Quarantined)| {
            let at = report::time(record.quarantined_at);
            [
                feed.clone(),
                record.key,
                short(&record.id),
                short(&record.stream_id),
                at,
                record.reason,
            ]
        };
        report::titled(["FEED", "KEY", "ID", "STREAM", "SINCE", "REASON"], all.into_iter().map(row))
    })
}

async fn redrive(setup: &Setup, id: Option<&str>, format: Format) -> Result<(), Error> {
    let (feed, store) = only_store(setup).await?;
    setup.require_broker()?;
    let records = match id {
        Some(id) => vec![find(feed, &store, id).await?],
        None => every_record(&store).await?,
    };
    let mut resender = Resender::new(setup, feed, Target::Feed).await?;
    resender.settings.on_poison = OnPoison::Halt;
    resender.settings.on_unroutable = OnUnroutable::Ignore;

    let mut done = Vec::new();
    let outcome = async {
        for record in records {
            let source = HistorySource::new(&setup.mongo, &feed.database, &feed.collection);
            let source = source.documents([record.document_id.clone()]);
            let fate = publish(&mut resender, source).await?;
            if matches!(fate, Fate::Published) {
                store.remove_quarantined(&record).await?;
            }
            done.push((record, fate));
        }
        Ok::<_, Error>(())
    }
    .await;
    resender.print(&results(&done, format))?;
    outcome?;
    match done.iter().filter(|(_, fate)| !matches!(fate, Fate::Published)).count() {
        0 => Ok(()),
        left => Err(Error::failure(format!("{} left in quarantine", count(left as u64, "commit")))
            .with_fix("mend the cause and redrive again, or run `dispatcherd quarantine drop`")),
    }
}

async fn publish(resender: &mut Resender<'_>, source: HistorySource) -> Result<Fate, Error> {
    if source.count().await? == 0 {
        return Ok(Fate::Missing);
    }
    let Sent { status, ending } = resender.send(source, |_| {}).await?;
    match ending {
        Ending::Interrupted(error) => Err(error),
        Ending::Halted(fault) => Ok(Fate::Failed(fault)),
        Ending::Finished if status.unroutable > 0 => Ok(Fate::Unroutable),
        Ending::Finished => Ok(Fate::Published),
    }
}

async fn every_record(store: &MongoStore) -> Result<Vec<Quarantined>, Fault> {
    let mut records = Vec::new();
    loop {
        let page = store.quarantined(records.len() as u64, PAGE).await?;
        if page.is_empty() {
            return Ok(records);
        }
        records.extend(page);
    }
}

async fn find(feed: &Feed, store: &MongoStore, id: &str) -> Result<Quarantined, Error> {
    store.find_quarantined(id).await?.ok_or_else(|| {
        Error::failure(format!("the feed {:?} has no {id:?} in quarantine", feed.name))
            .with_fix("take an id or a key from `dispatcherd quarantine list`")
    })
}

fn store(setup: &Setup, feed: &Feed) -> Result<Option<Box<MongoStore>>, Error> {
    Ok(match AnyStore::new(&setup.mongo, feed)? {
        AnyStore::Mongo(store) => Some(store),
        #[cfg(feature = "store-file")]
        AnyStore::File(_) => None,
    })
}

/// Records are kept by checkpoint key, and only the checkpoint says which feed that key serves.
async fn only_store(setup: &Setup) -> Result<(&Feed, Box<MongoStore>), Error> {
    let feed = setup.only_feed()?;
    let none = || Error::usage("a feed with a checkpoint file has no quarantine");
    let store = store(setup, feed)?.ok_or_else(none)?;
    if let Err(refusal) = store.inspect().await?.state {
        return Err(of_feed(&feed.name, &refusal)
            .with_fix("use the config of the feed that quarantined the commits"));
    }
    Ok((feed, store))
}

fn results(done: &[(Quarantined, Fate)], format: Format) -> String {
    let rows = done.iter().map(|(record, fate)| (record, fate.words()));
    if format.json {
        let row = |(record, (result, detail)): (&Quarantined, _)| -> Value {
            json!({ "key": record.key, "id": record.id, "result": result, "detail": detail })
        };
        report::json(rows.map(row).collect::<Vec<_>>())
    } else if done.is_empty() {
        "Nothing was redriven.\n".to_owned()
    } else {
        let rows = rows.map(|(record, (result, detail))| {
            [short(&record.id), result.to_owned(), detail.unwrap_or_default().to_owned()]
        });
        report::titled(["ID", "RESULT", "DETAIL"], rows)
    }
}

impl Fate {
    fn words(&self) -> (&'static str, Option<&str>) {
        match self {
            Self::Published => ("published", None),
            Self::Dropped => ("dropped", None),
            Self::Missing => ("missing", Some("the commit no longer exists")),
            Self::Unroutable => ("unroutable", Some("a message of it matched no queue")),
            Self::Failed(fault) => ("failed", Some(fault.message())),
        }
    }
}

/// A commit can be in quarantine for the very length of its id.
fn short(text: &str) -> String {
    match text.char_indices().nth(40) {
        Some((at, _)) => format!("{}…", &text[..at]),
        None => text.to_owned(),
    }
}
