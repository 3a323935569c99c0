//! `quarantine list`, `redrive` and `drop`.

use dispatcher::config::format_time;
use dispatcher::{Fault, Feed, Feeds, Quarantined, RedriveResult};
use dispatcher_daemon::report;
use serde_json::json;

use crate::cli::{Format, Quarantine};
use crate::output::{count, interruption, print_report};

/// A record, what became of it, and why.
type Row<'a> = (&'a Quarantined, &'static str, Option<&'a str>);

pub(crate) async fn execute(feeds: &Feeds, verb: Quarantine) -> Result<(), Fault> {
    match verb {
        Quarantine::List { limit, format } => list(feeds, limit, format).await,
        Quarantine::Redrive { id, format, .. } => {
            redrive(feeds.only()?, id.as_deref(), format).await
        }
        Quarantine::Drop { id, format } => {
            let record = feeds.only()?.drop_quarantined(&id).await?;
            report::print(&results(&[(&record, "dropped", None)], format))
        }
    }
}

async fn list(feeds: &Feeds, limit: u32, format: Format) -> Result<(), Fault> {
    let mut all = Vec::new();
    for feed in feeds.all() {
        let mut records = feed.quarantined(limit.saturating_add(1)).await?;
        if records.len() > limit as usize {
            records.pop();
            tracing::warn!(
                feed = feed.name(),
                "the quarantine has more than {limit} commits; raise --limit to list them all"
            );
        }
        all.extend(records.into_iter().map(|record| (feed.name(), record)));
    }
    report::print(&if format.json {
        let row = |(feed, record): (&str, Quarantined)| {
            json!({
                "feed": feed,
                "key": record.key,
                "id": record.id,
                "stream_id": record.stream_id,
                "quarantined_at": format_time(record.quarantined_at),
                "reason": record.reason,
            })
        };
        report::json(all.into_iter().map(row).collect::<Vec<_>>())
    } else if all.is_empty() {
        "Nothing is in quarantine.\n".to_owned()
    } else {
        let row = |(feed, record): (&str, Quarantined)| {
            let at = format_time(record.quarantined_at);
            [
                feed.to_owned(),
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

async fn redrive(feed: &Feed, id: Option<&str>, format: Format) -> Result<(), Fault> {
    let redrive = feed.redrive(id, interruption()).await?;
    let rows = Vec::from_iter(redrive.results.iter().map(|(record, result)| match result {
        RedriveResult::Published => (record, "published", None),
        RedriveResult::Missing => (record, "missing", Some("the commit no longer exists")),
        RedriveResult::Unroutable => {
            (record, "unroutable", Some("one of its messages matched no queue"))
        }
        RedriveResult::Failed(fault) => (record, "failed", Some(fault.message())),
    }));
    print_report(feed, &results(&rows, format))?;
    let left = redrive.results.iter().filter(|(_, result)| *result != RedriveResult::Published);
    match (redrive.error, left.count() as u64) {
        (Some(fault), _) => Err(fault),
        (None, 0) => Ok(()),
        (None, left) => Err(Fault::fatal(format!("{} left in quarantine", count(left, "commit")))
            .with_fix("remove the cause and redrive again, or run `dispatcherd quarantine drop`")),
    }
}

fn results(rows: &[Row], format: Format) -> String {
    if format.json {
        let row = |(record, result, detail): &Row| json!({ "key": record.key, "id": record.id, "result": result, "detail": detail });
        report::json(rows.iter().map(row).collect::<Vec<_>>())
    } else if rows.is_empty() {
        "Nothing was redriven.\n".to_owned()
    } else {
        let row = |&(record, result, detail): &Row| {
            [short(&record.id), result.to_owned(), detail.unwrap_or_default().to_owned()]
        };
        report::titled(["ID", "RESULT", "DETAIL"], rows.iter().map(row))
    }
}

/// A commit can be in quarantine for the very length of its id.
fn short(text: &str) -> String {
    match text.char_indices().nth(40) {
        Some((at, _)) => format!("{}…", &text[..at]),
        None => text.to_owned(),
    }
}
