//! The `queryd_*` metrics and the readiness, read from the status at each request.

use dispatcher_daemon::prometheus_client::collector::Collector;
use dispatcher_daemon::prometheus_client::encoding::{DescriptorEncoder, NoLabelSet};
use dispatcher_daemon::prometheus_client::metrics::MetricType;
use dispatcher_query_runtime::service::{Handle, Status};

#[derive(Debug)]
pub(crate) struct QueryMetrics(pub(crate) Handle);

impl Collector for QueryMetrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let status = self.0.status();
        for (name, help, count) in [
            ("queryd_changes", "Changes received from the feed.", status.changes),
            ("queryd_runs", "Queries sent to MongoDB.", status.runs),
            ("queryd_lookups", "Reads of changed documents.", status.lookups),
            (
                "queryd_run_failures",
                "Query runs that failed or were interrupted.",
                status.run_failures,
            ),
            (
                "queryd_replies",
                "Results, diffs and query errors that the broker confirmed.",
                status.replies,
            ),
            ("queryd_refusals", "Requests turned down.", status.refusals),
        ] {
            let mut metric = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            metric.encode_counter::<NoLabelSet, _, u64>(&count, None)?;
        }
        for (name, help, value) in [
            (
                "queryd_queries",
                "Registered queries, on the active instance.",
                status.queries as i64,
            ),
            (
                "queryd_result_bytes",
                "The memory that all results take.",
                status.result_bytes as i64,
            ),
            ("queryd_leader", "1 while this instance is the active one.", status.leader.into()),
            ("queryd_ready", "1 while /readyz answers 200.", not_ready(&status).is_empty().into()),
        ] {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
        }
        Ok(())
    }
}

/// What keeps the service from being ready, a line each.
pub(crate) fn not_ready(status: &Status) -> Vec<String> {
    let feeds = status
        .feeds
        .iter()
        .map(|(database, feed)| (format!("the feed of {database:?}"), feed.phase, &feed.reason));
    let all = [("queryd".to_owned(), status.phase, &status.reason)].into_iter().chain(feeds);
    all.filter_map(|(who, phase, why)| dispatcher_daemon::not_ready(&who, phase, why.as_ref()))
        .collect()
}
