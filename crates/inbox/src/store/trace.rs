//! Continues the trace that a message was appended in.

use super::Claim;

impl Claim {
    /// Runs `work` in a consumer span whose parent is the span in which the message was appended.
    /// [`complete`](super::MessageStore::complete) does this by itself. Use it for work that you
    /// ack yourself, or for one message of a batch. It needs the feature `opentelemetry`.
    pub fn in_trace<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let span = tracing::info_span!(
            "process",
            otel.kind = "consumer",
            messaging.destination.name = self.message().event,
            messaging.message.id = %self.id(),
            attempt = i64::from(self.message().retry_count) + 1,
        );
        self.trace.continue_in(span, work)
    }
}
