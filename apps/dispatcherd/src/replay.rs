//! `replay`.

use std::io::IsTerminal;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;

use clap::Args;
use dispatcher::bson::DateTime;
use dispatcher::config::{Target, parse_time};
use dispatcher::{
    Fault, Feed, JobRun, PreviewedMessage, ReplayPreview, ReplayReport, ReplayRequest,
};
use dispatcher_daemon::report;
use indicatif::{ProgressBar, ProgressStyle};
use serde_json::json;

use crate::output::{amqp_name, count, interruption, print_report};

#[derive(Args)]
pub(crate) struct Replay {
    /// Only commits or documents made at or after this time, such as 2025-03-01T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<DateTime>,
    /// Only commits or documents made at or before this time, such as 2025-03-01T18:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<DateTime>,
    /// Only the commits with this streamId, or the outbox documents with this key
    #[arg(long, value_name = "ID")]
    stream: Option<String>,
    /// With --stream, only these values of commitSequence, ends included: 5, 5..9, 5.. or ..9
    #[arg(long, value_name = "RANGE", value_parser = parse_sequence)]
    sequence: Option<RangeInclusive<i64>>,
    /// Only the commit or document with this id; may be repeated
    #[arg(long, value_name = "ID")]
    id: Vec<String>,
    /// Publish to this existing exchange instead of the feed's own
    #[arg(long, value_name = "NAME", value_parser = amqp_name, conflicts_with = "to_queue")]
    to_exchange: Option<String>,
    /// Publish straight to this existing queue, so that no other consumer sees the messages
    #[arg(long, value_name = "NAME", value_parser = amqp_name)]
    to_queue: Option<String>,
    /// Send at most this many messages a second
    #[arg(long, value_name = "N", value_parser = parse_rate)]
    rate: Option<NonZeroU32>,
    /// Save the progress under this name, so that the same command continues after an interruption
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// Say what would be sent, and publish and store nothing
    #[arg(long)]
    dry_run: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) async fn replay(feed: &Feed, arguments: Replay) -> Result<(), Fault> {
    let Replay { since, until, stream, sequence, id, to_exchange, to_queue, .. } = arguments;
    let mut request = ReplayRequest::default();
    (request.since, request.until, request.stream) = (since, until, stream);
    (request.sequence, request.ids) = (sequence, id);
    (request.rate, request.job) = (arguments.rate, arguments.job);
    request.target =
        to_exchange.map(Target::Exchange).or(to_queue.map(Target::Queue)).unwrap_or_default();
    if arguments.dry_run {
        preview(feed, &request, arguments.json).await
    } else {
        publish(feed, &request, arguments.json).await
    }
}

async fn publish(feed: &Feed, request: &ReplayRequest, as_json: bool) -> Result<(), Fault> {
    let bar = progress_bar(feed, request).await;
    let replayed =
        feed.replay(request, interruption(), |published| bar.set_position(published)).await;
    bar.finish_and_clear();
    let ReplayReport { published, unroutable, poison, finished, job, error, .. } = replayed?;

    let (messages, name) = (count(published, "message"), request.job.as_deref().unwrap_or(""));
    let continued = match job {
        Some(JobRun::Continued) => format!("Continued the job {name}. "),
        _ => String::new(),
    };
    let text = match unroutable {
        _ if as_json => report::json(json!({
            "feed": feed.name(),
            "published": published,
            "unroutable": unroutable,
            "poison": poison,
            "finished": finished,
            "job": job.map(job_word),
        })),
        _ if job == Some(JobRun::AlreadyFinished) => {
            format!("The job {name} has already finished, so nothing was sent.\n")
        }
        0 => format!("{continued}Published {messages}.\n"),
        _ => format!("{continued}Published {messages}; {unroutable} matched no queue.\n"),
    };
    print_report(feed, &text)?;
    error.map_or(Ok(()), Err)
}

async fn preview(feed: &Feed, request: &ReplayRequest, as_json: bool) -> Result<(), Fault> {
    let ReplayPreview { records, messages, bytes, poison, first, job, error, .. } =
        feed.preview_replay(request).await?;
    let text = if as_json {
        let row = |message: PreviewedMessage| {
            json!({
                "id": message.id,
                "stream": message.stream,
                "exchange": message.exchange,
                "routing_key": message.routing_key,
                "bytes": message.bytes,
            })
        };
        report::json(json!({
            "feed": feed.name(),
            "dry_run": true,
            "records": records,
            "messages": messages,
            "bytes": bytes,
            "poison": poison,
            "job": job.map(job_word),
            "first": Vec::from_iter(first.into_iter().map(row)),
        }))
    } else if job == Some(JobRun::AlreadyFinished) {
        "The job has already finished, so nothing would be sent.\n".to_owned()
    } else {
        let row = |PreviewedMessage { id, stream, exchange, routing_key, bytes, .. }| {
            let (stream, exchange) = (stream.unwrap_or_default(), exchange.unwrap_or_default());
            [id, stream, exchange, routing_key, bytes.to_string()]
        };
        let more = match messages - first.len() as u64 {
            0 => String::new(),
            more => format!("and {more} more\n"),
        };
        let headings = ["MESSAGE", "STREAM", "EXCHANGE", "ROUTING KEY", "BYTES"];
        let table = report::titled(headings, first.into_iter().map(row));
        let (messages, bytes) = (count(messages, "message"), count(bytes, "byte"));
        format!("{table}{more}Would publish {messages}, {bytes} in all. Nothing was sent.\n")
    };
    report::print(&text)?;
    error.map_or(Ok(()), Err)
}

fn job_word(run: JobRun) -> &'static str {
    match run {
        JobRun::New => "new",
        JobRun::Continued => "continued",
        JobRun::AlreadyFinished => "already-finished",
    }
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

fn parse_sequence(text: &str) -> Result<RangeInclusive<i64>, &'static str> {
    let end = |text: &str, open: i64| if text.is_empty() { Ok(open) } else { text.parse() };
    let (first, last) = text.split_once("..").unwrap_or((text, text));
    match (end(first, i64::MIN), end(last, i64::MAX)) {
        (Ok(start), Ok(end)) if !first.is_empty() || !last.is_empty() => Ok(start..=end),
        _ => Err("write a number or a range, such as 5, 5..9, 5.. or ..9"),
    }
}

fn parse_rate(text: &str) -> Result<NonZeroU32, &'static str> {
    text.parse().map_err(|_| "write a whole number of messages a second, from 1 up")
}
