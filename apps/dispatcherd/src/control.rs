//! `pause`, `resume` and `retry`.

use dispatcher::{Fault, Feed, Feeds};
use dispatcher_daemon::report;
use serde_json::json;
use tracing::Level;

use crate::cli::{Chosen, Flags, Format};
use crate::config;
use crate::output::of_feed;

pub(crate) async fn pause(flags: &Flags, chosen: Chosen) -> Result<(), Fault> {
    let feeds = feeds(flags, &chosen).await?;
    print_results(feeds.pause().await, |()| "paused", chosen.format)
}

pub(crate) async fn resume(flags: &Flags, chosen: Chosen) -> Result<(), Fault> {
    let feeds = feeds(flags, &chosen).await?;
    print_results(feeds.for_each(Feed::resume).await, |()| "resumed", chosen.format)
}

pub(crate) async fn retry(flags: &Flags, chosen: Chosen) -> Result<(), Fault> {
    let feeds = feeds(flags, &chosen).await?;
    print_results(feeds.for_each(Feed::retry).await, |()| "retried", chosen.format)
}

/// Prints what became of each feed, and fails with the first failure.
pub(crate) fn print_results<T: Copy>(
    results: Vec<(&Feed, Result<T, Fault>)>,
    word: impl Fn(T) -> &'static str,
    format: Format,
) -> Result<(), Fault> {
    let rows = results.iter().map(|(feed, result)| match result {
        Ok(done) => (feed.name(), word(*done), None),
        Err(fault) => (feed.name(), "failed", Some(fault.message())),
    });
    report::print(&if format.json {
        let row = |(feed, result, error)| json!({ "feed": feed, "result": result, "error": error });
        report::json(Vec::from_iter(rows.map(row)))
    } else {
        let cells = rows.map(|(feed, result, error)| [feed, result, error.unwrap_or_default()]);
        report::titled(["FEED", "RESULT", "ERROR"], cells.map(|row| row.map(str::to_owned)))
    })?;
    let failure =
        results.iter().find_map(|(feed, it)| Some(of_feed(feed.name(), it.as_ref().err()?)));
    failure.map_or(Ok(()), Err)
}

async fn feeds(flags: &Flags, chosen: &Chosen) -> Result<Feeds, Fault> {
    let config = config::read(flags, Level::WARN)?;
    let mut flags = flags.clone();
    flags.feed.extend_from_slice(&chosen.feeds);
    let feeds = config::feeds(&config, &flags)?.discover().await?;
    if flags.feed.is_empty() && feeds.all().len() != 1 {
        return Err(Fault::config("the command names no feed")
            .with_fix("name the feeds after the command, or write '*' for all"));
    }
    Ok(feeds)
}
