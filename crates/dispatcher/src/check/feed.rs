//! The checks of one feed.

use dispatcher_config::{Finding, Target, Verdict};
use dispatcher_core::{
    Beginning, CollectionId, Fault, OnPoison, OutboxFields, Progress, ResumeState, Source, Start,
};
use dispatcher_mongo_history::{MongoDeleter, check_indexes, check_outbox, collection_warnings};
use dispatcher_mongo_link::{NamespaceKind, Privilege, Privileges};

use super::outbox::check_sample;
use crate::adapters::{AnySource, PublisherCheck};
use crate::backlog::{Backlog, backlog_of, plan};
use crate::checkpoint::describe;
use crate::feed::Feed;
use crate::keys::FeedKeys;

/// All that the feed needs of MongoDB.
pub(super) async fn check(feed: &Feed, granted: &Result<Privileges, Fault>) -> Vec<Finding> {
    let (database, mut source) = (&feed.keys.database, feed.new_source());
    let (source_name, mut needed) = feed.source.needs(database, feed.one_collection());
    needed.extend(feed.store.privileges(feed.settings.on_poison == OnPoison::Quarantine));
    if feed.deletes() {
        needed.extend(MongoDeleter::privileges(database, &feed.keys.collection));
    }
    let mut findings = vec![Privileges::check(granted, &needed, "the feed")];
    source.silence();
    match check_collection(feed, granted).await {
        Ok(more) => {
            findings.extend(check_source(feed, &mut source, source_name).await);
            findings.extend(more);
            let failed = |fault| vec![Finding::of_fault(Verdict::Fail, "collection", &fault)];
            findings.extend(source.check().await.unwrap_or_else(failed));
        }
        // Every other check would only say the same.
        Err(fault) => {
            findings.push(Finding::of_fault(Verdict::Fail, "collection", &fault));
            return with_feed_name(feed, findings);
        }
    }
    let checkpoint = async {
        let saved = feed.new_store().inspect().await?;
        // The cause may be gone, and a failing check could keep the feed from starting again.
        let halt = saved.halt_fault().filter(|_| saved.state.is_ok());
        findings.extend(halt.map(|halt| Finding::of_fault(Verdict::Warn, "halt", &halt)));
        check_checkpoint(feed, &mut source, saved.state?).await
    };
    let checkpoint = checkpoint.await;
    findings.push(
        checkpoint.unwrap_or_else(|fault| Finding::of_fault(Verdict::Fail, "checkpoint", &fault)),
    );
    with_feed_name(feed, findings)
}

pub(super) async fn check_publisher(feed: &Feed) -> Result<Vec<Finding>, Fault> {
    let finding = feed.check_publisher(&Target::Feed, PublisherCheck::Feed(&feed.settings)).await?;
    Ok(with_feed_name(feed, finding.into_iter().collect()))
}

fn with_feed_name(feed: &Feed, mut findings: Vec<Finding>) -> Vec<Finding> {
    findings.iter_mut().for_each(|finding| finding.feed = Some(feed.name.clone()));
    findings
}

/// Fails if the feed cannot follow what it names.
async fn check_collection(
    feed: &Feed,
    granted: &Result<Privileges, Fault>,
) -> Result<Vec<Finding>, Fault> {
    let (link, database) = (&feed.mongo, &feed.keys.database);
    let warn = |warning: String| Finding::new(Verdict::Warn, "collection", warning);
    let Some(collection) = feed.one_collection() else {
        link.require_database(database).await?;
        let warning = link.database_warning(database, |name| !feed.watches(name)).await;
        return Ok(Vec::from_iter(warning.map(warn)));
    };
    if link.require_collection(database, collection).await? == NamespaceKind::Missing {
        return Ok(Vec::from_iter(link.missing_collection(database, collection).await.map(warn)));
    } else if feed.publishes_changes() {
        return Ok(Vec::new());
    }
    let mut findings = match &feed.outbox {
        Some(fields) => check_outbox_feed(feed, fields).await?,
        None => vec![index_finding(check_indexes(link, database, collection).await.err())],
    };
    match collection_warnings(link, database, collection, feed.settings.records).await {
        Ok(warnings) => findings.extend(warnings.into_iter().map(warn)),
        Err(fault) => findings.push(Finding::of_fault(Verdict::Fail, "collection", &fault)),
    }
    let listing = Privilege::new(database, collection, &["listIndexes"]);
    if let Some(lacking) = granted.as_ref().ok().and_then(|granted| granted.lacks(&listing)) {
        let detail = format!("a TTL index cannot be seen without {lacking}");
        findings.push(Finding::new(Verdict::Skip, "expiry", detail));
    }
    Ok(findings)
}

async fn check_outbox_feed(feed: &Feed, fields: &OutboxFields) -> Result<Vec<Finding>, Fault> {
    let FeedKeys { database, collection, .. } = &feed.keys;
    let concerns = check_outbox(&feed.mongo, database, collection, fields).await?;
    let order = concerns.order.map(|fault| Finding::of_fault(Verdict::Warn, "order", &fault));
    let findings = [index_finding(concerns.index), check_sample(feed, fields).await?];
    Ok(findings.into_iter().chain(order).collect())
}

fn index_finding(fault: Option<Fault>) -> Finding {
    match fault {
        Some(fault) => Finding::of_fault(Verdict::Fail, "indexes", &fault),
        None => Finding::new(
            Verdict::Ok,
            "indexes",
            "the collection has the indexes that a replay needs",
        ),
    }
}

async fn check_source(feed: &Feed, source: &mut AnySource, source_name: &str) -> Vec<Finding> {
    let watch = async {
        let now = source.now().await?;
        source.open(&now).await?;
        source.read(1).await.map(|_| now.history.collection)
    };
    let detail =
        format!("reads {}.{} through {source_name}", feed.keys.database, feed.keys.collection);
    match watch.await {
        Ok(CollectionId::Unknown) if !feed.publishes_changes() => vec![
            Finding::new(Verdict::Ok, "source", detail),
            Finding::new(
                Verdict::Warn,
                "collection id",
                format!(
                    "the user may not read the collection's id, so the feed halts if it loses its \
                     oplog position before it has seen a {}",
                    feed.settings.records.noun()
                ),
            )
            .with_fix(format!(
                "grant the MongoDB user the action listCollections on {}",
                feed.keys.database
            )),
        ],
        Ok(_) => vec![Finding::new(Verdict::Ok, "source", detail)],
        Err(fault) => vec![Finding::of_fault(Verdict::Fail, "source", &fault)],
    }
}

async fn check_checkpoint(
    feed: &Feed,
    source: &mut AnySource,
    state: Option<ResumeState>,
) -> Result<Finding, Fault> {
    let finding = |verdict, detail: String| Finding::new(verdict, "checkpoint", detail);
    let Some(state) = state else {
        feed.store.check()?;
        let progress = plan(&Beginning::new_feed(feed.settings.start), feed, source).await?;
        let begins = match (feed.settings.start, &progress) {
            (Start::Now, _) => "now, as `start` says, and skips what is stored".to_owned(),
            (Start::Auto, Progress::Live(_)) => "now, since nothing is stored".to_owned(),
            _ if feed.publishes_changes() => "with a resync and a snapshot".to_owned(),
            (Start::Auto, _) => {
                format!("with all stored {}s, since all are recent", feed.settings.records.noun())
            }
            _ => format!("{}, as `start` says", describe(&progress)),
        };
        return Ok(finding(
            Verdict::Ok,
            format!("{} is new, so the feed begins {begins}", feed.store.location()),
        ));
    };
    Ok(match backlog_of(feed, source, &state).await? {
        Backlog::Lost(why) => {
            let recovery =
                if feed.publishes_changes() { "sends a resync" } else { "catches up by itself" };
            finding(Verdict::Warn, format!("its position is lost: {why}")).with_fix(format!(
                "start the feed, which {recovery}; a larger oplog would let the feed be down for \
                 longer"
            ))
        }
        _ => finding(Verdict::Ok, format!("resumes {}", describe(&state.progress))),
    })
}
