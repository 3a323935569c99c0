//! `status`.

use dispatcher::config::{format_duration, format_time};
use dispatcher::{Fault, FeedStatus, Feeds};
use dispatcher_daemon::report;
use serde_json::{Value, json};

use crate::cli::Format;
use crate::output::of_feed;

pub(crate) async fn status(feeds: &Feeds, format: Format) -> Result<(), Fault> {
    let all = feeds.status().await?;
    report::print(&if format.json {
        report::json(all.iter().map(json).collect::<Vec<_>>())
    } else {
        table(&all)
    })?;
    all.iter()
        .find_map(|status| Some(of_feed(&status.feed, status.error.as_ref()?)))
        .map_or(Ok(()), Err)
}

fn table(all: &[FeedStatus]) -> String {
    let headings =
        ["FEED", "OWNER", "PHASE", "POSITION", "LAG", "OPLOG HEADROOM", "QUARANTINED", "SNAPSHOT"];
    if all.iter().any(|status| status.snapshot.is_some()) {
        return report::titled(headings, all.iter().map(cells));
    }
    let [headings @ .., _] = headings;
    report::titled(headings, all.iter().map(cells).map(|[cells @ .., _]| cells))
}

fn cells(status: &FeedStatus) -> [String; 8] {
    [
        Some(status.feed.clone()),
        status.owner.clone(),
        Some(status.phase.to_owned()),
        status.position.map(format_time),
        status.lag.map(format_duration),
        status.oplog_headroom.map(format_duration),
        status.quarantined.map(|count| count.to_string()),
        status.snapshot.as_ref().map(ToString::to_string),
    ]
    .map(Option::unwrap_or_default)
}

fn json(status: &FeedStatus) -> Value {
    json!({
        "feed": status.feed,
        "owner": status.owner,
        "phase": status.phase,
        "position": status.position.map(format_time),
        "lag_seconds": status.lag.map(|lag| lag.as_secs()),
        "oplog_headroom_seconds": status.oplog_headroom.map(|headroom| headroom.as_secs()),
        "quarantined": status.quarantined,
        "snapshot": status.snapshot,
        "error": status.error.as_ref().map(Fault::message),
    })
}
