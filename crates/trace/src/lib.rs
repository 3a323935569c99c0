//! Carries an OpenTelemetry trace through a message, as W3C Trace Context. The bus, the inbox and
//! the outbox use this crate when their feature `opentelemetry` is on.
//!
//! ```
//! use dispatcher_trace::TraceContext;
//!
//! # async fn example() {
//! // The sender puts the fields in its message.
//! let message: Vec<(&str, String)> = TraceContext::current().into_fields().collect();
//!
//! let received = TraceContext::read(|name| Some(&message.iter().find(|it| it.0 == name)?.1));
//! let span = tracing::info_span!(parent: None, "process");
//! received.continue_in(span, async { /* the handler */ }).await;
//! # }
//! ```
//!
//! The format is always W3C's, so the program's global propagator is neither needed nor used.

use opentelemetry::Context;
use opentelemetry::context::FutureExt;
use opentelemetry::propagation::{Extractor, Injector, TextMapPropagator};
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::{Instrument, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

/// The name of the header or field that identifies the trace and the sender's span.
pub const TRACEPARENT: &str = "traceparent";
/// The name of the header or field that holds the data of tracing vendors.
pub const TRACESTATE: &str = "tracestate";

/// A sender chooses the state, and all of a message's headers must fit in one AMQP frame, which can
/// be as small as 4,096 bytes.
const MAX_STATE_BYTES: usize = 1024;

/// The trace fields of one message. It has none if the message is not part of a trace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TraceContext {
    parent: Option<String>,
    state: Option<String>,
}

impl TraceContext {
    /// The fields that make the current span the parent of a message's handler.
    pub fn current() -> Self {
        // A filter may have disabled the span, while `continue_in` has still set a context.
        let of_span = Some(Span::current().context()).filter(|it| it.has_active_span());
        let mut fields = Self::default();
        TraceContextPropagator::new()
            .inject_context(&of_span.unwrap_or_else(Context::current), &mut fields);
        fields
    }

    /// Takes the fields from a message, in which `field` looks up a name.
    pub fn read<'a>(field: impl Fn(&str) -> Option<&'a str>) -> Self {
        let mut fields = Self::default();
        for name in [TRACEPARENT, TRACESTATE] {
            fields.set(name, field(name).unwrap_or_default().to_owned());
        }
        fields
    }

    /// The names and values to put in a message.
    pub fn into_fields(self) -> impl Iterator<Item = (&'static str, String)> {
        let fields = [(TRACEPARENT, self.parent), (TRACESTATE, self.state)];
        fields.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }

    /// Runs `work` in `span`, which must not have been entered yet, and makes the sender's span the
    /// parent. If the fields are missing or malformed, `span` keeps the parent that it has.
    pub fn continue_in<F: Future>(
        &self,
        span: Span,
        work: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        let sender = TraceContextPropagator::new().extract_with_context(&Context::new(), self);
        let context = if sender.has_active_span() {
            // It fails if the span is disabled or not exported. `with_context` then passes the
            // trace on without it.
            let _ = span.set_parent(sender.clone());
            sender
        } else {
            Context::current()
        };
        work.instrument(span).with_context(context)
    }
}

impl Injector for TraceContext {
    fn set(&mut self, name: &str, value: String) {
        match name {
            _ if value.is_empty() => {}
            TRACEPARENT => self.parent = Some(value),
            TRACESTATE if value.len() <= MAX_STATE_BYTES => self.state = Some(value),
            _ => {}
        }
    }
}

impl Extractor for TraceContext {
    fn get(&self, name: &str) -> Option<&str> {
        match name {
            TRACEPARENT => self.parent.as_deref(),
            TRACESTATE => self.state.as_deref(),
            _ => None,
        }
    }

    fn keys(&self) -> Vec<&str> {
        [TRACEPARENT, TRACESTATE].into_iter().filter(|name| self.get(name).is_some()).collect()
    }
}
