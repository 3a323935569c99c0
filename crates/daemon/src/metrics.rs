//! The metrics of feeds, read from their status at each scrape.

use std::fmt;

use dispatcher_core::{Phase, SnapshotProgress, Status};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

/// The `dispatcher_*` metrics of the feeds that a function lists by name.
pub struct FeedMetrics<F>(pub F);

type Metric<T> = (&'static str, &'static str, fn(&Status) -> T);

const COUNTERS: [Metric<u64>; 8] = [
    ("dispatcher_published", "Messages that the broker confirmed.", |s| s.published),
    ("dispatcher_unroutable", "Times that a message matched no queue.", |s| s.unroutable),
    ("dispatcher_nacked", "Times that the broker refused a message.", |s| s.nacked),
    ("dispatcher_quarantined", "Records set aside because they can never be published.", |s| {
        s.quarantined
    }),
    ("dispatcher_deleted", "Outbox documents deleted after their delivery.", |s| s.deleted),
    ("dispatcher_skipped", "Records that had nothing to publish.", |s| s.skipped),
    ("dispatcher_replays", "Replays begun after a lost position.", |s| s.replays),
    ("dispatcher_reconnects", "Times that a working connection was lost.", |s| s.reconnects),
];

const GAUGES: [Metric<f64>; 10] = [
    ("dispatcher_in_flight", "Messages that await a confirm.", |s| s.in_flight as f64),
    ("dispatcher_lag_seconds", "Age of the oldest undelivered work.", |s| s.lag.as_secs_f64()),
    ("dispatcher_checkpoint_age_seconds", "Time since this owner saved the checkpoint.", |s| {
        s.checkpoint_age.unwrap_or_default().as_secs_f64()
    }),
    ("dispatcher_leader", "1 while this instance owns the feed.", |s| s.leader.into()),
    ("dispatcher_ready", "1 while the feed is live, replaying, paused or on standby.", |s| {
        s.phase.is_ready().into()
    }),
    ("dispatcher_halted", "1 once the feed has ended with a failure.", |s| {
        (s.phase == Phase::Halted).into()
    }),
    ("dispatcher_paused", "1 while an operator has paused the feed.", |s| {
        (s.phase == Phase::Paused).into()
    }),
    ("dispatcher_snapshot_collections", "Collections whose snapshot is under way or due.", |s| {
        let count =
            |it: &SnapshotProgress| it.collections_waiting + i64::from(it.collection.is_some());
        s.snapshot.as_ref().map_or(0, count) as f64
    }),
    ("dispatcher_snapshot_documents", "Documents read of the collection in a snapshot.", |s| {
        s.snapshot.as_ref().map_or(0, |it| it.documents) as f64
    }),
    ("dispatcher_snapshot_estimated_documents", "About how many that collection has.", |s| {
        s.snapshot.as_ref().map_or(0, |it| it.estimate) as f64
    }),
];

impl<F: Fn() -> Vec<(String, Status)> + Send + Sync + 'static> Collector for FeedMetrics<F> {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let feeds: Vec<_> =
            self.0().into_iter().map(|(name, status)| ([("feed", name)], status)).collect();
        let help = "How many feeds are in each phase on this instance.";
        let mut metric =
            encoder.encode_descriptor("dispatcher_feeds", help, None, MetricType::Gauge)?;
        for phase in Phase::WORST_FIRST {
            let count = feeds.iter().filter(|(_, status)| status.phase == phase).count() as i64;
            metric.encode_family(&[("phase", phase.to_string())])?.encode_gauge(&count)?;
        }
        for (name, help, read) in COUNTERS {
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (label, status) in &feeds {
                let mut series = metric.encode_family(label)?;
                series.encode_counter::<NoLabelSet, _, u64>(&read(status), None)?;
            }
        }
        let name = "dispatcher_key_wait_seconds";
        let help = "Time in which publishing waited only for the confirm of an ordering key.";
        let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
        for (label, status) in &feeds {
            let mut series = metric.encode_family(label)?;
            series.encode_counter::<NoLabelSet, _, u64>(&status.key_wait.as_secs_f64(), None)?;
        }
        for (name, help, read) in GAUGES {
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (label, status) in &feeds {
                metric.encode_family(label)?.encode_gauge(&read(status))?;
            }
        }
        let (name, help) =
            ("dispatcher_delivery_seconds", "Time from reading a message to the broker's confirm.");
        let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Histogram)?;
        for (label, Status { delivery, .. }) in &feeds {
            let mut buckets: Vec<_> =
                delivery.buckets().map(|(bound, count)| (bound.as_secs_f64(), count)).collect();
            let bounded: u64 = buckets.iter().map(|(_, count)| count).sum();
            buckets.push((f64::INFINITY, delivery.count().saturating_sub(bounded)));
            let (sum, count) = (delivery.sum().as_secs_f64(), delivery.count());
            let mut series = metric.encode_family(label)?;
            series.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
        }
        Ok(())
    }
}

impl<F> fmt::Debug for FeedMetrics<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FeedMetrics").finish_non_exhaustive()
    }
}
