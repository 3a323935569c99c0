//! Runs the service.

use dispatcher_config::Config;
use dispatcher_core::Fault;
use dispatcher_daemon::prometheus_client::registry::Registry;
use dispatcher_daemon::{FeedMetrics, Http, Signals};
use dispatcher_query_runtime::service::{Handle, Status};

use crate::metrics::QueryMetrics;

pub(crate) async fn serve(config: &Config) -> Result<(), Fault> {
    let service = crate::config::service(config)?;
    let mut signals = Signals::listen()?;
    tracing::info!("queryd {}", env!("CARGO_PKG_VERSION"));
    let handle = service.handle();
    if let Some(http) = Http::bind(config).await? {
        answer(http, handle.clone());
    }
    tokio::spawn(async move {
        let signal = signals.stop_requested().await;
        tracing::info!("stopping on {signal}");
        handle.stop();
    });
    Box::pin(service.run()).await
}

/// What keeps it from being ready, a line each.
pub(crate) fn not_ready(status: &Status) -> Vec<String> {
    let feeds = status.feeds.iter().filter_map(|(database, feed)| {
        dispatcher_daemon::not_ready(
            &format!("the feed of {database:?}"),
            feed.phase,
            feed.reason.as_ref(),
        )
    });
    dispatcher_daemon::not_ready("queryd", status.phase, status.reason.as_ref())
        .into_iter()
        .chain(feeds)
        .collect()
}

fn answer(http: Http, handle: Handle) {
    let (mut metrics, feeds) = (Registry::default(), handle.clone());
    metrics.register_collector(Box::new(QueryMetrics(handle.clone())));
    metrics.register_collector(Box::new(FeedMetrics(move || feeds.status().feeds)));
    tokio::spawn(http.serve(metrics, move || not_ready(&handle.status())));
}
