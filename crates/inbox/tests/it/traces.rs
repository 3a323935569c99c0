//! One trace from a publisher, through the bus and the inbox, to the outbox.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bson::doc;
use dispatcher_bus::{Binding, Broker, Message, Publisher, Retry, Subscriber};
use dispatcher_inbox::Transaction;
use dispatcher_outbox::{Event, Outbox};
use dispatcher_testkit::{Rabbit, eventually, unique};
use opentelemetry::trace::{SpanId, SpanKind, Status, TracerProvider};
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, SpanData, SpanExporter};
use tracing::subscriber::DefaultGuard;
use tracing::{Dispatch, Instrument, info_span};
use tracing_subscriber::{EnvFilter, layer::SubscriberExt, registry};

use crate::emit::emitted;
use crate::fixture::{EVENT, Inbox};

const TRACE: &str = "0123456789abcdef0123456789abcdef";
const PARENT: &str = "00-0123456789abcdef0123456789abcdef-00000000000000aa-01";

#[tokio::test]
async fn one_trace_leads_from_the_publisher_through_a_retry_to_the_emitted_event() {
    let (tracing, service) = (Tracing::start("info"), Service::start().await);
    let publish = service.publisher.publish("fails once", &()).instrument(info_span!("request"));
    publish.await.unwrap();

    let attempts = tracing.wait_for("process", 2).await;
    let request = tracing.wait_for("request", 1).await.remove(0).span_context;
    for attempt in &attempts {
        assert_eq!(attempt.span_context.trace_id(), request.trace_id());
        assert_eq!(attempt.parent_span_id, request.span_id());
        assert_eq!(attempt.span_kind, SpanKind::Consumer);
    }
    assert!(matches!(attempts[0].status, Status::Error { .. }), "{attempts:?}");
    assert_eq!(attempts[1].status, Status::Unset);
    assert_eq!(service.next_trace().await, (traceparent_of(&attempts[1]), None));
}

#[tokio::test]
async fn the_callers_own_headers_are_kept_and_reach_the_emitted_event() {
    let (tracing, service) = (Tracing::start("info"), Service::start().await);
    let publish = service.publisher.publish("n", &()).header("traceparent", PARENT);
    publish.header("tracestate", "vendor=1").instrument(info_span!("request")).await.unwrap();

    let attempt = tracing.wait_for("process", 1).await.remove(0);
    assert_eq!(attempt.span_context.trace_id().to_string(), TRACE);
    assert_eq!(service.next_trace().await, (traceparent_of(&attempt), Some("vendor=1".into())));
}

#[tokio::test]
async fn a_trace_passes_through_a_service_whose_filter_disables_the_consumer_span() {
    let (_tracing, service) = (Tracing::start("warn"), Service::start().await);
    service.publisher.publish("n", &()).header("traceparent", PARENT).await.unwrap();
    assert_eq!(service.next_trace().await, (PARENT.to_owned(), None));
}

#[tokio::test]
async fn a_message_with_a_malformed_header_is_handled_in_a_new_trace() {
    let (tracing, service) = (Tracing::start("info"), Service::start().await);
    let publish = service.publisher.publish("n", &()).header("traceparent", "00-nonsense");
    publish.header("tracestate", "vendor=1").await.unwrap();

    let attempt = tracing.wait_for("process", 1).await.remove(0);
    assert_eq!(attempt.parent_span_id, SpanId::INVALID);
    assert_eq!(service.next_trace().await, (traceparent_of(&attempt), None));
}

#[tokio::test]
async fn a_publisher_adds_no_header_outside_a_span() {
    let (_tracing, (publisher, sent)) = (Tracing::start("info"), Publisher::builder().offline());
    publisher.publish("n", &()).await.unwrap();
    assert!(sent.take()[0].properties.headers.is_empty());
}

#[tokio::test]
async fn completing_a_stored_message_continues_the_trace_of_its_append() {
    let (tracing, inbox) = (Tracing::start("info"), Inbox::new().await);
    inbox.store.append(EVENT, b"").instrument(info_span!("request")).await.unwrap();
    let (claim, outbox) = (inbox.claim().await, &Outbox::new(&inbox.database));
    let complete = inbox.store.complete(&claim, async |mut transaction| {
        Ok(outbox.emit(transaction.session(), event()).await?)
    });
    complete.instrument(info_span!("worker")).await.unwrap();

    let request = tracing.wait_for("request", 1).await.remove(0).span_context;
    let effect = tracing.wait_for("process", 1).await.remove(0);
    assert_eq!(effect.span_context.trace_id(), request.trace_id());
    assert_eq!(effect.parent_span_id, request.span_id());
    assert_eq!(emitted(&inbox).await[0].get_str("traceparent").unwrap(), traceparent_of(&effect));
}

fn event() -> Event {
    Event::new("order", "7", "handled", &doc! {})
}

fn traceparent_of(span: &SpanData) -> String {
    format!("00-{}-{}-01", span.span_context.trace_id(), span.span_context.span_id())
}

/// A subscriber behind the inbox, which emits an event for each message.
struct Service {
    inbox: Inbox,
    publisher: Publisher,
}

impl Service {
    async fn start() -> Self {
        let inbox = Inbox::new().await;
        let outbox = Outbox::new(&inbox.database);
        let handler = async move |(): (), message: Message| {
            outbox.emit(Transaction::of(&message)?.session(), event()).await?;
            match (message.message_type(), message.attempt()) {
                (Some("fails once"), 1) => Err("not yet".into()),
                _ => Ok(()),
            }
        };
        let uri = Rabbit::shared().await.uri();
        let broker = Broker::connect(&uri, &unique("traces"), "app").await.unwrap();
        let (publisher, wait) = (broker.publisher().await.unwrap(), Duration::from_millis(10));
        let subscriber = Subscriber::new()
            .bind(publisher.route().clone(), Binding::all())
            .retry(Retry::attempts(2).backoff(wait, wait))
            .middleware(inbox.receipts.middleware("c").unwrap());
        subscriber.on(["n", "fails once"], handler).start(&broker).await.unwrap();
        Self { inbox, publisher }
    }

    /// The `traceparent` and the `tracestate` of the first event.
    async fn next_trace(&self) -> (String, Option<String>) {
        let event = eventually("an event", async || emitted(&self.inbox).await.pop()).await;
        let field = |name| event.get_str(name).ok().map(str::to_owned);
        (field("traceparent").unwrap(), field("tracestate"))
    }
}

/// Exports the spans of the test's thread, on which its runtime runs every task.
struct Tracing {
    ended: Ended,
    _default: DefaultGuard,
    /// While a process has only one subscriber, `tracing` lets the first thread that reaches a span
    /// decide whether it is enabled, and that may be the thread of another test.
    _second_subscriber: Dispatch,
}

#[derive(Clone, Debug, Default)]
struct Ended(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for Ended {
    async fn export(&self, spans: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(spans);
        Ok(())
    }
}

impl Tracing {
    fn start(filter: &str) -> Self {
        let (ended, _second_subscriber) = (Ended::default(), Dispatch::new(registry()));
        let provider = SdkTracerProvider::builder().with_simple_exporter(ended.clone()).build();
        let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
        let subscriber = registry().with(EnvFilter::new(filter)).with(layer);
        Self { ended, _default: tracing::subscriber::set_default(subscriber), _second_subscriber }
    }

    async fn wait_for(&self, name: &str, count: usize) -> Vec<SpanData> {
        eventually(name, async || {
            let mut spans = self.ended.0.lock().unwrap().clone();
            spans.retain(|span| span.name == name);
            (spans.len() >= count).then_some(spans)
        })
        .await
    }
}
