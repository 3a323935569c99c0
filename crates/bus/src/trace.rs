//! Puts the current trace in a message's headers, and continues it in the message's handler.

use dispatcher_trace::{TRACEPARENT, TraceContext};
use tracing::{Span, field::Empty};

use crate::{Failure, Message, Properties};

/// An envelope can take the id and the type from the body, where they have no limit.
const NAME_BYTES: usize = 255;

/// A `tracestate` belongs to its `traceparent`, so a caller who sets the parent gets neither.
pub(crate) fn add_headers(properties: &mut Properties) {
    if !properties.headers.contains_key(TRACEPARENT) {
        for (name, value) in TraceContext::current().into_fields() {
            properties.headers.entry(name.to_owned()).or_insert(value.into());
        }
    }
}

/// Runs one attempt in a consumer span. A copy keeps the original's headers, so all attempts at a
/// message have the same parent.
pub(crate) async fn in_consumer_span(
    queue: &str,
    message: &Message,
    attempt: impl Future<Output = Result<(), Failure>>,
) -> Result<(), Failure> {
    let span = tracing::info_span!(
        parent: None,
        "process",
        otel.kind = "consumer",
        otel.status_code = Empty,
        messaging.system = "rabbitmq",
        messaging.destination.name = queue,
        messaging.message.id = message.id().map(|it| Failure::cut(it, NAME_BYTES)),
        message_type = message.message_type().map(|it| Failure::cut(it, NAME_BYTES)),
        attempt = i64::from(message.attempt()),
    );
    let mut status = ErrorUnlessDone { span: span.clone(), is_done: false };
    let sender = TraceContext::read(|name| message.header(name)?.as_str());
    let result = sender.continue_in(span, attempt).await;
    status.is_done = result.is_ok();
    result
}

/// Sets the status when it is dropped, so that an attempt that is cancelled is an error too.
struct ErrorUnlessDone {
    span: Span,
    is_done: bool,
}

impl Drop for ErrorUnlessDone {
    fn drop(&mut self) {
        if !self.is_done {
            self.span.record("otel.status_code", "error");
        }
    }
}
