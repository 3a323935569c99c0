//! `replay`: publishes stored commits again.

use std::io::IsTerminal;

use dispatcher_core::Status;
use dispatcher_daemon::{Error, report};
use dispatcher_mongo_history::HistorySource;
use dispatcher_runtime::encode::Envelope;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use super::resend::{Ending, Resender, Sent};
use super::{count, of_feed};
use crate::adapters::Target;
use crate::cli::Replay;
use crate::config::{Content, Feed, Setup};

pub(super) async fn replay(setup: &Setup, wanted: &Replay) -> Result<(), Error> {
    let feed = setup.only_feed()?;
    refuse_the_impossible(feed, wanted)?;
    setup.require_broker()?;
    let target = match (&wanted.to_exchange, &wanted.to_queue) {
        (Some(exchange), _) => Target::Exchange(exchange),
        (_, Some(queue)) => Target::Queue(queue),
        _ => Target::Feed,
    };
    let mut source = HistorySource::new(&setup.mongo, &feed.database, &feed.collection);
    source = wanted.since.into_iter().fold(source, HistorySource::since);
    source = wanted.until.into_iter().fold(source, HistorySource::until);
    source = wanted.stream.as_deref().into_iter().fold(source, HistorySource::stream);

    setup.mongo.deployment().await?;
    if let Some(warning) = setup.mongo.missing_collection(&feed.database, &feed.collection).await {
        return Err(Error::failure(warning));
    }
    let bar = progress_bar(feed, &source).await;
    let mut resender = Resender::new(setup, feed, target).await?;
    resender.mark = Some("replayed");

    let sent = resender.send(source, |status| bar.set_position(status.published)).await;
    bar.finish_and_clear();
    let Sent { status, ending } = sent?;

    let finished = matches!(ending, Ending::Finished);
    resender.print(&if wanted.format.json {
        report::json(json!({
            "feed": feed.name,
            "published": status.published,
            "unroutable": status.unroutable,
            "poison": status.quarantined,
            "finished": finished,
        }))
    } else {
        summary(&status)
    })?;
    match ending {
        Ending::Finished => shortfall(&status, wanted),
        Ending::Halted(fault) => Err(of_feed(&feed.name, &fault)),
        Ending::Interrupted(error) => Err(error.with_fix("run it again; it starts over")),
    }
}

fn refuse_the_impossible(feed: &Feed, wanted: &Replay) -> Result<(), Error> {
    let own_exchanges =
        matches!(feed.content, Content::Events { envelope: Envelope::MassTransit, .. });
    if feed.publishes_changes() {
        Err(Error::usage(format!(
            "the feed {:?} publishes changes, which are not stored",
            feed.name
        )))
    } else if wanted.since.zip(wanted.until).is_some_and(|(since, until)| since > until) {
        Err(Error::usage("--since is later than --until"))
    } else if own_exchanges && wanted.to_exchange.is_some() {
        Err(Error::usage("a MassTransit message goes to the exchange of its type")
            .with_fix("use --to-queue, or leave out --to-exchange"))
    } else {
        Ok(())
    }
}

/// It draws only on a terminal.
async fn progress_bar(feed: &Feed, source: &HistorySource) -> ProgressBar {
    // Nobody knows how many events there are, and a large count can time out.
    let counts = std::io::stderr().is_terminal() && matches!(feed.content, Content::Commits);
    let (bar, template) = match if counts { source.count().await.ok() } else { None } {
        Some(commits) => {
            (ProgressBar::new(commits), "{wide_bar} {human_pos}/{human_len} commits, {eta} left")
        }
        None => (ProgressBar::no_length(), "{spinner} {human_pos} messages"),
    };
    ProgressStyle::with_template(template).into_iter().fold(bar, ProgressBar::with_style)
}

fn summary(status: &Status) -> String {
    let published = count(status.published, "message");
    match status.unroutable {
        0 => format!("Published {published}.\n"),
        unroutable => format!("Published {published}; {unroutable} matched no queue.\n"),
    }
}

/// A script must not take a replay that left something out for a whole one.
fn shortfall(status: &Status, wanted: &Replay) -> Result<(), Error> {
    if status.quarantined > 0 {
        let poison = count(status.quarantined, "poison commit");
        Err(Error::failure(format!("passed over {poison}"))
            .with_fix("the log names each with its cause; a replay stores none in the quarantine"))
    } else if status.unroutable > 0 && wanted.to_queue.is_some() {
        Err(Error::failure("the queue was deleted during the replay"))
    } else if status.unroutable > 0 {
        let cause = match status.published {
            0 => "no message reached a queue".to_owned(),
            _ => format!("{} reached no queue", count(status.unroutable, "message")),
        };
        Err(Error::failure(cause).with_fix("bind a queue to the exchange, or pass --to-queue"))
    } else {
        Ok(())
    }
}
