//! `trace`.

use std::time::Duration;

use clap::Args;
use dispatcher::config::format_time;
use dispatcher::{CorrelationId, Fault, Feeds, Message, Passed, Trace, TracedRecord};
use dispatcher_daemon::report;
use serde_json::{Map, Value, json};

use crate::output::{body_field, count, of_feed};

#[derive(Args)]
pub(crate) struct TraceArguments {
    /// The id of a commit or an outbox document, its _id, or the message id of one of its events
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    id: String,
    /// Give up after this many seconds, and report what is not known by then
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=86_400))]
    timeout: u64,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) async fn trace(feeds: &Feeds, arguments: TraceArguments) -> Result<(), Fault> {
    let trace = feeds.trace(&arguments.id, Duration::from_secs(arguments.timeout)).await?;
    report::print(&if arguments.json { report::json(to_json(&trace)) } else { to_text(&trace) })?;
    if let Some((feed, fault)) = trace.failures.first() {
        let failed = count(trace.failures.len() as u64, "feed");
        return Err(of_feed(feed, fault).with_context(format!("{failed} could not be searched")));
    }
    if trace.records.is_empty() {
        return Err(Fault::fatal(format!("nothing has the id {:?}", arguments.id)).with_fix(
            "check the id and the config, and pass --feed if it may have been deleted; an outbox \
             with after_delivery = \"delete\" keeps no document that it has delivered",
        ));
    }
    let fault = trace.records.iter().find_map(|it| Some(of_feed(&it.feed, &verdict(it).1?)));
    fault.map_or(Ok(()), Err)
}

/// One word for scripts, and the error to exit with unless that word is `passed`.
fn verdict(record: &TracedRecord) -> (&'static str, Option<Fault>) {
    let not_passed = |fix| Fault::fatal("the checkpoint has not passed it").with_fix(fix);
    let (word, fault) = match (&record.quarantined, &record.messages, &record.passed) {
        (Some(_), ..) => {
            let fix = "remove the cause, and run `dispatcherd quarantine redrive`";
            ("quarantined", Fault::fatal("it is in quarantine").with_fix(fix))
        }
        (_, Err(poison), _) => ("poison", poison.clone().with_context("it cannot be published")),
        (.., Passed::Yes) => return ("passed", None),
        (.., Passed::No) => {
            ("pending", not_passed("`dispatcherd status` shows whether the feed runs, and its lag"))
        }
        (.., Passed::NoCheckpoint) => {
            ("pending", not_passed("start the feed; `dispatcherd check` says where it will begin"))
        }
        (.., Passed::Unknown(why)) => (
            "unknown",
            why.clone().with_context("cannot tell whether the checkpoint has passed it"),
        ),
    };
    (word, Some(fault))
}

/// Whether the checkpoint has passed it, and why not or why that is unknown.
fn passed(record: &TracedRecord) -> (Option<bool>, Option<&str>) {
    match &record.passed {
        Passed::Yes => (Some(true), None),
        Passed::No => (Some(false), Some("the feed has yet to send it")),
        Passed::NoCheckpoint => (Some(false), Some("the feed has no checkpoint yet")),
        Passed::Unknown(why) => (None, Some(why.message())),
    }
}

/// The correlation id, and whether each attempt gets a random one instead.
fn correlation_id(message: &Message) -> (Option<&str>, bool) {
    match &message.correlation_id {
        CorrelationId::Text(id) => (Some(id), false),
        CorrelationId::Automatic => (None, message.content_type == "application/json"),
        _ => (None, false),
    }
}

fn to_json(trace: &Trace) -> Value {
    let failure = |(feed, fault): &(String, Fault)| json!({ "feed": feed, "error": fault.message(), "fix": fault.fix() });
    json!({
        "found": Vec::from_iter(trace.records.iter().map(record_json)),
        "searched": trace.searched,
        "feeds_of_changes": trace.skipped,
        "not_searched": Vec::from_iter(trace.failures.iter().map(failure)),
    })
}

fn record_json(record: &TracedRecord) -> Value {
    let (passed, reason) = passed(record);
    let quarantined = record.quarantined.as_ref();
    let messages = record.messages.as_ref();
    json!({
        "feed": record.feed,
        "namespace": record.namespace,
        "id": record.id,
        "stream": record.stream,
        "state": verdict(record).0,
        "stored": record.stored,
        "passed": passed,
        "reason": reason,
        "checkpoint": record.checkpoint.map(format_time),
        "owner": record.owner,
        "halt": record.halt.as_ref().map(Fault::message),
        "quarantined": quarantined.map(|(at, why)| json!({ "at": format_time(*at), "reason": why })),
        "messages": messages.ok().map(|all| Vec::from_iter(all.iter().map(message_json))),
        "no_messages": messages.err().map(Fault::message),
    })
}

fn message_json(message: &Message) -> Value {
    let headers = message.headers.iter().map(|(name, value)| (name.to_string(), json!(value)));
    let ((correlation_id, is_random), (field, body)) =
        (correlation_id(message), body_field(&message.body));
    json!({
        "exchange": message.exchange,
        "routing_key": message.routing_key,
        "message_id": message.id,
        "type": message.message_type,
        "content_type": message.content_type,
        "correlation_id": correlation_id,
        "random_correlation_id": is_random,
        "headers": Map::from_iter(headers),
        field: body,
    })
}

fn to_text(trace: &Trace) -> String {
    let mut parts = Vec::from_iter(trace.records.iter().map(record_text));
    if !trace.failures.is_empty() {
        let row = |(feed, fault): &(String, Fault)| [feed.clone(), fault.message().to_owned()];
        parts.push(report::titled(["NOT SEARCHED", "REASON"], trace.failures.iter().map(row)));
    }
    let mut summary = format!("Searched {}", count(trace.searched as u64, "feed"));
    summary += if trace.records.is_empty() { ", and found nothing.\n" } else { ".\n" };
    if !trace.skipped.is_empty() {
        let skipped = count(trace.skipped.len() as u64, "feed");
        summary += &format!("Left out {skipped} of changes, since changes are not stored.\n");
    }
    parts.push(summary);
    parts.join("\n")
}

fn record_text(record: &TracedRecord) -> String {
    let (passed, reason) = passed(record);
    let passed = passed.map_or("unknown", |passed| if passed { "yes" } else { "no" });
    let stored = if record.stored { "yes, in" } else { "no longer in" };
    let quarantined = record.quarantined.as_ref();
    let quarantined = quarantined.map(|(at, why)| format!("since {}: {why}", format_time(*at)));
    let mut rows = vec![
        row("feed", &record.feed),
        row("id", &record.id),
        row("stream", record.stream.as_deref().unwrap_or_default()),
        row("stored", format!("{stored} {}", record.namespace)),
        row("passed", reason.map_or(passed.to_owned(), |reason| format!("{passed}: {reason}"))),
        row("checkpoint", record.checkpoint.map(format_time).unwrap_or_default()),
        row("owner", record.owner.as_deref().unwrap_or_default()),
    ];
    rows.extend(record.halt.as_ref().map(|halt| row("halt", halt.message())));
    rows.push(row("quarantined", quarantined.as_deref().unwrap_or("no")));
    rows.push(match &record.messages {
        Ok(messages) => row("messages", messages.len()),
        Err(why) => row("messages", format!("none: {}", why.message())),
    });
    let messages = record.messages.iter().flatten().map(message_text);
    Vec::from_iter([report::table(rows)].into_iter().chain(messages)).join("\n")
}

fn message_text(message: &Message) -> String {
    let correlation_id = match correlation_id(message) {
        (_, true) => "a random UUID for each attempt",
        (id, _) => id.unwrap_or_default(),
    };
    let mut rows = vec![
        row("message id", &message.id),
        row("exchange", message.exchange.as_deref().unwrap_or_default()),
        row("routing key", &message.routing_key),
        row("type", message.message_type.as_deref().unwrap_or_default()),
        row("content type", &message.content_type),
        row("correlation id", correlation_id),
    ];
    let headers = message.headers.iter();
    rows.extend(headers.map(|(name, value)| row("header", format!("{name} = {}", json!(value)))));
    let (field, body) = body_field(&message.body);
    rows.push(row(field, body));
    report::table(rows)
}

fn row(name: &str, value: impl ToString) -> [String; 2] {
    [name.to_owned(), value.to_string()]
}
