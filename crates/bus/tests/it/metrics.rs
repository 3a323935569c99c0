//! The metrics, as Prometheus would read them.

use std::time::Duration;

use dispatcher_bus::{Failure, ListenerPattern, Message, Subscriber};
use dispatcher_testkit::eventually;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use crate::app::{App, Log, quickly};

fn value(exporter: &PrometheusHandle, name: &str, queue: &str) -> Option<f64> {
    let series = format!("dispatcher_bus_{name}{{queue=\"{queue}\"}} ");
    exporter.render().lines().find_map(|line| line.strip_prefix(&series)?.parse().ok())
}

/// The counts of handled, retried and failed messages, and of timed attempts.
async fn wait_for_counts(exporter: &PrometheusHandle, queue: &str, expected: [u32; 4]) {
    let names =
        ["handled_total", "retried_total", "failed_total", "handler_duration_seconds_count"];
    eventually("the counts", async || {
        let counts = names.map(|name| value(exporter, name, queue));
        if counts == expected.map(|n| Some(n.into())) { Ok(()) } else { Err(counts) }
    })
    .await;
}

#[tokio::test]
async fn each_outcome_is_counted_and_each_attempt_is_timed() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let (exporter, _local) = (recorder.handle(), metrics::set_default_local_recorder(&recorder));
    let (app, limit) = (App::new().await, Duration::from_millis(200));
    let subscriber =
        Subscriber::new().on("n", async |n: u32, message: Message| match (n, message.attempt()) {
            (1, 1) | (2, _) => Err("not yet".into()),
            (3, _) => Err(Failure::permanent("never")),
            (4, _) => Err(Failure::reject()),
            (5, 1) => std::future::pending().await,
            _ => Ok(()),
        });
    app.start(subscriber.retry(quickly(3)).handler_timeout(limit)).await;
    wait_for_counts(&exporter, &app.queue, [0, 0, 0, 0]).await;

    app.publish(0..6).await;
    app.inject("not JSON").await;
    app.wait_for_count(&app.failed, 4).await;
    // 0, 1 and 5 are handled. 1 and 5 are retried once, and 2 twice. The undecodable one never runs.
    wait_for_counts(&exporter, &app.queue, [3, 4, 4, 10]).await;
    let seconds = value(&exporter, "handler_duration_seconds_sum", &app.queue).unwrap();
    assert!(seconds >= limit.as_secs_f64(), "the attempt that timed out is missing: {seconds}");
}

#[tokio::test]
async fn listeners_are_labelled_with_their_route_and_not_with_their_random_queues() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let (exporter, _local) = (recorder.handle(), metrics::set_default_local_recorder(&recorder));
    let (app, log) = (App::new().await, Log::new());
    for _ in 0..2 {
        app.start(log.subscriber().route("cache").pattern(ListenerPattern::new())).await;
    }
    app.publish([1]).await;
    wait_for_counts(&exporter, &app.name("cache"), [2, 0, 0, 2]).await;
    assert!(!exporter.render().contains("listener-"));
}
