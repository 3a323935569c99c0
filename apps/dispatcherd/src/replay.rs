//! `replay`.

use std::io::IsTerminal;

use dispatcher::config::Target;
use dispatcher::{Fault, Feed, ReplayReport, ReplayRequest};
use dispatcher_daemon::report;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use crate::cli::Replay;
use crate::output::{count, interruption, print_report};

pub(crate) async fn replay(feed: &Feed, arguments: Replay) -> Result<(), Fault> {
    let Replay { since, until, stream, to_exchange, to_queue, format } = arguments;
    let mut request = ReplayRequest::default();
    (request.since, request.until, request.stream) = (since, until, stream);
    request.target =
        to_exchange.map(Target::Exchange).or(to_queue.map(Target::Queue)).unwrap_or_default();

    let bar = progress_bar(feed, &request).await;
    let replayed =
        feed.replay(&request, interruption(), |published| bar.set_position(published)).await;
    bar.finish_and_clear();
    let ReplayReport { published, unroutable, poison, finished, error, .. } = replayed?;

    let messages = count(published, "message");
    let text = match unroutable {
        _ if format.json => report::json(json!({
            "feed": feed.name(),
            "published": published,
            "unroutable": unroutable,
            "poison": poison,
            "finished": finished,
        })),
        0 => format!("Published {messages}.\n"),
        _ => format!("Published {messages}; {unroutable} matched no queue.\n"),
    };
    print_report(feed, &text)?;
    error.map_or(Ok(()), Err)
}

/// It draws only on a terminal.
async fn progress_bar(feed: &Feed, request: &ReplayRequest) -> ProgressBar {
    let length =
        if std::io::stderr().is_terminal() { feed.replay_length(request).await } else { None };
    let (bar, template) = match length {
        Some(commits) => {
            (ProgressBar::new(commits), "{wide_bar} {human_pos}/{human_len} commits, {eta} left")
        }
        None => (ProgressBar::no_length(), "{spinner} {human_pos} messages"),
    };
    ProgressStyle::with_template(template).into_iter().fold(bar, ProgressBar::with_style)
}
