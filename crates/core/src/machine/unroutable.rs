//! The report of a message that is held because it matches no queue.

use crate::{Fault, HeaderValue, Message};

/// A header's value can be as long as a frame.
const MAX_VALUE_CHARS: usize = 80;

/// Gives all that a binding can match on. `destination` is the publisher's name for its exchange.
pub(super) fn held(message: &Message, destination: Option<&str>) -> Fault {
    let destination = match &message.exchange {
        Some(name) => format!("the exchange {name:?}"),
        None => destination.unwrap_or("the exchange").to_owned(),
    };
    let headers = message.headers.iter().map(|(name, value)| format!("{name}={}", show(value)));
    Fault::transient(format!(
        "a message matches no queue, and is held: it goes to {destination} with the routing key \
         {:?} and the headers {{{}}}",
        message.routing_key,
        headers.collect::<Vec<_>>().join(", ")
    ))
    .with_fix(
        "bind a queue that takes it, or set on_unroutable = \"ignore\" to drop the messages that \
         no consumer subscribes to",
    )
    .with_summary(
        "a message matches no queue, and is held; bind a queue, or set on_unroutable = \"ignore\"",
    )
}

fn show(value: &HeaderValue) -> String {
    match value {
        HeaderValue::Text(text) => {
            format!("{:?}", text.chars().take(MAX_VALUE_CHARS).collect::<String>())
        }
        other => other.to_string(),
    }
}
