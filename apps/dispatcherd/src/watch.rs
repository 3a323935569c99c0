//! `status --watch`.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use console::{Term, truncate_str};
use dispatcher::config::{format_duration, format_time};
use dispatcher::{Fault, FeedOverview, Feeds, Phase};
use dispatcher_daemon::{Signals, one_line, report};
use serde_json::{Value, json};

use crate::cli::Format;
use crate::output::count;

const INTERVAL: Duration = Duration::from_secs(2);
/// Moves the cursor to the top of the terminal, and erases all below it.
const REDRAW: &str = "\x1b[H\x1b[J";

pub(crate) async fn watch(feeds: Feeds, format: Format) -> Result<(), Fault> {
    let mut signals = Signals::listen()?;
    tokio::select! {
        result = repeat(feeds, format) => result,
        _ = signals.stop_requested() => Ok(()),
    }
}

async fn repeat(feeds: Feeds, format: Format) -> Result<(), Fault> {
    let terminal = Some(Term::stdout()).filter(|terminal| terminal.is_term() && !format.json);
    let mut is_first = true;
    loop {
        let text = match async { feeds.clone().discover().await?.overview().await }.await {
            Ok(all) if format.json => format!("{}\n", Value::from_iter(all.iter().map(json))),
            Ok(all) => format!("{}\n{}\n", summary(&all), table(&all)),
            Err(fault) if is_first => return Err(fault),
            // An outage is when this command is needed most, so it goes on.
            Err(fault) if terminal.is_some() => one_line(fault.message()),
            Err(fault) => {
                tracing::warn!(fix = fault.fix(), "{fault}");
                String::new()
            }
        };
        let text = terminal.as_ref().map(|terminal| fit(&text, terminal)).unwrap_or(text);
        // A reader that has gone, as `head` does, ends the command.
        if io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush()).is_err() {
            return Ok(());
        }
        is_first = false;
        tokio::time::sleep(INTERVAL).await;
    }
}

fn fit(text: &str, terminal: &Term) -> String {
    let (height, width) = terminal.size();
    let lines = text.lines().take(usize::from(height).saturating_sub(1));
    let lines = lines.map(|line| format!("{}\n", truncate_str(line, width.into(), "…")));
    REDRAW.to_owned() + &String::from_iter(lines)
}

fn summary(all: &[FeedOverview]) -> String {
    let phases = Phase::WORST_FIRST.into_iter().filter_map(|phase| {
        let feeds = all.iter().filter(|feed| feed.phase == phase).count();
        (feeds > 0).then(|| format!("{feeds} {phase}"))
    });
    let mut owners = BTreeMap::<&str, usize>::new();
    all.iter().flat_map(|feed| &feed.owner).for_each(|name| *owners.entry(name).or_default() += 1);
    let owners = owners.iter().map(|(owner, feeds)| format!("{feeds} on {}", one_line(owner)));
    let total = count(all.len() as u64, "feed");
    let parts = [total, Vec::from_iter(phases).join(", "), Vec::from_iter(owners).join(", ")];
    Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("; ")
}

fn table(all: &[FeedOverview]) -> String {
    let cells = |feed: &FeedOverview| {
        let at = feed.error_at.map(|time| format_time(time) + " ").unwrap_or_default();
        [
            Some(feed.feed.clone()),
            feed.owner.clone(),
            Some(feed.phase.to_string()),
            feed.rate.map(|rate| format!("{rate}/s")),
            feed.lag.map(format_duration),
            feed.error.as_ref().map(|error| at + error),
        ]
        .map(Option::unwrap_or_default)
    };
    report::titled(["FEED", "OWNER", "PHASE", "RATE", "LAG", "LAST ERROR"], all.iter().map(cells))
}

fn json(feed: &FeedOverview) -> Value {
    json!({
        "feed": feed.feed,
        "owner": feed.owner,
        "phase": feed.phase,
        "rate": feed.rate,
        "lag_seconds": feed.lag.map(|lag| lag.as_secs()),
        "error": feed.error,
        "error_at": feed.error_at.map(format_time),
    })
}
