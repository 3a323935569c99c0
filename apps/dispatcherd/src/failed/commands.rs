//! Runs the verbs of `failed`, and prints their results.

use dispatcher::bson::DateTime;
use dispatcher::config::{Config, format_time};
use dispatcher::{FailedMessage, FailureQueue, Fault};
use dispatcher_daemon::{one_line, report};
use serde_json::{Value, json};

use super::arguments::Failed;
use crate::output::{body_field, count, interruption};

pub(crate) async fn execute(config: &Config, verb: Failed) -> Result<(), Fault> {
    let (Failed::List { queue, .. } | Failed::Redrive { queue, .. } | Failed::Purge { queue, .. }) =
        &verb;
    let (queue, as_json) = (FailureQueue::open(config, &queue.name).await?, queue.json);
    let work = async {
        match &verb {
            Failed::List { limit, .. } => list(&queue, *limit, as_json).await,
            Failed::Redrive { id, .. } => redrive(&queue, id, as_json).await,
            Failed::Purge { yes, .. } => purge(&queue, *yes, as_json).await,
        }
    };
    // A quorum queue shuffles the messages that a closed connection held.
    let second_signal = async {
        interruption().await;
        tracing::warn!(
            "putting the messages back in their order first; a second signal ends the command at once"
        );
        interruption().await
    };
    let result = tokio::select! {
        biased;
        reason = second_signal => return Err(reason),
        result = work => result,
    };
    queue.close().await;
    result
}

async fn list(queue: &FailureQueue, limit: u32, as_json: bool) -> Result<(), Fault> {
    let (counted, messages) = (queue.count().await?, queue.list(limit).await?);
    let listed = messages.len() as u32;
    // The count is older than the list, and is 0 for a slow quorum queue.
    let total = if listed < limit { listed } else { counted.max(listed) };
    let name = one_line(queue.name());
    report::print(&if as_json {
        let messages = Vec::from_iter(messages.iter().map(message_json));
        report::json(json!({ "queue": queue.name(), "total": total, "messages": messages }))
    } else if messages.is_empty() {
        format!("{name} is empty.\n")
    } else {
        let row = |message: FailedMessage| {
            let failed_at = failed_at(&message).unwrap_or_default();
            let FailedMessage { properties, routing_key, attempts, reason, .. } = message;
            let id = properties.message_id.unwrap_or_default();
            let message_type = properties.message_type.unwrap_or_default();
            [id, message_type, routing_key, attempts.to_string(), failed_at, reason]
        };
        let headings = ["ID", "TYPE", "ROUTING KEY", "ATTEMPTS", "FAILED AT", "REASON"];
        let table = report::titled(headings, messages.into_iter().map(row));
        format!("{table}Listed {listed} of {} in {name}.\n", count(total.into(), "message"))
    })
}

async fn redrive(queue: &FailureQueue, ids: &[String], as_json: bool) -> Result<(), Fault> {
    let redrive = queue.redrive(ids, interruption()).await?;
    let (from, to) = (queue.name(), queue.subscriber_queue());
    report::print(&if as_json {
        report::json(json!({ "queue": from, "to": to, "moved": redrive.moved }))
    } else {
        let moved = count(redrive.moved.into(), "message");
        format!("Moved {moved} from {} to {}.\n", one_line(from), one_line(to))
    })?;
    redrive.error.map_or(Ok(()), Err)
}

async fn purge(queue: &FailureQueue, is_confirmed: bool, as_json: bool) -> Result<(), Fault> {
    let name = queue.name();
    if !is_confirmed {
        let messages = count(queue.count().await?.into(), "message");
        return Err(Fault::config(format!(
            "a purge would delete {messages} from {name:?} for good, and an ordered subscriber \
             would go on without them; nothing was deleted"
        ))
        .with_fix("look at them with `dispatcherd failed list`, and add --yes to delete them"));
    }
    let purged = queue.purge().await?;
    report::print(&if as_json {
        report::json(json!({ "queue": name, "purged": purged }))
    } else {
        format!("Deleted {} from {}.\n", count(purged.into(), "message"), one_line(name))
    })
}

fn message_json(message: &FailedMessage) -> Value {
    let (properties, (field, body)) = (&message.properties, body_field(&message.body));
    json!({
        "id": properties.message_id,
        "type": properties.message_type,
        "routing_key": message.routing_key,
        "attempts": message.attempts,
        "failed_at": failed_at(message),
        "reason": message.reason,
        "content_type": properties.content_type,
        "correlation_id": properties.correlation_id,
        "headers": properties.headers,
        field: body,
    })
}

fn failed_at(message: &FailedMessage) -> Option<String> {
    message.failed_at.map(|time| format_time(DateTime::from_system_time(time)))
}
