//! `checkpoint show`, `reset` and `move-back`.

use dispatcher::config::format_time;
use dispatcher::{Fault, Feed, Feeds, Reset, Start, StoredCheckpoint, describe};
use dispatcher_daemon::{one_line, report};
use serde_json::{Value, json};

use crate::cli::{Checkpoint, Format};
use crate::control::print_results;
use crate::output::of_feed;

pub(crate) async fn execute(feeds: &Feeds, verb: Checkpoint) -> Result<(), Fault> {
    match verb {
        Checkpoint::Show(format) => show(feeds, format).await,
        Checkpoint::Reset { to, force, format } => reset(feeds.only()?, to, force, format).await,
        Checkpoint::MoveBack(format) => {
            let results = feeds.for_each(Feed::move_checkpoint_back).await;
            print_results(
                results,
                |has_moved| if has_moved { "moved" } else { "unchanged" },
                format,
            )
        }
    }
}

async fn show(feeds: &Feeds, format: Format) -> Result<(), Fault> {
    let mut all = Vec::new();
    for feed in feeds.all() {
        all.push((feed, feed.checkpoint().await?));
    }
    report::print(&if format.json {
        report::json(all.iter().map(|(feed, saved)| json(feed, saved)).collect::<Vec<_>>())
    } else {
        all.iter().map(|(feed, saved)| text(feed, saved)).collect::<Vec<_>>().join("\n")
    })?;
    all.iter()
        .find_map(|(feed, saved)| Some(of_feed(feed.name(), saved.state.as_ref().err()?)))
        .map_or(Ok(()), Err)
}

async fn reset(feed: &Feed, to: Start, force: bool, format: Format) -> Result<(), Fault> {
    let Reset { old, old_content, new, .. } = feed.reset_checkpoint(to, force).await?;
    report::print(&if format.json {
        report::json(json!({ "old": json(feed, &old), "old_content": old_content, "new": new }))
    } else {
        let (old, new) = (text(feed, &old), describe(&new));
        let held = old_content.map(|content| format!("It held {}\n\n", one_line(&content)));
        let held = held.unwrap_or_default();
        format!("The checkpoint was:\n\n{old}\n{held}The feed now resumes {new}.\n")
    })
}

fn text(feed: &Feed, saved: &StoredCheckpoint) -> String {
    let resumes = match &saved.state {
        Ok(Some(state)) => describe(&state.progress),
        Ok(None) => "as a new feed, since nothing is saved".to_owned(),
        Err(refusal) => format!("not at all: {refusal}"),
    };
    let state = saved.state.as_ref().ok().and_then(Option::as_ref);
    let rows = [
        ("feed", Some(feed.name().to_owned())),
        ("checkpoint", Some(feed.checkpoint_location())),
        ("resumes", Some(resumes)),
        ("last token", state.and_then(|state| state.last_token).map(|token| token.to_string())),
        ("epoch", state.map(|state| state.version.epoch.to_string())),
        ("saved at", saved.updated_at.map(format_time)),
        ("owner", saved.owner.clone()),
        ("lease ends", saved.lease_expires_at.map(format_time)),
        ("paused", saved.is_paused.then(|| "yes".to_owned())),
        ("halt", saved.halt_fault().map(|halt| halt.message().to_owned())),
    ];
    report::table(rows.map(|(name, value)| [name.to_owned(), value.unwrap_or_default()]))
}

fn json(feed: &Feed, saved: &StoredCheckpoint) -> Value {
    json!({
        "feed": feed.name(),
        "checkpoint": feed.checkpoint_location(),
        "position": saved.state.as_ref().ok().and_then(|state| state.as_ref()?.progress.time()).map(format_time),
        "state": saved.state.as_ref().ok(),
        "saved_at": saved.updated_at.map(format_time),
        "owner": saved.owner,
        "lease_expires_at": saved.lease_expires_at.map(format_time),
        "paused": saved.is_paused,
        "halt": saved.halt.as_ref().map(|halt| {
            json!({ "reason": halt.reason, "fix": halt.fix, "at": format_time(halt.at) })
        }),
        "error": saved.state.as_ref().err().map(Fault::message),
    })
}
