//! Follows a dispatcherd through a backlog, by its metrics.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use dispatcher_testkit::{Daemon, TEST_TIMEOUT};

#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub(super) published: f64,
    pub(super) at: Instant,
    pub(super) cpu_seconds: f64,
}

impl Reading {
    pub(super) async fn of(daemon: &Daemon) -> Self {
        let published = daemon.metric("published_total").await;
        let cpu_seconds = daemon.cpu_time().map_or(f64::NAN, |time| time.as_secs_f64());
        Self { published, at: Instant::now(), cpu_seconds }
    }
}

/// Returns the readings at the first confirm, and at the last of `count` or after `most`.
pub(super) async fn follow(
    daemon: &Daemon,
    count: usize,
    most: Duration,
) -> Result<(Reading, Reading)> {
    let started = Instant::now();
    let mut first = Reading::of(daemon).await;
    while first.published == 0.0 {
        ensure!(started.elapsed() < TEST_TIMEOUT, "nothing is published:\n{}", daemon.output());
        tokio::time::sleep(Duration::from_millis(5)).await;
        first = Reading::of(daemon).await;
    }
    let (mut last, mut moved_at) = (first, first.at);
    while last.published < count as f64 && last.at - first.at < most {
        // Each reading costs dispatcherd time, so they are rare until the end is near.
        let pace = (last.at - first.at).as_secs_f64() / (last.published - first.published + 1.0);
        let left = pace * (count as f64 - last.published);
        tokio::time::sleep(Duration::from_secs_f64((left / 4.0).clamp(0.003, 0.1))).await;
        let reading = Reading::of(daemon).await;
        if reading.published > last.published {
            moved_at = reading.at;
        }
        ensure!(moved_at.elapsed() < TEST_TIMEOUT, "dispatcherd is stuck:\n{}", daemon.output());
        last = reading;
    }
    Ok((first, last))
}
